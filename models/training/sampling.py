"""Reads the good images once, and keeps a sample of their features. The sample has a fixed size."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from models.backbones.base import Backbone
from models.detectors.base import frame_shares, pool
from models.detectors.features import halved
from models.heads.base import GRID
from models.heads.training_set import Rows, Sample
from models.images.disturbances import shifted
from models.images.drawn_defects import with_defects
from models.runners.base import inputs
from models.training.job import Job
from models.training.oddness import Oddness

PATCHES = 60_000
GRIDS = 256
FLAWED_TILES = 256
LEAST_TILES = 160  # With fewer tiles, each is used several times, slightly shifted.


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

    def rows(self) -> Rows:
        return Rows(self._values[: self._count], self._images[: self._count])


class Quota:
    """Spreads a total evenly over a known number of turns."""

    def __init__(self, total: int, turns: int) -> None:
        self._total, self._turns, self._turn = total, turns, 0

    def take(self) -> int:
        before, self._turn = self._turn * self._total // self._turns, self._turn + 1
        return self._turn * self._total // self._turns - before


def sample(
    job: Job, label: str, backbone: Backbone, halve: bool = False
) -> tuple[Sample, np.ndarray, np.ndarray]:
    """The sample, and each image's thumbnail and oddness."""
    rng, plans = np.random.default_rng(job.seed), job.plans()
    tiles, width = sum(len(plan.places) for plan in plans), backbone.config.features
    views = max(1, round(LEAST_TILES / tiles))
    good, flaws = Collector(PATCHES, width), Collector(PATCHES // 8, width)
    grids = Collector(GRIDS, GRID, GRID, width)
    tokens = Collector(GRIDS, 1, 1, backbone.config.width, dtype=torch.float32)
    patch_quota = Quota(PATCHES, tiles * views)
    flaw_quota = Quota(min(FLAWED_TILES, tiles * views), tiles * views)
    grid_quota = Quota(GRIDS, len(plans) * views)
    thumbnails, oddness = [], Oddness(len(plans))

    def features(pixels: np.ndarray) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():
            batch = torch.tensor(pixels, device=backbone.device)[None]
            patches, token = backbone(halved(batch) if halve else batch)
        return patches.cpu(), token.cpu()

    def some(patches: Tensor, most: int) -> Tensor:
        return patches[torch.from_numpy(rng.permutation(len(patches))[:most])]

    def add_flawed(pixels: np.ndarray, clean: Tensor, image: int) -> Tensor:
        """Returns the good patches, as they look when there are defects elsewhere in the tile.

        Through attention, a mark changes every patch of its tile. Heads that had not seen this
        would flag the whole frame, and no zone or least area could then hide the mark.
        """
        flawed = with_defects(pixels, rng)
        patches, change = features(flawed)[0], cv2.absdiff(flawed, pixels).max(2)
        change = cv2.resize(
            change.astype(np.float32), patches.shape[2:0:-1], interpolation=cv2.INTER_AREA
        )
        flaws.add(
            some(patches[0, torch.from_numpy(change > 3)], PATCHES // 8 // FLAWED_TILES), image
        )
        near = cv2.dilate(change, np.ones((3, 3), np.uint8)) > 0
        return torch.where(torch.from_numpy(near)[..., None], clean, patches)

    for image, frame in enumerate(job.all_frames(label)):
        thumbnails.append(frame.thumbnail)
        for view in range(views):
            reach = math.ceil(frame.plan.patch_size / 4) if view else 0
            offset = rng.integers(-reach, reach + 1, 2)
            grid, whole = torch.zeros(1, GRID, GRID, width), torch.zeros(())
            for tile in map(frame.tile, range(len(frame))):
                pixels = shifted(tile.pixels, *offset) if view else tile.pixels
                patches, token = features(pixels)
                if not view:
                    oddness.add_tile(patches.flatten(0, 2))
                if flaw_quota.take():
                    patches = add_flawed(pixels, patches, image)
                # 2 for the fine patches of the detail head, and otherwise 1.
                n = patches.shape[1] // (tile.rows.stop - tile.rows.start)
                shares = inputs([tile])[1:]
                grid += pool(patches, *(s.repeat_interleave(n, 2) / n for s in shares))
                whole = whole + token * frame_shares(*shares).sum()
                good.add(some(patches.flatten(0, 2), patch_quota.take()), image)
            if grid_quota.take():
                grids.add(grid, image)
                tokens.add(whole, image)
        oddness.end_image(frame.thumbnail)
    found = Sample(good.rows(), flaws.rows(), grids.rows(), tokens.rows())
    return found, np.stack(thumbnails), np.array(oddness.scores)
