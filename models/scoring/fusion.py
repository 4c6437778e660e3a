"""From a output's raw maps to one score and one heat map."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from models.scoring.calibration import location_and_spread

Maps = Mapping[str, np.ndarray]
Scores = dict[str, float]

PEAKED = ("sp_vae", "svdd", "novelty", "flaw", "detail")
PEAK_PATCHES = 3
BACKGROUND = 0.5  # How much of a map's median to discount: new material lifts all of it.


def raw_scores(maps: Maps) -> Scores:
    scores = {}
    if "layout" in maps:
        scores = {
            "layout": float(maps["layout"].mean()),
            "positions": float(maps["positions"].max()),
        }
    for name in filter(maps.__contains__, ("whole", "taught")):
        scores[name] = float(maps[name].max())
    for name in filter(maps.__contains__, PEAKED):
        patches = np.sort(maps[name], axis=None)
        scores[name] = float(
            patches[-PEAK_PATCHES:].mean() - BACKGROUND * patches[len(patches) // 2]
        )
    return scores


@dataclass(frozen=True)
class Vote:
    """A weighted mean of heads, which must lead the others by `offset` deviations to count."""

    weights: dict[str, float]
    offset: float = 0.0


@dataclass(frozen=True)
class Recipe:
    votes: tuple[Vote, ...]
    heat: dict[str, float]  # Each map's share of the heat, coarsest first.

    def without(self, head: str) -> "Recipe":
        kept = (({n: w for n, w in vote.weights.items() if n != head}, vote) for vote in self.votes)
        return Recipe(
            tuple(Vote(weights, vote.offset) for weights, vote in kept if weights), self.heat
        )


@dataclass(frozen=True)
class Fusion:
    """Puts every head's score in deviations above that of unseen good parts, and joins them."""

    recipe: Recipe
    scales: dict[str, tuple[float, float]]  # A head's mean score and its deviation.
    floors: dict[str, float]  # Its map's usual level.

    @classmethod
    def measure(
        cls, recipe: Recipe, scores: Sequence[Scores], medians: Sequence[Scores]
    ) -> "Fusion":
        scales = {name: location_and_spread([row[name] for row in scores]) for name in scores[0]}
        floors = {name: float(np.median([row[name] for row in medians])) for name in scales}
        return cls(recipe, scales, floors)

    def standardise(self, scores: Scores) -> Scores:
        return {name: (scores[name] - mean) / unit for name, (mean, unit) in self.scales.items()}

    def fuse(self, scores: Scores, recipe: Recipe | None = None) -> float:
        """A soft maximum of the votes: any of them may reject."""
        z = self.standardise(scores)
        votes = [
            sum(w * z[name] for name, w in vote.weights.items()) / sum(vote.weights.values())
            - vote.offset
            for vote in (recipe or self.recipe).votes
        ]
        return float(np.logaddexp.reduce(votes))

    def by_model(self, scores: Scores) -> Scores:
        svdd = self.fuse(scores, self.recipe.without("sp_vae"))
        return {"sp_vae": self.standardise(scores)["sp_vae"], "svdd": svdd}

    def proof(self, maps: Maps) -> float:
        """A number that any fault of any head moves, whichever of them vote."""
        return float(np.mean(list(self.standardise(raw_scores(maps)).values())))

    def heat(self, maps: Maps) -> np.ndarray:
        """For each patch: 0 if it is ordinary, 1 if it is like the worst of a usual good part."""
        heat: np.ndarray = np.zeros((1, 1), np.float32)
        for name, share in self.recipe.heat.items():
            floor, (mean, deviation) = self.floors[name], self.scales[name]
            peak = mean + (BACKGROUND * floor if name in PEAKED else 0)
            level = (maps[name] - floor) * (share / max(peak - floor, deviation))
            heat = level + (
                heat if heat.shape == level.shape else cv2.resize(heat, level.shape[::-1])
            )
        return heat - BACKGROUND * np.sort(heat, axis=None)[heat.size // 2]
