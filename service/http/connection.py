"""Everything that relies on the internals of uvicorn. Check this file to upgrade it."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any, cast

import httptools
import uvicorn.config
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

READ_REST = "gyroscan.read_rest"  # The scope's key for `Connection.read_rest`.
BUSY, MOVED_SHARE = 4, 1 / 16  # Requests under way, and the share of replies that then close.
Count = Callable[[int], None] | None
_SCRATCH = memoryview(bytearray(2**16))  # One is enough: each read is parsed before the next.


def use_own_http_protocol(connection_seconds: int | None, workers: int) -> None:
    """BentoML always asks uvicorn for the protocol named "auto". Call this before it starts."""
    Connection.seconds, Connection.has_peers = connection_seconds, workers > 1
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:Connection"


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with three changes.

    It ignores an offer to upgrade the protocol. Java's client and `curl --http2` make that offer,
    and httptools would then drop the request's body.

    It closes an old connection after a reply, so that a balancer can choose another replica. A busy
    worker closes some too, since one worker may have accepted all of them while others are idle.

    It can read a large body from the socket straight into its place. uvicorn would copy it 5 times.
    """

    seconds: int | None = None
    has_peers = False

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.seconds:
            self.deadline = time.monotonic() + self.seconds * random.uniform(0.8, 1)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_protocol(_Reader(self))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope[READ_REST] = self.read_rest  # type: ignore[literal-required]

    async def read_rest(self, body: memoryview, count: Count) -> None:
        """Fills `body` with all that is missing of a request that states its length.

        Call it right after `receive`. `count` gets the size of each piece, and may raise to refuse.
        """
        if self.transport.is_closing():
            raise ClientDisconnect
        reader = cast(_Reader, self.transport.get_protocol())
        self.flow.resume_reading()
        await reader.read(body, count)

    def end_request(self) -> None:
        """The parser has not seen the body's end, so a new one takes its place."""
        self.parser, self.cycle.more_body = httptools.HttpRequestParser(self), False

    def data_received(self, data: bytes | memoryview) -> None:
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError:
                break
        self.send_400_response("Invalid HTTP request received.")

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def on_headers_complete(self) -> None:
        if self.has_peers and len(self.tasks) >= BUSY and random.random() < MOVED_SHARE:
            self.deadline = 0
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


class _Reader(asyncio.BufferedProtocol):
    """Chooses where the socket's bytes land: in the parser's scratch space, or in a body."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._missing = 0  # Bytes of the body that bypass the parser.
        self._body: memoryview | None = None  # None if they are to be dropped.

    async def read(self, body: memoryview, count: Count) -> None:
        self._body, self._missing, self._count = body, len(body), count
        self._done = asyncio.get_running_loop().create_future()
        try:
            await self._done
        finally:
            self._body = None
            del self._count, self._done

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._body is not None:
            return self._body[-self._missing :]
        return _SCRATCH[: self._missing or None]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._missing:
            self._connection.data_received(_SCRATCH[:nbytes])
            return
        self._missing -= nbytes
        if not self._missing:
            self._connection.end_request()
        if self._body is not None and self._count and not self._done.done():
            try:
                self._count(nbytes)
            except Exception as refusal:
                self._done.set_exception(refusal)
        if not self._missing:
            self._end(None)

    def _end(self, error: Exception | None) -> None:
        if self._body is not None and not self._done.done():
            self._done.set_exception(error) if error else self._done.set_result(None)
        self._body = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(ClientDisconnect())
        self._connection.connection_lost(exc)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()
