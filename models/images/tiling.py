"""Lays a grid of patches over a frame and cuts it into overlapping tiles, for any model."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np

from models.errors import ImageTooLarge
from models.images import foreground
from models.images.locator import Locator
from models.images.view import View

MAX_PATCHES = 500_000
WRONG_SHAPE_SIDE = 8  # Patches per side for a frame whose aspect ratio the model refuses.
# The smallest defect that is found, in the network's pixels: half a backbone patch.
SMALLEST_DEFECT = 7

Region = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the frame.
WHOLE: Region = (0, 0, 1, 1)


@dataclass(frozen=True)
class Span:
    """The patches that a tile covers along one axis.

    Where tiles overlap, the nearest one gives the score. `own_start` and `own_stop` bound the
    patches that this tile scores. `frame` is the number of patches in the frame along this axis.
    """

    start: int
    stop: int
    own_start: int
    own_stop: int
    frame: int

    def in_frame(self, points: int = 1) -> slice:
        """The tile's own patches, as a slice of a frame's map with `points` values per patch."""
        return slice(points * self.own_start, points * self.own_stop)

    def in_tile(self, points: int = 1) -> slice:
        return slice(points * (self.own_start - self.start), points * (self.own_stop - self.start))


@lru_cache(maxsize=1024)
def shares(span: Span, bands: int) -> np.ndarray:
    """The weight of each patch in the mean of each band, as [bands, patches].

    The frame is divided into equal bands along this axis. Only the tile's own patches count.
    """
    patches, edges = (
        np.arange(span.start, span.stop),
        np.linspace(0, span.frame, bands + 1)[:, None],
    )
    overlap = (np.minimum(patches + 1, edges[1:]) - np.maximum(patches, edges[:-1])).clip(0)
    owned = (patches >= span.own_start) & (patches < span.own_stop)
    return (overlap * owned * bands / span.frame).astype(np.float32)


@dataclass(frozen=True)
class Tile:
    pixels: np.ndarray  # [height, width, 3] uint8
    rows: Span
    columns: Span

    @property
    def is_whole_frame(self) -> bool:
        return all(span.stop - span.start == span.frame for span in (self.rows, self.columns))


@dataclass(frozen=True)
class Plan:
    """How the view of one frame is resized and cut."""

    width: int  # Of the frame.
    height: int
    view: View  # If there is a locator, it moves the view to the part.
    locator: Locator | None
    patch_size: int
    rows: int
    columns: int
    places: list[tuple[Span, Span]]
    guided: bool = False

    @property
    def shrink(self) -> int:
        """How far the decoder may reduce the frame before any tile would lose detail."""
        spare = min(self.view.width / self.columns, self.view.height / self.rows) / self.patch_size
        if self.locator:
            spare = min(spare, foreground.scale_for(self.width, self.height))
        return next(factor for factor in (8, 4, 2, 1) if factor <= max(spare, 1))

    @property
    def smallest_defect(self) -> float:
        return SMALLEST_DEFECT * self.view.width / self.columns / self.patch_size

    @property
    def pixels_needed(self) -> float:
        """A frame with this many pixels would just fill the network's input."""
        share = self.view.width * self.view.height / (self.width * self.height)
        return self.rows * self.columns * self.patch_size**2 / share

    def blank_tile(self) -> Tile:
        rows, columns = self.places[0]
        shape = rows.stop * self.patch_size, columns.stop * self.patch_size, 3
        return Tile(np.zeros(shape, np.uint8), rows, columns)

    def cut(self, pixels: np.ndarray, index: int) -> Tile:
        """One tile of the upright view, which was decoded with this plan's `shrink`."""
        rows, columns = self.places[index]
        x, y = pixels.shape[1] / self.columns, pixels.shape[0] / self.rows
        piece = pixels[
            round(rows.start * y) : round(rows.stop * y),
            round(columns.start * x) : round(columns.stop * x),
        ]
        size = (
            (columns.stop - columns.start) * self.patch_size,
            (rows.stop - rows.start) * self.patch_size,
        )
        # Shrink by averaging, so that a thin line is not lost between samples.
        how = cv2.INTER_AREA if min(x, y) > self.patch_size else cv2.INTER_CUBIC
        tile = cv2.resize(piece, size, interpolation=how)
        if tile.ndim == 2:
            tile = cv2.cvtColor(tile, cv2.COLOR_GRAY2RGB)
        return Tile(tile, rows, columns)


@dataclass(frozen=True)
class Tiling:
    patches: int  # The target number of patches in a view, whatever its size and shape.
    patch_size: int = 14  # Side of a patch in the network's pixels.
    min_side: int = 6  # The fewest patches across a thin part, even if that exceeds `patches`.
    tile_side: int = 22  # A tile has at most tile_side² patches.
    overlap: int = 4
    max_zoom: float = 2.0  # Enlarging a small frame further shows nothing new.
    fixed: bool = False  # Every tile is a full square, for a network that takes one size.
    # In the frame's pixels. Adds patches if they are needed to find such a defect.
    smallest_defect: float | None = None
    # A frame with an aspect ratio outside this range is resized to one small square tile.
    aspects: tuple[float, float] | None = None
    # The view is the part that the locator finds, or the region, or else the whole frame.
    locator: Locator | None = None
    region: Region | None = None
    guided: bool = False  # Frames keep a grey copy of the view, to refine the mask.

    def view(self, width: int, height: int) -> View:
        if self.locator:
            return View(width / 2, height / 2, *self.locator.view_size(width, height))
        left, top, right, bottom = np.multiply(self.region or WHOLE, (width, height) * 2).tolist()
        return View((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)

    def plan(self, width: int, height: int) -> Plan:
        if self.aspects and not self.aspects[0] <= width / height <= self.aspects[1]:
            side, view = WRONG_SHAPE_SIDE, View.whole(width, height)
            (span,) = self._spans(side, side)
            return Plan(width, height, view, None, self.patch_size, side, side, [(span, span)])
        view = self.view(width, height)
        short, long = sorted((view.width, view.height))
        # The side of one patch, in the frame's pixels.
        pitch = max(math.sqrt(short * long / self.patches), self.patch_size / self.max_zoom)
        if self.smallest_defect:
            pitch = min(
                pitch,
                self.patch_size * max(self.smallest_defect / SMALLEST_DEFECT, 1 / self.max_zoom),
            )
        # Rounding the short side first and the long side to match keeps patches square.
        least = self.tile_side if self.fixed else min(self.min_side, math.ceil(short / 4))
        across = max(round(short / pitch), least)
        along = round(across * long / short)
        if across * along > MAX_PATCHES:
            raise ImageTooLarge(
                f"{width} x {height} px needs {across * along:,} patches, past the limit of "
                f"{MAX_PATCHES:,}: fit with a larger --smallest-defect"
            )
        narrow = self._spans(across, self.tile_side)
        wide = self._spans(along, self.tile_side**2 // narrow[0].stop)
        rows, columns = (narrow, wide) if view.height <= view.width else (wide, narrow)
        places = [(row, column) for row in rows for column in columns]
        grid = rows[0].frame, columns[0].frame
        return Plan(width, height, view, self.locator, self.patch_size, *grid, places, self.guided)

    def _spans(self, patches: int, longest: int) -> list[Span]:
        """The fewest equal spans that cover the patches and overlap enough."""
        count = max(1, math.ceil((patches - self.overlap) / (longest - self.overlap)))
        length = (
            longest if self.fixed else math.ceil((patches + (count - 1) * self.overlap) / count)
        )
        starts = [round(i * (patches - length) / max(count - 1, 1)) for i in range(count)]
        seams = [0, *((a + length + b) // 2 for a, b in pairwise(starts)), patches]
        return [Span(s, s + length, seams[i], seams[i + 1], patches) for i, s in enumerate(starts)]
