"""k-means, and the steps that make its clusters follow regions of tissue."""

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from models.errors import GyroscanError


def require_enough(x: Tensor, clusters: int) -> None:
    if len(x) < clusters:
        raise GyroscanError(f"the image has too little tissue for {clusters} clusters")


def kmeans(x: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """The rows' labels and the centres, from the best of several seeded starts."""
    require_enough(x, clusters)
    cv2.setRNGSeed(0)
    until = cv2.TERM_CRITERIA_EPS + cv2.TERM_CRITERIA_MAX_ITER, 30, 1e-4
    labels = np.zeros((len(x), 1), np.int32)
    _, found, centres = cv2.kmeans(
        x.contiguous().numpy(), clusters, labels, until, 4, cv2.KMEANS_PP_CENTERS
    )
    return torch.from_numpy(found[:, 0]).long(), torch.from_numpy(centres)


def blur(grid: Tensor, tissue: Tensor, sigma: float) -> Tensor:
    """Blurs [rows, columns, channels]. Glass has almost no weight, so it does not affect tissue."""
    weights = tissue[..., None] + 1e-4
    return _gaussian(grid * weights, sigma) / _gaussian(weights, sigma)


def _gaussian(grid: Tensor, sigma: float) -> Tensor:
    blurred = cv2.GaussianBlur(
        grid.contiguous().numpy(), (0, 0), sigma, borderType=cv2.BORDER_REFLECT
    )
    return torch.from_numpy(blurred).view(grid.shape)


def _eigh(moments: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(moments.double())
    return values.float(), vectors.float()


def principal_axes(x: Tensor, count: int) -> Tensor:
    """PCA axes as [features, count], scaled so that the projected rows have total variance 1."""
    variances, axes = _eigh(x.T.cov(correction=0))
    return axes[:, -count:] / variances[-count:].sum().clamp_min(1e-12).sqrt()


def _regularised(moments: Tensor, floor: float) -> Tensor:
    return moments + (floor * moments.diag().mean() + 1e-9) * torch.eye(len(moments))


def slow_directions(grid: Tensor, tissue: Tensor, lag: int, count: int) -> Tensor:
    """Slow feature analysis. Returns [features, count].

    These directions vary much across the image, but little between patches that are `lag` apart.
    The tissue type varies like this. The gaps and nuclei within a region do not.
    """
    x = grid[tissue]
    down = (grid[lag:] - grid[:-lag])[tissue[lag:] & tissue[:-lag]]
    across = (grid[:, lag:] - grid[:, :-lag])[tissue[:, lag:] & tissue[:, :-lag]]
    steps = torch.cat([down, across])
    sizes, axes = _eigh(_regularised(steps.T @ steps / max(2 * len(steps), 1), 0.02))
    whitening = axes * sizes**-0.5
    ratios, directions = _eigh((x @ whitening).T.cov(correction=0))
    return (whitening @ directions * ratios.clamp_min(0) ** 0.25)[:, -count:]


def _means(x: Tensor, labels: Tensor, clusters: int) -> Tensor:
    members = F.one_hot(labels, clusters).float()
    return members.T @ x / members.sum(0)[:, None].clamp_min(1)


def explained(x: Tensor, labels: Tensor, clusters: int) -> float:
    """The share of the rows' variance that the labels account for."""
    within = (x - _means(x, labels, clusters)[labels]).square().sum()
    return float(1 - within / (x - x.mean(0)).square().sum().clamp_min(1e-12))


def discriminant(x: Tensor, labels: Tensor, clusters: int) -> tuple[Tensor, Tensor]:
    """Linear discriminant analysis: the weights [features, clusters] and the biases."""
    means = _means(x, labels, clusters)
    residuals = x - means[labels]
    weights = torch.linalg.solve(_regularised(residuals.T @ residuals / len(x), 0.05), means.T)
    return weights, -(means * weights.T).sum(1) / 2
