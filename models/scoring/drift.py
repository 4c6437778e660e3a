"""Detects from the recent frames whether the light, focus, camera or product has changed."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial

import cv2
import numpy as np
from scipy.optimize import nnls

from models.images.disturbances import blurred, compressed, lit, moved, noisy
from models.scoring.frames import ALIGNED, aligned
from models.scoring.limits import ImageStats
from models.scoring.output import NetworkOutput

CAUSES = ("light", "focus", "shift", "product")
WINDOW = 100  # The number of recent frames that are compared with the baseline.
# The smallest changes that count as drift. If good frames vary much, the limits are wider.
LEAST_LIGHT, LEAST_FOCUS, LEAST_SHIFT, LEAST_PRODUCT = math.log(1.15), math.log(1.25), 0.015, 1.0
STANDARD_ERRORS = 4.5

# Fitting simulates each cause with these changes, to measure how it moves the embedding.
TRIALS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "light": [partial(lit, gain=gain) for gain in (0.5, 0.75, 1.4)],
    "focus": [partial(blurred, share=share) for share in (0.004, 0.008, 0.016)],
    "shift": [partial(moved, right=x, down=y) for x, y in 0.05 * np.r_[np.eye(2), -np.eye(2)]],
    # More or less grain, as when the file format changes, is harmless and raises no alarm.
    "grain": [
        *(partial(compressed, quality=quality) for quality in (70, 90)),
        *(partial(noisy, deviation=2, seed=0, grey=grey) for grey in (False, True)),
    ],
}


def baseline(
    good: Sequence[NetworkOutput],
    samples: Sequence[np.ndarray],
    read: Callable[[np.ndarray], NetworkOutput],
) -> dict[str, np.ndarray]:
    """The reference arrays for `Drift`, from the outputs of good frames and a few sample images."""

    def embedding(change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        return np.mean([read(change(pixels)).embedding() for pixels in samples], 0)

    plain = embedding(lambda pixels: pixels)
    return {
        "embeddings": np.stack([output.embedding() for output in good]),
        "thumbnails": np.stack([output.arrays["thumbnail"] for output in good]),
        **{
            f"moves_{cause}": np.stack([embedding(t) - plain for t in trials])
            for cause, trials in TRIALS.items()
        },
    }


def _light_and_focus(stats: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """The logarithms of brightness, highlights and focus, as [frames, 3].

    The highlights stay constant when only the share of dark material in the frame varies.
    """
    columns = dict(zip((field.name for field in fields(ImageStats)), stats.T, strict=True))
    highlights = np.quantile(thumbnails, 0.95, axis=(1, 2))
    return np.log(np.c_[columns["brightness"] + 1, highlights + 1, columns["focus"] + 1e-3])


def _trimmed_mean(values: np.ndarray) -> np.ndarray:
    """The mean of the middle 60%. It is robust to a few rejects, and to a mix of variants."""
    cut = len(values) // 5
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def _offset(reference: np.ndarray, picture: np.ndarray) -> float:
    """How far the picture has shifted, as a share of the frame. 0 if it shows another scene."""
    try:
        correlation, warp = cv2.findTransformECC(
            reference, picture, np.eye(2, 3, dtype=np.float32), cv2.MOTION_TRANSLATION
        )
    except cv2.error:
        return 0.0
    return float(np.hypot(*warp[:, 2]) / len(picture)) if correlation > ALIGNED else 0.0


class Drift:
    def __init__(self, evidence: Mapping[str, np.ndarray]) -> None:
        self._recent: deque[tuple[ImageStats, np.ndarray, np.ndarray]] = deque(maxlen=WINDOW)
        levels = _light_and_focus(evidence["looks"][evidence["cell_rows"]], evidence["thumbnails"])
        self._levels = _trimmed_mean(levels)
        standard_error = (
            levels.clip(*np.quantile(levels, [0.1, 0.9], 0)).std(0)
            / 0.8
            * math.sqrt(1 / WINDOW + 1 / len(levels))
        )
        self._limits = np.maximum(
            [LEAST_LIGHT, LEAST_LIGHT, LEAST_FOCUS], STANDARD_ERRORS * standard_error
        )

        self._scene = evidence["thumbnails"].mean(0, dtype=np.float32)
        # A shift can be measured only if the parts are aligned.
        self._aligned = aligned(evidence["thumbnails"])

        points = evidence["embeddings"]
        self._centre = _trimmed_mean(points)
        # After this whitening, a good frame lies at a distance of about 1 from the centre.
        variances, axes = np.linalg.eigh(np.cov(points.T))
        whitening = axes / np.sqrt(variances.clip(0) + variances.mean() + 1e-12)
        self._whitening = whitening / max(
            np.linalg.norm((points - self._centre) @ whitening, axis=1).mean(), 1e-6
        )
        none = np.zeros((1, points.shape[1]))  # Older models have no trials of grain.
        self._moves = {c: evidence.get(f"moves_{c}", none) @ self._whitening for c in TRIALS}
        self._product_limit = max(
            LEAST_PRODUCT, STANDARD_ERRORS * math.sqrt(1 / WINDOW + 1 / len(points))
        )

    def add(self, output: NetworkOutput) -> None:
        arrays = output.arrays
        self._recent.append((ImageStats.of(output), arrays["thumbnail"], output.embedding()))

    def strengths(self) -> dict[str, float]:
        """The drift of the recent frames for each cause. A value above 1 is past the limit."""
        if len(self._recent) < WINDOW:
            return dict.fromkeys(CAUSES, 0.0)
        all_stats, thumbnails, points = zip(*self._recent, strict=True)
        levels = _light_and_focus(
            np.array([[*vars(stats).values()] for stats in all_stats]), np.array(thumbnails)
        )
        *light, focus = np.abs(_trimmed_mean(levels) - self._levels) / self._limits
        shift = (
            _offset(self._scene, np.array(thumbnails, np.float32).mean(0)) if self._aligned else 0
        )
        found = {"light": float(max(light)), "focus": float(focus), "shift": shift / LEAST_SHIFT}

        # A change of product is the part of the embedding's move that other causes do not explain.
        move = (_trimmed_mean(np.array(points)) - self._centre) @ self._whitening
        suspects = [self._moves[cause] for cause, strength in found.items() if strength > 0.5]
        basis = np.concatenate([self._moves["grain"], -self._moves["grain"], *suspects]).T
        unexplained = move - basis @ nnls(basis, move)[0].clip(max=2)
        limit = max(self._product_limit, 0.75 * float(np.linalg.norm(move)))
        return found | {"product": float(np.linalg.norm(unexplained)) / limit}


def cause_of(strengths: Mapping[str, float]) -> str | None:
    """The most likely cause of drift, or None if no cause is past its limit.

    A shift comes first: if the same scene has moved, that explains the other changes too. The
    product comes next, because a new product may also look darker or less sharp.
    """
    order = "shift", "product", *sorted(("light", "focus"), key=lambda cause: -strengths[cause])
    return next((cause for cause in order if strengths[cause] > 1), None)
