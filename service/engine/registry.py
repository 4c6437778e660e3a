"""The models that a worker serves. It loads them, tests them, and follows changes in the store."""

import asyncio
import ctypes
import logging
import os
import time
from pathlib import Path

from models.errors import GyroscanError, UnknownModel
from models.inspector import Inspector
from models.runners.base import RUNNERS, device_for
from models.storage.model import Model
from service import metrics
from service.engine.batching import Batcher
from service.engine.errors import Unavailable
from service.engine.loaded_model import LoadedInspector, LoadedModel, LoadedSegmenter
from service.engine.sharing.client import SharedRunner
from service.engine.threads import STUCK_SECONDS, Device, in_own_thread
from service.store import Store, Version

WATCH_SECONDS = 0.5
RETRY_SECONDS = 30
SELF_TEST_TRIES = 5


log = logging.getLogger("gyroscan")


def _free_memory() -> None:
    """glibc keeps freed memory for each thread, unless it is asked to give it back."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class Registry:
    def __init__(
        self,
        store: Store,
        references: str,
        device: str,
        max_batch: int | None,
        cores: int,
        sharing: Path | None = None,
    ) -> None:
        """`references` is like GYROSCAN_MODELS. If it is empty, every new name is served too.

        With `sharing`, the models run in a batch server, which the workers find in that folder.
        """
        self._store, self._references = store, references
        self._device_name, self._max_batch, self._sharing = device, max_batch, sharing
        runner = SharedRunner if sharing else RUNNERS[device_for(device).type]
        self._device = Device(runner.lanes, cores)
        self.current: dict[str, LoadedModel] = {}
        self._defaults: dict[type, str] = {}  # For requests that name no model.
        self._replaced: list[LoadedModel] = []
        self._refused: dict[str, tuple[Version | None, float]] = {}
        self._serving = False

    def choose[M: LoadedModel](self, wanted: str | None, kind: type[M]) -> M:
        name, _, version = (wanted or self._defaults.get(kind, "")).partition(":")
        model = self.current.get(name)
        if isinstance(model, kind) and version in ("", model.version.version):
            return model
        loaded = ", ".join(str(m.version) for m in self.current.values() if isinstance(m, kind))
        if not loaded:
            raise UnknownModel(f"no {kind.kind} is loaded")
        if not wanted:
            raise GyroscanError(f"several models are loaded, so ?model= must name one: {loaded}")
        raise UnknownModel(f"{wanted!r} is not a loaded {kind.kind}. Loaded: {loaded}")

    def require_ready(self) -> None:
        if not self._device.ready:
            raise Unavailable("the model is failing or stuck on this worker")

    async def load(self) -> None:
        for reference in self._store.to_serve(self._references):
            await self._install(self._store.find(reference))
        self._note_defaults()
        self._serving = True
        metrics.READY.set(1)

    def _note_defaults(self) -> None:
        """The only model of a kind is its default. It stays so when another name is added, or
        else a new product would stop the lines that are running."""
        for kind in (LoadedInspector, LoadedSegmenter):
            names = [name for name, model in self.current.items() if isinstance(model, kind)]
            if len(names) == 1:
                self._defaults[kind] = names[0]

    async def _install(self, version: Version) -> None:
        if version.is_segmenter:
            model: LoadedModel = await in_own_thread(lambda: LoadedSegmenter(version))
        else:
            model = await self._load_inspector(version)
        if old := self.current.get(version.name):
            self._replaced.append(old)
            metrics.MODEL.labels(version.name, old.version.version).set(0)
        self.current[version.name] = model
        metrics.MODEL.labels(version.name, version.version).set(1)
        metrics.REFUSED.labels(version.name).set(0)
        log.info("Serving %s on %s", version, model.describe().device)
        await asyncio.to_thread(_free_memory)  # Loading needs much more than the model keeps.

    async def _load_inspector(self, version: Version) -> LoadedInspector:
        model = await in_own_thread(version.load)
        inspector = await in_own_thread(lambda: self._inspector(version, model))
        # A CPU keeps its kernels for each thread, so only the serving thread can warm them up.
        # Once frames are arriving, that thread must not be held up.
        run = in_own_thread if self._serving else self._device.run
        if not self._serving or inspector.runner.device.type != "cpu":
            await run(inspector.warm_up)
        start = time.perf_counter()
        await run(inspector.self_test)
        tiles = len(inspector.spec.tiling.plan(*inspector.spec.frame_size).places)
        one_tile = (time.perf_counter() - start) / tiles
        batcher = Batcher(version.name, inspector.runner, self._device, self._max_batch, one_tile)
        return LoadedInspector(version, model, inspector, batcher)

    def _inspector(self, version: Version, model: Model) -> Inspector:
        if not self._sharing:
            return Inspector(model, self._device_name)
        return Inspector(model, SharedRunner(version, model, self._device_name, self._sharing))

    async def follow_store(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            names = await asyncio.to_thread(self._names_to_follow)
            for name in names:
                await self._follow(name)
            self._note_defaults()
            for name in self._refused.keys() - names:  # It never loaded, and has been deleted.
                del self._refused[name]
                metrics.REFUSED.labels(name).set(0)
            in_use = [model for model in self._replaced if model.users]
            if len(in_use) < len(self._replaced):
                self._replaced = in_use
                await asyncio.to_thread(_free_memory)

    def _names_to_follow(self) -> list[str]:
        """A reference that names its version does not change."""
        if self._references.strip(", "):
            return [name for name in self._store.to_serve(self._references) if ":" not in name]
        try:
            return sorted({*self.current, *self._store.names()})
        except OSError:  # The store's volume may be away for a while.
            return list(self.current)

    async def _follow(self, name: str) -> None:
        """Loads the active version, if that is new. Whatever is wrong with it, the line goes on."""
        serving = self.current[name].version if name in self.current else None
        active = None
        try:
            active = await asyncio.to_thread(self._store.find, name)
            if active == serving:
                metrics.REFUSED.labels(name).set(0)
            elif not self._was_just_refused(name, active):
                await self._install(active)
        except Exception as error:
            if not self._was_just_refused(name, active):
                kept = f" and kept {serving}" if serving else ""
                log.error("Refused %s%s: %s", active or name, kept, error)
                self._refused[name] = active, time.monotonic() + RETRY_SECONDS
            metrics.REFUSED.labels(name).set(1)

    def _was_just_refused(self, name: str, version: Version | None) -> bool:
        refused, retry_at = self._refused.get(name, (None, 0.0))
        return version == refused and time.monotonic() < retry_at

    async def watch_health(self) -> None:
        """After a failure, every model must pass its self-test. If not, the worker ends."""
        device, tries = self._device, SELF_TEST_TRIES
        testing: asyncio.Future[None] | None = None
        while tries and device.stuck_for() < STUCK_SECONDS:
            if testing and testing.done():
                device.failed = testing.exception() is not None
                tries, testing = tries - 1 if device.failed else SELF_TEST_TRIES, None
            elif device.failed and not testing:
                testing = asyncio.create_task(self._test_all())
            metrics.READY.set(device.ready)
            await asyncio.sleep(WATCH_SECONDS)
        log.critical("The model does not recover: this worker ends")
        os._exit(1)  # A stuck model thread would block a normal exit.

    async def _test_all(self) -> None:
        for model in list(self.current.values()):
            await self._device.run(model.self_test)
