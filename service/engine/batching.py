"""Adaptive batching: a queue of frames in front of one model's runner.

A batch never waits to fill. It takes the tiles that are waiting when the device becomes free. So a
lone frame starts at once, and batches grow by themselves when frames arrive faster.
"""

import asyncio
import logging
import time
from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from threading import Lock

from models.runners.base import Runner
from models.scoring.frames import Frame, TileJob, run_batch
from models.scoring.output import NetworkOutput
from service import metrics
from service.engine.admission import MARGIN, moving_average
from service.engine.errors import Unavailable
from service.engine.threads import Device

_QUEUE_SECONDS, _MODEL_SECONDS = map(metrics.STAGES.labels, ("queue", "model"))

log = logging.getLogger("gyroscan")


@dataclass(eq=False)
class _Waiting:
    frame: Frame
    deadline: float  # As of time.monotonic().
    since: float = field(default_factory=time.monotonic)
    result: Future[NetworkOutput] = field(default_factory=Future)


_Batch = list[tuple[_Waiting, TileJob]]


class BatchTimes:
    """How long batches have taken lately."""

    def __init__(self, one_tile: float) -> None:
        self.per_tile = one_tile
        self._by_size = {1: one_tile}

    def note(self, size: int, seconds: float) -> None:
        self.per_tile = moving_average(self.per_tile, seconds / size)
        self._by_size[size] = moving_average(self._by_size.get(size, seconds), seconds)

    def estimate(self, size: int) -> float:
        """A size that has not run yet is scaled up from a smaller one, which is cautious."""
        known = next(known for known in range(size, 0, -1) if known in self._by_size)
        return self._by_size[known] * size / known


class Batcher:
    def __init__(
        self, name: str, runner: Runner, device: Device, max_batch: int | None, one_tile: float
    ) -> None:
        """`one_tile` is a first guess of the seconds that a batch of one tile takes."""
        self._runner, self.device = runner, device
        self._largest = runner.largest_batch(max_batch)
        self.times = BatchTimes(one_tile)
        self._sizes, self._depth = metrics.BATCH.labels(name), metrics.QUEUE.labels(name)
        self._lock = Lock()  # Guards the next two.
        self.queue: deque[_Waiting] = deque()
        self._busy_lanes = 0

    @property
    def tile_seconds(self) -> float:
        """The share of the device's time that one more tile costs."""
        return self.times.per_tile / self._runner.lanes

    async def read(self, frame: Frame, deadline: float) -> NetworkOutput:
        waiting = _Waiting(frame, deadline)
        self._depth.inc(len(frame))
        with self._lock:
            self.queue.append(waiting)
        self._start_a_lane()
        try:
            return await asyncio.wrap_future(waiting.result)
        finally:
            with self._lock:
                if frame.untaken:  # It was cancelled or has failed, so drop the rest.
                    self.queue.remove(waiting)
                    self._depth.dec(len(frame.untaken))

    def _start_a_lane(self) -> None:
        with self._lock:
            if not self.queue or self._busy_lanes == self._runner.lanes:
                return
            self._busy_lanes += 1
        self.device.submit(self._run_one_batch)

    def _run_one_batch(self) -> None:
        """Only one, so that the other models on this device get their turn."""
        try:
            with self._lock:
                batch = self._take()
            self._start_a_lane()
            if batch:
                self._run(batch)
        finally:
            with self._lock:
                self._busy_lanes -= 1
            self._start_a_lane()

    def _take(self) -> _Batch:
        """Frames give one tile each in turn, so a large frame does not hold up a small one."""
        batch: _Batch = []
        size, now = self._size_in_time(), time.monotonic()
        while self.queue and len(batch) < size:
            waiting = self.queue.popleft()
            batch += [(waiting, tile) for tile in waiting.frame.take(1)]
            _QUEUE_SECONDS.observe(now - waiting.since)
            if waiting.frame.untaken:
                waiting.since = now
                self.queue.append(waiting)
        self._depth.dec(len(batch))
        return batch

    def _size_in_time(self) -> int:
        """The largest batch that ends before the deadline of each frame in it."""
        now, alone = time.monotonic(), self.times.estimate(1)
        seconds_left = (waiting.deadline - now for waiting in islice(self.queue, self._largest))
        # A frame that would be late even alone must not slow the others.
        seconds = min((left for left in seconds_left if left > alone), default=float("inf"))
        size = self._largest
        while size > 1 and MARGIN * self.times.estimate(size) > seconds:
            size -= 1
        return size

    def _run(self, batch: _Batch) -> None:
        """A batch may fail for lack of memory, or through one tile. Then each tile runs alone."""
        start = time.monotonic()
        try:
            run_batch([tile for _, tile in batch], self._runner)
        except Exception:
            log.exception("A batch of %d failed", len(batch))
            if len(batch) == 1:
                self._fail(batch[0][0], "the model failed on this frame")
            else:
                for entry in batch:
                    self._run([entry])
            return
        seconds = time.monotonic() - start
        self.times.note(len(batch), seconds)
        if not self._runner.shared:
            self._sizes.observe(len(batch))
        _MODEL_SECONDS.observe(seconds)
        for waiting in dict.fromkeys(waiting for waiting, _ in batch):
            if not waiting.frame.unfinished:
                self._finish(waiting)

    def _finish(self, waiting: _Waiting) -> None:
        try:
            output = waiting.frame.output(self._runner)
        except Exception as error:
            log.exception("A frame failed")
            finite = not isinstance(error, FloatingPointError)
            self._fail(waiting, "the model failed on this frame" if finite else str(error))
            return
        with suppress(InvalidStateError):  # It was cancelled meanwhile.
            waiting.result.set_result(output)

    def _fail(self, waiting: _Waiting, cause: str) -> None:
        self.device.failed = True
        with suppress(InvalidStateError):
            waiting.result.set_exception(Unavailable(f"{cause}; the frame was not inspected"))
