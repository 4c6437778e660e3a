"""Projects embeddings to the Poincaré disc. The projection is stored, so new images can use it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from models.geometry.space import Space

SPREAD = 0.3  # A typical good image is scaled to this tangent length in the disc.


def _tangents(points: Tensor, origin: Tensor, curvature: float) -> Tensor:
    space = Space(curvature)
    return space.log0(space.add(-origin, points))


@dataclass(frozen=True)
class DiscProjection:
    """PCA in the tangent space at the good images' gyrobarycentre. It does not keep distances."""

    curvature: float
    origin: list[float]
    axes: list[list[float]]

    @classmethod
    def of(cls, embeddings: np.ndarray, curvature: float) -> DiscProjection:
        points = torch.from_numpy(embeddings).double()
        origin = Space(curvature).barycentre(points)
        _, singular_values, axes = torch.linalg.svd(_tangents(points, origin, curvature))
        typical = singular_values[:2].norm().clamp_min(1e-6) / len(points) ** 0.5
        return cls(curvature, origin.tolist(), (axes[:2] * SPREAD / typical).tolist())

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor]:
        return torch.tensor(self.origin).double(), torch.tensor(self.axes).double()

    def __call__(self, embeddings: np.ndarray) -> np.ndarray:
        origin, axes = self._tensors
        tangents = _tangents(torch.from_numpy(embeddings).double(), origin, self.curvature)
        return Space(-1.0).exp0(tangents @ axes.T).numpy()
