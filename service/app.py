"""The BentoML service: `bentoml serve service.app:Gyroscan`, or `gyroscan serve`.

The supervising process imports this file too, so torch is imported only inside a worker.
"""

import asyncio
import gc
import importlib.metadata
import logging
import os
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import bentoml
from bentoml.models import BentoModel
from starlette.applications import Starlette
from starlette.responses import Response

from models.errors import GyroscanError
from service import internals, logs
from service.http.bento_inputs import EmbedInput, MaskInput, ScoreInput, Upload
from service.http.paths import BENTO_PREFIX
from service.http.uploads import while_connected
from service.placement import place
from service.replies import EmbeddingOf, EmbedReply, MaskFormat, ScoreReply
from service.settings import load_settings
from service.store import Store

if TYPE_CHECKING:
    from service.engine.engine import Engine, Order

log = logging.getLogger("gyroscan")

internals.stop_usage_reports()
internals.ignore_nvml_faults()
settings = load_settings()
placement = place(settings)
# With this set, BentoML replaces no worker, and ends only when all have died.
if placement.workers > 1:
    os.environ.pop("BENTOML_CONTAINERIZED", None)


def _store() -> Store:
    """Inside a Bento, this is the Bento's own store."""
    return Store(internals.model_store_folder())


def _references() -> str:
    """A Bento serves the versions that it was built with, whatever is active now."""
    if bento := SERVICE.bento:
        (own,) = (part for part in bento.info.services if part.name == SERVICE.name)
        return ",".join(str(model.tag) for model in own.models)
    return settings.models


def _image() -> bentoml.images.Image:
    """What `bentoml build` installs: the project's own dependencies."""
    image = bentoml.images.Image(lock_python_packages=False)
    try:
        needs = importlib.metadata.requires("gyroscan") or []
    except importlib.metadata.PackageNotFoundError:  # Inside a Bento, which is built already.
        return image
    image.python_packages(*(need for need in needs if "extra ==" not in need))
    return image


async def _start_engine() -> Engine:
    import cv2
    import torch

    from service.engine.engine import Engine
    from service.engine.registry import Registry
    from service.history.history import History
    from service.history.recorder import Recorder
    from service.http.routes import api
    from service.metrics import SHARED_FOLDER

    all_cores = torch.get_num_threads()
    cores = max(1, all_cores // placement.workers)
    torch.set_num_threads(1)  # For the event loop's thread: see `in_own_thread`.
    cv2.setNumThreads(0)  # Its jobs here are small, and requests already run side by side.
    device = placement.device_of((bentoml.server_context.worker_index or 1) - 1)
    sharing = Path(SHARED_FOLDER) if placement.shared and SHARED_FOLDER else None
    registry = Registry(_store(), _references(), device, settings.max_batch, cores, sharing)
    # A segmenter runs on the CPU. No other model needs its cores when the batches are shared.
    engine = Engine(settings, registry, cores, all_cores if sharing else cores)
    await engine.start()
    api.state.engine, api.state.recorder = engine, None
    if settings.history:
        api.state.recorder = recorder = Recorder(History(settings), settings)
        engine.on_verdict = recorder.inspected
        recorder.start()
    return engine


class _ServiceWithRawRoutes(bentoml.Service[Any]):  # type: ignore[misc]
    def to_asgi(self, is_main: bool = True) -> Any:
        from service.http.connection import use_own_http_protocol
        from service.http.front import Front

        use_own_http_protocol(settings.connection_seconds, placement.workers)
        app = cast(Starlette, super().to_asgi(is_main))
        internals.put_in_front(app, Front, settings=settings)
        return app


@bentoml.service(
    name="gyroscan",
    service_class=_ServiceWithRawRoutes,
    image=_image(),
    workers=placement.workers,
    metrics={"enabled": False},  # BentoML's own metrics gain series for every unknown path.
    logging={"access": {"enabled": False}},
    # By default, `bentoml.depends` closes its connections every 100 calls, even if they are busy.
    runner_connection={"max_requests": 10**12, "max_age": 1e12},
)
class Gyroscan:
    """Visual inspection from photographs of good parts."""

    @bentoml.api(route=f"{BENTO_PREFIX}/score", input_spec=ScoreInput)
    async def score(
        self,
        image: Path,
        model: str | None = None,
        part_id: str | None = None,
        lot: str | None = None,
    ) -> ScoreReply:
        """The verdict on one frame. Only `pass` lets a part through."""
        return await self._call(
            image, model, part_id, lot, lambda engine, order: engine.score(order)
        )

    @bentoml.api(route=f"{BENTO_PREFIX}/mask", input_spec=MaskInput)
    async def mask(
        self,
        image: Path,
        model: str | None = None,
        part_id: str | None = None,
        format: MaskFormat = "mask",
        lot: str | None = None,
    ) -> Path:
        """A file that shows where the defects are. The mask is empty if the part passes."""
        from service.http.routes import mask_response

        async def draw(engine: Engine, order: Order) -> Response | Path:
            content, done = await engine.mask(order, format)
            suffix = ".json" if format == "json" else ".png"
            if isinstance(image, Upload):
                return mask_response(content, done, format, filename=f"{format}{suffix}")
            with tempfile.NamedTemporaryFile(
                suffix=suffix, dir=self._files.name, delete=False
            ) as f:
                f.write(content)
            return Path(f.name)

        return await self._call(image, model, part_id, lot, draw)

    @bentoml.api(route=f"{BENTO_PREFIX}/embed", input_spec=EmbedInput)
    async def embed(
        self,
        image: Path,
        model: str | None = None,
        part_id: str | None = None,
        of: EmbeddingOf = "sp_vae",
        lot: str | None = None,
    ) -> EmbedReply:
        """One point for the frame: the gyrobarycentre of its patches in that model's space."""
        return await self._call(
            image, model, part_id, lot, lambda engine, order: engine.embed(order, of)
        )

    async def _call(
        self,
        image: Path | Upload,
        model: str | None,
        part_id: str | None,
        lot: str | None,
        job: Callable[[Engine, Order], Awaitable[Any]],
    ) -> Any:
        from service.engine.engine import Order
        from service.http.gate import EXPECTED, fault_reply

        engine = await asyncio.shield(self._engine)
        if not isinstance(image, Upload):  # A direct call, as under `bentoml serve --development`.
            data = await asyncio.to_thread(Path(image).read_bytes)
            return await job(engine, Order(data, model, part_id, lot=lot))
        image.request.scope["order"] = order = Order(image.data, model, part_id, lot=lot)
        try:
            async with while_connected(image.request):
                return await job(engine, order)
        except Exception as error:  # BentoML would reply in its own shape, without our code.
            if not isinstance(error, EXPECTED):
                log.exception("A request failed")
            return fault_reply(error)

    @cached_property
    def _engine(self) -> asyncio.Task[Engine]:
        return asyncio.create_task(_start_engine())

    @cached_property
    def _files(self) -> tempfile.TemporaryDirectory[str]:
        """For the masks of direct calls. It is removed with the service."""
        return tempfile.TemporaryDirectory(prefix="gyroscan-")

    @bentoml.on_deployment
    def check_models() -> None:
        """Stops with a message now. Otherwise the workers would fail again and again."""
        from service.engine.cache import cache_for

        if placement.fault:
            raise GyroscanError(f"GYROSCAN_DEVICE asks for a GPU, but {placement.fault}")
        cache_for(settings)
        if settings.history:
            from service.history.history import History

            History(settings)
        for reference in _store().to_serve(_references()):
            _store().find(reference).manifest()

    @bentoml.on_startup
    async def start(self) -> None:
        """A worker takes no connection until this is done, so it is warm when it first answers."""
        logs.configure()
        await self._engine
        gc.collect()  # Imports during loading leave cycles that refer to the model.
        gc.freeze()  # A full collection of torch's objects would stall a request for 100 ms.

    @bentoml.on_shutdown
    async def close(self) -> None:
        from service.http.routes import api

        if "_engine" in vars(self):
            await (await self._engine).stop()
            if api.state.recorder:
                await api.state.recorder.stop()


SERVICE = cast("bentoml.Service[Gyroscan]", Gyroscan)  # What the decorator really returns.

with suppress(GyroscanError):  # `check_models` reports these.
    # Tells `bentoml build` which versions to pack.
    SERVICE.models += [
        BentoModel(str(_store().find(reference))) for reference in _store().to_serve(_references())
    ]
