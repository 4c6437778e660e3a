"""A worker's runner, when the model itself runs in a batch server."""

import fcntl
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import torch

from models.errors import BadModel
from models.images.tiling import Tile
from models.runners.base import RUNNERS, Arrays, Runner, TileOutput
from models.storage.model import Model
from service.engine.sharing.channel import Channel
from service.placement import child_environment
from service.store import Version

SOCKET_BYTES = 4 * 2**20  # So that sending a tile need not wait for the server.


class SharedRunner(Runner):
    lanes = 2  # One is sent while the other is in a batch.
    shared = True

    def __init__(self, version: Version, model: Model, device: str, folder: Path) -> None:
        """`folder` is common to the workers of one service."""
        with torch.device("meta"):  # A frame needs only the names of its maps.
            self.detector = model.spec.network.build()
        self.device = torch.device(device)
        self.max_batch = RUNNERS[self.device.type].max_batch
        self._version, self._address = version, folder / f"{device.replace(':', '-')}.socket"
        self._idle: deque[Channel] = deque()
        weakref.finalize(self, _close, self._idle)  # The server can then free the model.
        self._idle.append(self._open())

    def warm_up(self, tile: Tile) -> None:
        """The server has done this when it loaded the model."""

    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        return self._call("run", list(tiles))

    def summarise(self, sums: Arrays) -> Arrays:
        return self._call("summarise", sums)

    def _call(self, method: str, argument: Any) -> Any:
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._open()
        try:
            channel.send((method, argument))
            result = channel.receive()
        except OSError:  # The server has ended. The next call starts another.
            channel.close()
            _close(self._idle)
            raise
        self._idle.append(channel)
        if isinstance(result, Exception):
            raise result
        return result

    def _open(self) -> Channel:
        channel = Channel(_connect(self._address, str(self.device)))
        try:
            channel.send(self._version)
            if fault := channel.receive():
                raise BadModel(fault)
        except BaseException:
            channel.close()
            raise
        return channel


def _close(channels: deque[Channel]) -> None:
    with suppress(IndexError):
        while True:
            channels.pop().close()


def _connect(address: Path, device: str) -> socket.socket:
    """Connects to the device's batch server. The first worker that finds none starts it."""
    connection = socket.socket(socket.AF_UNIX)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
    with address.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if connection.connect_ex(str(address)):
            with socket.socket(socket.AF_UNIX) as listener:
                address.unlink(missing_ok=True)
                listener.bind(str(address))
                address.chmod(0o600)
                listener.listen(socket.SOMAXCONN)  # Connections wait here while the server starts.
                _start_server(listener.fileno(), device)
                connection.connect(str(address))
    return connection


def _start_server(listener: int, device: str) -> None:
    command = [sys.executable, "-P", "-m", f"{__package__}.server", str(listener), device]
    process = subprocess.Popen(command, pass_fds=[listener], env=child_environment())
    Thread(target=process.wait, daemon=True).start()
