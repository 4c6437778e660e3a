"""Filters learnt by spherical k-means (Moriya et al. 2018, after Coates and Ng 2012)."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.numerics.dense import product

FILTERS, SIDE = 200, 5
SAMPLES = 100_000  # The filters are learnt from this many crops of SIDE x SIDE pixels.
ITERATIONS = 10
ZCA_FLOOR = 0.01


def spherical_kmeans(x: Tensor, count: int, iterations: int = ITERATIONS) -> Tensor:
    """Returns the dictionary D, whose rows have unit length.

    A sample's code z is zero except at the row with the largest absolute dot product. There it is
    that dot product. Each iteration sets D ← ZᵀX + D and normalises the rows.
    """
    centroids = F.normalize(torch.randn(count, x.shape[1]))
    for _ in range(iterations):
        update = centroids.clone()
        for part in x.split(4096):
            dots = product(part, centroids)
            best = torch.from_numpy(dots.abs().numpy().argmax(1))
            update.index_add_(0, best, dots.gather(1, best[:, None]) * part)
        centroids = F.normalize(update)
    return centroids


def mirrored(pixels: np.ndarray, window: int) -> np.ndarray:
    """Padded so that every pixel is the centre of a window."""
    return np.pad(pixels, [(window // 2,) * 2] * 2 + [(0, 0)], "symmetric")


class Filters(nn.Conv2d):
    """max(0, Dᵀ ZCA (x - mean) / deviation) for every 5 x 5 px crop x, as one convolution."""

    def __init__(self) -> None:
        super().__init__(3, FILTERS, SIDE)
        self.requires_grad_(False)

    def learn(self, pixels: np.ndarray, tissue: np.ndarray) -> None:
        windows = np.lib.stride_tricks.sliding_window_view(pixels, (SIDE, SIDE), (0, 1))
        places = np.flatnonzero(tissue[SIDE // 2 : -(SIDE // 2), SIDE // 2 : -(SIDE // 2)])
        chosen = places[torch.randint(len(places), (SAMPLES,)).numpy()]
        x = (
            torch.from_numpy(windows[np.unravel_index(chosen, windows.shape[:2])])
            .flatten(1)
            .float()
        )
        # Normalise over all crops together, so that dark tissue still differs from pale tissue.
        mean, deviation = x.mean(0), x.std().clamp_min(1)
        x = (x - mean) / deviation
        variances, axes = torch.linalg.eigh(x.T.cov())
        zca = axes * (variances.clamp_min(0) + ZCA_FLOOR) ** -0.5 @ axes.T
        weight = spherical_kmeans(product(x, zca), FILTERS) @ zca / deviation
        self.load_state_dict({"weight": weight.view_as(self.weight), "bias": -weight @ mean})

    def responses(self, pixels: np.ndarray, stride: int) -> Tensor:
        """RGB pixels to [1, filters, rows, columns]."""
        x = torch.from_numpy(pixels.astype(np.float32))[None].permute(0, 3, 1, 2)
        return F.conv2d(x, self.weight, self.bias, stride).relu_()
