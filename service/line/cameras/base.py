"""What every source offers, and the thread that keeps one connected."""

import asyncio
import queue
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from threading import Event, Thread
from typing import ClassVar

from models.images.raw import Raw
from service.line.links import Link
from service.line.results import Failed, Fault, Trigger

RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Frame:
    data: bytes
    raw: Raw | None = None  # None for an image file.
    name: str | None = None  # The file's.
    done: Callable[[], None] = lambda: None  # To be called once the frame has its result.


class Ended(Exception):
    """A video file has no more frames."""


class Source(ABC):
    """Its methods may block. Any exception but `Failed` means that it must connect again."""

    idle_seconds: ClassVar[float]  # Between two calls of `idle`.

    @abstractmethod
    def connected(self) -> AbstractContextManager[None]: ...

    @abstractmethod
    def take(self, trigger: Trigger) -> Frame | None:
        """This trigger's own frame. None if it did not come by the deadline."""

    @abstractmethod
    def next(self) -> Frame | None:
        """For a line with no PLC. None if no frame came for a moment."""

    def sample(self) -> Frame | None:
        """For `--check`. It uses up nothing that the line would inspect."""
        return self.next()

    def idle(self) -> None:  # noqa: B027  A file needs no care.
        """Finds out between parts whether the source is still there."""


type Job = Callable[[Source], Frame | None]


class Camera:
    def __init__(self, name: str, source: Source) -> None:
        self.name, self.link, self._source = name, Link(f"camera {name}"), source
        self._jobs: queue.SimpleQueue[tuple[Job, Future[Frame | None]]] = queue.SimpleQueue()
        self._stopping, self.ended = Event(), False
        self._thread = Thread(target=self._run, name=self.link.name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """A GigE camera that is not let go refuses the next program for some seconds."""
        self._stopping.set()
        self._thread.join(2)

    async def frame(self, job: Job) -> Frame | None:
        if self.link.fault:
            raise self._failure(self.link.fault)
        self._jobs.put((job, reply := Future[Frame | None]()))
        return await asyncio.wrap_future(reply)

    def _run(self) -> None:
        while not (self._stopping.is_set() or self.ended):
            try:
                with self._source.connected():
                    self.link.works()
                    while not self._stopping.is_set():
                        self._step()
            except Exception as error:
                self._lose(error)
                give_up = time.monotonic() + RETRY_SECONDS
                while time.monotonic() < give_up:  # Some jobs were already on their way.
                    self._serve(_refuse, RETRY_SECONDS / 5)

    def _failure(self, cause: object) -> Failed:
        return Failed(Fault.CAMERA, f"{self.name}: {cause}")

    def _lose(self, error: Exception) -> None:
        self.ended = isinstance(error, Ended)
        self.link.fails(str(error))

    def _step(self) -> None:
        if not self._serve(lambda job: job(self._source), self._source.idle_seconds):
            self._source.idle()

    def _serve(self, run: Callable[[Job], Frame | None], seconds: float) -> bool:
        """Runs the next job, if one comes in that time."""
        try:
            job, reply = self._jobs.get(timeout=seconds)
        except queue.Empty:
            return False
        if reply.set_running_or_notify_cancel():
            try:
                reply.set_result(run(job))
            except Failed as error:
                reply.set_exception(self._failure(error))
            except Exception as error:
                self._lose(error)  # Before the reply, whose reader looks at the link.
                reply.set_exception(self._failure(error))
                raise
        return True


def _refuse(job: Job) -> Frame:
    raise Failed(Fault.CAMERA, "it is not connected")
