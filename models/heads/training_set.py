"""The features that heads are fitted to."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.numerics.dense import product
from models.numerics.linear import CHUNK, farthest_points, moved_to_means, spectrum

CANDIDATES = 30_000  # At most this many good patches are searched for exemplars.


@dataclass(frozen=True)
class Training:
    vae_steps: int = 300
    vae_batch: int = 512
    svdd_steps: int = 60
    batch: int = 256
    beta: float = 0.1
    noise: float = 1.0


@dataclass(frozen=True)
class Rows:
    """Features, each with the index of the image that it came from."""

    values: Tensor
    images: Tensor

    def of(self, chosen: Tensor, most: int | None = None) -> Tensor:
        """The rows of the chosen images, shuffled."""
        rows = chosen[self.images].nonzero()[:, 0]
        return self.values[rows[torch.randperm(len(rows))[:most]]]


@dataclass(frozen=True)
class Sample:
    """Backbone features of the good images, before the projection."""

    patches: Rows  # [n, features] of good patches
    flaws: Rows  # [n, features] of patches with a drawn defect
    grids: Rows  # [n, GRID, GRID, features] of whole frames
    tokens: Rows  # [n, 1, 1, width] of the same frames


@dataclass(frozen=True)
class Patches:
    """Projected features, [n, features] each."""

    good: Tensor
    flawed: Tensor  # With a drawn defect.
    varied: Tensor  # Exemplars: good patches, chosen so that every good patch is near one.
    centres: Tensor  # Fewer points that do the same. Each is the mean of the patches around it.

    @classmethod
    def fit(cls, projection: nn.Linear, good: Tensor, flawed: Tensor, centres: int) -> Patches:
        """Fits the projection to backbone features, and applies it to them."""
        flawed = flawed if len(flawed) else good[:1]
        _fit_projection(projection, good[:CANDIDATES], flawed)
        good = project(projection, good)
        count = max(centres, min(3 * centres, len(good) // 4))
        varied = good[farthest_points(good[:CANDIDATES], count)]
        means = moved_to_means(varied[:centres], good)
        return cls(good, project(projection, flawed), varied, means)


@dataclass(frozen=True)
class TrainingSet:
    """A head must use only the `chosen` images. The others are held out for calibration."""

    patches: Patches  # Of the chosen images.
    grids: Tensor  # Of the chosen images, projected.
    settings: Training
    chosen: Tensor  # True or false for each image.
    sample: Sample  # Of all images.
    fine_sample: Sample | None  # Of all images, at twice the resolution.


def project(projection: nn.Linear, x: Tensor) -> Tensor:
    """In chunks, so that no float32 copy of all of x is made."""
    parts = x.flatten(0, -2).split(CHUNK)
    rows = [product(part.float(), projection.weight) + projection.bias for part in parts]
    return torch.cat(rows).unflatten(0, x.shape[:-1])


def _fit_projection(layer: nn.Linear, good: Tensor, flawed: Tensor) -> None:
    """PCA with partial whitening, which boosts low-variance directions but not all of their noise.

    Small defects mostly move the directions in which good patches hardly vary, and PCA drops
    those. So a quarter of the outputs are the dropped directions that drawn defects move most.
    """
    mean, extra = good.mean(0, dtype=torch.float32), layer.out_features // 4
    variances, axes = spectrum(good - mean.to(good.dtype), 1e-3)
    white, cut = axes * variances[:, None] ** -0.5, extra - layer.out_features
    moved = spectrum(product(flawed - mean, white[:cut]), 0)[1][-extra:]
    spreads = variances[-layer.out_features :].clamp_min(variances[cut]).sqrt()
    gains = (spreads / spreads.mean()).sqrt()
    layer.weight.copy_(torch.cat([moved @ white[:cut], white[cut:]]) * gains[:, None])
    layer.bias.copy_(-layer.weight @ mean)
