"""A first, rough outlier score for the training images. It needs no fitted heads.

A patch is odd if fewer than a third of the other images have a similar patch. This finds defects in
up to a fifth of the images, even if the defects are alike. With a plain nearest-neighbour distance,
similar defects would hide each other.
"""

import math

import numpy as np
import torch
from torch import Tensor

from models.heads.scorer import BACKGROUND, PEAK_PATCHES
from models.numerics.dense import product
from models.numerics.linear import farthest_points, spectrum
from models.training.survey import duplicate_groups

GROUP = 100  # Images are compared within groups of this size, so that the time grows linearly.
PATCHES = 200  # The most patches kept per image. The most varied ones are chosen.
FEATURES = 256
# A patch is normal if this share of the images has a similar one. It is well above a fifth, because
# one group may get more defects than the others by chance.
COMMON_SHARE = 1 / 3


class Oddness:
    """Takes the images one at a time. They must come in random order."""

    def __init__(self, images: int) -> None:
        self._group_sizes = [
            len(g) for g in np.array_split(range(images), math.ceil(images / GROUP))
        ]
        self._tiles: list[Tensor] = []
        self._images: list[Tensor] = []
        self._thumbnails: list[np.ndarray] = []
        self.scores: list[float] = []  # One per image, scaled so that the median of a group is 1.

    def add_tile(self, patches: Tensor) -> None:
        self._tiles.append(patches)
        if sum(map(len, self._tiles)) > 10 * PATCHES:
            self._tiles = [self._most_varied()]

    def end_image(self, thumbnail: np.ndarray) -> None:
        self._images.append(self._most_varied().half())
        self._thumbnails.append(thumbnail)
        self._tiles = []
        if len(self._images) == self._group_sizes[0]:
            scores = _scores(self._images, duplicate_groups(np.stack(self._thumbnails)))
            self.scores += (scores / max(np.median(scores), 1e-9)).tolist()
            self._group_sizes, self._images, self._thumbnails = self._group_sizes[1:], [], []

    def _most_varied(self) -> Tensor:
        patches = torch.cat(self._tiles)
        return patches[farthest_points(patches, PATCHES)] if len(patches) > PATCHES else patches


def _scores(images: list[Tensor], copies: np.ndarray) -> np.ndarray:
    most = max(map(len, images))
    patches = torch.cat([image[torch.arange(most) % len(image)] for image in images]).float()
    patches -= patches.mean(0)
    variances, axes = (part[-FEATURES:] for part in spectrum(patches, 1e-3))
    points = product(patches, axes * variances[:, None] ** -0.25)
    norms = points.square().sum(1)

    def nearest_distances(own: Tensor) -> Tensor:
        """[patches, images]: the distance from each patch to the nearest patch of each image."""
        squares = (norms - 2 * product(own, points)).unflatten(1, (len(images), most)).amin(2)
        return (squares + own.square().sum(1, keepdim=True)).clamp_min(0).sqrt()

    distances = torch.stack([nearest_distances(own) for own in points.split(most)])
    distances.masked_fill_(torch.from_numpy(copies[:, None] == copies)[:, None], distances.max())
    first = _image_scores(distances.kthvalue(1 + int(COMMON_SHARE * len(images)), 2).values)
    # Second pass: the nearest-neighbour distance is more precise. It uses only the most normal
    # images as neighbours, so that defects cannot match each other.
    usual = first.argsort()[: math.ceil((1 - COMMON_SHARE) * len(images))]
    return _image_scores(distances[:, :, usual].amin(2)).numpy()


def _image_scores(maps: Tensor) -> Tensor:
    worst = maps.topk(min(PEAK_PATCHES, maps.shape[1]), 1).values.mean(1)
    return worst - BACKGROUND * maps.median(1).values
