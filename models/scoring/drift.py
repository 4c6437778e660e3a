"""Tells from the last frames whether the light, focus, camera or product has changed."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial

import cv2
import numpy as np
from scipy.optimize import nnls

from models.images.disturbances import blurred, lit, moved
from models.scoring.frames import ALIGNED, NetworkOutput, aligned
from models.scoring.limits import ImageStats

CAUSES = ("light", "focus", "shift", "product")
WINDOW = 100
# The least changes that count, where good frames vary too little to set a wider limit.
LEAST_LIGHT, LEAST_FOCUS, LEAST_SHIFT, LEAST_PRODUCT = math.log(1.15), math.log(1.25), 0.015, 1.0
STANDARD_ERRORS = 4.5

# What each cause is tried as when a model is fitted, to learn how it moves the embedding.
TRIALS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "light": [partial(lit, gain=gain) for gain in (0.5, 0.75, 1.4)],
    "focus": [partial(blurred, share=share) for share in (0.004, 0.008, 0.016)],
    "shift": [partial(moved, right=x, down=y) for x, y in 0.05 * np.r_[np.eye(2), -np.eye(2)]],
}


def baseline(
    good: Sequence[NetworkOutput],
    samples: Sequence[np.ndarray],
    read: Callable[[np.ndarray], NetworkOutput],
) -> dict[str, np.ndarray]:
    """The arrays that a `Drift` compares with, from good frames and a few of their pictures."""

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


def _levels(looks: np.ndarray, thumbnails: np.ndarray) -> np.ndarray:
    """For each frame: brightness, highlights and focus. Highlights hold still where the share of
    dark material varies."""
    columns = dict(zip((field.name for field in fields(ImageStats)), looks.T, strict=True))
    highlights = np.quantile(thumbnails, 0.95, axis=(1, 2))
    return np.log(np.c_[columns["brightness"] + 1, highlights + 1, columns["focus"] + 1e-3])


def _central(values: np.ndarray) -> np.ndarray:
    """The mean of the middle 60%: steady under a few rejects, and with several variants."""
    cut = len(values) // 5
    return np.sort(values, 0)[cut : len(values) - cut].mean(0)


def _offset(reference: np.ndarray, picture: np.ndarray) -> float:
    """How far the picture has moved, as a share of the frame; 0 if it is not the same scene."""
    try:
        fit, warp = cv2.findTransformECC(
            reference, picture, np.eye(2, 3, dtype=np.float32), cv2.MOTION_TRANSLATION
        )
    except cv2.error:
        return 0.0
    return float(np.hypot(*warp[:, 2]) / len(picture)) if fit > ALIGNED else 0.0


class Drift:
    def __init__(self, evidence: Mapping[str, np.ndarray]) -> None:
        self._recent: deque[tuple[ImageStats, np.ndarray, np.ndarray]] = deque(maxlen=WINDOW)
        levels = _levels(evidence["looks"][evidence["cell_rows"]], evidence["thumbnails"])
        self._levels = _central(levels)
        noise = (
            levels.clip(*np.quantile(levels, [0.1, 0.9], 0)).std(0)
            / 0.8
            * math.sqrt(1 / WINDOW + 1 / len(levels))
        )
        self._limits = np.maximum([LEAST_LIGHT, LEAST_LIGHT, LEAST_FOCUS], STANDARD_ERRORS * noise)

        self._scene = evidence["thumbnails"].mean(0, dtype=np.float32)
        self._aligned = aligned(evidence["thumbnails"])  # Otherwise no shift can be seen.

        points = evidence["embeddings"]
        self._centre = _central(points)
        # In these units a good frame lies about 1 from the centre.
        variances, axes = np.linalg.eigh(np.cov(points.T))
        white = axes / np.sqrt(variances.clip(0) + variances.mean() + 1e-12)
        self._white = white / max(
            np.linalg.norm((points - self._centre) @ white, axis=1).mean(), 1e-6
        )
        self._moves = {cause: evidence[f"moves_{cause}"] @ self._white for cause in TRIALS}
        self._product_limit = max(
            LEAST_PRODUCT, STANDARD_ERRORS * math.sqrt(1 / WINDOW + 1 / len(points))
        )

    def add(self, output: NetworkOutput) -> None:
        arrays = output.arrays
        self._recent.append((ImageStats.of(output), arrays["thumbnail"], output.embedding()))

    def strengths(self) -> dict[str, float]:
        """For each cause, how far the last frames have moved: above 1 is past its limit."""
        if len(self._recent) < WINDOW:
            return dict.fromkeys(CAUSES, 0.0)
        looks, thumbnails, points = zip(*self._recent, strict=True)
        levels = _levels(np.array([[*vars(look).values()] for look in looks]), np.array(thumbnails))
        *light, focus = np.abs(_central(levels) - self._levels) / self._limits
        shift = (
            _offset(self._scene, np.array(thumbnails, np.float32).mean(0)) if self._aligned else 0
        )
        found = {"light": float(max(light)), "focus": float(focus), "shift": shift / LEAST_SHIFT}

        # A changed product is a move of the embedding that the other causes do not explain.
        move = rest = (_central(np.array(points)) - self._centre) @ self._white
        if suspects := [self._moves[cause] for cause in TRIALS if found[cause] > 0.5]:
            basis = np.concatenate(suspects).T
            rest = move - basis @ nnls(basis, move)[0].clip(max=2)
        limit = max(self._product_limit, 0.75 * float(np.linalg.norm(move)))
        return found | {"product": float(np.linalg.norm(rest)) / limit}


def cause_of(strengths: Mapping[str, float]) -> str | None:
    """The same scene in another place is a shift, whatever else moved with it. Next comes the
    product, since a new one may also look darker or softer."""
    order = "shift", "product", *sorted(("light", "focus"), key=lambda cause: -strengths[cause])
    return next((cause for cause in order if strengths[cause] > 1), None)
