"""Scores each training image with heads that never saw it, and finds the defects among them.

Defects in the training folder do two harms. They raise the threshold, and they teach the heads
that their like is good, so that similar defects also hide each other here.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from models.heads.scorer import Recipe
from models.runners.base import runner_for
from models.training.evidence import HeldOut
from models.training.job import Job, Learner, Trained

FOLDS = 4
ROUNDS = 3
TRUSTED = 0.75  # This share of the images, the most usual ones, is taken to be good.
# Heights, in deviations above the median image.
FAR = 7.0  # A defect, or so rare that the threshold must not follow it.
SUSPECT = 3.8  # The limit in a folder that is known to hold defects.
# It is known, if several images pass one of these heights, and more than this share of them all.
USUAL_SHARES = {SUSPECT: 0.12, 5.0: 0.07}
GAP = 1.4
LEAST_SPREAD = 0.8  # Of the score, which is in deviations already. Few images may show less.


@dataclass(frozen=True)
class Screened:
    good: list[HeldOut]  # One for each group of near-copies, up to the limit.
    suspects: list[int]  # Images that look defective, worst first.
    trained: Trained  # Of the last fold.


class Screening:
    def __init__(self, job: Job, learner: Learner, groups: np.ndarray, most: int) -> None:
        """At most `most` groups of near-copies are calibrated on. A group stays in one fold."""
        self._job, self._learner = job, learner
        self._group = np.random.default_rng(job.seed).permutation(groups.max() + 1)[groups]
        self._firsts = np.unique(self._group, return_index=True)[1]  # Each stands for its group.
        self._sample = self._firsts[:most].tolist()

    def one_fold(self, keep_outliers: bool) -> Screened:
        """For a network that takes hours to train. Only the held-out quarter is checked."""
        trained, rows = self._held_out(self._group % FOLDS != 0, self._sample)
        heights = _Scale(trained.network.recipe, rows).heights(rows)
        return self._result(rows, {} if keep_outliers else _above(heights, FAR), trained)

    def every_fold(self, keep_outliers: bool, oddness: np.ndarray) -> Screened:
        """`oddness` is higher for images that are less like the others."""
        if keep_outliers:
            trained, rows = self._cross_fit(self._sample, distrusted=())
            return self._result(rows, {}, trained)
        oddness = oddness[self._firsts]
        odd = self._firsts[oddness.argsort()[math.ceil(TRUSTED * len(oddness)) :]].tolist()
        images = sorted({*self._sample, *odd})
        trained, rows = self._cross_fit(images, distrusted=())
        scale = _Scale(trained.network.recipe, self._sampled(rows))
        heights = scale.heights(rows)
        # Heads that have seen none of the odd images show the defects that hide each other.
        unhidden = scale.heights(self._held_out(~self._with_copies(odd), odd)[1])

        many = _too_many_high(heights | unhidden, self._sample)
        new = _above(heights | unhidden, SUSPECT) if many else _above_a_gap(unhidden)
        suspects = _above(heights, FAR) | new
        distrusted: set[int] = set()
        for _ in range(ROUNDS - 1):
            # A stray defect hardly changes the others' scores, so it is not worth a new round.
            if len(suspects.keys() - distrusted) <= len(self._firsts) // 50:
                break
            distrusted = set(suspects)
            trained, rows = self._cross_fit(images, distrusted)
            heights = _Scale(trained.network.recipe, self._sampled(rows)).heights(rows)
            many = many or _too_many_high(heights, self._sample)
            # A suspect is cleared only if it comes well down.
            still = _above({image: heights[image] for image in distrusted}, FAR / GAP)
            suspects = _above(heights, SUSPECT if many else FAR) | still
        return self._result(rows, suspects, trained)

    def _cross_fit(
        self, images: Sequence[int], distrusted: Iterable[int]
    ) -> tuple[Trained, list[HeldOut]]:
        trusted, rows = ~self._with_copies(distrusted), []
        label = "Training and calibrating" if trusted.all() else "Again, without the suspects"
        for fold in self._job.progress(range(FOLDS), label, FOLDS):
            own = self._group % FOLDS == fold
            trained, scored = self._held_out(trusted & ~own, [n for n in images if own[n]])
            rows += scored
        return trained, rows

    def _held_out(self, seen: np.ndarray, images: Sequence[int]) -> tuple[Trained, list[HeldOut]]:
        trained, unseen = self._learner.train(seen), [n for n in images if not seen[n]]
        runner = runner_for(trained.network.restore(trained.weights), self._job.device)
        frames = zip(unseen, self._job.frames(unseen), strict=True)
        rows = [HeldOut.of(image, frame.read(runner), trained.network) for image, frame in frames]
        return trained, rows

    def _with_copies(self, images: Iterable[int]) -> np.ndarray:
        return np.isin(self._group, self._group[list(images)])

    def _sampled(self, rows: Sequence[HeldOut]) -> list[HeldOut]:
        sample = set(self._sample)
        return [row for row in rows if row.image in sample]

    def _result(self, rows: list[HeldOut], suspects: dict[int, float], last: Trained) -> Screened:
        worst = sorted(suspects, key=lambda image: -suspects[image])
        copies = [int(n) for image in worst for n in np.flatnonzero(self._with_copies([image]))]
        return Screened([r for r in self._sampled(rows) if r.image not in suspects], copies, last)


class _Scale:
    """Measures scores by the most usual images alone, so that defects cannot stretch it."""

    def __init__(self, recipe: Recipe, rows: Sequence[HeldOut]) -> None:
        self._medians = {
            head: max(float(np.median([row.scores[head] for row in rows])), 1e-9)
            for head in rows[0].scores
        }
        usual = list(rows)
        for _ in range(3):
            self._fusion = HeldOut.fusion(recipe, [self._logarithmic(row) for row in usual])
            usual = sorted(rows, key=self._score)[: math.ceil(TRUSTED * len(rows))]
        low, self._median = np.quantile([self._score(row) for row in rows], [0.1, 0.5])
        # For a normal law, these two quantiles lie two deviations apart.
        self._spread = max((self._score(usual[-1]) - low) / 2, LEAST_SPREAD)

    def _logarithmic(self, row: HeldOut) -> HeldOut:
        """Scores are distances, with a long tail where good parts vary much. This shortens it."""
        ratios = {head: max(row.scores[head] / m, 0.1) for head, m in self._medians.items()}
        return replace(row, scores={head: 1 + math.log(ratio) for head, ratio in ratios.items()})

    def _score(self, row: HeldOut) -> float:
        return self._fusion.fuse(self._logarithmic(row).scores)

    def heights(self, rows: Sequence[HeldOut]) -> dict[int, float]:
        return {row.image: (self._score(row) - self._median) / self._spread for row in rows}


def _above(heights: dict[int, float], limit: float) -> dict[int, float]:
    return {image: height for image, height in heights.items() if height > limit}


def _above_a_gap(heights: dict[int, float]) -> dict[int, float]:
    """A far group that stands apart. A long tail without a gap is the product's own variety."""
    rising = sorted([0.0, *heights.values()])
    steps = pairwise(rising)
    return _above(heights, next((a for a, b in steps if b > max(FAR, GAP * a)), math.inf))


def _too_many_high(heights: dict[int, float], sample: Sequence[int]) -> bool:
    return any(
        sum(heights[image] > height for image in sample) > max(1, share * len(sample))
        for height, share in USUAL_SHARES.items()
    )
