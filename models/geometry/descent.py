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
    optimiser = geoopt().optim.RiemannianAdam(parameters, rate, weight_decay=decay)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min(1.0, 2 * (1 - step / steps))
        optimiser.zero_grad()
        with torch.enable_grad():
            loss().backward()
        optimiser.step()


def random_rows(x: Tensor, count: int) -> Tensor:
    return x[torch.randint(len(x), (count,))]
