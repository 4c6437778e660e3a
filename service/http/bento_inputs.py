"""The arguments of the BentoML APIs, and how they are read from a request.

BentoML's own reader would download an image that is given as a URL, write uploads to disk, and
accept a body of any size. So it never sees a body: `ReadsInput` reads each one first.
"""

import io
import json
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import bentoml
from pydantic import ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from models.errors import GyroscanError, describe_invalid
from service.http.paths import BENTO_PREFIX
from service.http.uploads import Form, Uploads
from service.replies import LONGEST_PART_ID, EmbeddingOf, MaskFormat

PICKLE = "application/vnd.bentoml+pickle"
MOST_ARGUMENT_BYTES = 8192


@dataclass(frozen=True)
class Upload:
    """Takes the place of the `image` path when a call comes over HTTP."""

    data: bytes
    request: Request


class ScoreInput(bentoml.IODescriptor):  # type: ignore[misc]
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    image: Path
    model: str | None = None
    part_id: str | None = Field(default=None, max_length=LONGEST_PART_ID)
    lot: str | None = Field(default=None, max_length=LONGEST_PART_ID)

    @classmethod
    async def from_http_request(cls, request: Request, serde: Any) -> Self:
        return request.scope["input"]


class MaskInput(ScoreInput):
    format: MaskFormat = "mask"


class EmbedInput(ScoreInput):
    of: EmbeddingOf = "sp_vae"


INPUTS = {
    f"{BENTO_PREFIX}/score": ScoreInput,
    f"{BENTO_PREFIX}/mask": MaskInput,
    f"{BENTO_PREFIX}/embed": EmbedInput,
}


class ReadsInput:
    """Stands before BentoML's endpoints, and puts each call's arguments in scope["input"]."""

    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app, self._uploads = app, uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if scope["query_string"]:
            raise GyroscanError("this route takes its arguments in the body, not in the URL")
        try:
            async with self._uploads.receive(request) as body:
                image, arguments = _arguments(body, request)
                given = _validated(INPUTS[scope["path"]], arguments)
                scope["part_id"] = part_id = given.part_id or scope["part_id"]
                scope["lot"] = lot = given.lot or scope["lot"]
                changes = {"image": Upload(image, request), "part_id": part_id, "lot": lot}
                scope["input"] = given.model_copy(update=changes)
                await self._app(scope, receive, send)
        finally:
            scope.pop("input", None)  # It refers to the scope, and a cycle would keep the image.


def _arguments(body: bytes | Form, request: Request) -> tuple[bytes, dict[str, Any]]:
    # Only the services inside one Bento send pickles to each other.
    inside_a_bento = bentoml.server_context.service_type == "service"
    if request.headers.get("content-type") == PICKLE and inside_a_bento and isinstance(body, bytes):
        return _unpickled(body)
    if isinstance(body, bytes) or body.files:
        raise GyroscanError("send a multipart form with one file, named image")
    if sum(len(name) + len(value) for name, value in body.fields) > MOST_ARGUMENT_BYTES:
        raise GyroscanError(f"the fields besides image are past {MOST_ARGUMENT_BYTES:,} bytes")
    return body.image, {name: _json_or_text(value) for name, value in body.fields}


def _json_or_text(value: bytes) -> Any:
    """BentoML's clients send each argument as JSON."""
    try:
        return json.loads(value)
    except ValueError, RecursionError:
        return value.decode(errors="replace")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError("only plain data is accepted")


def _unpickled(body: bytes) -> tuple[bytes, dict[str, Any]]:
    try:
        arguments = dict(_DataOnly(io.BytesIO(body)).load())
        return bytes(memoryview(arguments.pop("image"))), arguments
    except Exception as error:  # A damaged pickle can raise almost any kind.
        raise GyroscanError(f"the body does not hold the call's arguments: {error!r}") from None


def _validated(kind: type[ScoreInput], arguments: dict[str, Any]) -> ScoreInput:
    try:
        return kind.model_validate(arguments | {"image": Path()})
    except ValidationError as error:
        raise describe_invalid(error.errors()) from None
