"""Messages between a worker and a batch server, over a socket that only their user can open."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

_SIZES = struct.Struct("QQ")  # Of a message's description, and of all its arrays.
APART = 16_384  # Arrays of at least this many bytes are sent from where they lie.


class Channel:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    def send(self, message: Any) -> None:
        arrays: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if large := buffer.raw().nbytes >= APART:
                arrays.append(buffer.raw())
            return not large

        body = pickle.dumps(message, 5, buffer_callback=in_band)
        sizes = [array.nbytes for array in arrays]
        description = pickle.dumps((body, sizes))
        self._socket.sendall(_SIZES.pack(len(description), sum(sizes)) + description)
        for array in arrays:
            self._socket.sendall(array)

    def receive(self) -> Any:
        start, rest = _SIZES.unpack(self._read(_SIZES.size))
        body, sizes = pickle.loads(self._read(start))
        arrays = np.split(self._read(rest), np.cumsum(sizes[:-1])) if sizes else []
        return pickle.loads(body, buffers=arrays)

    def _read(self, size: int) -> Any:
        data = rest = np.empty(size, np.uint8)
        while len(rest):
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other process has gone")
            rest = rest[count:]
        return data

    def close(self) -> None:
        self._socket.close()
