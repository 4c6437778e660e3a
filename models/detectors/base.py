"""What every detector offers: a network for the runner, and a config that is stored."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from models.geometry.space import Space
from models.heads.scorer import Maps, Recipe, Scorers, Scores
from models.members import Members

Tensors = dict[str, Tensor]


class Detector(nn.Module, ABC):
    with_features = False  # Also give the features that teaching needs, if it can be taught.

    @abstractmethod
    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        """Returns each tile's maps, and the sums that the tile adds to its frame.

        `rows` and `columns` say where the tile lies in its frame: see `tiling.shares`.
        """

    @abstractmethod
    def summarise(self, sums: Tensors) -> Tensors:
        """From the sums over all tiles of each frame, its frame-wide maps and its embeddings."""

    def patch_maps(self) -> list[str]:
        """The names of the maps in which a patch beside a located part should count less."""
        return []

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Gets ready to score on this device, using `dtype` where that is safe."""
        self.to(device)

    def constants(self, height: int, width: int) -> list[Tensor]:
        """Cached tensors that a pass over such tiles reads. A CUDA graph must keep them."""
        return []


class DetectorConfig(ABC):
    """A detector's sizes, and how its maps are scored."""

    name: ClassVar[str]
    pixel_maps: ClassVar[tuple[str, ...]] = ()  # Extra maps with a value for every pixel.

    @property
    @abstractmethod
    def curvature(self) -> float: ...

    @property
    @abstractmethod
    def scorers(self) -> Scorers:
        """One for each map that has an image score."""

    @property
    @abstractmethod
    def recipe(self) -> Recipe: ...

    @abstractmethod
    def build(self) -> Detector: ...

    def restore(self, weights: Tensors, with_features: bool = False) -> Detector:
        with torch.device("meta"):
            detector = self.build()
        detector.load_state_dict(weights, assign=True)
        detector.with_features = with_features
        return detector

    def raw_scores(self, maps: Maps) -> Scores:
        """Of the scorers whose maps are given."""
        return {name: self._score(name, maps) for name in self.scorers if name in maps}

    def _score(self, name: str, maps: Maps) -> float:
        return self.scorers[name].image_score(maps[name])


DETECTORS: Members[type[DetectorConfig]] = Members(__package__)


def pool(patches: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """What a tile [batch, rows, columns, d] adds to its frame's means [batch, GRID, GRID, d]."""
    return columns[:, None] @ (rows @ patches.flatten(2)).unflatten(2, patches.shape[2:])


def frame_shares(rows: Tensor, columns: Tensor) -> Tensor:
    """[batch, 1, patches]: the weight of each patch of a tile in a mean over the whole frame."""
    return (rows.mean(1)[:, :, None] * columns.mean(1)[:, None]).flatten(1)[:, None]


def barycentre_sums(space: Space, points: Tensor, shares: Tensor) -> Tensor:
    """What a tile adds to its frame's gyrobarycentre, from a point for each of its patches."""
    return torch.bmm(shares, space.moments(points).flatten(1, 2)).flatten(1)
