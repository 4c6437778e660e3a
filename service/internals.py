"""uvicorn's HTTP protocol, with two changes. BentoML offers no setting for either."""

import random
import time
from typing import Any

import httptools
import uvicorn.config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from service.settings import load_settings

_SETTINGS = load_settings()


class Connection(HttpToolsProtocol):
    """Ignores an offer to upgrade, where httptools would drop the request's body.

    Java's client and `curl --http2` make that offer. It also ends a connection of a certain age
    after a reply, so that a balancer can give the client to another replica.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if seconds := _SETTINGS.connection_seconds:
            self.deadline = time.monotonic() + seconds * random.uniform(0.8, 1)

    def data_received(self, data: bytes) -> None:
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
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


def register() -> None:
    """Call this before BentoML starts uvicorn."""
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:Connection"
