"""From a score to a p-value, measured on good images that the models were not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


def location_and_spread(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Mean and deviation, with far outliers pulled in: one may be a defect among the good."""
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    tame = np.minimum(values, median + 3 * (high - low))
    return float(tame.mean()), max(float(tame.std(ddof=1)), 0.01 * abs(float(median)), 1e-6)


@dataclass(frozen=True)
class Calibration:
    """The chance that a good part scores above a value, by rank among unseen good parts.

    The next good part beats the i-th highest of n with chance i / (n + 1). Above the highest,
    the chance is extrapolated as the tail of a Gumbel law, as befits a maximum over patches.
    """

    scores: list[float]

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray, float]:
        scores = np.sort(self.scores)
        log_chances = np.log(np.arange(len(scores), 0, -1) / (len(scores) + 1))
        spread = max(location_and_spread(scores)[1], 0.5)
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
