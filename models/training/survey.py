"""Checks the training files before any slow work, and finds their bit depth and duplicates."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from models.images.datasets import opened
from models.images.levels import Levels, value_range
from models.images.photo import Photo
from models.storage.held_out import short_digest

NEIGHBOURS = 8


@dataclass(frozen=True)
class Survey:
    files: list[Path]  # Without exact copies.
    sizes: list[tuple[int, int]]
    levels: Levels
    digests: list[np.int64]


def survey(files: Iterable[Path], mosaic: str | None = None) -> Survey:
    found: dict[np.int64, tuple[Path, tuple[int, int]]] = {}
    ranges, whites, has_8_bits = [], [], False
    for file in files:
        with opened(file) as data:
            photo = Photo(data)
            found.setdefault(short_digest(data), (file, (photo.width, photo.height)))
            has_8_bits |= not photo.header.deep
            if photo.header.deep:
                ranges.append(value_range(photo.samples(mosaic)))
                whites.append(photo.header.white)
    # Files that state different ranges cannot share a window.
    plain, stated = has_8_bits or len(set(whites)) > 1, whites[0] if len(set(whites)) == 1 else None
    sizes = [size for _, size in found.values()]
    kept = [file for file, _ in found.values()]
    return Survey(kept, sizes, Levels.learn(ranges, stated, plain), list(found))


def duplicate_groups(thumbnails: np.ndarray) -> np.ndarray:
    """A group number for each image. Near-copies, such as a re-saved shot or a burst, share one.

    Two images are near-copies if their thumbnails are close, and also much closer than their other
    neighbours. The first test alone would join all well-aligned parts. The second alone would join
    the images of a rare variant.
    """
    count = len(thumbnails)
    points = (thumbnails - thumbnails.mean(0, dtype=np.float32)).reshape(count, -1)
    norms, rank = (points * points).sum(1), min(NEIGHBOURS, count - 1)
    neighbours, distances = np.empty((count, rank + 1), int), np.empty((count, rank + 1))
    for start in range(0, count, 256):
        rows = slice(start, start + 256)
        squares = norms[rows, None] + norms - 2 * points[rows] @ points.T
        neighbours[rows] = squares.argpartition(rank, 1)[:, : rank + 1]
        nearest = np.take_along_axis(squares, neighbours[rows], 1)
        distances[rows] = np.sqrt(nearest.clip(0) / points.shape[1])  # In grey levels.
    usual = distances.max(1)
    close = (distances < 0.3 * np.minimum(usual[:, None], usual[neighbours])) & (distances < 2) | (
        distances < 0.1
    )
    links = coo_array(
        (np.ones(close.sum()), (close.nonzero()[0], neighbours[close])), (count, count)
    )
    return connected_components(links, directed=False)[1]
