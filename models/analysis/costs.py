"""Chooses a threshold from labelled parts, and from what each kind of mistake costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.analysis.labelled import Rate, Scored
from models.errors import BadFolder

SHOWN_SHARES = (0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)  # Of the defects that are caught.


@dataclass(frozen=True)
class Choice:
    threshold: float
    caught: Rate
    false_rejects: Rate  # Of the labelled good parts and the held-out training images together.

    def cost(self, escape_cost: float, defect_rate: float) -> float:
        """The mean cost of a part, in false rejects."""
        escapes = 1 - self.caught.count / self.caught.of
        rejects = self.false_rejects.count / self.false_rejects.of
        return defect_rate * escape_cost * escapes + (1 - defect_rate) * rejects


class Choices:
    def __init__(self, rows: Sequence[Scored], held_out: Sequence[float]) -> None:
        def scores(defective: bool) -> list[float]:
            own = (row for row in rows if row.item.defective == defective)
            # An uninspectable part is stopped at any threshold.
            return [math.inf if row.reason else row.score for row in own]

        self._bad, self._good = np.sort(scores(True)), np.sort([*scores(False), *held_out])
        if not len(self._bad):
            raise BadFolder("a threshold is chosen from defects: put some in test/KIND")
        levels = np.unique([*self._bad, *self._good])
        levels = levels[np.isfinite(levels)]
        # Midway between scores, so that no part lies on the threshold.
        self._all = [self.at(t) for t in (levels[0] - 0.1, *(levels[1:] + levels[:-1]) / 2)]
        self._all.append(self.at(levels[-1] + 0.1))

    def at(self, threshold: float) -> Choice:
        def above(scores: np.ndarray) -> Rate:
            return Rate(len(scores) - int(scores.searchsorted(threshold, "right")), len(scores))

        return Choice(float(threshold), above(self._bad), above(self._good))

    def cheapest(self, escape_cost: float, defect_rate: float) -> Choice:
        """Of equal costs, the lowest threshold wins."""
        return min(self._all, key=lambda choice: choice.cost(escape_cost, defect_rate))

    def spread(self) -> set[Choice]:
        """The highest threshold that catches each of several shares of the defects."""
        return {
            next(c for c in reversed(self._all) if c.caught.count >= share * c.caught.of)
            for share in SHOWN_SHARES
        }
