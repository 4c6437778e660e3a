"""The threads that torch runs on."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import torch

T = TypeVar("T")

SLOW_SECONDS = 10


def _use_cores(cores: int) -> None:
    torch.get_num_threads()  # A thread's first call copies the number that any thread last set.
    torch.set_num_threads(cores)


async def in_own_thread(job: Callable[[], T], cores: int = 1) -> T:
    """For torch work outside the model's thread. Each thread that uses torch keeps an OpenMP team
    until it ends, and beside a second team the model's sleeps between operations: 60% slower."""
    thread = ThreadPoolExecutor(1, "own", _use_cores, (cores,))
    running = thread.submit(job)
    thread.shutdown(wait=False)
    return await to_the_end(running)


async def to_the_end(running: Future[T]) -> T:
    """If cancelled, still waits for a job that has begun: it holds its memory until it ends."""
    try:
        return await asyncio.wrap_future(running)
    except asyncio.CancelledError:
        if not running.cancel():
            with suppress(Exception):
                await asyncio.wrap_future(running)
        raise


class Device:
    """The threads that run models on one CPU or GPU, and how they are faring."""

    def __init__(self, lanes: int, cores: int) -> None:
        self._threads = ThreadPoolExecutor(lanes, "model", _use_cores, (cores,))
        self.failed = False
        self._starts: list[float] = []

    async def run(self, job: Callable[[], T]) -> T:
        def timed() -> T:
            self._starts.append(start := time.monotonic())
            try:
                return job()
            finally:
                self._starts.remove(start)

        return await asyncio.get_running_loop().run_in_executor(self._threads, timed)

    def stuck_for(self) -> float:
        now = time.monotonic()
        return now - min(self._starts.copy(), default=now)

    @property
    def ready(self) -> bool:
        return not self.failed and self.stuck_for() < SLOW_SECONDS
