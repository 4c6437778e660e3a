"""A frame's way through a worker: hash, cache, admission, decoding, batches, verdict."""

import asyncio
import hashlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from models.images.photo import Photo
from models.images.tiling import Tile
from models.inspector import Inspection
from models.pathology.segmenter import Segmenter
from models.scoring.frames import Frame, NetworkOutput
from models.scoring.pictures import label_png
from service import metrics
from service.engine.admission import Backlog, Memory, Work
from service.engine.cache import cache_for
from service.engine.loaded_model import LoadedInspector
from service.engine.repeats import Repeats
from service.engine.threads import in_own_thread, to_the_end
from service.errors import Unavailable
from service.settings import MIB, Settings

T = TypeVar("T")

AFTER_REPLY = 0.001  # Seconds that bookkeeping waits, to be out of the way of the reply.
SMALL_BODY = 512 * 1024  # Hashed sooner than a thread would wake.
JPEG = b"\xff\xd8"
SMALL_FRAME = 2_000_000
OVERHEAD_PIXELS = 250_000  # A decode's fixed cost, or one tiny image would make all seem slow.
SMALL_MAP = 4096
SEGMENT_BYTES = 40
BYTES_A_PIXEL = {False: 8, True: 16}  # At the peak of decoding, by `Header.deep`.


@dataclass
class _Flight:
    """One pass over a frame, shared by every request that sends the same bytes meanwhile."""

    task: "asyncio.Task[tuple[NetworkOutput, bool]]"
    waiting: int = 0


class Pipeline:
    def __init__(self, settings: Settings, cores: int) -> None:
        self._cores, threads = cores, max(2, cores)
        self.cache, self._max_pixels = cache_for(settings), settings.max_pixels
        self.repeats = Repeats(self.cache)
        self._backlog, self._memory = Backlog(), Memory(settings.memory_mib * MIB // 2)
        # Small jobs have threads of their own, so that they never queue behind a large decode.
        self._light = ThreadPoolExecutor(threads, "light")
        self._heavy = ThreadPoolExecutor(threads, "heavy")
        self._threads, self._pixel_seconds = threads, 0.0
        self._segmenting = asyncio.Lock()
        self._flights: dict[str, _Flight] = {}
        self._unwritten: dict[str, tuple[NetworkOutput, asyncio.Task[None]]] = {}

    async def inspect(
        self, station: LoadedInspector, body: bytes, deadline: float, part_id: str | None = None
    ) -> tuple[Inspection, bool]:
        """The result, and whether it cost no pass of its own."""
        digest = await self._maybe_aside(len(body) > SMALL_BODY, lambda: hashlib.sha256(body))
        key = f"gyroscan:{station.inspector.fingerprint[:32]}:{digest.hexdigest()}"
        output, cached = await self._shared(key, station, body, deadline)
        metrics.CACHE.labels("hit" if cached else "miss").inc()
        repeated = False
        if part_id and not station.inspector.spec.rules.allow_repeats:
            repeated = await self.repeats.belongs_to_another(station.name.name, output, part_id)

        def judge() -> Inspection:
            inspection = station.inspector.judge(output, repeated)
            inspection.mask.regions  # noqa: B018  Found here, off the event loop if need be.
            return inspection

        return await self._maybe_aside(output.arrays["sp_vae"].size > SMALL_MAP, judge), cached

    async def draw(self, output: NetworkOutput, picture: Callable[[], T]) -> T:
        """Runs a job that makes a picture of the frame's size."""
        pixels = output.width * output.height
        async with self._memory.lend(pixels * BYTES_A_PIXEL[True]):
            return await self._aside(picture, heavy=pixels > SMALL_FRAME)

    async def segment(self, segmenter: Segmenter, body: bytes) -> bytes:
        """One at a time, since each takes every core."""
        photo = await self._aside(lambda: Photo(body, self._max_pixels))
        async with self._segmenting, self._memory.lend(photo.width * photo.height * SEGMENT_BYTES):
            return await in_own_thread(lambda: label_png(segmenter.segment(photo)), self._cores)

    async def _shared(
        self, key: str, station: LoadedInspector, body: bytes, deadline: float
    ) -> tuple[NetworkOutput, bool]:
        flight = self._flights.get(key)
        joined = flight is not None and not flight.task.cancelling()
        if flight is None or not joined:
            task = asyncio.create_task(self._fetch(key, station, body, deadline))
            flight = self._flights[key] = _Flight(task)
        flight.waiting += 1
        try:
            output, cached = await asyncio.shield(flight.task)
            return output, cached or joined
        finally:
            flight.waiting -= 1
            if not flight.waiting:
                flight.task.cancel()
                if self._flights.get(key) is flight:
                    del self._flights[key]

    async def _fetch(
        self, key: str, station: LoadedInspector, body: bytes, deadline: float
    ) -> tuple[NetworkOutput, bool]:
        with metrics.STAGES.labels("cache").time():
            if key in self._unwritten:
                return self._unwritten[key][0], True
            if entry := await self.cache.get(key):
                return NetworkOutput.from_bytes(entry), True
        try:
            output = await self._read(station, body, deadline)
        except FloatingPointError as error:
            station.batcher.device.failed = True
            raise Unavailable(f"{error}; the frame was not inspected") from None
        self._unwritten[key] = (
            output,
            asyncio.create_task(self._after_reply(key, station, output)),
        )
        return output, False

    async def _after_reply(self, key: str, station: LoadedInspector, output: NetworkOutput) -> None:
        """Until the cache has the output, it is answered from `_unwritten`."""
        try:
            await asyncio.sleep(AFTER_REPLY)
            await self.cache.put(key, output.to_bytes())
            station.watch(output)
        finally:
            self._unwritten.pop(key, None)

    async def _read(self, station: LoadedInspector, body: bytes, deadline: float) -> NetworkOutput:
        inspector, batcher = station.inspector, station.batcher
        # Other formats' headers can be slow to read, however small the file.
        quick = len(body) <= SMALL_BODY and body.startswith(JPEG)
        photo = await self._maybe_aside(not quick, lambda: Photo(body, self._max_pixels))
        pixels, plan = (
            photo.width * photo.height,
            inspector.spec.tiling.plan(photo.width, photo.height),
        )
        effort = pixels + OVERHEAD_PIXELS
        work = Work(effort * self._pixel_seconds, batcher.tile_seconds, len(plan.places))

        def decode() -> tuple[Frame, Tile]:
            start = time.thread_time()
            with metrics.STAGES.labels("decode").time():
                frame = inspector.frame(photo)
                first = frame.tile(0)
            share = (time.thread_time() - start) / effort / self._threads
            self._pixel_seconds += 0.2 * (share - self._pixel_seconds)
            return frame, first

        async def feed() -> None:
            for index in indices:
                tile = await self._aside(partial(frame.tile, index)) if index else first
                frame.add(index, await batcher.submit(tile))
                work.tiles -= 1

        with self._backlog.admit(work, deadline - time.monotonic()):
            async with self._memory.lend(pixels * BYTES_A_PIXEL[photo.header.deep]):
                frame, first = await self._aside(decode, heavy=pixels > SMALL_FRAME)
                work.decoding, indices = 0, iter(range(len(frame)))
                if len(frame) == 1:
                    await feed()
                    return frame.output(inspector.runner)
                # Only a batch's worth of its tiles is queued at a time, so other frames get in.
                try:
                    async with asyncio.TaskGroup() as feeders:
                        for _ in range(batcher.size * inspector.runner.lanes + 1):
                            feeders.create_task(feed())
                except ExceptionGroup as faults:
                    raise faults.exceptions[0] from None
                return await batcher.device.run(partial(frame.output, inspector.runner))

    async def _maybe_aside(self, large: bool, job: Callable[[], T]) -> T:
        return await self._aside(job) if large else job()

    async def _aside(self, job: Callable[[], T], heavy: bool = False) -> T:
        return await to_the_end((self._heavy if heavy else self._light).submit(job))
