"""Writes a worker's inspections to the history, on threads of its own.

Records, images and the live picture each have a thread. So a slow image store holds up no record,
and nothing here holds up a request.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from itertools import islice
from threading import Event, Lock, Thread

from service import metrics
from service.engine.engine import Inspected, Order
from service.engine.loaded_model import LoadedInspector
from service.engine.pipeline import AFTER_REPLY
from service.history import entries, live, writing
from service.history.errors import HistoryUnavailable
from service.history.history import History
from service.history.images import file_of
from service.history.writing import Entry, Row
from service.settings import MIB, Settings

WRITE_SECONDS, RETRY_SECONDS, PRUNE_SECONDS, STOP_SECONDS = 0.5, 2, 5, 10
MOST_RECORDS, MOST_IMAGE_BYTES = 50_000, 256 * MIB  # That wait in memory.
BATCH = 500
# The live picture may take these shares of one core: while parts come, and after a pause.
BUSY_CPU_SHARE, PAUSE_CPU_SHARE, PAUSE_SECONDS = 0.007, 0.1, 0.4

log = logging.getLogger("gyroscan")


class _Job:
    """Calls `step` again and again. It returns the seconds to wait, or 0 if work is left."""

    def __init__(self, name: str, step: Callable[[], float]) -> None:
        self._name, self._step, self._stopping = name, step, Event()
        self._thread = Thread(target=self._run, name=f"history-{name}", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        failing = False
        while True:
            last = self._stopping.is_set()
            try:
                pause, failing = self._step(), False
            except Exception as error:
                if not failing:
                    trace = not isinstance(error, HistoryUnavailable)
                    log.error("History (%s): %s", self._name, error, exc_info=trace)
                pause, failing = RETRY_SECONDS, True
            metrics.HISTORY_UP.labels(self._name).set(not failing)
            if last and pause:
                return
            self._stopping.wait(pause)

    def stop(self, seconds: float) -> None:
        """Waits that long for the work that is left."""
        self._stopping.set()
        self._thread.join(seconds)


class Recorder:
    def __init__(self, history: History, settings: Settings) -> None:
        self.history, self._settings = history, settings
        self._entries: deque[Entry] = deque()
        self._images: deque[tuple[Row, bytes]] = deque()
        self._written: list[tuple[Row, int]] = []  # Files that their records do not show yet.
        self._image_bytes, self._counting = 0, Lock()
        self._newest: dict[str, tuple[Row, bytes, dict[str, float]]] = {}
        self._drawn: dict[str, tuple[float, float]] = {}  # When, and in how many seconds.
        self._closing = False
        for what in ("record", "image"):  # So that Prometheus sees the first loss as an increase.
            metrics.HISTORY_LOST.labels(what)

    def start(self) -> None:
        self._writers = _Job("records", self._write_records), _Job("images", self._write_images)
        self._others = _Job("live", self._write_newest), _Job("limits", self._prune)

    async def stop(self) -> None:
        await asyncio.sleep(10 * AFTER_REPLY)  # The last requests' entries are made by then.
        self._closing = True
        for job in self._writers:
            await asyncio.to_thread(job.stop, STOP_SECONDS)
        for job in self._others:
            await asyncio.to_thread(job.stop, 1)
        if self._entries or self._images:
            log.error("History: %d records, %d images lost", len(self._entries), len(self._images))
        self.history.database.close()

    def inspected(self, route: str, order: Order, done: Inspected) -> None:
        def add() -> None:
            self._add(entries.of_verdict(route, order, done, self._settings), order, done.model)

        asyncio.get_running_loop().call_later(AFTER_REPLY, add)

    def failed(
        self, route: str, order: Order, model: LoadedInspector | None, code: str, why: str
    ) -> None:
        def add() -> None:
            name = model.name if model else None
            self._add(entries.of_failure(route, order, name, code, why), order, model)

        asyncio.get_running_loop().call_later(AFTER_REPLY, add)

    def _add(self, entry: Entry, order: Order, model: LoadedInspector | None) -> None:
        if model and entry.row["scored"]:
            self._newest[model.name.name] = entry.row, order.image, model.drift
        if len(self._entries) >= MOST_RECORDS:
            metrics.HISTORY_LOST.labels("record").inc()
            return
        if entry.image and not self._reserve(len(entry.image)):
            metrics.HISTORY_LOST.labels("image").inc()
            entry.image = None
        self._entries.append(entry)

    def _reserve(self, size: int) -> bool:
        """A lone image always fits. A negative size gives the room back."""
        with self._counting:
            if size > 0 and self._image_bytes and self._image_bytes + size > MOST_IMAGE_BYTES:
                return False
            self._image_bytes += size
            return True

    def _write_records(self) -> float:
        """Entries leave the queue only when they are written, so they outlast a short outage."""
        batch = list(islice(self._entries.copy(), BATCH))
        if not batch:
            with self.history.database.reading():
                return WRITE_SECONDS
        try:
            with self.history.database.writing() as connection:
                records = writing.add(connection, batch)
        except HistoryUnavailable:
            raise
        except Exception:
            metrics.HISTORY_LOST.labels("record").inc(len(batch))
            self._forget(batch)
            raise
        queued = set()
        for entry, record in zip(batch, records, strict=True):
            if entry.image and record["image_bytes"] == 0 and record["id"] not in queued:
                queued.add(record["id"])
                self._images.append((record, entry.image))
                entry.image = None
        self._forget(batch)
        return 0 if len(batch) == BATCH or self._closing else WRITE_SECONDS

    def _forget(self, batch: list[Entry]) -> None:
        for entry in batch:
            self._entries.popleft()
            self._reserve(-len(entry.image or b""))

    def _write_images(self) -> float:
        give_up = time.monotonic() + WRITE_SECONDS
        try:
            while self._images and time.monotonic() < give_up:
                row, image = self._images[0]
                self.history.images.write(file_of(row), image)
                self._images.popleft()
                self._written.append((row, len(image)))
                self._reserve(-len(image))
        finally:
            if self._written:
                self.history.note_images(self._written)
                self._written = []
        return 0 if self._images else WRITE_SECONDS

    def _write_newest(self) -> float:
        """Decoding a frame again takes time. So it is done rarely, unless the line has a pause."""
        for model, (row, _, _) in list(self._newest.items()):
            pausing = (datetime.now(UTC) - row["time"]).total_seconds() > PAUSE_SECONDS
            share = PAUSE_CPU_SHARE if pausing or self._closing else BUSY_CPU_SHARE
            drawn, cost = self._drawn.get(model, (0, 0))
            if time.monotonic() > drawn + cost / share:
                start = time.thread_time()
                newest = live.of(*self._newest.pop(model), self._settings.max_pixels)
                live.store(self.history.database, model, newest)
                self._drawn[model] = time.monotonic(), time.thread_time() - start
        return PAUSE_SECONDS / 2

    def _prune(self) -> float:
        oldest = datetime.now(UTC) - timedelta(self._settings.history_days)
        more = self.history.prune(self._settings.history_mib * MIB, oldest)
        return 0.05 if more else PRUNE_SECONDS  # Other writers get their turn between steps.
