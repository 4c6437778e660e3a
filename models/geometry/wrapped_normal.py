"""The wrapped normal: a Gaussian in the tangent space, mapped onto the manifold at its mean."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from models.geometry.space import TINY, Space, norm, square

WINDINGS = 4


@dataclass(frozen=True)
class WrappedNormal:
    space: Space
    mean: Tensor  # [..., d]
    scale: Tensor  # [..., d], in units of geodesic distance

    def rsample(self) -> Tensor:
        """z = μ ⊕ exp₀(v / 2) with v ~ N(0, σ²), so that d(μ, z) = ‖v‖."""
        v = self.scale * torch.randn_like(self.mean)
        return self.space.add(self.mean, self.space.exp0(v / 2))

    def log_prob(self, z: Tensor) -> Tensor:
        """log Σ N(v; 0, σ²) |r / sin_k r|^(d-1) with r = ‖v‖, per unit of Riemannian volume.

        The sum is over every v that maps to z. There is one, or on the sphere one per winding.
        """
        offset = self.space.add(-self.mean, z)
        length, d = norm(offset), z.shape[-1]
        r = 2 * self.space.artan(length)
        sine = self.space.sin(r).abs().clamp_min(TINY)
        if self.space.k > 0:
            turns = torch.arange(-WINDINGS, WINDINGS + 1, dtype=z.dtype, device=z.device)
            r = r + turns * 2 * math.pi / math.sqrt(self.space.k)
        terms = (d - 1) * (r.abs() / sine).log() - r * r * square(offset / length / self.scale) / 2
        return terms.logsumexp(-1) - self.scale.log().sum(-1) - d * math.log(2 * math.pi) / 2
