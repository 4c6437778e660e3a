"""What every head offers. CONTRIBUTING.md shows how to add one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.heads.scorer import PEAK_PATCHES, Maps, Scorer
from models.members import Members

if TYPE_CHECKING:
    from models.heads.training_set import TrainingSet

GRID = 8  # Frame heads see the mean features of GRID x GRID areas of the frame.
# The tangent length that a typical good patch is scaled to. Further out, the ball magnifies the
# noise of the good patches that lie nearest its edge, and accuracy falls.
TYPICAL_LENGTH = 0.05


@dataclass(frozen=True)
class HeadsConfig:
    """A stored model may lack a newer field. So its default must be what older models did."""

    curvature: float = -1.0
    features: int = 384  # Of a patch, after the projection.
    hidden: int = 256
    latent: int = 48
    vae_blocks: int = 0
    vae_weight: float = 0.15  # In the vote that it shares with the novelty and flaw heads.
    relative_error: float = 0.0  # How much the reconstruction's size scales the SP-VAE's error.
    directions: int = 128  # Outputs of the flaw head's metric.
    centres: int = 1536  # Of the novelty head and the flaw head.
    layouts: int = 256  # Centres of the layout head.
    positions: int = 1  # Centres of the positions head.
    wholes: int = 0  # Centres of the whole head. 0 unless the parts are aligned.
    detail_centres: int = 0  # Above 0, tiles come at twice the resolution for the detail head.
    taught_good_patches: int = 0
    defects: int = 0  # Examples of the taught head.
    taught_candidates: int = 0  # So many of a frame's patches are compared with them. 0: all.
    taught_peak: int = PEAK_PATCHES  # Its score is the mean of so many of those.
    taught_offset: float = 0.0  # Of the vote that the taught head shares with the patch vote.
    layout_defects: int = 0  # Examples of the taught layout head.
    peak_patches: int = PEAK_PATCHES  # For the heads that are `broad`.
    whole_offset: float = 0.0  # Of the whole head's vote.
    fine_head_offset: float = 2  # Of the vote that the flaw or detail head has by itself.

    @property
    def detail(self) -> bool:
        return self.detail_centres > 0


class VoteGroup(NamedTuple):
    """Heads in one group are averaged into one vote. Any single vote can reject a part."""

    name: str
    offset: float = 0
    with_patch_vote: bool = False  # The patch vote joins this one, with a weight of 1.


PATCH_VOTE, LAYOUT_VOTE = VoteGroup("patches"), VoteGroup("layout", 1)


@dataclass
class TileFeatures:
    patches: Tensor  # [batch, rows, columns, features], after the projection
    fine: Tensor | None = None  # The backbone's own features at twice the resolution, if any.
    # Set by the novelty head if it was taught: 1 for most patches, less near a good lesson.
    lesson_discount: Tensor | None = None


@dataclass(frozen=True)
class FrameFeatures:
    grid: Tensor  # [batch, GRID, GRID, features]
    token: Tensor  # [batch, 1, 1, width]

    @classmethod
    def of(cls, grid: np.ndarray, token: np.ndarray) -> FrameFeatures:
        """A batch of one frame."""
        return cls(*(torch.tensor(values[None]).float() for values in (grid, token)))


class PatchMap(NamedTuple):
    values: Tensor  # [batch, rows, columns]. Higher is more unusual.
    points: Tensor | None = None  # A point for each patch, if the head gives an embedding.
    features: Tensor | None = None  # Features of its own, if its `learn_good` needs them.


@dataclass(frozen=True)
class GoodLesson:
    """An image that the engineer says is good."""

    frame: FrameFeatures
    patches: Tensor  # [n, features] of its most unusual patches.
    own_patches: dict[str, Tensor]  # The same, for each head that has features of its own.


class Head(Scorer, nn.Module, ABC):
    """Owns one anomaly map: its fitting, its score, its vote, and what rules and lessons do."""

    name: ClassVar[str]  # Also the name of its file, and of its map.
    order: ClassVar[int] = 100  # Heads are fitted and run in this order.
    # Its score is the mean of more patches at a higher resolution, so that dust counts less.
    broad: ClassVar[bool] = False
    heat_share: ClassVar[float] = 0  # Its share of the heat map, from which the mask is cut.
    learns_usual: ClassVar[bool] = True  # If false, it learns only the lessons that it finds odd.

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__()

    @classmethod
    def wanted(cls, config: HeadsConfig) -> bool:
        """Whether a new model gets this head."""
        return True

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        """Its weight in each vote that it takes part in."""
        return {VoteGroup(cls.name): 1}

    @classmethod
    def heat(cls, config: HeadsConfig) -> float:
        """Its `heat_share` in a model of these sizes."""
        return cls.heat_share

    @classmethod
    def score(cls, maps: Maps, config: HeadsConfig) -> float:
        """Its image score in a model of these sizes."""
        return cls.image_score(maps[cls.name], config.peak_patches if cls.broad else PEAK_PATCHES)

    @abstractmethod
    def fit(self, data: TrainingSet) -> None: ...

    def learn_good(self, lesson: GoodLesson) -> None:
        """Lowers the map on parts like this one. It must not raise the map anywhere."""

    def after_lessons(self, values: Tensor, features: Any, lessons: Sequence[GoodLesson]) -> Tensor:
        """What `learn_good` would make of these held-out values. The threshold follows this.

        `features` are of the kind that `forward` takes. The default errs towards a high threshold.
        """
        return values

    def sizes(self) -> dict[str, int]:
        """The fields of `HeadsConfig` that lessons have changed."""
        return {}

    def prepare(self) -> None:
        """Is called once before scoring, when the head is on its device."""


class PatchHead(Head):
    embedding: ClassVar[str | None] = None  # The `of` of /embed that gives the mean of its points.

    @abstractmethod
    def forward(self, features: TileFeatures) -> PatchMap: ...


class FrameHead(Head):
    """Sees the whole frame at once, after all of its tiles."""

    background = 0
    local = False

    @abstractmethod
    def forward(self, features: FrameFeatures) -> Tensor:
        """A map [batch, rows, columns] of any size."""


HEADS: Members[type[Head]] = Members(__package__)


def in_order(names: Iterable[str]) -> list[type[Head]]:
    return sorted((HEADS[name] for name in names), key=lambda head: (head.order, head.name))
