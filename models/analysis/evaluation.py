"""Image and pixel metrics of a model on a labelled set."""

from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from models.images.datasets import Labelled, defect_pixels
from models.scoring.result import Inspection

LEVELS = 2**14
PRO_LIMIT = 0.3  # The false-positive rate up to which AUPRO is taken, as in MVTec AD.

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Outcome:
    score: float
    passed: bool
    heat: np.ndarray  # At the image's size.
    mask: np.ndarray

    @classmethod
    def of(cls, result: Inspection) -> Outcome:
        return cls(result.score, result.verdict == "pass", result.mask.heat(), result.mask.pixels())


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def auroc(good: np.ndarray, bad: np.ndarray) -> float | None:
    """AUROC from the two classes' score histograms, in ascending order. Ties count half."""
    return _ratio((bad * (good.cumsum() - good / 2)).sum(), good.sum() * bad.sum())


def image_auroc(scores: Iterable[float], defective: Iterable[bool]) -> float | None:
    level, bad = np.unique(list(scores), return_inverse=True)[1], np.array(list(defective))
    return auroc(np.bincount(level, ~bad), np.bincount(level, bad))


class _PixelHistograms:
    """Histograms of heat, so that memory does not grow with the set."""

    def __init__(self) -> None:
        self.good, self.bad, self.by_region = np.zeros((3, LEVELS))
        self.regions = self.overlap = self.union = 0

    def add(self, outcome: Outcome, truth: np.ndarray) -> None:
        # With arcsinh, a bin is about 0.1% of a large value wide, so the bins cover any heat.
        level = (np.arcsinh(outcome.heat) * 1024 + LEVELS / 2).clip(0, LEVELS - 1).astype(np.uint16)
        self.good += np.bincount(level[~truth], minlength=LEVELS)
        self.bad += np.bincount(level[truth], minlength=LEVELS)
        count, labels, boxes, _ = cv2.connectedComponentsWithStats(truth.view(np.uint8))
        areas = boxes[labels[truth], cv2.CC_STAT_AREA]
        self.by_region += np.bincount(level[truth], 1 / areas, minlength=LEVELS)
        self.regions += count - 1
        self.overlap += int(np.count_nonzero(truth & (outcome.mask > 0)))
        self.union += int(np.count_nonzero(truth | (outcome.mask > 0)))

    def metrics(self) -> Metrics:
        if not self.regions or not self.good.any():
            return dict.fromkeys(("pixel_auroc", "pixel_ap", "aupro", "iou"))
        false_positives, true_positives = self.good[::-1].cumsum(), self.bad[::-1].cumsum()
        precision = true_positives / np.maximum(true_positives + false_positives, 1)
        covered = self.by_region[::-1].cumsum() / self.regions
        rates = (np.arange(3000) + 0.5) * PRO_LIMIT / 3000
        return {
            "pixel_auroc": auroc(self.good, self.bad),
            "pixel_ap": float(precision @ self.bad[::-1] / true_positives[-1]),
            "aupro": float(np.interp(rates, false_positives / false_positives[-1], covered).mean()),
            "iou": self.overlap / self.union,
        }


def evaluate(items: Iterable[Labelled], outcomes: Iterable[Outcome]) -> Metrics:
    """Computes all metrics. A metric is None if it is undefined for this set.

    A defective image without a mask counts only for the image metrics.
    """
    pixels, rows = _PixelHistograms(), []
    for item, outcome in zip(items, outcomes, strict=True):
        rows.append((outcome.score, item.defective, not outcome.passed))
        if not item.defective:
            pixels.add(outcome, np.zeros(outcome.heat.shape, bool))
        elif item.masks:
            pixels.add(outcome, defect_pixels(item.masks, outcome.heat.shape))
    scores, bad, rejected = map(np.array, zip(*rows, strict=True))
    caught = (bad & rejected).sum()
    return {
        "image_auroc": image_auroc(scores, bad),
        **pixels.metrics(),
        "precision": _ratio(caught, rejected.sum()),
        "recall": _ratio(caught, bad.sum()),
        "f1": _ratio(2 * caught, rejected.sum() + bad.sum()),
        "false_reject_rate": _ratio((rejected & ~bad).sum(), (~bad).sum()),
        "images": len(rows),
    }
