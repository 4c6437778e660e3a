"""Reads the good images once, and keeps a sample of their features. The sample has a fixed size."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import batched, chain, groupby, islice

import cv2
import numpy as np
import torch
from torch import Tensor

from models.backbones.base import Backbone
from models.detectors.base import frame_shares, pool
from models.detectors.features import halved
from models.heads.base import GRID
from models.heads.training_set import Rows, Sample
from models.images.disturbances import ordinary
from models.images.drawn_defects import with_defects
from models.images.tiling import Tile
from models.runners.base import inputs
from models.scoring.frames import Frame
from models.training.job import Job
from models.training.oddness import Oddness

PATCHES = 60_000
GRIDS = 256
FLAWED_TILES = 160
DISTURBED_TILES = 144
GPU_BATCH = 16  # A CPU gains nothing from a batch.

_Read = tuple[Tile, Tensor, Tensor]  # A tile, the features of its patches, and its token.


class Collector:
    """Fills one buffer, because thousands of small tensors would fragment the heap."""

    def __init__(self, capacity: int, *shape: int, dtype: torch.dtype = torch.float16) -> None:
        self._values = torch.empty(capacity, *shape, dtype=dtype)
        self._images = torch.empty(capacity, dtype=torch.long)
        self._count = 0

    def add(self, values: Tensor, image: int) -> None:
        values = values[: len(self._values) - self._count]
        rows = slice(self._count, self._count + len(values))
        self._values[rows], self._images[rows], self._count = values, image, rows.stop

    def rows(self, device: torch.device | None = None) -> Rows:
        return Rows(self._values[: self._count].to(device), self._images[: self._count].to(device))


class Quota:
    """Spreads a total evenly over a known number of turns."""

    def __init__(self, total: int, turns: int) -> None:
        self._total, self._turns, self._turn = total, turns, 0

    def take(self) -> int:
        before, self._turn = self._turn * self._total // self._turns, self._turn + 1
        return self._turn * self._total // self._turns - before


class Sampler:
    """Takes one frame at a time. Each frame's tiles get an equal share of the sample."""

    def __init__(self, backbone: Backbone, halve: bool, frames: int, tiles: int, seed: int) -> None:
        self._backbone, self._halve, self._rng = backbone, halve, np.random.default_rng(seed)
        width = backbone.config.features
        self._good, self._flaws = Collector(PATCHES, width), Collector(PATCHES // 8, width)
        self._grids = Collector(GRIDS, GRID, GRID, width)
        self._tokens = Collector(GRIDS, 1, 1, backbone.config.width, dtype=torch.float32)
        self._patch_quota, self._grid_quota = Quota(PATCHES, tiles), Quota(GRIDS, frames)
        self._flaw_quota = Quota(min(FLAWED_TILES, tiles), tiles)

    def read(self, tiles: Iterable[Tile]) -> Iterator[_Read]:
        """Tiles of one shape share a batch, whichever frames they come from."""
        for batch in batched(
            tiles, 1 if self._backbone.device.type == "cpu" else GPU_BATCH, strict=False
        ):
            for _, group in groupby(batch, lambda tile: tile.pixels.shape):
                alike = list(group)
                patches, tokens = self._features(*(tile.pixels for tile in alike))
                yield from zip(alike, patches.split(1), tokens.split(1), strict=True)

    def add(self, tiles: Iterable[_Read], image: int, oddness: Oddness | None = None) -> None:
        """Takes the tiles of one frame."""
        grid, whole = torch.zeros(1, GRID, GRID, self._backbone.config.features), torch.zeros(())
        for tile, patches, token in tiles:
            if oddness:
                oddness.add_tile(patches.flatten(0, 2))
            if self._flaw_quota.take():
                patches = self._add_flawed(tile.pixels, patches, image)
            # 2 for the fine patches of the detail head, and otherwise 1.
            n = patches.shape[1] // (tile.rows.stop - tile.rows.start)
            shares = inputs([tile])[1:]
            grid += pool(patches, *(s.repeat_interleave(n, 2) / n for s in shares))
            whole = whole + token * frame_shares(*shares).sum()
            self._good.add(self._some(patches.flatten(0, 2), self._patch_quota.take()), image)
        if self._grid_quota.take():
            self._grids.add(grid, image)
            self._tokens.add(whole, image)

    def result(self) -> Sample:
        collectors = self._good, self._flaws, self._grids, self._tokens
        return Sample(*(collector.rows(self._backbone.device) for collector in collectors))

    def _features(self, *pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():
            batch = torch.from_numpy(np.stack(pixels)).to(self._backbone.device)
            patches, token = self._backbone(halved(batch) if self._halve else batch)
        return patches.cpu(), token.cpu()

    def _some(self, patches: Tensor, most: int) -> Tensor:
        return patches[torch.from_numpy(self._rng.permutation(len(patches))[:most])]

    def _add_flawed(self, pixels: np.ndarray, clean: Tensor, image: int) -> Tensor:
        """Returns the good patches, as they look when there are defects elsewhere in the tile.

        Through attention, a mark changes every patch of its tile. Heads that had not seen this
        would flag the whole frame, and no zone or least area could then hide the mark.
        """
        flawed = with_defects(pixels, self._rng)
        patches, change = self._features(flawed)[0], cv2.absdiff(flawed, pixels).max(2)
        change = cv2.resize(
            change.astype(np.float32), patches.shape[2:0:-1], interpolation=cv2.INTER_AREA
        )
        marked = patches[0, torch.from_numpy(change > 3)]
        self._flaws.add(self._some(marked, PATCHES // 8 // FLAWED_TILES), image)
        near = cv2.dilate(change, np.ones((3, 3), np.uint8)) > 0
        return torch.where(torch.from_numpy(near)[..., None], clean, patches)


def _disturbed(frame: Frame, most_shift: float, rng: np.random.Generator) -> Frame:
    copy = Frame(ordinary(frame.pixels, most_shift, rng), frame.plan)
    return frame if copy.located and not copy.located.pose else copy


def sample(
    job: Job, label: str, backbone: Backbone, halve: bool = False, oddness: Oddness | None = None
) -> tuple[Sample, np.ndarray]:
    """The sample, and each image's thumbnail. The sample has disturbed copies of the images too."""
    rng, tiles = np.random.default_rng(job.seed), [len(plan.places) for plan in job.plans()]
    quota = Quota(math.ceil(DISTURBED_TILES / np.mean(tiles)), len(tiles))
    copies = np.array([quota.take() for _ in tiles])
    sampler = Sampler(backbone, halve, int(sum(1 + copies)), int((1 + copies) @ tiles), job.seed)
    # A locator undoes a shift. A large one could only push the part out of the frame.
    most_shift = 0.01 if job.tiling.locator else 0.06

    thumbnails: list[np.ndarray] = []
    waiting: deque[tuple[int, int, bool]] = (
        deque()
    )  # Each frame's image, tiles, and if it is a copy.

    def all_tiles() -> Iterator[Tile]:
        for image, frame in enumerate(job.all_frames(label)):
            thumbnails.append(frame.thumbnail)
            for number in range(1 + copies[image]):
                own = _disturbed(frame, most_shift, rng) if number else frame
                waiting.append((image, len(own), number > 0))
                yield from map(own.tile, range(len(own)))

    features = sampler.read(all_tiles())
    for first in features:
        image, count, is_copy = waiting.popleft()
        sampler.add(
            chain([first], islice(features, count - 1)), image, None if is_copy else oddness
        )
        if oddness and not is_copy:
            oddness.end_image(thumbnails[image])
    return sampler.result(), np.stack(thumbnails)
