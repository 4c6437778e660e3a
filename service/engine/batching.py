"""BentoML's adaptive batcher in front of a runner. The only file that knows that private API."""

import asyncio
import logging
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from bentoml._internal.marshal.dispatcher import CorkDispatcher, NonBlockSema, Optimizer

from models.images.tiling import Tile
from models.runners.base import Runner, TileOutput
from service import metrics
from service.engine.threads import Device
from service.errors import Unavailable

NEVER_MS = 10**12  # Deadlines are kept for whole frames, before tiles reach the dispatcher.

log = logging.getLogger("gyroscan")


class _NoWaiting(Optimizer):
    """Learning to wait for fuller batches would delay the lone request that follows a burst.
    Batches still fill, with whatever arrives while the last one runs."""

    def trigger_refresh(self) -> None:
        pass


class _Dispatcher(CorkDispatcher[Any, Any]):
    async def train_optimizer(self, *_: Any) -> None:
        """Would hold the first requests back, to measure what `_NoWaiting` does not use."""


@dataclass
class _Job:
    tile: Tile
    queued: float = field(default_factory=time.perf_counter)
    wanted: bool = True


class Batcher:
    def __init__(self, name: str, runner: Runner, device: Device, max_batch: int | None) -> None:
        self._runner, self.device = runner, device
        self.size = min(max_batch or runner.max_batch, runner.max_batch)
        self.tile_seconds = 0.0  # Lately, of the device's time.
        self._sizes, self._depth = metrics.BATCH.labels(name), metrics.QUEUE.labels(name)
        self._dispatcher = _Dispatcher(
            NEVER_MS,
            self.size,
            shared_sema=NonBlockSema(runner.lanes),
            fallback=lambda: None,
            get_batch_size=lambda job: 1,
        )
        self._dispatcher.optimizer = _NoWaiting(NEVER_MS / 1000)
        # A cycle of references would keep a replaced model in memory.
        self._dispatcher.callback = partial(Batcher._dispatch, weakref.proxy(self))
        self._controller = asyncio.create_task(self._dispatcher.controller())

    async def submit(self, tile: Tile) -> TileOutput:
        job = _Job(tile)
        self._depth.inc()
        try:
            output = await self._dispatcher.inbound_call(job)
        finally:
            job.wanted = False  # The dispatcher would still compute a cancelled job.
        if not isinstance(output, TileOutput):
            raise Unavailable("the model failed on this frame; it was not inspected")
        return output

    def close(self) -> None:
        self._controller.cancel()
        self._depth.dec(len(self._dispatcher._queue))
        self._dispatcher._queue.clear()

    async def _dispatch(self, jobs: Sequence[_Job]) -> list[TileOutput | None]:
        self._depth.dec(len(jobs))
        return await self.device.run(lambda: self._run(jobs))

    def _run(self, jobs: Sequence[_Job]) -> list[TileOutput | None]:
        wanted, start = [job for job in jobs if job.wanted], time.perf_counter()
        if not wanted:
            return [None] * len(jobs)
        outputs = self._isolating([job.tile for job in wanted])
        seconds = time.perf_counter() - start
        share = seconds / len(wanted) / self._runner.lanes
        self.tile_seconds += 0.2 * (share - self.tile_seconds)
        self._sizes.observe(len(wanted))
        metrics.STAGES.labels("model").observe(seconds)
        for job in wanted:
            metrics.STAGES.labels("queue").observe(start - job.queued)
        by_job = dict(zip(map(id, wanted), outputs, strict=True))
        return [by_job.get(id(job)) for job in jobs]

    def _isolating(self, tiles: list[Tile]) -> Sequence[TileOutput | None]:
        """A batch that fails, for want of memory or through one tile, is run again tile by tile."""
        try:
            return self._runner.run(tiles)
        except Exception:
            log.exception("A batch of %d failed", len(tiles))
        if len(tiles) == 1:
            self.device.failed = True
            return [None]
        return [self._isolating([tile])[0] for tile in tiles]
