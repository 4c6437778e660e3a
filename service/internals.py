"""Everything that relies on the internals of BentoML. Check this file to upgrade it."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import bentoml
import pynvml
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.models import ModelStore
from bentoml._internal.resource import NvidiaGpuResource
from bentoml._internal.server.http.traffic import TimeoutMiddleware
from bentoml._internal.utils.analytics.usage_stats import do_not_track
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from starlette.applications import Starlette
from starlette.middleware import Middleware

SWAGGER_FILES = ("bentoml._internal.server", "static_content")


def stop_usage_reports() -> None:
    """`bentoml serve` reads BENTOML_DO_NOT_TRACK before this package can set it."""
    do_not_track.cache_clear()


def ignore_nvml_faults() -> None:
    """BentoML counts GPUs through NVML, which fails after a driver update. We do not need it."""
    count = NvidiaGpuResource.from_system

    def count_or_none() -> list[int]:
        with suppress(pynvml.NVMLError):
            return count()
        return []

    setattr(NvidiaGpuResource, "from_system", staticmethod(count_or_none))  # noqa: B010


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
