"""The handshake as Modbus TCP registers. The PLC is the client."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import astuple
from typing import Any

from pymodbus.constants import ExcCodes
from pymodbus.server import ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice

from service.line.config import Plc
from service.line.handshake import Handshake, Inputs
from service.line.results import Fault
from service.network import require_port

TRIGGER, ACKNOWLEDGE, PRODUCT, PART_HIGH, PART_LOW, HEARTBEAT = range(6)
OUTPUTS, OUTPUT_COUNT = 100, 10
BEATS_A_SECOND = 10
# Coils and the writes that first read are refused: they could change a signal by accident.
FUNCTIONS = {3, 4, 6, 16, 23}


@asynccontextmanager
async def serving(
    plc: Plc, handshake: Handshake, equipment: Callable[[], Fault]
) -> AsyncIterator[dict[int, int]]:
    """Yields the registers that the PLC has written, by their address."""
    written: dict[int, int] = {}

    async def access(
        function: int, _: int, address: int, count: int, registers: list[int], values: Any
    ) -> ExcCodes | None:
        if function not in FUNCTIONS:
            return ExcCodes.ILLEGAL_FUNCTION
        now = time.monotonic()
        if values:
            written.update(enumerate(values, address))
            handshake.write(_inputs(written), now)
        else:
            *signals, part = map(int, astuple(handshake.outputs(now, equipment())))
            beat = int(now * BEATS_A_SECOND) % 2**16
            registers[OUTPUTS : OUTPUTS + OUTPUT_COUNT] = *signals, *divmod(part, 2**16), beat
        return None

    blocks = [
        SimData(0, HEARTBEAT + 1, datatype=DataType.REGISTERS),
        SimData(OUTPUTS, OUTPUT_COUNT, datatype=DataType.REGISTERS, readonly=True),
    ]
    require_port(str(plc.listen), plc.port)
    logging.getLogger("pymodbus").setLevel(logging.CRITICAL)
    server = ModbusTcpServer(
        SimDevice(0, blocks, action=access), address=(str(plc.listen), plc.port)
    )
    await server.serve_forever(background=True)
    try:
        yield written
    finally:
        await server.shutdown()


def _inputs(written: dict[int, int]) -> Inputs:
    return Inputs(
        trigger=bool(written[TRIGGER]) if TRIGGER in written else None,
        acknowledge=bool(written.get(ACKNOWLEDGE)),
        product=written.get(PRODUCT, 0),
        part=written.get(PART_HIGH, 0) << 16 | written.get(PART_LOW, 0),
        heartbeat=written.get(HEARTBEAT),
    )
