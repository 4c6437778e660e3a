"""Gradient descent that keeps points on their manifold."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from models.geometry.space import geoopt
from models.numerics.replay import repeat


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

    def find_gradients() -> None:
        with torch.enable_grad():
            gradients = torch.autograd.grad(loss(), flat + curved)
        for parameter, gradient in zip(flat + curved, gradients, strict=True):
            parameter.grad = gradient.contiguous()

    def update(step: int) -> None:
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = rate * min(1.0, 2 * (1 - step / steps))
            optimiser.step()

    repeat(find_gradients, steps, flat[0].device, update)


def random_rows(x: Tensor, count: int) -> Tensor:
    return x[torch.randint(len(x), (count,))]
