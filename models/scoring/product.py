"""Checks that a frame shows the right product at all. Another product is no scrap of this one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy.special import stdtrit

from models.heads.novelty import NoveltyHead
from models.images.encoding import as_text, from_text
from models.scoring.output import NetworkOutput

# The limit lies this far from the likeness of unrelated pictures towards that of a perfect copy.
LIKENESS_SHARE = 0.42
# Parts that are not aligned vary much. Their median patch must also be this many times as novel.
NOVEL = 1.7

SIDE = 96  # Of the pattern that tells a part from its mirror image.
FEWEST_IMAGES = 8
FALSE_ALARMS = 1e-5
HIGHEST_CUT = -0.25  # A broken part may be like neither hand, which is 0.


@dataclass(frozen=True)
class Likeness:
    """Compares the backbone's class token, which says what a picture shows, with the usual one."""

    token: list[float]
    least: float  # Cosine.
    least_novelty: float  # Of the median patch, for a frame to count as another product.

    @classmethod
    def of(
        cls, good: Sequence[NetworkOutput], unrelated: Sequence[np.ndarray], usual_novelty: float
    ) -> Likeness:
        """`usual_novelty` is 0 for aligned parts."""
        tokens = _unit(np.array([output.arrays["token"].ravel() for output in good]))
        mean = _unit(tokens.mean(0))
        lowest = float(min(_unit(token.ravel()) @ mean for token in unrelated))
        least = lowest + LIKENESS_SHARE * (1 - lowest)
        return cls(mean.round(5).tolist(), least, NOVEL * usual_novelty)

    def is_another_product(self, output: NetworkOutput) -> bool:
        arrays = output.arrays
        return bool(
            _unit(arrays["token"].ravel()) @ self.token < self.least
            and np.median(arrays[NoveltyHead.name]) > self.least_novelty
        )


@dataclass(frozen=True)
class Handedness:
    """The backbone was trained to ignore mirroring. So the fine pattern of the view is compared."""

    weights: str  # A PNG of where the pattern of good parts steadily differs from its mirror image.
    gain: float  # These two scale a match so that it is 1 for a good part and -1 if mirrored.
    offset: float
    cut: float

    @classmethod
    def of(cls, good: Sequence[np.ndarray], mirrored: Sequence[np.ndarray]) -> Handedness | None:
        """From guides. Returns None unless the two kinds are clearly apart."""
        if (count := len(good)) < FEWEST_IMAGES:
            return None
        patterns = np.array([[_pattern(guide) for guide in own] for own in (good, mirrored)])
        # Each pair is matched with what the other pairs give.
        lines = (_dividing_line(np.delete(patterns, n, 1)) for n in range(count))
        matches = np.array([patterns[:, n] @ w + offset for n, (w, offset) in enumerate(lines)]).T
        spread = matches[0].std(ddof=1) * math.sqrt(1 + 1 / count)
        cut = min(HIGHEST_CUT, matches[0].mean() + stdtrit(count - 1, FALSE_ALARMS) * spread)
        if np.median(matches[1]) > cut:
            return None
        weights = _dividing_line(patterns)[0]
        levels = np.round(weights * 127 / np.abs(weights).max())
        right, left = (patterns.mean(1) @ levels).tolist()
        picture = as_text((levels + 128).astype(np.uint8).reshape(SIDE, SIDE))
        return cls(picture, 2 / (right - left), (left + right) / (left - right), float(cut))

    @cached_property
    def _levels(self) -> np.ndarray:
        return from_text(self.weights).ravel() - np.float32(128)

    def is_mirrored(self, output: NetworkOutput) -> bool:
        match = self.gain * float(_pattern(output.arrays["guide"]) @ self._levels) + self.offset
        return match < self.cut


def _dividing_line(patterns: np.ndarray) -> tuple[np.ndarray, float]:
    """Weights and an offset that give 1 and -1 for the means of [2, images, pixels]."""
    (right, left), variances = patterns.mean(1), patterns.var(1).mean(0)
    weights = (right - left) / (variances + 0.3 * variances.mean() + 1e-12)
    weights *= 2 / max(weights @ (right - left), 1e-9)
    return weights, -float(weights @ (right + left)) / 2


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-9))


def _pattern(guide: np.ndarray) -> np.ndarray:
    """The fine detail, with equal contrast everywhere. So light and strong edges count little."""
    grey = cv2.resize(guide, (SIDE, SIDE), interpolation=cv2.INTER_AREA).astype(np.float32)
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 2)
    return _unit((detail / np.sqrt(cv2.GaussianBlur(detail * detail, (0, 0), 4) + 4)).ravel())
