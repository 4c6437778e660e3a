"""Writes whole-slide pyramids of any size from a few tiles."""

import zlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import numpy as np
import tifffile

TILE, STEP = 256, 4


def write_slide(
    file: Path, tiles_across: int, kinds: np.ndarray, kind_at: Callable[[int, int], int]
) -> None:
    """An Aperio-style TIFF at 0.5 microns a pixel. `kinds` is [n, 256, 256, 3]; -1 is glass."""
    kinds = np.concatenate([kinds, np.full_like(kinds[:1], 240)])

    @cache
    def encoded(layout: tuple[int, ...], shrink: int) -> bytes:
        small = kinds[:, ::shrink, ::shrink][np.reshape(layout, (shrink, shrink))]
        return zlib.compress(small.swapaxes(1, 2).tobytes(), 1)

    def tiles(shrink: int) -> Iterator[bytes]:
        for top in range(0, tiles_across, shrink):
            for left in range(0, tiles_across, shrink):
                places = np.ndindex(shrink, shrink)
                yield encoded(tuple(kind_at(top + y, left + x) for y, x in places), shrink)

    with tifffile.TiffWriter(file) as writer:
        for shrink in (1, STEP, STEP**2):
            side = tiles_across * TILE // shrink
            writer.write(
                tiles(shrink),
                shape=(side, side, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                compression="zlib",
                description="Aperio (drawn)|MPP = 0.5",
                metadata=None,
            )
