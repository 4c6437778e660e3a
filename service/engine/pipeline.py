"""From an image's bytes to the network's output: cache, admission, decoding and batching."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

import xxhash

from models.images.photo import Photo
from models.images.raw import Raw
from models.scoring.frames import Frame
from models.scoring.output import NetworkOutput
from service import metrics
from service.engine.admission import Backlog, Memory, Work, moving_average
from service.engine.cache import Cache
from service.engine.loaded_model import LoadedInspector
from service.engine.threads import Helpers

AFTER_REPLY = 0.001  # Bookkeeping waits this many seconds, so that it does not delay the reply.
# With up to so many bytes, hashing and reading a header are faster than waking a thread.
QUICK_HASH, SMALL_JPEG = 16 * 2**20, 512 * 1024
JPEG = b"\xff\xd8"
# The fixed cost of one decoding. Without it, one tiny image would make all images seem slow.
OVERHEAD_PIXELS = 250_000
BYTES_A_PIXEL = {False: 8, True: 16}  # At the peak of decoding, for 8-bit and for 16-bit files.
FEW_PIXELS = 1_500_000  # Decoding this many holds up the event loop for only a few milliseconds.
FEW_PATCHES = 4096  # Judging this many is faster than waking a thread.


def is_large(output: NetworkOutput) -> bool:
    return output.rows * output.columns > FEW_PATCHES


@dataclass
class _SharedPass:
    """Requests that send the same bytes at the same time wait for one task."""

    task: asyncio.Task[tuple[NetworkOutput, bool]]
    requests: int = 0


class Pipeline:
    def __init__(
        self, cache: Cache, memory: Memory, helpers: Helpers, max_pixels: int, cores: int
    ) -> None:
        self._one_core = cores == 1
        self._cache, self._memory, self._helpers = cache, memory, helpers
        self._max_pixels, self._backlog = max_pixels, Backlog()
        self._pixel_seconds = 0.0  # What decoding has cost lately.
        self._running: dict[str, _SharedPass] = {}
        self._not_yet_cached: dict[str, tuple[NetworkOutput, asyncio.Task[None]]] = {}

    async def digest(self, image: bytes) -> str:
        """SHA-256 would take longer than all else that is done to a large raw frame."""
        return await self._helpers.run_if(
            len(image) > QUICK_HASH, partial(xxhash.xxh3_128_hexdigest, image)
        )

    async def output(
        self, model: LoadedInspector, image: bytes, digest: str, raw: Raw | None, deadline: float
    ) -> tuple[NetworkOutput, bool]:
        """The output, and whether it came without a pass of its own through the network."""
        key = f"gyroscan:{model.inspector.fingerprint[:32]}:{digest}{f':{raw}' if raw else ''}"
        shared = self._running.get(key)
        joined = shared is not None and not shared.task.cancelling()
        if shared is None or not joined:
            task = asyncio.create_task(self._cached_or_new(key, model, image, raw, deadline))
            shared = self._running[key] = _SharedPass(task)
        shared.requests += 1
        try:
            output, cached = await asyncio.shield(shared.task)
        finally:
            shared.requests -= 1
            if not shared.requests:
                shared.task.cancel()
                if self._running.get(key) is shared:
                    del self._running[key]
        metrics.CACHE.labels("hit" if cached or joined else "miss").inc()
        return output, cached or joined

    async def _cached_or_new(
        self, key: str, model: LoadedInspector, image: bytes, raw: Raw | None, deadline: float
    ) -> tuple[NetworkOutput, bool]:
        with metrics.STAGES.labels("cache").time():
            if key in self._not_yet_cached:
                return self._not_yet_cached[key][0], True
            if entry := await self._cache.get(key):
                return NetworkOutput.from_bytes(entry), True
        output = await self._compute(model, image, raw, deadline)
        self._not_yet_cached[key] = output, asyncio.create_task(self._keep(key, model, output))
        return output, False

    async def _keep(self, key: str, model: LoadedInspector, output: NetworkOutput) -> None:
        try:
            await asyncio.sleep(AFTER_REPLY)
            await self._cache.put(key, output.to_bytes())
            score = partial(model.inspector.score_of, output)
            model.watch_drift(output, await self._helpers.run_if(is_large(output), score))
        finally:
            self._not_yet_cached.pop(key, None)

    async def _compute(
        self, model: LoadedInspector, image: bytes, raw: Raw | None, deadline: float
    ) -> NetworkOutput:
        # The headers of other formats can be slow to read, even in a small file.
        quick = raw or (len(image) <= SMALL_JPEG and image.startswith(JPEG))
        photo = await self._helpers.run_if(not quick, partial(Photo, image, self._max_pixels, raw))
        plan = model.inspector.spec.tiling.plan(photo.width, photo.height)
        pixels = photo.width * photo.height
        effort = pixels + OVERHEAD_PIXELS
        work = Work(effort * self._pixel_seconds, model.batcher.tile_seconds, plan.places)

        def decode() -> Frame:
            start = time.thread_time()
            with metrics.STAGES.labels("decode").time():
                frame = model.inspector.frame(photo)
            seconds = (time.thread_time() - start) / self._helpers.threads
            self._pixel_seconds = moving_average(self._pixel_seconds, seconds / effort)
            return frame

        with self._backlog.admit(work, deadline - time.monotonic()):
            async with self._memory.lend(pixels * BYTES_A_PIXEL[photo.header.deep]):
                # A thread helps only if there is a core for it, and other frames to work on.
                here = quick and pixels <= FEW_PIXELS and (self._one_core or len(self._running) < 2)
                frame = decode() if here else await self._helpers.run(decode, pixels)
                work.decoding_seconds, work.tiles = 0, frame.unfinished
                return await model.batcher.read(frame, deadline)
