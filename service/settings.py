"""Every setting, read from GYROSCAN_* variables. docs/settings.md explains them."""

from typing import Annotated

from pydantic import Field, PositiveInt, SecretStr, UrlConstraints, ValidationError
from pydantic_core import Url
from pydantic_settings import BaseSettings, SettingsConfigDict

from models.errors import GyroscanError
from models.members import file_names

RUNNERS = "|".join(file_names("models.runners"))
MIB = 2**20
RedisUrl = Annotated[Url, UrlConstraints(allowed_schemes=["redis", "rediss", "unix"])]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GYROSCAN_", env_ignore_empty=True)

    models: str = ""
    device: str = Field(default="auto", pattern=rf"^(auto|({RUNNERS})(:\d+)?)$")
    workers: PositiveInt | None = None
    shared_batches: bool | None = None
    max_batch: PositiveInt | None = None

    api_key: SecretStr | None = None
    trusted_network: bool = False
    private_metrics: bool = False

    redis_url: RedisUrl | None = None
    redis_timeout_ms: PositiveInt = 100
    cache_seconds: PositiveInt = 3600
    cache_mib: int = Field(default=128, ge=0)

    history: SecretStr | None = None  # A URL may hold a password.
    history_images: str | None = None
    history_mib: PositiveInt = 20_480
    history_days: float = Field(default=90, gt=0, le=36_500)
    history_pass_share: float = Field(default=0.01, ge=0, le=1)
    history_near_miss: float = Field(default=0.5, ge=0)

    deadline_ms: PositiveInt = 30_000
    connection_seconds: PositiveInt | None = None
    upload_seconds: PositiveInt = 30
    max_body_mib: PositiveInt = 400
    max_pixels: PositiveInt = 100_000_000
    memory_mib: PositiveInt = 2048


def load_settings() -> Settings:
    try:
        return Settings()
    except ValidationError as error:
        # Without the values: they may be secrets.
        faults = (f"GYROSCAN_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
        raise GyroscanError("; ".join(faults)) from None
