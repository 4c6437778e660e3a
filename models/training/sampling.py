"""One pass over the good images, keeping a sample of their features whose size is bounded."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from models.backbones.dinov2 import Backbone, BackboneConfig, halved
from models.detectors.base import GRID, frame_shares, pool
from models.images.disturbances import shifted
from models.images.drawn_defects import with_defects
from models.images.tiling import Plan
from models.runners.base import inputs
from models.scoring.frames import Frame
from models.training.oddness import Oddness

PATCHES = 60_000
GRIDS = 256
FLAWED_TILES = 256
LEAST_TILES = 160  # Fewer are shown again, slightly shifted, until there are this many.


@dataclass(frozen=True)
class Rows:
    """Features, each with the index of the image that it came from."""

    values: Tensor
    images: Tensor

    def of(self, chosen: Tensor, most: int | None = None) -> Tensor:
        """The rows of the chosen images, shuffled."""
        rows = chosen[self.images].nonzero()[:, 0]
        return self.values[rows[torch.randperm(len(rows))[:most]]]


class Collector:
    """Fills one buffer: thousands of small tensors between large ones would fragment the heap."""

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


@dataclass(frozen=True)
class Sample:
    backbone: BackboneConfig
    patches: Rows  # [n, features] of good patches
    flaws: Rows  # [n, features] of patches with a synthetic defect
    grids: Rows  # [n, GRID, GRID, features] of whole frames
    tokens: Rows  # [n, 1, 1, width] of the same frames
    thumbnails: np.ndarray
    oddness: np.ndarray


class Quota:
    """Spreads a total evenly over a known number of turns."""

    def __init__(self, total: int, turns: int) -> None:
        self._total, self._turns, self._turn = total, turns, 0

    def take(self) -> int:
        before, self._turn = self._turn * self._total // self._turns, self._turn + 1
        return self._turn * self._total // self._turns - before


def sample(
    frames: Iterable[Frame], plans: list[Plan], backbone: Backbone, seed: int, halve: bool = False
) -> Sample:
    rng = np.random.default_rng(seed)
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
            batch = torch.tensor(pixels, device=backbone.position.device)[None]
            patches, token = backbone(halved(batch) if halve else batch)
        return patches.cpu(), token.cpu()

    def some(patches: Tensor, most: int) -> Tensor:
        return patches[torch.from_numpy(rng.permutation(len(patches))[:most])]

    def add_flawed(pixels: np.ndarray, clean: Tensor, image: int) -> Tensor:
        """Returns the good patches, as they look when there are defects elsewhere in the tile.

        Attention spreads a mark over every patch. Heads that had not seen this would find the
        mark all over the frame, and no zone or least area could excuse it.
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

    for image, frame in enumerate(frames):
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
                n = patches.shape[1] // (tile.rows.stop - tile.rows.start)  # Patches to a patch.
                shares = inputs([tile])[1:]
                grid += pool(patches, *(s.repeat_interleave(n, 2) / n for s in shares))
                whole = whole + token * frame_shares(*shares).sum()
                good.add(some(patches.flatten(0, 2), patch_quota.take()), image)
            if grid_quota.take():
                grids.add(grid, image)
                tokens.add(whole, image)
        oddness.end_image(frame.thumbnail)
    return Sample(
        backbone.config,
        good.rows(),
        flaws.rows(),
        grids.rows(),
        tokens.rows(),
        np.stack(thumbnails),
        np.array(oddness.scores),
    )
