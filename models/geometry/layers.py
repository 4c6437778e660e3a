"""Layers whose inputs are points of a curved space."""

import torch
from torch import Tensor, nn

from models.geometry.space import TINY, Space, norm, square


class Gyroplane(nn.Module):
    """‖a‖ times the signed distance to each hyperplane {z : ⟨-p ⊕ z, a⟩ = 0}.

    sin_k(distance) = 2⟨-p ⊕ z, a⟩ / ((1 + k‖-p ⊕ z‖²) ‖a‖). When this is expanded, the denominator
    of the Möbius sum cancels. So one matrix product computes all planes.
    """

    def __init__(self, space: Space, inputs: int, planes: int) -> None:
        super().__init__()
        self.space = space
        self.normal = nn.Parameter(torch.randn(planes, inputs) / inputs**0.5)
        self.point = nn.Parameter(torch.zeros(planes, inputs))
        self._frozen: tuple[Tensor, Tensor] | None = None

    def freeze(self) -> None:
        """Caches the planes. Call it after training, when the layer is on its device."""
        self._frozen = self._planes()

    def _planes(self) -> tuple[Tensor, Tensor]:
        k, p, length = self.space.k, self.point, norm(self.normal)
        a = self.normal / length
        offset = (p * a).sum(-1, keepdim=True) / self.space.room(p)
        return torch.cat([a - 2 * k * offset * p, -2 * offset], -1).T, length.T

    def forward(self, z: Tensor) -> Tensor:
        planes, lengths = self._frozen or self._planes()
        return self.space.arsin(self.space.moments(z) @ planes) * lengths


class HyperbolicLinear(nn.Module):
    """M ⊗ x = exp₀(M log₀ x). No bias: with one, an SVDD could map every input to a centre."""

    def __init__(self, space: Space, inputs: int, outputs: int) -> None:
        super().__init__()
        self.space = space
        self.linear = nn.Linear(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.space.exp0(self.linear(self.space.log0(x)))


class NearestCentre(nn.Module):
    """The geodesic distance to the nearest of many frozen centres.

    sin_k²(d / 2) = ‖x - c‖² / ((1 + k‖x‖²)(1 + k‖c‖²)). The part that depends on c is linear in (x,
    ‖x‖², 1), so the search is one matrix product. With `groups`, the input is [..., groups, d], and
    each point is compared only with the centres of its own group.
    """

    def __init__(self, space: Space, dimensions: int, centres: int, groups: int = 1) -> None:
        super().__init__()
        self.space, self.groups = space, groups
        self.search = nn.Linear(dimensions + 1, groups * centres).requires_grad_(False)

    @property
    def count(self) -> int:
        return len(self.search.weight) // self.groups

    def _weight_and_bias(self, centres: Tensor) -> tuple[Tensor, Tensor]:
        centres = centres.detach().reshape(self.groups, -1, centres.shape[-1])
        room = self.space.room(centres)
        return torch.cat([-2 * centres, torch.ones_like(room)], -1) / room, square(centres) / room

    def _set(self, weight: Tensor, bias: Tensor) -> None:
        self.search.weight = nn.Parameter(weight.flatten(0, 1), requires_grad=False)
        self.search.bias = nn.Parameter(bias.flatten(), requires_grad=False)

    def place(self, centres: Tensor) -> None:
        """Replaces all centres. Takes [centres, d] or [groups, centres, d]."""
        self._set(*self._weight_and_bias(centres))

    def add(self, centres: Tensor) -> None:
        known = (
            part.view(self.groups, self.count, -1)
            for part in (self.search.weight, self.search.bias)
        )
        self._set(
            *(
                torch.cat(pair, 1)
                for pair in zip(known, self._weight_and_bias(centres), strict=True)
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        gaps = self.search(torch.cat([x, square(x)], -1))
        gap = gaps.unflatten(-1, (self.groups, -1)).amin(-1)
        if self.groups > 1:
            gap = gap.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        return 2 * self.space.arsin((gap / self.space.room(x)).clamp_min(TINY).sqrt()).squeeze(-1)
