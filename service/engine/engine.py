"""One process of the service: its parts, and the life of one inspection request."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from models.inspector import FROZEN, Inspection
from service import metrics
from service.engine.loaded_model import LoadedInspector
from service.engine.pipeline import AFTER_REPLY, Pipeline
from service.engine.registry import Registry, S
from service.engine.repeats import Repeats
from service.errors import DeadlinePassed
from service.http.uploads import Uploads
from service.settings import Settings

STOP_SECONDS = 5

log = logging.getLogger("gyroscan")


@dataclass(frozen=True)
class Inspected:
    inspection: Inspection
    station: LoadedInspector
    cached: bool
    image: bytes
    part_id: str | None


class Worker:
    def __init__(self, settings: Settings, stations: Registry, cores: int) -> None:
        self.settings, self.stations = settings, stations
        self.pipeline = Pipeline(settings, cores)
        self._uploads = Uploads(settings)

    async def start(self) -> None:
        await self.stations.load()
        chores = self.stations.follow_store, self.stations.watch_health, self.pipeline.cache.watch
        self._chores = [asyncio.create_task(chore()) for chore in chores]

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores, timeout=STOP_SECONDS)

    @asynccontextmanager
    async def receive(
        self, request: Request, model: str | None, kind: type[S]
    ) -> AsyncIterator[tuple[S, bytes]]:
        """Work in the caller's block stops once the deadline passes or the client leaves."""
        self.stations.choose(model, kind)  # Before the upload, to refuse early.
        async with self._uploads.image(request) as image:
            with self.stations.choose(model, kind).in_use() as station:
                async with _while_wanted(request, self.settings.deadline_ms):
                    yield station, image

    @asynccontextmanager
    async def inspect(self, request: Request, model: str | None) -> AsyncIterator[Inspected]:
        part_id = request.scope["part_id"]
        async with self.receive(request, model, LoadedInspector) as (station, image):
            start = time.monotonic()
            deadline = start + self.settings.deadline_ms / 1000
            inspection, cached = await self.pipeline.inspect(station, image, deadline, part_id)
            result = Inspected(inspection, station, cached, image, part_id)
            entry = result, request.scope["path"], self.pipeline.repeats, time.monotonic() - start
            asyncio.get_running_loop().call_later(AFTER_REPLY, _record, *entry)
            request.scope["logged"] = True
            yield result


@asynccontextmanager
async def _while_wanted(request: Request, allowed_ms: int) -> AsyncIterator[None]:
    async def cut_short_on_disconnect() -> None:
        await request.receive()  # After the body, only a disconnect can come.
        if not timeout.expired():
            timeout.reschedule(0)

    watcher = asyncio.create_task(cut_short_on_disconnect())
    try:
        async with asyncio.timeout(allowed_ms / 1000) as timeout:
            yield
    except TimeoutError:
        if watcher.done():
            raise ClientDisconnect from None
        raise DeadlinePassed(
            f"the frame was not inspected within GYROSCAN_DEADLINE_MS, {allowed_ms} ms"
        ) from None
    finally:
        watcher.cancel()


def _record(result: Inspected, route: str, repeats: Repeats, seconds: float) -> None:
    inspection, model = result.inspection, result.station.name
    metrics.VERDICTS.labels(model.name, route, inspection.verdict).inc()
    if route == "/score":
        metrics.SCORES.labels(model.name).observe(inspection.score)
        watched = not (result.part_id or result.station.inspector.spec.rules.allow_repeats)
        if inspection.reason == FROZEN or (
            watched and repeats.seen_before(model.name, inspection.output)
        ):
            metrics.REPEATS.labels(model.name).inc()
    fields = {
        "route": route,
        "part_id": result.part_id,
        "verdict": inspection.verdict,
        "reason": inspection.reason,
        "score": round(inspection.score, 4),
        "threshold": round(inspection.threshold, 4),
        "model": model.name,
        "version": model.version,
        "cached": result.cached,
        "ms": round(seconds * 1000, 2),
    }
    log.info("inspection", extra={"fields": fields})
