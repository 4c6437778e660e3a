"""Tries each connection of a line once, and saves a frame of each camera."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from models.errors import GyroscanError
from service.line import modbus
from service.line.cameras.base import Camera
from service.line.client import Client
from service.line.collecting import save
from service.line.config import Config, Mqtt, Plc
from service.line.equipment import connecting
from service.line.handshake import Handshake
from service.line.links import Link
from service.line.mqtt import Publisher
from service.line.results import Failed, Fault

WAIT_SECONDS = 10


async def _until(condition: Callable[[], object], otherwise: str) -> None:
    give_up = time.monotonic() + WAIT_SECONDS
    while not condition():
        if time.monotonic() > give_up:
            raise GyroscanError(f"{otherwise} within {WAIT_SECONDS} s")
        await asyncio.sleep(0.02)


async def _require(link: Link) -> None:
    await _until(lambda: link.tried, "it did not answer")
    if link.fault:
        raise GyroscanError(link.fault)


async def _camera(camera: Camera, folder: Path) -> str:
    await _require(camera.link)
    give_up = time.monotonic() + WAIT_SECONDS
    while not (frame := await camera.frame(lambda source: source.sample())):
        if time.monotonic() > give_up:
            raise GyroscanError(f"no frame came within {WAIT_SECONDS} s")
    return f"saved {save(frame, folder / f'check-{camera.name}')}"


async def _service(service: Client, config: Config) -> str:
    watching = asyncio.create_task(service.watch())
    try:
        await _require(service.link)
    finally:
        watching.cancel()
    for number, views in config.products.items():
        for camera, model in views.items():
            if model not in service.models:
                raise GyroscanError(f"products.{number}.{camera}: {model} is not loaded")
    return "it has every model"


async def _plc(plc: Plc) -> str:
    """No part is inspected meanwhile, so the PLC is never told `ready`."""
    handshake = Handshake(0, WAIT_SECONDS, lambda _: None, lambda *_: None)
    async with modbus.serving(plc, handshake, lambda: Fault.SERVICE) as written:
        await _until(lambda: written, f"no PLC wrote to port {plc.port}")
        if plc.heartbeat_ms:
            first = written.get(modbus.HEARTBEAT)
            await _until(
                lambda: written.get(modbus.HEARTBEAT) != first, "its heartbeat did not change"
            )
    return "it writes its registers"


async def _broker(mqtt: Mqtt) -> str:
    await (publisher := Publisher(mqtt)).check()
    await _require(publisher.link)
    return "it accepts the connection"


async def check(config: Config, folder: Path) -> dict[str, tuple[bool, str]]:
    """For each connection, whether it works, and what was found."""

    async def outcome(trial: Awaitable[str]) -> tuple[bool, str]:
        try:
            return True, await trial
        except (GyroscanError, Failed, OSError) as error:
            return False, str(error)

    async with connecting(config, triggered=False) as equipment:
        trials = {one.link.name: _camera(one, folder) for one in equipment.cameras.values()}
        trials["service"] = _service(equipment.service, config)
        if config.plc:
            trials["plc"] = _plc(config.plc)
        if config.mqtt:
            trials["mqtt"] = _broker(config.mqtt)
        return dict(zip(trials, await asyncio.gather(*map(outcome, trials.values())), strict=True))
