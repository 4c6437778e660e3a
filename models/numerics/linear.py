"""PCA, whitening, coreset selection and nearest-centre search for sets of features."""

import torch
from torch import Tensor

from models.numerics.dense import product
from models.numerics.replay import Replayed

CHUNK = 4096


def spectrum(x: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """PCA without centring: the variances in ascending order, and their axes as rows.

    `floor` times the mean variance is added to each variance.
    """
    moments = torch.zeros(x.shape[1], x.shape[1], device=x.device)
    for part in x.split(CHUNK):
        columns = part.float().T.contiguous()
        moments += product(columns, columns)
    variances, axes = torch.linalg.eigh(moments.double() / max(len(x), 1))
    return (variances.clamp_min(0) + floor * variances.mean() + 1e-8).float(), axes.T.float()


def farthest_points(x: Tensor, count: int) -> Tensor:
    """The indices of a greedy coreset of x. A random projection makes x fit the CPU's cache."""
    points = product(torch.randn(64, x.shape[1], device=x.device), x)
    norms = points.square().sum(0)
    distances, last = torch.full_like(norms, torch.inf), x.new_zeros(1, dtype=torch.long)
    chosen = [last.clone()]

    def step() -> None:
        gaps = torch.addmv(norms + norms[last], points.T, points[:, last][:, 0], alpha=-2)
        last.copy_(_argmax(torch.minimum(distances, gaps, out=distances)[None]))

    next_point = Replayed(step, x.device)
    for _ in range(count - 1):
        next_point()
        chosen.append(last.clone())
    return torch.cat(chosen)


def _argmax(rows: Tensor) -> Tensor:
    """On a CPU, NumPy's is several times faster."""
    return torch.from_numpy(rows.numpy().argmax(1)) if rows.is_cpu else rows.argmax(1)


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
    return torch.cat([_argmax(product(part, centres).sub_(half)) for part in x.split(512)])


def moved_to_means(centres: Tensor, x: Tensor) -> Tensor:
    """One step of k-means: each centre becomes the mean of itself and its nearest points."""
    owners = nearest(x, centres)
    counts = torch.bincount(owners, minlength=len(centres))[:, None]
    return centres.index_add(0, owners, x) / (counts + 1)
