"""The stereographic model of curvature k in closed form, with geoopt's conventions.

geoopt's own functions branch on tensor values, which a CUDA graph cannot capture. They also lose
range in float32. These functions branch only on k, and are tested against geoopt in float64.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any
lazy from unittest.mock import patch

import torch
from torch import Tensor

TINY = 1e-12
EDGE = 1 - 1e-6  # The nearest that float32 can usefully come to the ball's boundary.


def square(x: Tensor) -> Tensor:
    return (x * x).sum(-1, keepdim=True)


def norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).clamp_min(TINY**0.5)


def _asinh(x: Tensor) -> Tensor:
    """torch's asinh is not vectorised on a CPU, so it is several times slower on large tensors."""
    if not x.is_cpu or x.numel() < 4096:
        return x.asinh()
    sign, xx = x.new_ones(()).copysign(x.detach()), x * x
    return sign * (sign * x + xx / (1 + (1 + xx).sqrt())).log1p()


@cache
def geoopt() -> Any:
    """Imports geoopt on demand, since only training needs it.

    It marks its functions with `torch.jit.script`, which torch no longer has. They run without.
    """
    with patch("torch.jit.script", lambda function: function, create=True):
        import geoopt
    return geoopt


@dataclass(frozen=True)
class Space:
    k: float

    def _trig(self, x: Tensor, on_ball: Any, on_sphere: Any) -> Tensor:
        if self.k == 0:
            return x
        root, function = math.sqrt(abs(self.k)), on_ball if self.k < 0 else on_sphere
        return function(x) if root == 1 else function(root * x) / root

    def tan(self, x: Tensor) -> Tensor:
        return self._trig(x, lambda t: t.tanh().clamp(-EDGE, EDGE), torch.tan)

    def artan(self, x: Tensor) -> Tensor:
        return self._trig(x, lambda t: t.clamp(-EDGE, EDGE).atanh(), torch.atan)

    def sin(self, x: Tensor) -> Tensor:
        return self._trig(x, torch.sinh, torch.sin)

    def arsin(self, x: Tensor) -> Tensor:
        return self._trig(x, _asinh, lambda t: t.clamp(-EDGE, EDGE).asin())

    def room(self, x: Tensor) -> Tensor:
        """1 + k‖x‖², which equals 2 / λ for the conformal factor λ."""
        return (1 + self.k * square(x)).clamp_min(1 - EDGE)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """x ⊕ y = ((1 - 2k⟨x,y⟩ - k‖y‖²) x + (1 + k‖x‖²) y) / (1 - 2k⟨x,y⟩ + k²‖x‖²‖y‖²)."""
        k, xx, yy = self.k, square(x), square(y)
        shared = 1 - 2 * k * (x * y).sum(-1, keepdim=True)
        return ((shared - k * yy) * x + (1 + k * xx) * y) / (shared + k * k * xx * yy).clamp_min(
            TINY
        )

    def exp0(self, v: Tensor) -> Tensor:
        """tan_k(‖v‖) v / ‖v‖: a point at distance 2‖v‖ from the origin."""
        length = norm(v)
        return v * (self.tan(length) / length)

    def log0(self, x: Tensor) -> Tensor:
        length = norm(x)
        return x * (self.artan(length) / length)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        """2 artan_k ‖-x ⊕ y‖."""
        return 2 * self.artan(norm(self.add(-x, y))).squeeze(-1)

    def geodesic(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        """x ⊕ t ⊗ (-x ⊕ y), for each t from 0 at x to 1 at y."""
        return self.add(x, self.exp0(t[:, None] * self.log0(self.add(-x, y))))

    def moments(self, x: Tensor) -> Tensor:
        """(λx, λ - 1), the point on the hyperboloid or sphere. Sums of these give barycentres."""
        conformal = 2 / self.room(x)
        return torch.cat([conformal * x, conformal - 1], -1)

    def from_moments(self, total: Tensor) -> Tensor:
        """½ ⊗ (Σλx / Σ(λ - 1)), in a form that never gives the antipode on the sphere."""
        spatial, axial = total[..., :-1], total[..., -1:]
        length = (axial * axial + self.k * square(spatial)).clamp_min(TINY).sqrt()
        return spatial / (axial + length).clamp_min(TINY)

    def barycentre(self, x: Tensor) -> Tensor:
        """The gyrobarycentre of [..., points, d]."""
        return self.from_moments(self.moments(x).mean(-2))

    def attach(self, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        """The same points, as a parameter that RiemannianAdam moves along the manifold."""
        manifold = geoopt().Stereographic(float(self.k))
        return geoopt().ManifoldParameter(parameter.data, manifold=manifold)
