"""Joins the heads' scores into one score, and their maps into one heat map."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from models.heads.scorer import BACKGROUND, Maps, Recipe, Scorers, Scores
from models.scoring.calibration import location_and_spread

ALL_HEADS = "mean of all heads"


@dataclass(frozen=True)
class Fusion:
    """Heads have different units. Each is measured in standard deviations of good parts."""

    recipe: Recipe
    scales: dict[str, tuple[float, float]]  # Each head's mean score on good parts, and deviation.
    floors: dict[str, float]  # The usual value in each head's map.

    @classmethod
    def measure(cls, recipe: Recipe, scores: Sequence[Scores], medians: Sequence[Scores]) -> Fusion:
        """From the scores and the map medians of good images that the heads have not seen."""
        scales = {name: location_and_spread([row[name] for row in scores]) for name in scores[0]}
        floors = {name: float(np.median([row[name] for row in medians])) for name in scales}
        return cls(recipe, scales, floors)

    def standardise(self, scores: Scores) -> Scores:
        return {name: (scores[name] - mean) / unit for name, (mean, unit) in self.scales.items()}

    def fuse(self, scores: Scores, recipe: Recipe | None = None) -> float:
        """A soft maximum of the votes, so that any one of them can reject the part."""
        z = self.standardise(scores)
        votes = [
            sum(w * z[name] for name, w in vote.weights.items()) / sum(vote.weights.values())
            - vote.offset
            for vote in (recipe or self.recipe).votes
        ]
        return float(np.logaddexp.reduce(votes))

    def by_model(self, scores: Scores) -> Scores:
        """The SP-VAE alone, and all the other heads together."""
        svdd = self.fuse(scores, self.recipe.without("sp_vae"))
        return {"sp_vae": self.standardise(scores)["sp_vae"], "svdd": svdd}

    def self_test_scores(self, scores: Scores) -> Scores:
        """The mean of all heads, and then each head. Models of release 0.2 store only the mean."""
        z = self.standardise(scores)
        return {ALL_HEADS: float(np.mean(list(z.values())))} | dict(sorted(z.items()))

    def heat(self, maps: Maps, scorers: Scorers) -> np.ndarray:
        """For each patch: 0 if it is ordinary, 1 if it is like the worst patch of a good part."""
        heat: np.ndarray = np.zeros((1, 1), np.float32)
        for name, share in self.recipe.heat.items():
            floor, (mean, deviation) = self.floors[name], self.scales[name]
            peak = mean + scorers[name].background * floor
            level = (maps[name] - floor) * (share / max(peak - floor, deviation))
            heat = level + (
                heat if heat.shape == level.shape else cv2.resize(heat, level.shape[::-1])
            )
        return heat - BACKGROUND * np.sort(heat, axis=None)[heat.size // 2]
