"""A request's body, in memory and within limits."""

import asyncio
import io
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import ClientDisconnect, Request

from models.errors import GyroscanError
from service.engine.errors import Overloaded
from service.http.connection import READ_REST
from service.http.errors import BodyTooLarge, UploadTimeout
from service.settings import MIB, Settings

SMALL, MOST_SPARE = 4 * MIB, 64 * MIB
# A form may have extra fields, such as a note. But the sender of these expects them to act.
_SETTING = re.compile(r"model|format|of|threshold|false.reject.rate|least.area|(x.)?part.?id", re.I)


@dataclass
class Form:
    """A multipart body."""

    images: list[bytes] = field(default_factory=list)  # Every part named image.
    fields: list[tuple[str, bytes]] = field(default_factory=list)  # The other text fields.
    files: list[str] = field(default_factory=list)  # The names of the other files.

    @property
    def image(self) -> bytes:
        if len(self.images) != 1:
            raise GyroscanError(
                f"a multipart body needs one whole field named image, not {len(self.images)}"
            )
        return self.images[0]


class Uploads:
    """Counts bytes when they arrive, so a slow sender cannot reserve memory."""

    def __init__(self, settings: Settings) -> None:
        self._limit, self._seconds = settings.max_body_mib * MIB, settings.upload_seconds
        self._budget, self._held = settings.memory_mib * MIB // 2, 0
        self._promised = 0  # Bytes of buffers that were made in full, and are still being filled.
        # The last large bodies, with their lengths. The newest may still be in use, as a picture.
        self._spares: deque[tuple[int, io.BytesIO]] = deque(maxlen=2)

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytes | Form]:
        """The body counts against the memory budget until the block ends."""
        self._check(length := int(request.headers.get("content-length", 0)))
        size = 0

        def count(more: int) -> None:
            nonlocal size
            size, self._held = size + more, self._held + more
            self._check(size)
            self._require_room(size)

        try:
            try:
                async with asyncio.timeout(self._seconds):
                    data = await self._read(request, length, count)
            except TimeoutError:
                raise UploadTimeout(f"the image did not arrive within {self._seconds} s") from None
            body = await _parsed(data, request)
            del data  # A form holds its own copy.
            yield body
        finally:
            self._held -= size

    async def _read(self, request: Request, length: int, count: Callable[[int], None]) -> bytes:
        pieces, more = io.BytesIO(), True
        while more:
            if (message := await request.receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            count(pieces.write(message["body"]))
            more, room = message.get("more_body", False), self._budget - self._promised
            if more and 0 < length <= room and READ_REST in request.scope:
                self._promised += length
                try:
                    return await self._read_rest(request, pieces.getvalue(), length, count)
                finally:
                    self._promised -= length
        return pieces.getvalue()

    async def _read_rest(
        self, request: Request, start: bytes, length: int, count: Callable[[int], None]
    ) -> bytes:
        # A camera's frames all have one length, and new memory is slow to touch. BytesIO makes a
        # copy by itself if that frame is still in use.
        spare = None
        if len(self._spares) == 2 and self._spares[0][0] == length:
            spare = self._spares.popleft()[1]
        if spare:  # It takes its memory at once, where a new buffer does so as it fills.
            count(length - len(start))
        whole = spare or io.BytesIO(bytes(length))
        whole.seek(0)
        whole.write(start)
        await request.scope[READ_REST](whole.getbuffer()[len(start) :], None if spare else count)
        if SMALL < length <= MOST_SPARE:
            self._spares.append((length, whole))
        return whole.getvalue()

    def _check(self, size: int) -> None:
        if size > self._limit:
            raise BodyTooLarge(f"the body is past the limit of {self._limit // MIB} MiB")

    def _require_room(self, size: int) -> None:
        # Large bodies leave a quarter of the budget for small ones. A lone body always fits.
        room = self._budget if size <= SMALL else self._budget * 3 // 4
        if self._held > max(room, size):
            raise Overloaded("this worker holds as many uploads as its memory budget allows")


def image_of(body: bytes | Form) -> bytes:
    """For the raw routes, which take their parameters from the URL."""
    if isinstance(body, bytes):
        return body
    image = body.image
    if ignored := [*(name for name, _ in body.fields if _SETTING.fullmatch(name)), *body.files]:
        raise GyroscanError(
            f"the form field {ignored[0]!r} would be ignored: "
            "send one image, and put parameters in the URL"
        )
    return image


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Stops the work in the block if the client leaves. The body must have been read."""

    async def stop_on_disconnect() -> None:
        await request.receive()  # After the body, only a disconnect can come.
        limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            watcher = asyncio.create_task(stop_on_disconnect())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        raise ClientDisconnect from None


async def _parsed(body: bytes, request: Request) -> bytes | Form:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind.lower() == b"multipart/form-data" and body.startswith((b"--", b"\r\n")):
        return await asyncio.to_thread(_parse_form, body, options.get(b"boundary", b""))
    return body


def _parse_form(body: bytes, boundary: bytes) -> Form:
    form = Form()

    def on_field(part: Any) -> None:
        if part.field_name == b"image":
            form.images.append(part.value or b"")
        else:
            form.fields.append((part.field_name.decode(errors="replace"), part.value or b""))

    def on_file(part: Any) -> None:
        if part.field_name == b"image":
            form.images.append(part.file_object.getvalue())
        else:
            form.files.append(part.field_name.decode(errors="replace"))

    try:
        in_memory = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            "multipart/form-data", on_field, on_file, boundary=boundary, config=in_memory
        )
        parser.write(body)
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise GyroscanError(f"the multipart body is malformed: {error}") from None
    return form
