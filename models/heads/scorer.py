"""How an anomaly map becomes one number for the image, and how that number votes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np

Maps = Mapping[str, np.ndarray]
Scores = dict[str, float]

PEAK_PATCHES = 3
# This share of a map's median is subtracted, since a new batch of material raises the whole map.
BACKGROUND = 0.5


class Scorer:
    """The defaults suit a map with one value for each patch. A head overrides what differs."""

    background: ClassVar[float] = BACKGROUND  # As `image_score` subtracts it.
    local: ClassVar[bool] = True  # Each value of the map is about one patch.
    zone_cover: ClassVar[float] = 0.5  # `hide` lowers a place if zones cover this much of it.

    @classmethod
    def image_score(cls, anomaly_map: np.ndarray, peak_patches: int = PEAK_PATCHES) -> float:
        """The mean of the worst patches, less a share of the median patch."""
        values = np.sort(anomaly_map, axis=None)
        peak = values[-peak_patches:].tolist()  # NumPy is slow on so few numbers.
        return sum(peak) / len(peak) - cls.background * float(values[len(values) // 2])

    @classmethod
    def hide(cls, anomaly_map: np.ndarray, zones: np.ndarray, usual: float) -> np.ndarray:
        """The map, with every place inside the zones lowered to the `usual` value."""
        cover = cv2.resize(zones, anomaly_map.shape[::-1], interpolation=cv2.INTER_AREA)
        return np.where(cover >= cls.zone_cover, np.minimum(anomaly_map, usual), anomaly_map)


Scorers = Mapping[str, type[Scorer]]


@dataclass(frozen=True)
class Vote:
    """A weighted mean of head scores, less an offset. A larger offset makes it count less."""

    weights: dict[str, float]
    offset: float = 0.0


@dataclass(frozen=True)
class Recipe:
    """How the heads are joined into one score and one heat map."""

    votes: tuple[Vote, ...]
    heat: dict[str, float]  # Each map's share of the heat map. The coarsest map comes first.

    @property
    def voters(self) -> set[str]:
        return {name for vote in self.votes for name in vote.weights}

    def lowered(self, amount: float) -> Recipe:
        """Gives every frame a score that is lower by this much."""
        return Recipe(tuple(Vote(v.weights, v.offset + amount) for v in self.votes), self.heat)

    def without(self, head: str) -> Recipe:
        votes = (
            Vote({name: w for name, w in vote.weights.items() if name != head}, vote.offset)
            for vote in self.votes
        )
        return Recipe(tuple(vote for vote in votes if vote.weights), self.heat)
