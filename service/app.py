"""The BentoML service: `bentoml serve service.app:Gyroscan`, or `gyroscan serve`."""

import gc
import importlib.metadata
import os
from contextlib import suppress
from pathlib import Path
from typing import cast

import bentoml
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.resource import system_resources
from bentoml._internal.server.http import traffic
from bentoml._internal.utils.analytics.usage_stats import do_not_track
from bentoml.models import BentoModel
from starlette.types import ASGIApp, Receive, Scope, Send

from models.errors import GyroscanError
from service import internals, logs
from service.engine.cache import cache_for
from service.settings import load_settings
from service.store import Store

do_not_track.cache_clear()  # Under `bentoml serve` it was read before this package could set it.
# It keeps every request's timer alive for the whole time-out, and no setting turns it off.
traffic.TimeoutMiddleware = lambda app, timeout: app  # type: ignore[assignment, misc, return-value]

settings = load_settings()
_RESOURCES = system_resources()
GPUS = len(_RESOURCES["nvidia.com/gpu"]) if settings.device in ("auto", "cuda") else 0
WORKERS = settings.workers or max(GPUS, 1)
if WORKERS > 1:  # With this set, BentoML replaces no worker, and ends only when all have died.
    os.environ.pop("BENTOML_CONTAINERIZED", None)
internals.register()


def _store() -> Store:
    """Inside a Bento, this is the Bento's own store."""
    return Store(Path(BentoMLContainer.model_store.get()._path))


def _references() -> list[str]:
    """A Bento serves the versions that it was built with, whatever is active now."""
    if bento := SERVICE.bento:
        return [str(model.tag) for model in bento.info.all_models]
    return _store().to_serve(settings.models)


def _image() -> bentoml.images.Image:
    """What `bentoml build` installs: the project's own dependencies."""
    image = bentoml.images.Image(lock_python_packages=False)
    try:
        needs = importlib.metadata.requires("gyroscan") or []
    except importlib.metadata.PackageNotFoundError:  # Inside a Bento, which is built already.
        return image
    image.python_packages(*(need for need in needs if "extra ==" not in need))
    return image


@bentoml.service(
    name="gyroscan",
    image=_image(),
    workers=WORKERS,
    # BentoML's own metrics gain series for every unknown path.
    metrics={"enabled": False},
    logging={"access": {"enabled": False}},
    tracing={"excluded_urls": ".*"},
)
class Gyroscan:
    @bentoml.on_deployment
    def check_models() -> None:
        """Stops with a message now, rather than have workers fail again and again."""
        if settings.device.startswith("cuda") and not _RESOURCES["nvidia.com/gpu"]:
            raise GyroscanError("GYROSCAN_DEVICE asks for a GPU, and none was found")
        cache_for(settings)
        for reference in _references():
            _store().find(reference).manifest()

    @bentoml.on_startup
    async def start(self) -> None:
        """A worker takes no connection until this is done, so it is warm when it first answers."""
        # Here, so that the supervising process does without them.
        import cv2
        import torch

        from service.engine.engine import Worker
        from service.engine.registry import Registry
        from service.http.routes import api

        logs.configure()
        cores = min(_RESOURCES["cpu"], torch.get_num_threads())  # A container's quota counts.
        threads = max(1, int(cores / WORKERS))
        torch.set_num_threads(1)  # For the event loop's thread: see `in_own_thread`.
        cv2.setNumThreads(0)  # Its jobs here are small, and requests already run side by side.
        index = (bentoml.server_context.worker_index or 1) - 1
        device = f"cuda:{index % GPUS}" if GPUS and torch.cuda.is_available() else settings.device
        stations = Registry(_store(), _references(), device, settings.max_batch, threads)
        self.worker = api.state.worker = Worker(settings, stations, threads)
        await self.worker.start()
        gc.collect()  # Imports during loading leave cycles that refer to the model.
        gc.freeze()  # A full collection of torch's objects would stall a request for 100 ms.

    @bentoml.on_shutdown
    async def stop(self) -> None:
        await self.worker.stop()


class Front:
    """Gives every request to the API, so that none reaches BentoML's own pages or error shapes."""

    def __init__(self, app: ASGIApp) -> None:
        from service.http.gate import Gate
        from service.http.routes import api

        self._bentoml, self._api = app, Gate(api, settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._api if scope["type"] == "http" else self._bentoml)(scope, receive, send)


SERVICE = cast("bentoml.Service[Gyroscan]", Gyroscan)  # What the decorator really returns.
SERVICE.add_asgi_middleware(Front)

with suppress(GyroscanError):  # `check_models` reports these.
    # Tells `bentoml build` which versions to pack.
    SERVICE.models += [BentoModel(str(_store().find(reference))) for reference in _references()]
