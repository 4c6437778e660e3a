"""Gradient descent that keeps points on their manifold."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from models.geometry.space import geoopt


def descend(
    parameters: Iterable[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    decay: float = 0.0,
) -> None:
    """Riemannian Adam. The learning rate falls to zero over the second half of the steps."""
    curved: list[Tensor] = []
    flat: list[Tensor] = []
    for parameter in parameters:
        (curved if isinstance(parameter, geoopt().ManifoldParameter) else flat).append(parameter)
    # In flat space it is plain Adam, which torch runs several times faster.
    optimisers = [torch.optim.Adam(flat, rate, (0.9, 0.95), weight_decay=decay, fused=True)]
    if curved:
        optimisers.append(geoopt().optim.RiemannianAdam(curved, rate, weight_decay=decay))
    for step in range(steps):
        with torch.enable_grad():
            loss().backward()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(1.0, 2 * (1 - step / steps))
            optimiser.step()
            optimiser.zero_grad()


def random_rows(x: Tensor, count: int) -> Tensor:
    return x[torch.randint(len(x), (count,))]
