"""The line's TOML file. docs/camera-to-plc.md explains every key."""

import tomllib
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    HttpUrl,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from models.errors import GyroscanError, naming


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return info.context["folder"] / path.expanduser() if info.context else path


Port = Annotated[int, Field(ge=1, le=65535)]
Place = Annotated[Path, AfterValidator(_beside_the_file)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,40}$")]
ModelName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_.-]*(:[a-z0-9_.-]+)?$")]


class Table(BaseModel, extra="forbid", frozen=True): ...


class Service(Table, frozen=True):
    url: HttpUrl = HttpUrl("http://127.0.0.1:3000")
    lot: str | None = Field(default=None, pattern=r"^[^\x00-\x1f]{1,200}$")


class Plc(Table, frozen=True):
    listen: IPv4Address  # No default: Modbus has no passwords.
    port: Port = 502
    heartbeat_ms: int = Field(2000, ge=0)


class Mqtt(Table, frozen=True):
    host: str = Field(min_length=1)
    port: Port | None = None
    topic: str = Field("gyroscan", pattern=r"^[^#+\x00]+$")
    username: str | None = None
    tls: bool = False
    ca_file: Place | None = None


class Metrics(Table, frozen=True):
    listen: IPv4Address = IPv4Address("127.0.0.1")
    port: Port = 3002


class Folder(Table, frozen=True):
    source: Literal["folder"]
    path: Place
    name: str = Field("{part}", pattern=r"\{part\}")
    settle_ms: int = Field(30, ge=0)
    keep: bool = True


class Stream(Table, frozen=True):
    source: Literal["rtsp"]
    url: str = Field(pattern=r"^rtsps?://")
    delay_ms: int = Field(250, ge=0)


class Usb(Table, frozen=True):
    source: Literal["usb"]
    device: Place = Path("/dev/video0")
    width: int | None = Field(None, ge=1)
    height: int | None = Field(None, ge=1)
    delay_ms: int = Field(100, ge=0)


class Video(Table, frozen=True):
    source: Literal["video"]
    path: Place


class GenICam(Table, frozen=True):
    source: Literal["genicam"]
    address: IPv4Address | None = None
    usb_id: str | None = None
    trigger: Name = "Software"
    features: dict[Name, bool | int | float | Name] = {}

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.address is None) == (self.usb_id is None):
            raise ValueError("give either address or usb_id")
        return self


Source = Annotated[Folder | Stream | Usb | Video | GenICam, Field(discriminator="source")]
Views = Annotated[dict[Name, ModelName], Field(min_length=1)]  # Each camera's model.


class Config(Table, frozen=True):
    deadline_ms: int = Field(1000, ge=1, le=600_000)
    service: Service = Service()
    plc: Plc | None = None
    mqtt: Mqtt | None = None
    metrics: Metrics = Metrics()
    cameras: dict[Name, Source] = Field(min_length=1)
    products: dict[Annotated[int, Field(ge=0, le=65535)], Views] = Field(min_length=1)


def load(file: Path) -> Config:
    with naming(file):
        try:
            given = tomllib.loads(file.read_text("utf-8-sig"))
            config = Config.model_validate(given, context={"folder": file.absolute().parent})
        except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
            raise GyroscanError(f"this is not TOML in UTF-8: {error}") from None
        except ValidationError as error:  # Without the values: a URL may hold a password.
            faults = (f"{_key(fault['loc'])}: {fault['msg']}" for fault in error.errors())
            raise GyroscanError("; ".join(faults)) from None
        _require_consistent(config)
    return config


def _key(location: tuple[int | str, ...]) -> str:
    parts = [str(part) for part in location if part != "[key]"]
    if parts[0] == "cameras":
        del parts[2:3]  # Pydantic puts the kind of source here.
    return ".".join(parts)


def _require_consistent(config: Config) -> None:
    for number, views in config.products.items():
        for name in views.keys() - config.cameras.keys():
            raise GyroscanError(f"products.{number}.{name}: there is no [cameras.{name}]")
    if not config.plc and (len(config.cameras) > 1 or len(config.products) > 1):
        raise GyroscanError("plc: several cameras or products need a PLC, which names each part")
    folders: list[Path] = []
    for name, camera in config.cameras.items():
        key = f"cameras.{name}"
        if not any(name in views for views in config.products.values()):
            raise GyroscanError(f"{key}: no product uses this camera")
        if isinstance(camera, Folder | Video) and not camera.path.exists():
            raise GyroscanError(f"{key}.path: {camera.path} does not exist")
        if isinstance(camera, Folder):
            own = camera.path.resolve()
            if any(own.is_relative_to(other) or other.is_relative_to(own) for other in folders):
                raise GyroscanError(f"{key}.path: each camera needs a folder of its own")
            folders.append(own)
        if config.plc and isinstance(camera, GenICam) and camera.trigger != "Software":
            raise GyroscanError(
                f"{key}.trigger: with a PLC, only Software ties a frame to its part"
            )
        if (
            config.plc
            and isinstance(camera, Stream | Usb)
            and camera.delay_ms >= config.deadline_ms
        ):
            raise GyroscanError(f"{key}.delay_ms: it must be less than deadline_ms")
