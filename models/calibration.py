"""From a reading's raw maps to one score, and from a score to a p-value.

Everything here is measured on good images that the models had not been fitted to.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

Maps = Mapping[str, np.ndarray]

LOCAL = {"sp_vae": 0.15, "novelty": 0.45, "flaw": 0.4}
GLOBAL = {"layout": 0.85, "positions": 0.15}
PEAKED = (*LOCAL, "detail")
HANDICAP = 1.0  # Deviations by which other evidence must lead to outweigh the local heads.
PEAK_CELLS = 3
BACKGROUND = 0.5  # How much of a map's median to discount: new material lifts all of it.


def raw_scores(maps: Maps) -> dict[str, float]:
    scores = {"layout": float(maps["layout"].mean()), "positions": float(maps["positions"].max())}
    for name in filter(maps.__contains__, PEAKED):
        cells = np.sort(maps[name], axis=None)
        scores[name] = float(cells[-PEAK_CELLS:].mean() - BACKGROUND * cells[len(cells) // 2])
    return scores


def _location_and_spread(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Mean and deviation, with far outliers pulled in: one may be a defect among the good."""
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    tame = np.minimum(values, median + 3 * (high - low))
    return float(tame.mean()), max(float(tame.std(ddof=1)), 0.01 * abs(float(median)), 1e-6)


@dataclass(frozen=True)
class Fusion:
    """Puts every head's score in deviations above that of good parts, and joins them."""

    scales: dict[str, tuple[float, float]]  # A head's mean score and its deviation.
    floors: dict[str, float]  # Its map's usual level.

    @classmethod
    def measure(
        cls, scores: Sequence[dict[str, float]], medians: Sequence[dict[str, float]]
    ) -> "Fusion":
        scales = {name: _location_and_spread([row[name] for row in scores]) for name in scores[0]}
        return cls(
            scales, {name: float(np.median([row[name] for row in medians])) for name in scales}
        )

    def standardise(self, scores: dict[str, float]) -> dict[str, float]:
        return {name: (scores[name] - mean) / unit for name, (mean, unit) in self.scales.items()}

    def fuse(self, scores: dict[str, float], local: Mapping[str, float] = LOCAL) -> float:
        """A soft maximum of local, frame-wide and finest evidence: any of them may reject."""
        z = self.standardise(scores)
        near, wide = (sum(w * z[name] for name, w in part.items()) for part in (local, GLOBAL))
        finest = z.get("detail", z["flaw"])
        evidence = near / sum(local.values()), wide - HANDICAP, finest - HANDICAP
        return float(np.logaddexp.reduce(evidence))

    def by_model(self, scores: dict[str, float]) -> dict[str, float]:
        svdd = {name: weight for name, weight in LOCAL.items() if name != "sp_vae"}
        return {"sp_vae": self.standardise(scores)["sp_vae"], "svdd": self.fuse(scores, svdd)}

    def heat(self, maps: Maps) -> np.ndarray:
        """How unusual each cell is: 0 for an ordinary one, 1 for the worst of a usual good part."""

        def level(name: str) -> np.ndarray:
            floor = self.floors[name]
            peak = self.scales[name][0] + (BACKGROUND * floor if name in PEAKED else 0)
            return (maps[name] - floor) / max(peak - floor, self.scales[name][1])

        heat = np.sum([weight * level(name) for name, weight in LOCAL.items()], 0)
        # Where a piece is missing, only the positions know the place.
        heat = 0.8 * heat + 0.2 * cv2.resize(level("positions"), heat.shape[::-1])
        if "detail" in maps:
            heat = 0.6 * cv2.resize(heat, maps["detail"].shape[::-1]) + 0.4 * level("detail")
        return np.asarray(heat - BACKGROUND * np.sort(heat, axis=None)[heat.size // 2])


@dataclass(frozen=True)
class Calibration:
    """The chance that a good part scores above a value, by rank among unseen good parts.

    The next good part beats the i-th highest of n with chance i / (n + 1). Above the highest,
    the chance is extrapolated as the tail of a Gumbel law, as befits a maximum over cells.
    """

    scores: list[float]

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray, float]:
        scores = np.sort(self.scores)
        log_chances = np.log(np.arange(len(scores), 0, -1) / (len(scores) + 1))
        spread = max(_location_and_spread(scores)[1], 0.5)
        return scores, log_chances, spread * math.sqrt(6) / math.pi

    def p_value(self, score: float) -> float:
        scores, log_chances, tail = self._curve
        beyond = max(score - scores[-1], 0) / tail
        return math.exp(np.interp(score, scores, log_chances, left=0) - beyond)

    def threshold(self, rate: float) -> float:
        scores, log_chances, tail = self._curve
        beyond = max(log_chances[-1] - math.log(rate), 0) * tail
        return float(np.interp(-math.log(rate), -log_chances, scores) + beyond)

    @property
    def lowest_rate(self) -> float:
        """The lowest false-reject rate that needs no extrapolation."""
        return 1 / (len(self.scores) + 1)
