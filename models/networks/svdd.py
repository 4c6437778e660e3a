"""Hyperbolic support vector data description: a score is the distance to the nearest centre."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from models.geometry.layers import HyperbolicLinear, NearestCentre
from models.geometry.space import Space


@dataclass(frozen=True)
class SVDDConfig:
    widths: tuple[int, ...]  # Output sizes: the encoder, then each hyperbolic linear layer.
    centres: int
    curvature: float = -1.0


class SVDD(nn.Module):
    """Wraps any encoder that has no biases. With one centre, this is the paper's model.

    Its centres are frozen and it has no biases, so it cannot collapse to a constant.
    """

    def __init__(self, config: SVDDConfig, encoder: nn.Module) -> None:
        super().__init__()
        self.space = Space(config.curvature)
        self.encoder = encoder
        self.layers = nn.Sequential(
            *(HyperbolicLinear(self.space, *widths) for widths in pairwise(config.widths))
        )
        self.centres = NearestCentre(self.space, config.widths[-1], config.centres)

    def embed(self, x: Tensor) -> Tensor:
        return self.layers(self.space.exp0(self.encoder(x)))

    def distance_to(self, others: Tensor, x: Tensor) -> Tensor:
        """What `forward` would give for x, if the `others` were the only centres."""
        centres = NearestCentre(self.space, 1, 1)
        centres.place(self.embed(others))
        distances: Tensor = centres(self.embed(x))
        return distances

    def loss(self, x: Tensor) -> Tensor:
        """Mean d(φ(x), c)², the paper's equation 4. The optimiser adds the weight decay."""
        return self.forward(x)[0].square().mean()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The distance to the nearest centre, and the point itself."""
        points = self.embed(x)
        return self.centres(points), points


class GridSVDD(nn.Module):
    """An SVDD with separate centres for each position of a coarse grid over the frame.

    Patch scores cannot detect a missing piece, because every remaining patch looks good.
    """

    origin: Tensor

    def __init__(
        self, side: int, window: int, features: int, centres: int, curvature: float
    ) -> None:
        super().__init__()
        self.side, self.window, self.space = side, window, Space(curvature)
        self.encoder = nn.Linear(features, features, bias=False)
        self.register_buffer("origin", torch.zeros(side * side, features))
        self.centres = NearestCentre(self.space, features, centres, groups=side * side)

    def pool(self, grid: Tensor) -> Tensor:
        """Window means of [batch, bands, bands, features], as [batch, positions, features]."""
        if self.window > 1:
            stride = (grid.shape[1] - self.window) // (self.side - 1)
            grid = nn.functional.avg_pool2d(grid.movedim(3, 1), self.window, stride).movedim(1, 3)
        return grid.flatten(1, 2)

    def embed(self, grid: Tensor) -> Tensor:
        return self.space.exp0(self.encoder(self.pool(grid) - self.origin))

    def forward(self, grid: Tensor) -> Tensor:
        distance: Tensor = self.centres(self.embed(grid))
        return distance.unflatten(1, (self.side, self.side))
