"""Gives each training image a held-out score, and finds the defects among the images.

Defects in the training folder cause two problems. They raise the threshold. And the heads learn
them as good, so similar defects also get low held-out scores and hide each other.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from models.heads.scorer import Recipe
from models.runners.base import runner_for
from models.training.evidence import MAP_PATCHES, HeldOut
from models.training.job import Job, Learner, Trained

FOLDS = 4
ROUNDS = 3
TRUSTED_SHARE = 0.75  # This share of the images, the most normal ones, is assumed to be good.
# The limits below are z-scores: standard deviations above the median image.
OUTLIER_Z = 7.0  # A defect, or an image so rare that it must not raise the threshold.
CONTAMINATED_Z = 3.8  # The stricter limit for a contaminated folder: one that holds many defects.
# A folder is contaminated if, for one of these z-scores, more than the given share of its images
# (and more than one image) is above it.
USUAL_SHARES = {CONTAMINATED_Z: 0.14, 5.0: 0.1}
# A rare variant, such as a print that is seldom in view, is odd too. But it scores like any good
# part when the heads have seen its like. A defect does that only if it is copied exactly.
VARIANT_Z, BLATANT_Z = 2.5, 12.0
GAP_RATIO = 1.4  # Two z-scores are clearly apart if one is this many times the other.
# A lower bound for the standard deviation of the scores. They are standardised already, but a small
# set of images may vary less by chance.
LEAST_SPREAD = 0.8


@dataclass(frozen=True)
class Screened:
    good: list[HeldOut]  # One for each group of near-copies, up to the limit.
    suspects: list[int]  # Images that look defective, worst first.
    trained: Trained  # The network of the last fold.


class Screening:
    def __init__(self, job: Job, learner: Learner, groups: np.ndarray, most: int) -> None:
        """Calibrates on at most `most` groups of near-copies. A group stays in one fold."""
        self._job, self._learner = job, learner
        self._group = np.random.default_rng(job.seed).permutation(groups.max() + 1)[groups]
        # The first image of each group represents the group.
        self._firsts = np.unique(self._group, return_index=True)[1]
        self._sample = self._firsts[:most].tolist()

    def one_fold(self, keep_outliers: bool) -> Screened:
        """Trains once and checks only the held-out quarter, for networks that train slowly."""
        trained, rows = self._held_out(self._group % FOLDS != 0, self._sample)
        z_scores = _RobustScale(trained.network.recipe, rows).z_scores(rows)
        return self._result(rows, {} if keep_outliers else _above(z_scores, OUTLIER_Z), trained)

    def every_fold(self, keep_outliers: bool, oddness: np.ndarray) -> Screened:
        """Cross-fits all folds. `oddness` is higher for images that are unlike the others."""
        if keep_outliers:
            trained, rows = self._cross_fit(self._sample, distrusted=())
            return self._result(rows, {}, trained)
        oddness = oddness[self._firsts]
        odd = self._firsts[oddness.argsort()[math.ceil(TRUSTED_SHARE * len(oddness)) :]].tolist()
        images = sorted({*self._sample, *odd})
        trained, rows = self._cross_fit(images, distrusted=())
        scale = _RobustScale(trained.network.recipe, self._sampled(rows))
        z_scores = scale.z_scores(rows)
        # Score the odd images with heads fitted on none of them. Similar defects then cannot hide
        # each other.
        odd_z_scores = scale.z_scores(self._held_out(~self._with_copies(odd), odd)[1])
        odd_z_scores = {
            image: z if z > BLATANT_Z or z_scores[image] > VARIANT_Z else z_scores[image]
            for image, z in odd_z_scores.items()
        }

        contaminated = _is_contaminated(z_scores | odd_z_scores, self._sample)
        new = (
            _above(z_scores | odd_z_scores, CONTAMINATED_Z)
            if contaminated
            else _above_a_gap(odd_z_scores)
        )
        suspects = _above(z_scores, OUTLIER_Z) | new
        distrusted: set[int] = set()
        for _ in range(ROUNDS - 1):
            # A few defects hardly change the other scores, so they do not need another round.
            if len(suspects.keys() - distrusted) <= len(self._firsts) // 50:
                break
            distrusted = set(suspects)
            trained, rows = self._cross_fit(images, distrusted)
            z_scores = _RobustScale(trained.network.recipe, self._sampled(rows)).z_scores(rows)
            contaminated = contaminated or _is_contaminated(z_scores, self._sample)
            # An image stays a suspect unless its z-score falls well below the outlier limit.
            still_suspect = _above(
                {image: z_scores[image] for image in distrusted}, OUTLIER_Z / GAP_RATIO
            )
            suspects = (
                _above(z_scores, CONTAMINATED_Z if contaminated else OUTLIER_Z) | still_suspect
            )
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
        outputs = zip(unseen, self._job.outputs(unseen, runner), strict=True)
        room = MAP_PATCHES // len(self._sample)
        return trained, [HeldOut.of(*pair, trained.network, room) for pair in outputs]

    def _with_copies(self, images: Iterable[int]) -> np.ndarray:
        return np.isin(self._group, self._group[list(images)])

    def _sampled(self, rows: Sequence[HeldOut]) -> list[HeldOut]:
        sample = set(self._sample)
        return [row for row in rows if row.image in sample]

    def _result(self, rows: list[HeldOut], suspects: dict[int, float], last: Trained) -> Screened:
        worst = sorted(suspects, key=lambda image: -suspects[image])
        copies = [int(n) for image in worst for n in np.flatnonzero(self._with_copies([image]))]
        return Screened([r for r in self._sampled(rows) if r.image not in suspects], copies, last)


class _RobustScale:
    """Converts scores to z-scores. Only the most normal images set the scale, not the defects."""

    def __init__(self, recipe: Recipe, rows: Sequence[HeldOut]) -> None:
        self._medians = {
            head: max(float(np.median([row.scores[head] for row in rows])), 1e-9)
            for head in rows[0].scores
        }
        usual = list(rows)
        for _ in range(3):
            self._fusion = HeldOut.fusion(recipe, [self._logarithmic(row) for row in usual])
            usual = sorted(rows, key=self._score)[: math.ceil(TRUSTED_SHARE * len(rows))]
        low, self._median = np.quantile([self._score(row) for row in rows], [0.1, 0.5])
        # In a normal distribution, the 10% and 75% quantiles are two standard deviations apart.
        self._spread = max((self._score(usual[-1]) - low) / 2, LEAST_SPREAD)

    def _logarithmic(self, row: HeldOut) -> HeldOut:
        """Takes logarithms to shorten the long tail that scores have if good parts vary much."""
        ratios = {head: max(row.scores[head] / m, 0.1) for head, m in self._medians.items()}
        return replace(row, scores={head: 1 + math.log(ratio) for head, ratio in ratios.items()})

    def _score(self, row: HeldOut) -> float:
        return self._fusion.fuse(self._logarithmic(row).scores)

    def z_scores(self, rows: Sequence[HeldOut]) -> dict[int, float]:
        return {row.image: (self._score(row) - self._median) / self._spread for row in rows}


def _above(z_scores: dict[int, float], limit: float) -> dict[int, float]:
    return {image: z for image, z in z_scores.items() if z > limit}


def _above_a_gap(z_scores: dict[int, float]) -> dict[int, float]:
    """The outliers that a gap separates from the rest. A tail with no gap is normal variation."""
    rising = sorted([0.0, *z_scores.values()])
    steps = pairwise(rising)
    return _above(
        z_scores, next((a for a, b in steps if b > max(OUTLIER_Z, GAP_RATIO * a)), math.inf)
    )


def _is_contaminated(z_scores: dict[int, float], sample: Sequence[int]) -> bool:
    return any(
        sum(z_scores[image] > z for image in sample) > max(1, share * len(sample))
        for z, share in USUAL_SHARES.items()
    )
