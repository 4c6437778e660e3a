"""Runs a line: from each trigger, through the cameras and the service, to one result."""

import asyncio
import json
import logging
import signal
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from prometheus_client import start_http_server

from models.errors import GyroscanError, naming
from service.line import links, modbus
from service.line.cameras.base import Camera, Frame
from service.line.collecting import collect
from service.line.config import Config, Plc
from service.line.equipment import Equipment, connecting
from service.line.handshake import Handshake
from service.line.mqtt import Publisher
from service.line.results import LATE, Failed, Fault, Outcome, Trigger
from service.network import require_port
from service.replies import LONGEST_PART_ID

TICK_SECONDS = 0.05
AFTER_RESULT = 0.002  # Reports wait this long, so that the PLC can read the result first.

log = logging.getLogger("gyroscan")


class Station:
    def __init__(self, config: Config, equipment: Equipment, collect_in: Path | None) -> None:
        self._config, self._collect_in = config, collect_in
        self._cameras, self._service = equipment.cameras, equipment.service
        self._publisher = Publisher(config.mqtt) if config.mqtt else None
        self._deadline, self.stopping = config.deadline_ms / 1000, asyncio.Event()
        for fault in Fault:  # So that Prometheus sees the first one as an increase.
            for verdict in ("error",) if fault else ("pass", "fail"):
                links.RESULTS.labels(verdict, fault.name.lower())

    async def run(self) -> None:
        """If any of its tasks fails, the program ends. The PLC then misses its heartbeat."""
        async with asyncio.TaskGroup() as self._tasks:
            watching = None if self._collect_in else self._tasks.create_task(self._service.watch())
            publishing = self._publisher and self._tasks.create_task(self._publisher.run())
            await (self._follow(self._config.plc) if self._config.plc else self._run_freely())
            await asyncio.sleep(10 * AFTER_RESULT)
            if watching:
                watching.cancel()
            if self._publisher and isinstance(publishing, asyncio.Task):
                await self._publisher.finish(publishing)

    def _lost(self) -> Fault:
        if any(camera.link.fault for camera in self._cameras.values()):
            return Fault.CAMERA
        away = self.stopping.is_set() or (self._service.link.fault and not self._collect_in)
        return Fault.SERVICE if away else Fault.NONE

    async def _follow(self, plc: Plc) -> None:
        async def inspect(trigger: Trigger) -> None:
            handshake.finish(trigger, await self._inspect(trigger), time.monotonic())

        def start(trigger: Trigger) -> None:
            self._tasks.create_task(inspect(trigger))

        handshake = Handshake(self._deadline, plc.heartbeat_ms / 1000, start, self._report)
        link = links.Link("plc")
        async with modbus.serving(plc, handshake, self._lost):
            while handshake.outputs(now := time.monotonic()).busy or not self.stopping.is_set():
                if handshake.plc_is_lost(now):
                    link.fails("its heartbeat does not change")
                else:
                    link.works()
                await asyncio.sleep(TICK_SECONDS)
            await asyncio.sleep(2 * TICK_SECONDS)  # The PLC reads the last result.

    async def _run_freely(self) -> None:
        """With no PLC, each frame is a part. While the service is away, none is taken."""
        ((product, views),), (camera,) = self._config.products.items(), self._cameras.values()
        while not (self.stopping.is_set() or camera.ended):
            if self._lost():
                await asyncio.sleep(TICK_SECONDS)
                continue
            frame, now = None, time.monotonic()
            try:
                if not (frame := await camera.frame(lambda source: source.next())):
                    continue
            except Failed as error:
                if not camera.link.fault:  # The camera is there, and this one frame was lost.
                    trigger = Trigger(_name_of(None), product, now, now)
                    self._report(trigger, Outcome.error(error.fault, str(error)))
                continue
            now = time.monotonic()
            trigger = Trigger(_name_of(frame), product, now, now + self._deadline)
            outcome = await self._view(trigger, camera, views[camera.name], frame)
            self._report(trigger, outcome if time.monotonic() < trigger.deadline else LATE)

    async def _inspect(self, trigger: Trigger) -> Outcome:
        if not (views := self._config.products.get(trigger.product)):
            return Outcome.error(Fault.UNKNOWN_PRODUCT, f"there is no [products.{trigger.product}]")
        jobs = (self._view(trigger, self._cameras[name], model) for name, model in views.items())
        return Outcome.of_part(await asyncio.gather(*jobs))

    async def _view(
        self, trigger: Trigger, camera: Camera, model: str, frame: Frame | None = None
    ) -> Outcome:
        try:
            async with asyncio.timeout(trigger.deadline - time.monotonic()):
                if not (frame := frame or await camera.frame(lambda source: source.take(trigger))):
                    return LATE
                if self._collect_in:
                    file = await asyncio.to_thread(
                        collect, frame, self._collect_in, model, camera.name
                    )
                    return Outcome.error(Fault.COLLECTING, f"not inspected, but saved as {file}")
                waited = time.monotonic() - trigger.time
                outcome = await self._service.judge(camera.name, model, frame, str(trigger.part))
                return replace(outcome, camera_seconds=waited)
        except TimeoutError:
            return LATE
        except Failed as error:
            return Outcome.error(error.fault, str(error))
        except (OSError, GyroscanError) as error:
            return Outcome.error(Fault.CAMERA, f"the frame was not saved: {error}")
        finally:
            if frame:
                asyncio.get_running_loop().call_later(2 * AFTER_RESULT, _put_away, frame)

    def _report(self, trigger: Trigger, outcome: Outcome) -> None:
        seconds, fault = time.monotonic() - trigger.time, outcome.fault.name.lower()

        def report() -> None:
            fields = {
                "id": uuid.uuid4().hex,
                "part": str(trigger.part),
                "product": trigger.product,
                "verdict": outcome.verdict,
                "fault": fault,
                "reason": outcome.reason,
                "ms": round(1000 * seconds, 2),
                "camera_ms": round(1000 * outcome.camera_seconds, 2),
            }
            links.RESULTS.labels(outcome.verdict, fault).inc()
            links.SECONDS.observe(seconds)
            log.info("result", extra={"fields": fields})
            if self._publisher:
                when = datetime.now(UTC).isoformat(timespec="milliseconds")
                self._publisher.publish(
                    json.dumps({"time": when, **fields, "views": outcome.views})
                )

        asyncio.get_running_loop().call_later(AFTER_RESULT, report)


def _put_away(frame: Frame) -> None:
    try:
        frame.done()
    except OSError as error:
        log.error("A file was not put away: %s", error)


def _name_of(frame: Frame | None) -> str:
    """A file's name, as a header can hold it. Otherwise, the time."""
    name = Path(frame.name).stem.strip() if frame and frame.name else ""
    name = "".join(c if c.isprintable() else "?" for c in name)[:LONGEST_PART_ID].strip()
    return name or f"{datetime.now():%Y%m%d-%H%M%S-%f}"


async def run(config: Config, collect_in: Path | None) -> None:
    for key, server in (("metrics", config.metrics), ("plc", config.plc)):
        if server:
            with naming(f"{key}.port"):
                require_port(str(server.listen), server.port)
    start_http_server(config.metrics.port, str(config.metrics.listen), links.REGISTRY)
    async with connecting(config, triggered=config.plc is not None) as equipment:
        station = Station(config, equipment, collect_in)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, station.stopping.set)
        await station.run()
