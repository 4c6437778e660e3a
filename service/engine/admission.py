"""What a worker can take on: time before a deadline, and memory."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from service.errors import Overloaded

MARGIN = 1.25  # For the error of the estimate.


@dataclass(eq=False)
class Work:
    """Seconds that a frame still needs."""

    decoding: float
    tile: float
    tiles: int


class Backlog:
    """Admits a frame only if it should be done in time, so that a refusal is prompt."""

    def __init__(self) -> None:
        self._admitted: set[Work] = set()

    def _wait(self, work: Work) -> float:
        # Frames take turns tile by tile, so none holds this one up for more turns than it has.
        return sum(
            other.decoding + other.tile * min(other.tiles, max(work.tiles, 4))
            for other in (*self._admitted, work)
        )

    @contextmanager
    def admit(self, work: Work, seconds: float) -> Iterator[None]:
        # An idle worker always tries: only work corrects an estimate that is too high.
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
    """Lends bytes for decoded pixels. A small frame that fits passes large ones that wait."""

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
