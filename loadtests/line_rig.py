"""What stands around `gyroscan line`, on loopback: a PLC, a camera and a broker."""

import json
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import paho.mqtt.client as paho
import tomli_w

from loadtests.rig import Process, program
from service.launch import free_port


class FakeCamera(Process):
    def __init__(self, folder: Path) -> None:
        self._scene = folder / "scene"
        self.show(b"")
        super().__init__(
            [sys.executable, "-m", "loadtests.fake_camera", self._scene], folder / "camera.log"
        )

    def show(self, pixels: bytes) -> None:
        self._scene.with_suffix(".new").write_bytes(pixels)
        self._scene.with_suffix(".new").replace(self._scene)

    @staticmethod
    def settings(side: int, pixel_format: str) -> dict[str, Any]:
        features = {"Width": side, "Height": side, "PixelFormat": pixel_format}
        return {"source": "genicam", "address": "127.0.0.1", "features": features}


def mosquitto(folder: Path) -> Process:
    port = free_port()
    (folder / "mosquitto.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    return Process(
        [program("mosquitto"), "-c", folder / "mosquitto.conf"], folder / "broker.log", port
    )


@contextmanager
def subscribed(port: int) -> Iterator[dict[str, list[str]]]:
    """Yields the messages of each topic, which grow as they come."""
    messages: dict[str, list[str]] = {"gyroscan/result": [], "gyroscan/status": []}
    client = paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe("gyroscan/#", 1)
    client.on_message = lambda _, __, one: messages[one.topic].append(one.payload.decode())
    client.reconnect_delay_set(0.01, 0.01)
    client.connect("127.0.0.1", port)
    client.loop_start()
    try:
        yield messages
    finally:
        client.disconnect()
        client.loop_stop()


class Line(Process):
    """`gyroscan line` with these settings, and free ports."""

    def __init__(self, folder: Path, settings: dict[str, Any], *options: Any) -> None:
        self.metrics_port, self.file = free_port(), folder / "line.toml"
        settings = settings | {"metrics": {"port": self.metrics_port}}
        if "plc" in settings:
            settings["plc"] = settings["plc"] | {"listen": "127.0.0.1", "port": free_port()}
        self.file.write_text(tomli_w.dumps(settings))
        command = [sys.executable, "-m", "service.cli", "line", self.file, *options]
        super().__init__(command, folder / "line.log", settings.get("plc", {}).get("port"))

    def results(self) -> list[dict[str, Any]]:
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if '"message": "result"' in line]


class Signals(NamedTuple):
    ready: int
    busy: int
    result_ready: int
    passed: int
    failed: int
    error: int
    fault: int
    part_high: int
    part_low: int
    heartbeat: int


class Plc:
    """The PLC program of the docs. It speaks Modbus by itself, and not through our library."""

    def __init__(self, port: int) -> None:
        self._socket, self._beat = socket.create_connection(("127.0.0.1", port), 30), 0

    def close(self) -> None:
        self._socket.close()

    def _call(self, request: bytes) -> bytes:
        self._socket.sendall(struct.pack(">HHHB", 0, 0, len(request) + 1, 1) + request)
        if not (length := int.from_bytes(self._socket.recv(7, socket.MSG_WAITALL)[4:6])):
            raise ConnectionError("the line has closed the connection")
        reply = self._socket.recv(length - 1, socket.MSG_WAITALL)
        assert reply[0] == request[0], reply
        return reply

    def scan(
        self, trigger: int = 0, acknowledge: int = 0, product: int = 0, part: int = 0
    ) -> Signals:
        """Writes all inputs and reads all outputs, as one cycle of a PLC does."""
        self._beat = (self._beat + 1) % 2**16
        inputs = struct.pack(">3HIH", trigger, acknowledge, product, part, self._beat)
        reply = self._call(struct.pack(">B4HB", 23, 100, 10, 0, 6, len(inputs)) + inputs)
        return Signals(*struct.unpack(">10H", reply[2:]))

    def wait_until_ready(self) -> None:
        give_up = time.monotonic() + 60
        while not (signals := self.scan()).ready:
            assert time.monotonic() < give_up, signals
            time.sleep(0.02)

    def inspect(self, part: int, product: int = 1, scan_seconds: float = 0.002) -> Signals:
        """Returns the signals of the result, and notes how long it took."""
        start = time.perf_counter()
        while not (signals := self.scan(1, 0, product, part)).result_ready:
            time.sleep(scan_seconds)
        self.seconds = time.perf_counter() - start
        assert (signals.part_high, signals.part_low) == divmod(part, 2**16)
        assert signals.passed + signals.failed + signals.error == 1
        assert not self.scan(acknowledge=1).result_ready
        self.scan()
        return signals
