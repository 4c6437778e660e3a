"""Admission: a worker takes a frame only if it has the time and the memory for it."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sized
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from service.engine.errors import Overloaded

MARGIN = 1.25  # Estimates of time are multiplied by this, since they may be too low.


def moving_average(average: float, latest: float) -> float:
    return average + 0.2 * (latest - average)


@dataclass(eq=False)
class Work:
    """What a frame still needs."""

    decoding_seconds: float
    tile_seconds: float
    tiles: Sized


class Backlog:
    """Admits a frame only if it should be done in time, so that a refusal comes at once."""

    def __init__(self) -> None:
        self._admitted: set[Work] = set()

    def _wait(self, work: Work) -> float:
        # Frames take turns, one tile each. So a larger frame delays this one by only as many tiles
        # as this one has, or by one batch.
        turns = max(len(work.tiles), 4)
        return sum(
            other.decoding_seconds + other.tile_seconds * min(len(other.tiles), turns)
            for other in (*self._admitted, work)
        )

    @contextmanager
    def admit(self, work: Work, seconds: float) -> Iterator[None]:
        # An idle worker always tries. Otherwise an estimate that is too high would stay so.
        if self._admitted and (wait := MARGIN * self._wait(work)) > seconds:
            raise Overloaded(
                f"the frame would take about {wait * 1000:.0f} ms behind {len(self._admitted)} "
                f"others, and its deadline is {seconds * 1000:.0f} ms away"
            )
        self._admitted.add(work)
        try:
            yield
        finally:
            self._admitted.remove(work)


class Memory:
    """Lends bytes for decoded pixels. A small frame that fits need not wait for large ones."""

    def __init__(self, budget: int) -> None:
        self._budget, self._lent = budget, 0
        self._returned = asyncio.Event()

    @asynccontextmanager
    async def lend(self, size: int) -> AsyncIterator[None]:
        # One frame larger than the whole budget runs alone.
        while self._lent and self._lent + size > self._budget:
            self._returned.clear()
            await self._returned.wait()
        self._lent += size
        try:
            yield
        finally:
            self._lent -= size
            self._returned.set()
