"""The threads that do a worker's work, so that its event loop stays free."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch

SLOW_SECONDS, STUCK_SECONDS = 10, 60
LARGE_FRAME = 2_000_000  # Pixels.


def _use_cores(cores: int) -> None:
    torch.get_num_threads()  # A thread's first call copies the number that any thread last set.
    torch.set_num_threads(cores)


async def in_own_thread[T](job: Callable[[], T], cores: int = 1) -> T:
    """For torch work outside the model's thread. The thread ends with the job.

    A thread that has used torch keeps its OpenMP threads until it ends. While those exist, the
    model's own OpenMP threads sleep between operations, which makes the model 60% slower.
    """
    thread = ThreadPoolExecutor(1, "own", _use_cores, (cores,))
    running = thread.submit(job)
    thread.shutdown(wait=False)
    return await to_the_end(running)


async def to_the_end[T](running: Future[T]) -> T:
    """If cancelled, still waits for a job that has begun: it holds its memory until it ends."""
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        if not running.cancel():
            with suppress(Exception):
                await asyncio.wrap_future(running)
        raise


class Helpers:
    """Threads for decoding, hashing and drawing."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        # Small jobs have threads of their own, so they never wait behind a large frame.
        self._small = ThreadPoolExecutor(threads, "small")
        self._large = ThreadPoolExecutor(threads, "large")

    async def run[T](self, job: Callable[[], T], pixels: int = 0) -> T:
        return await to_the_end((self._large if pixels > LARGE_FRAME else self._small).submit(job))

    async def run_if[T](self, slow: bool, job: Callable[[], T]) -> T:
        """A quick job runs here and now, since waking a thread would take longer."""
        return await self.run(job) if slow else job()


class Device:
    """The threads that run models on one CPU or GPU, and whether they are working."""

    def __init__(self, lanes: int, cores: int) -> None:
        self._threads = ThreadPoolExecutor(lanes, "model", _use_cores, (cores,))
        self.failed = False
        self._starts: list[float] = []

    async def run[T](self, job: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(job))

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        def timed() -> T:
            self._starts.append(start := time.monotonic())
            try:
                return job()
            finally:
                self._starts.remove(start)

        return self._threads.submit(timed)

    def stuck_for(self) -> float:
        now = time.monotonic()
        return now - min(self._starts.copy(), default=now)

    @property
    def ready(self) -> bool:
        return not self.failed and self.stuck_for() < SLOW_SECONDS
