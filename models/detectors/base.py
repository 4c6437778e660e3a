"""What a runner needs of any network that inspects tiles."""

from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor, nn

from models.geometry.space import Space
from models.scoring.fusion import Recipe

GRID = 8  # Bands along each side of a frame, over which features are averaged.

Tensors = dict[str, Tensor]


class Detector(nn.Module, ABC):
    with_features = False  # Also give what teaching needs, if this network can be taught.

    @abstractmethod
    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        """For each tile, its maps, and its part of the sums that `summarise` takes."""

    @abstractmethod
    def summarise(self, sums: Tensors) -> Tensors:
        """For each frame, its frame-wide maps and its embeddings."""

    def compute_in(self, dtype: torch.dtype) -> None:
        """Gets ready to score, using this type where that is safe."""

    def constants(self, height: int, width: int) -> list[Tensor]:
        """Cached tensors that a pass over such tiles reads, for a CUDA graph to keep alive."""
        return []


class Network(Protocol):
    """A detector's sizes, as stored."""

    @property
    def recipe(self) -> Recipe: ...
    def detector(self) -> Detector: ...


def restore(network: Network, weights: Tensors, with_features: bool = False) -> Detector:
    with torch.device("meta"):
        detector = network.detector()
    detector.load_state_dict(weights, assign=True)
    detector.with_features = with_features
    return detector


def pool(patches: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[batch, rows, columns, d] to [batch, bands, bands, d], by the shares of `tiling.shares`."""
    return columns[:, None] @ (rows @ patches.flatten(2)).unflatten(2, patches.shape[2:])


def frame_shares(rows: Tensor, columns: Tensor) -> Tensor:
    """[batch, 1, patches]: how much of the frame each patch of a tile speaks for."""
    return (rows.mean(1)[:, :, None] * columns.mean(1)[:, None]).flatten(1)[:, None]


def barycentre_sums(space: Space, points: Tensor, shares: Tensor) -> Tensor:
    """A tile's part of the frame's gyrobarycentre, from a point for each of its patches."""
    return torch.bmm(shares, space.moments(points).flatten(1, 2)).flatten(1)
