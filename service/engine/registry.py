"""The models that a worker serves: loaded, checked, kept at their active versions."""

import asyncio
import ctypes
import logging
import os
import time
from typing import TypeVar, get_args

from models.errors import GyroscanError, UnknownModel
from models.inspector import Inspector, Verdict
from models.runners.cuda import CudaRunner, device_for
from service import metrics
from service.engine.batching import Batcher
from service.engine.loaded_model import LoadedInspector, LoadedModel, LoadedSegmenter
from service.engine.threads import Device, in_own_thread
from service.errors import Unavailable
from service.store import Store, Version

WATCH_SECONDS = 0.5
RETRY_SECONDS = 30
STUCK_SECONDS = 60
LAST_CHANCES = 5

log = logging.getLogger("gyroscan")


S = TypeVar("S", bound=LoadedModel)


def _free_memory() -> None:
    """glibc keeps freed memory for each thread, unless it is asked to give it back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Registry:
    def __init__(
        self, store: Store, references: list[str], device: str, max_batch: int | None, cores: int
    ) -> None:
        self._store, self._references = store, references
        self._device_name, self._max_batch = device, max_batch
        self._device = Device(1 if device_for(device).type == "cpu" else CudaRunner.lanes, cores)
        self._retired: list[LoadedModel] = []
        self._refused: dict[str, tuple[Version | None, float]] = {}
        self.current: dict[str, LoadedModel] = {}

    def choose(self, wanted: str | None, kind: type[S]) -> S:
        offered = {name: s for name, s in self.current.items() if isinstance(s, kind)}
        if not wanted and len(offered) == 1:
            return next(iter(offered.values()))
        name, _, version = (wanted or "").partition(":")
        station = offered.get(name)
        if station and version in ("", station.version.version):
            return station
        loaded = ", ".join(str(station.version) for station in offered.values())
        if not offered:
            raise UnknownModel(f"no {kind.kind} is loaded")
        if not wanted:
            raise GyroscanError(f"several models are loaded, so ?model= must name one: {loaded}")
        raise UnknownModel(f"{wanted!r} is not a loaded {kind.kind}. Loaded: {loaded}")

    def require_ready(self) -> None:
        if not self._device.ready:
            raise Unavailable("the model is failing or stuck on this worker")

    async def load(self) -> None:
        for reference in self._references:
            await self._install(self._store.find(reference))
        metrics.READY.set(1)

    async def _install(self, version: Version) -> None:
        segments = version.is_segmenter
        station = await (
            in_own_thread(lambda: LoadedSegmenter(version)) if segments else self._warmed(version)
        )
        if old := self.current.get(version.name):
            self._retired.append(old)
            metrics.MODEL.labels(version.name, old.version.version).set(0)
        self.current[version.name] = station
        metrics.MODEL.labels(version.name, version.version).set(1)
        metrics.REFUSED.labels(version.name).set(0)
        log.info("Serving %s on %s", version, station.describe().device)

    async def _warmed(self, version: Version) -> LoadedInspector:
        model = await in_own_thread(version.load)
        inspector = await in_own_thread(lambda: Inspector(model, self._device_name))
        # Kernels are kept for each thread, so the first version warms up on the one that serves.
        # A later one finds them there, and must not hold up the line.
        old = self.current.get(version.name)
        run = in_own_thread if old else self._device.run
        if not old or inspector.runner.device.type != "cpu":
            await run(inspector.warm_up)
        start = time.perf_counter()
        await run(inspector.check)
        batcher = Batcher(version.name, inspector.runner, self._device, self._max_batch)
        tiles = len(inspector.spec.tiling.plan(*inspector.spec.frame_size).places)
        batcher.tile_seconds = (time.perf_counter() - start) / tiles
        metrics.THRESHOLD.labels(version.name).set(inspector.threshold)
        metrics.REPEATS.labels(version.name)
        for verdict in get_args(Verdict):  # So that the first reject counts as an increase.
            metrics.VERDICTS.labels(version.name, "/score", verdict)
        return LoadedInspector(version, model, inspector, batcher)

    async def follow_store(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            for name in self._references:
                if ":" not in name:
                    await self._follow(name)
            if self._close_unused():
                await asyncio.to_thread(_free_memory)

    def _close_unused(self) -> bool:
        unused = [station for station in self._retired if not station.users]
        for station in unused:
            station.close()
            self._retired.remove(station)
        return bool(unused)

    async def _follow(self, name: str) -> None:
        active, serving = None, self.current[name].version
        refused, retry_at = self._refused.get(name, (serving, 0.0))
        try:
            active = await asyncio.to_thread(self._store.find, name)
            if active == serving:
                metrics.REFUSED.labels(name).set(0)
            elif active != refused or time.monotonic() > retry_at:
                await self._install(active)
        except Exception as error:  # Whatever is wrong with the new version, the line goes on.
            if active != refused or time.monotonic() > retry_at:
                log.error("Refused %s and kept %s: %s", active or name, serving, error)
                self._refused[name] = active, time.monotonic() + RETRY_SECONDS
            metrics.REFUSED.labels(name).set(1)

    async def watch_health(self) -> None:
        """After a failure the worker proves itself on its sample images, or ends to be replaced."""
        device, chances = self._device, LAST_CHANCES
        proof: asyncio.Future[None] | None = None
        while chances and device.stuck_for() < STUCK_SECONDS:
            if proof and proof.done():
                device.failed = proof.exception() is not None
                chances, proof = chances - 1 if device.failed else LAST_CHANCES, None
            elif device.failed and not proof:
                proof = asyncio.create_task(self._check_all(device))
            metrics.READY.set(device.ready)
            await asyncio.sleep(WATCH_SECONDS)
        log.critical("The model does not recover: this worker ends")
        os._exit(1)  # A stuck model thread would block an orderly exit.

    async def _check_all(self, device: Device) -> None:
        for station in list(self.current.values()):
            await device.run(station.check)
