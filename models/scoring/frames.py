"""One frame on its way through the network: located, cut into tiles, and put together again."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import astuple
from threading import Lock

import cv2
import numpy as np
from PIL import Image

from models.heads.novelty import NoveltyHead
from models.images import foreground
from models.images.blanking import Blanking
from models.images.levels import Levels
from models.images.locator import Located
from models.images.photo import Photo
from models.images.tiling import Plan, Span, Tile, Tiling
from models.runners.base import Arrays, Runner, TileOutput
from models.scoring.output import STATISTICS, NetworkOutput

THUMBNAIL = 32
ALIGNED = 0.8  # Two thumbnails with a higher correlation show the same scene.
WHITE = 250
MORE_LIGHT = 1.2  # An ordinary change of light. What it would turn white is not glare.
OFF_PART_WEIGHT = 0.5  # Of the patches beside the part, where dust is usual and does no harm.
GUIDE_SIDE, MOST_GUIDE_PIXELS = 7, 512 * 512  # Pixels of the guide for a patch, and in all.
MOST_ODD_PATCHES = 128  # Of a frame of many tiles.

TileJob = tuple["Frame", int]  # A frame, and the index of one of its tiles.


class Frame:
    """Cuts a tile only when it is needed and keeps only its maps, so memory stays small."""

    def __init__(
        self, pixels: np.ndarray, plan: Plan, checksum: int = 0, blanking: Blanking | None = None
    ) -> None:
        """`pixels` are the whole frame, reduced by the plan's `shrink`."""
        self.pixels, self.plan, size = pixels, plan, (plan.width, plan.height)
        image = Image.fromarray(pixels)
        small = image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX, reducing_gap=2)
        self.thumbnail = np.asarray(small.convert("L"))
        self.located = _locate(image, plan, blanking)
        self._view = self.located.view if self.located else plan.view
        self._upright = self._view.cut(self.pixels, size, cv2.INTER_CUBIC)
        self._zones: Arrays = {}
        if blanking:
            self._upright, cover = blanking.blank(self._upright, self._view, size)
            halves = 2 * plan.columns, 2 * plan.rows  # The resolution of the finest head.
            self._zones = {"zones": cv2.resize(cover, halves, interpolation=cv2.INTER_AREA)}
        self._checksum = np.array([checksum], np.int64)
        self.untaken = deque(range(len(self)))  # Tiles that no batch has taken yet.
        self.unfinished = set(self.untaken)  # Tiles whose output has not been added yet.
        self._statistics = np.zeros((len(self), len(STATISTICS)), np.float32)
        self._maps: Arrays = {}
        self._sums: Arrays = {}
        self._adding = Lock()  # On a GPU, two batches may hold tiles of this frame.
        self._first_tile = self._cut(0)  # Most frames have only this one. Cut it while decoding.
        whole = self._first_tile.pixels if len(self) == 1 else self._upright
        self.guide = _guide(whole, plan) if plan.guided else None

    @classmethod
    def of(
        cls, photo: Photo, tiling: Tiling, levels: Levels, blanking: Blanking | None = None
    ) -> Frame:
        plan = tiling.plan(photo.width, photo.height)
        return cls(photo.pixels(levels, plan.shrink), plan, photo.checksum, blanking)

    def __len__(self) -> int:
        return len(self.plan.places)

    def tile(self, index: int) -> Tile:
        return self._cut(index) if index else self._first_tile

    def _cut(self, index: int) -> Tile:
        tile = self.plan.cut(self._upright, index)
        self._statistics[index] = _statistics(tile.pixels)
        return tile

    def take(self, most: int) -> list[TileJob]:
        """The next tiles for a batch."""
        return [(self, self.untaken.popleft()) for _ in range(min(most, len(self.untaken)))]

    def add(self, index: int, output: TileOutput) -> None:
        with self._adding:
            if len(self) == 1:
                self._maps = output.maps
            else:
                self._paste(index, output)
            self.unfinished.remove(index)

    def _paste(self, index: int, output: TileOutput) -> None:
        rows, columns = self.plan.places[index]
        maps = dict(output.maps)
        odd = [maps.pop(name) for name in ("odd_patches", "odd_places") if name in maps]
        for name, values in maps.items():
            n = len(values) // (rows.stop - rows.start)  # Map values along one side of a patch.
            if name not in self._maps:
                shape = n * rows.frame, n * columns.frame, *values.shape[2:]
                self._maps[name] = np.empty(shape, np.float32)
            own = values[rows.in_tile(n), columns.in_tile(n)]
            self._maps[name][rows.in_frame(n), columns.in_frame(n)] = own
        for name, part in output.sums.items():
            self._sums[name] = self._sums.get(name, 0) + part
        if odd:
            self._keep_odd(odd[0], odd[1] + (rows.start, columns.start), rows, columns)

    def _keep_odd(self, patches: np.ndarray, places: np.ndarray, rows: Span, columns: Span) -> None:
        """Keeps the most unusual patches of the tiles so far."""
        first, last = (rows.own_start, columns.own_start), (rows.own_stop, columns.own_stop)
        own, maps = ((first <= places) & (places < last)).all(1), self._maps
        patches = np.concatenate([maps.get("odd_patches", patches[:0]), patches[own]])
        places = np.concatenate([maps.get("odd_places", places[:0]), places[own]])
        kept = np.argsort(-maps[NoveltyHead.name][*places.T])[:MOST_ODD_PATCHES]
        maps["odd_patches"], maps["odd_places"] = patches[kept], places[kept]

    def output(self, runner: Runner) -> NetworkOutput:
        if self.unfinished:
            raise RuntimeError(f"{len(self.unfinished)} tiles of the frame were not inspected")
        arrays = self._maps | (runner.summarise(self._sums) if self._sums else {})
        # NaN is not above any threshold, so it would pass.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FloatingPointError("the network gave numbers that are not finite")
        arrays |= {"statistics": self._statistics.mean(0), "thumbnail": self.thumbnail}
        arrays |= {"checksum": self._checksum, "view": np.array(astuple(self._view))}
        arrays |= self._zones | ({} if self.guide is None else {"guide": self.guide})
        plan = self.plan
        if runner.detector.with_features:
            cover = self.located.cover if self.located else np.ones((1, 1), np.float32)
            arrays["weights"] = _weights(cover, (plan.rows, plan.columns))
        if located := self.located:
            for name in runner.detector.patch_maps():
                arrays[name] = arrays[name] * _weights(located.cover, arrays[name].shape)
            arrays["surroundings"] = located.surroundings
            if pose := located.pose:
                arrays |= {"pose": np.array([pose.x, pose.y, pose.angle]), "outline": pose.outline}
        return NetworkOutput(plan.width, plan.height, plan.rows, plan.columns, arrays)

    def read(self, runner: Runner) -> NetworkOutput:
        """Runs this frame alone. The service mixes the tiles of many frames instead."""
        while batch := self.take(runner.max_batch):
            run_batch(batch, runner)
        return self.output(runner)


def run_batch(batch: Sequence[TileJob], runner: Runner) -> None:
    """Cuts the tiles, runs them together, and gives each frame its outputs."""
    outputs = runner.run([frame.tile(index) for frame, index in batch])
    for (frame, index), output in zip(batch, outputs, strict=True):
        frame.add(index, output)


def _locate(image: Image.Image, plan: Plan, blanking: Blanking | None) -> Located | None:
    if not plan.locator:
        return None
    size = plan.width, plan.height
    if blanking:
        return blanking.locate(plan.locator, foreground.reduced(image, *size), size)
    return plan.locator.find(foreground.small_copy(image, *size), *size)


def read_8_bits(data: bytes, tiling: Tiling, runner: Runner) -> NetworkOutput:
    """For an image that gyroscan made itself, whose levels are already scaled for the model."""
    return Frame.of(Photo(data), tiling, Levels()).read(runner)


def _statistics(pixels: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    mean, deviation = cv2.meanStdDev(grey)
    edges = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1]
    # A fraction would convert every pixel to a float.
    levels = WHITE, math.ceil(WHITE / MORE_LIGHT)
    white = (np.count_nonzero(grey >= level) / grey.size for level in levels)
    return np.array([mean.item(), deviation.item(), edges.item(), *white], np.float32)


def _weights(cover: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A patch has its full weight if at least half of it is on the part."""
    share = cv2.resize(cover, shape[::-1], interpolation=cv2.INTER_AREA)
    return OFF_PART_WEIGHT + (1 - OFF_PART_WEIGHT) * np.minimum(2 * share, 1)


def _guide(view: np.ndarray, plan: Plan) -> np.ndarray | None:
    side = min(GUIDE_SIDE, math.isqrt(MOST_GUIDE_PIXELS // (plan.rows * plan.columns)))
    if side < 2:  # The patches are then about as fine as a guide could be.
        return None
    small = cv2.resize(view, (side * plan.columns, side * plan.rows), interpolation=cv2.INTER_AREA)
    return small if small.ndim == 2 else cv2.cvtColor(small, cv2.COLOR_RGB2GRAY)


def aligned(thumbnails: np.ndarray) -> bool:
    """Whether these frames show a like part in the same place."""
    pictures = thumbnails.astype(np.float32)
    scene = pictures.mean(0)
    likeness = [cv2.matchTemplate(p, scene, cv2.TM_CCOEFF_NORMED).item() for p in pictures]
    return bool(np.median(likeness) > ALIGNED)
