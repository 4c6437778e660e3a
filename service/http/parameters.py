"""The parameters in the URL of each route."""

from functools import cached_property, lru_cache
from typing import Any, Self, cast

from pydantic import BaseModel, Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.requests import Request

from models.errors import GyroscanError, describe_invalid
from models.images.raw import PixelFormat, Raw
from service.replies import EmbeddingOf, MaskFormat


class NoParameters(BaseModel, frozen=True):
    @classmethod
    def read(cls, request: Request) -> Self:
        return cast(Self, _parsed(cls, request.scope["path"], request.scope["query_string"]))

    @classmethod
    def documented(cls) -> list[dict[str, Any]]:
        """As OpenAPI lists them."""
        fields = cls.model_json_schema()["properties"]
        return [
            {
                "name": name,
                "in": "query",
                "required": cls.model_fields[name].is_required(),
                "description": schema.pop("description"),
                "schema": schema,
            }
            for name, schema in fields.items()
        ]


class ImageParameters(NoParameters, frozen=True):
    model: str | None = Field(None, description="Needed when several models are loaded.")
    width: int | None = Field(None, ge=1, description="Of a raw frame, in pixels.")
    height: int | None = Field(None, ge=1, description="Of a raw frame, in pixels.")
    pixel_format: str | None = Field(
        None, description="Of a raw frame: a GenICam name such as Mono8, Mono12, RGB8 or BayerRG8."
    )

    @cached_property
    def raw(self) -> Raw | None:
        if self.width and self.height and self.pixel_format:
            return Raw(self.width, self.height, PixelFormat.parse(self.pixel_format))
        if self.width or self.height or self.pixel_format is not None:
            raise GyroscanError("a raw frame needs all three of width, height and pixel_format")
        return None


class MaskParameters(ImageParameters, frozen=True):
    format: MaskFormat = Field("mask", description="The kind of picture, or JSON.")


class EmbedParameters(ImageParameters, frozen=True):
    of: EmbeddingOf = Field("sp_vae", description="The model in whose space the point lies.")


@lru_cache(maxsize=256)  # A camera sends the same URL each time, and FastAPI is slow to read it.
def _parsed(kind: type[NoParameters], path: str, query: bytes) -> NoParameters:
    given = QueryParams(query)
    for name in given:  # Refuses a parameter that would be ignored, such as a threshold.
        if name not in kind.model_fields or len(given.getlist(name)) > 1:
            raise GyroscanError(
                f"the parameter {name!r} is unknown or repeated: "
                f"{path} takes {', '.join(kind.model_fields) or 'none'}"
            )
    try:
        return kind.model_validate(dict(given))
    except ValidationError as error:
        raise describe_invalid(error.errors()) from None
