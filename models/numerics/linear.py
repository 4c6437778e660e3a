"""PCA, whitening, coreset selection and nearest-centre search for sets of features."""

import torch
from torch import Tensor

from models.numerics.dense import product

CHUNK = 4096


def spectrum(x: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """PCA without centring: the variances in ascending order, and their axes as rows.

    `floor` times the mean variance is added to each variance.
    """
    moments = torch.zeros(x.shape[1], x.shape[1])
    for part in x.split(CHUNK):
        columns = part.float().T.contiguous()
        moments += product(columns, columns)
    variances, axes = torch.linalg.eigh(moments.double() / max(len(x), 1))
    return (variances.clamp_min(0) + floor * variances.mean() + 1e-8).float(), axes.T.float()


def farthest_points(x: Tensor, count: int) -> list[int]:
    """The indices of a greedy coreset of x. A random projection makes x fit the CPU's cache."""
    points = product(torch.randn(64, x.shape[1]), x)
    norms = points.square().sum(0)
    distances, chosen = torch.full_like(norms, torch.inf), [0]
    while len(chosen) < count:
        last = chosen[-1]
        gaps = torch.addmv(norms + norms[last], points.T, points[:, last], alpha=-2)
        chosen.append(int(torch.minimum(distances, gaps, out=distances).numpy().argmax()))
    return chosen


def whitening(x: Tensor, floor: float) -> Tensor:
    """A matrix whose rows give every direction of x a variance near 1. See `spectrum`."""
    variances, axes = spectrum(x, floor)
    return axes * variances[:, None] ** -0.5


def scale_to(length: float, x: Tensor) -> Tensor:
    """The factor that gives the rows of x this root mean square length."""
    return length / (x * x).sum(-1).mean().sqrt().clamp_min(1e-3)


def nearest(x: Tensor, centres: Tensor) -> Tensor:
    """For each row of x, the index of the nearest centre."""
    half = (centres * centres).sum(-1) / 2
    parts = [product(part, centres).sub_(half).numpy().argmax(1) for part in x.split(512)]
    return torch.cat([torch.from_numpy(part) for part in parts])


def moved_to_means(centres: Tensor, x: Tensor) -> Tensor:
    """One step of k-means: each centre becomes the mean of itself and its nearest points."""
    owners = nearest(x, centres)
    counts = torch.bincount(owners, minlength=len(centres))[:, None]
    return centres.index_add(0, owners, x) / (counts + 1)
