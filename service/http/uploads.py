"""The image's bytes from a request, in memory and within limits."""

import asyncio
import io
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from models.errors import GyroscanError
from service.errors import BodyTooLarge, Overloaded, UploadTimeout
from service.settings import MIB, Settings

SMALL = 4 * MIB
# A form may have fields of its own, such as a note. With these, the sender expects an effect.
_SETTING = re.compile(
    rb"model|format|of|threshold|false.reject.rate|least.area|(x.)?part.?id", re.I
)


class Uploads:
    """Counts bytes as they arrive, not as they are announced, so a slow sender reserves nothing."""

    def __init__(self, settings: Settings) -> None:
        self._limit, self._seconds = settings.max_body_mib * MIB, settings.upload_seconds
        self._budget, self._held = settings.memory_mib * MIB // 2, 0

    @asynccontextmanager
    async def image(self, request: Request) -> AsyncIterator[bytes]:
        self._check(int(request.headers.get("content-length", 0)))
        buffer, size = io.BytesIO(), 0
        try:
            try:
                async with asyncio.timeout(self._seconds):
                    async for chunk in request.stream():
                        size, self._held = size + buffer.write(chunk), self._held + len(chunk)
                        self._check(size)
                        self._require_room(size)
            except TimeoutError:
                raise UploadTimeout(f"the image did not arrive within {self._seconds} s") from None
            body = buffer.getvalue()
            buffer.close()
            kind, options = parse_options_header(request.headers.get("content-type"))
            if kind.lower() == b"multipart/form-data" and body.startswith((b"--", b"\r\n")):
                boundary = options.get(b"boundary", b"")
                body = await asyncio.to_thread(_image_field, body, boundary)
            yield body
        finally:
            self._held -= size

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise BodyTooLarge(f"the body is past the limit of {self._limit // MIB} MiB")

    def _require_room(self, size: int) -> None:
        # Large bodies leave a quarter for small ones, and a body that is alone always fits.
        room = self._budget if size <= SMALL else self._budget * 3 // 4
        if self._held > max(room, size):
            raise Overloaded("this worker holds as many uploads as its memory budget allows")


def _image_field(body: bytes, boundary: bytes) -> bytes:
    images: list[bytes] = []
    ignored: list[bytes] = []

    def on_field(field: Any) -> None:
        if field.field_name == b"image":
            images.append(field.value or b"")
        elif _SETTING.fullmatch(field.field_name):
            ignored.append(field.field_name)

    def on_file(file: Any) -> None:
        if file.field_name == b"image":
            images.append(file.file_object.getvalue())
        else:
            ignored.append(file.field_name)

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            "multipart/form-data", on_field, on_file, boundary=boundary, config=in_memory
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise GyroscanError(f"the multipart body is malformed: {error}") from None
    if len(images) != 1:
        raise GyroscanError(
            f"a multipart body needs one whole field named image, not {len(images)}"
        )
    if ignored:
        raise GyroscanError(
            f"the form field {ignored[0].decode(errors='replace')!r} would be ignored: "
            "send one image, and put parameters in the URL"
        )
    return images[0]
