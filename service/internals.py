"""Everything that relies on the internals of BentoML or uvicorn. Both versions are pinned.

To upgrade either one, check this file.
"""

import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import bentoml
import httptools
import uvicorn.config
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.models import ModelStore
from bentoml._internal.resource import system_resources
from bentoml._internal.server.http.traffic import TimeoutMiddleware
from bentoml._internal.utils.analytics.usage_stats import do_not_track
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.applications import Starlette
from starlette.middleware import Middleware
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SWAGGER_FILES = ("bentoml._internal.server", "static_content")


def stop_usage_reports() -> None:
    """`bentoml serve` reads BENTOML_DO_NOT_TRACK before this package can set it."""
    do_not_track.cache_clear()


def cores_and_gpus() -> tuple[float, int]:
    """A container's CPU quota counts."""
    found = system_resources()
    return found["cpu"], len(found["nvidia.com/gpu"])


def model_store_folder() -> Path:
    return Path(BentoMLContainer.model_store.get()._path)


def write_model_record(
    file: Path, tag: str, labels: dict[str, str], metadata: dict[str, str]
) -> None:
    """Writes BentoML's model.yaml, without touching a real store."""
    with tempfile.TemporaryDirectory() as scratch:
        store = ModelStore(scratch)
        with bentoml.models.create(tag, labels=labels, metadata=metadata, _model_store=store):
            pass
        shutil.copyfile(Path(scratch, *tag.split(":"), file.name), file)


def serve(service: bentoml.Service[Any], metrics_folder: str, **options: Any) -> None:
    """The public `serve_http` takes no keep-alive time, and wipes a shared folder of metrics."""
    from _bentoml_impl.server import serve_http

    service.inject_config()
    BentoMLContainer.prometheus_multiproc_dir.set(metrics_folder)
    serve_http(service.import_string, **options)


def put_in_front(app: Starlette, middleware: Any, **options: Any) -> None:
    """Adds our middleware before BentoML's. Only tracing stays before ours, if it is on.

    BentoML's time-out is left out. It keeps each request's timer alive for a minute, and the
    engine has its own deadline.
    """
    entries: list[Any] = app.user_middleware
    traced = BentoMLContainer.tracing.exporter_type.get()
    first = [entry for entry in entries if traced and entry.cls is OpenTelemetryMiddleware]
    rest = [e for e in entries if e.cls not in (OpenTelemetryMiddleware, TimeoutMiddleware)]
    app.user_middleware = [*first, Middleware(middleware, **options), *rest]


def use_own_http_protocol(connection_seconds: int | None) -> None:
    """BentoML always asks uvicorn for the protocol named "auto". Call this before it starts."""
    Connection.seconds = connection_seconds
    uvicorn.config.HTTP_PROTOCOLS["auto"] = f"{__name__}:Connection"


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with two changes.

    It ignores an offer to upgrade the protocol. Java's client and `curl --http2` make that offer,
    and httptools would then drop the request's body.

    It closes an old connection after a reply, so that a balancer can choose another replica.
    """

    seconds: int | None = None

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        if self.seconds:
            self.deadline = time.monotonic() + self.seconds * random.uniform(0.8, 1)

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
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
