"""Gradient descent that keeps points on their manifold."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from models.geometry.space import geoopt
from models.numerics.replay import Replayed


class Descent:
    """Riemannian Adam on one loss. The loss must follow the rules of `Replayed`."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        loss: Callable[[], Tensor],
        decay: float = 0.0,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        curved: list[Tensor] = []
        flat: list[Tensor] = []
        for one in parameters:
            (curved if isinstance(one, geoopt().ManifoldParameter) else flat).append(one)
        # In flat space it is plain Adam, which torch runs several times faster.
        self.optimisers = [torch.optim.Adam(flat, betas=betas, weight_decay=decay, fused=True)]
        if curved:
            self.optimisers.append(geoopt().optim.RiemannianAdam(curved, weight_decay=decay))

        def find_gradients() -> None:
            with torch.enable_grad():
                gradients = torch.autograd.grad(loss(), flat + curved)
            for parameter, gradient in zip(flat + curved, gradients, strict=True):
                parameter.grad = gradient.contiguous()

        self._find_gradients = Replayed(find_gradients, flat[0].device)

    def step(self, rate: float) -> None:
        self._find_gradients()
        for optimiser in self.optimisers:
            optimiser.param_groups[0]["lr"] = rate
            optimiser.step()


def descend(
    parameters: Iterable[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    decay: float = 0.0,
) -> None:
    """The learning rate falls to zero over the second half of the steps."""
    descent = Descent(parameters, loss, decay, betas=(0.9, 0.95))
    for step in range(steps):
        descent.step(rate * min(1.0, 2 * (1 - step / steps)))


def random_rows(x: Tensor, count: int) -> Tensor:
    return x[torch.randint(len(x), (count,))]
