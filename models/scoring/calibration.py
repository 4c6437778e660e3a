"""Converts a score to a p-value, using the scores of held-out good images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# For `Calibration.caution`. Parts that are not aligned, such as textures, vary in more ways.
ALIGNED_CAUTION, OTHER_CAUTION = 4.0, 14.0


def location_and_spread(values: Sequence[float] | np.ndarray) -> tuple[float, float]:
    """Mean and standard deviation. High outliers are clipped first, since they may be defects."""
    low, median, high = np.quantile(values, [0.1, 0.5, 0.9])
    clipped = np.minimum(values, median + 3 * (high - low))
    return float(clipped.mean()), max(float(clipped.std(ddof=1)), 0.01 * abs(float(median)), 1e-6)


@dataclass(frozen=True)
class Calibration:
    """The probability that a good part scores above a value, from the ranks of held-out scores.

    A new good part exceeds the i-th highest of n scores with probability i / (n + 1). Above the
    highest score, the probability is extrapolated with the tail of a Gumbel distribution, because a
    score is a maximum over patches.
    """

    scores: list[float]
    # The tail is 1 + caution / √n times as long, since few images miss the rarer good parts.
    caution: float = 0.0

    @cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray, float]:
        scores = np.sort(self.scores)
        log_p_values = np.log(np.arange(len(scores), 0, -1) / (len(scores) + 1))
        spread = max(location_and_spread(scores)[1], 0.5)
        spread *= 1 + self.caution / math.sqrt(len(scores))
        return scores, log_p_values, spread * math.sqrt(6) / math.pi

    def p_value(self, score: float) -> float:
        scores, log_p_values, gumbel_scale = self._curve
        beyond = max(score - scores[-1], 0) / gumbel_scale
        return math.exp(np.interp(score, scores, log_p_values, left=0) - beyond)

    def threshold(self, rate: float) -> float:
        scores, log_p_values, gumbel_scale = self._curve
        beyond = max(log_p_values[-1] - math.log(rate), 0) * gumbel_scale
        return float(np.interp(-math.log(rate), -log_p_values, scores) + beyond)

    @property
    def lowest_rate(self) -> float:
        """The lowest false-reject rate that needs no extrapolation."""
        return 1 / (len(self.scores) + 1)
