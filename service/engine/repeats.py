"""Detects a frozen camera: the same frame arrives again with another part id."""

import hashlib
import mmap
import os
import struct
import time
from pathlib import Path

from models.inspector import FROZEN
from models.scoring.output import NetworkOutput
from models.scoring.result import Inspection
from service import metrics
from service.engine.cache import Cache

REMEMBER_SECONDS = 3600  # Since the frame was last seen.
SLOTS = 2**16
# The frame's key, the digest of its first part id, and the expiry time.
_SLOT = struct.Struct("16s16sd")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]


class _Table:
    """A fixed-size hash table of recent frames, in memory that a service's workers share."""

    def __init__(self, folder: str | None) -> None:
        size = SLOTS * _SLOT.size
        if folder:
            with Path(folder, "frames").open("a+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)
                self._memory = mmap.mmap(file.fileno(), size)
        else:
            self._memory = mmap.mmap(-1, size)

    def _offset(self, key: bytes) -> int:
        return int.from_bytes(key) % SLOTS * _SLOT.size

    def get(self, key: bytes) -> bytes | None:
        stored, part, until = _SLOT.unpack_from(self._memory, self._offset(key))
        return part if stored == key and time.monotonic() < until else None

    def put(self, key: bytes, part: bytes) -> None:
        start, slot = self._offset(key), _SLOT.pack(key, part, time.monotonic() + REMEMBER_SECONDS)
        self._memory[start : start + len(slot)] = slot


class Repeats:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._table = cache, _Table(metrics.SHARED_FOLDER)

    async def belongs_to_another(self, model: str, output: NetworkOutput, part_id: str) -> bool:
        """Whether the frame first came with another id, here or on another replica."""
        key, part = _digest(f"part:{model}:".encode() + output.identity), _digest(part_id.encode())
        first = self._table.get(key) or part
        self._table.put(key, first)
        first = await self._cache.first(f"gyroscan:part:{key.hex()}", first, REMEMBER_SECONDS)
        self._table.put(key, first)
        return first != part

    def count(self, model: str, inspection: Inspection, part_id: str | None) -> None:
        """Counts repeated frames in the metrics.

        Without a part id, a retry looks like a frozen camera. So such a repeat is only counted, and
        its verdict does not change.
        """
        if part_id:
            repeated = inspection.reason == FROZEN
        else:
            key = _digest(f"frame:{model}:".encode() + inspection.output.identity)
            repeated = self._table.get(key) is not None
            self._table.put(key, b"")
        if repeated:
            metrics.REPEATS.labels(model).inc()
