"""Detects from the recent frames whether the light, camera, fixture or product has changed."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, fields
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import nnls

from models.images.disturbances import blurred, compressed, lit, moved, noisy
from models.scoring.frames import ALIGNED, aligned
from models.scoring.limits import ImageStats
from models.scoring.output import NetworkOutput

CAUSES = ("light", "focus", "shift", "turn", "product", "scores")
WINDOW = 100  # The number of recent frames that are compared with the baseline.
# The smallest changes that count as drift. If good frames vary much, the limits are wider.
LEAST_LIGHT, LEAST_FOCUS, LEAST_SHIFT, LEAST_PRODUCT = math.log(1.15), math.log(1.25), 0.015, 1.0
LEAST_TURN = 2.0  # In degrees.
ROUND = 0.3  # A scene is round if a turn of 20° changes it by less than this share of its contrast.
LEAST_SCORES = 1.0  # The rise of the usual score, in standard deviations of good parts.
MOST_SCORE_FOR_POSE = 15  # What scores higher may be another product, whose pose means nothing.
STANDARD_ERRORS = 4.5

# Fitting simulates each cause with these changes, to measure how it moves the embedding.
TRIALS: dict[str, list[Callable[[np.ndarray], np.ndarray]]] = {
    "light": [partial(lit, gain=gain) for gain in (0.5, 0.75, 1.4)],
    "focus": [partial(blurred, share=share) for share in (0.004, 0.008, 0.016)],
    "shift": [partial(moved, right=x, down=y) for x, y in 0.05 * np.r_[np.eye(2), -np.eye(2)]],
    "turn": [partial(moved, right=0, down=0, degrees=degrees) for degrees in (-8, 8)],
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
        "poses": _poses(good),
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


def _offset(reference: np.ndarray, picture: np.ndarray) -> tuple[float, float]:
    """How far the picture has shifted, as a share of the frame, and turned, in degrees.

    Both are 0 if it shows another scene.
    """
    warp = np.eye(2, 3, dtype=np.float32)
    try:
        cv2.findTransformECC(reference, picture, warp, cv2.MOTION_TRANSLATION)
        correlation, _ = cv2.findTransformECC(reference, picture, warp, cv2.MOTION_EUCLIDEAN)
    except cv2.error:
        return 0.0, 0.0
    centre = np.full(2, (len(picture) - 1) / 2)
    shift = np.hypot(*warp @ (*centre, 1) - centre) / len(picture)
    turn = abs(math.degrees(math.atan2(warp[1, 0], warp[0, 0])))
    return (float(shift), turn) if correlation > ALIGNED else (0.0, 0.0)


def _is_round(scene: np.ndarray) -> bool:
    """The angle of such a scene cannot be measured, and does not matter."""
    middle = np.hypot(*np.indices(scene.shape) - (len(scene) - 1) / 2) < len(scene) / 2 - 1
    change = (moved(scene, 0, 0, 20) - scene)[middle]
    return bool(change.std() <= ROUND * scene[middle].std())


def _limits(training: np.ndarray, least: Sequence[float] | float) -> np.ndarray:
    """For each column, how far the mean of a window may be from that of the training images."""
    deviation = training.clip(*np.quantile(training, [0.1, 0.9], 0)).std(0) / 0.8
    return np.maximum(
        least, STANDARD_ERRORS * deviation * math.sqrt(1 / WINDOW + 1 / len(training))
    )


def _poses(outputs: Iterable[NetworkOutput]) -> np.ndarray:
    """[located parts, 3]: x and y as shares of the frame, and the angle."""
    return np.array(
        [one.arrays["pose"] / (*one.size, 1) for one in outputs if "pose" in one.arrays]
    ).reshape(-1, 3)


class _Seen(NamedTuple):
    stats: tuple[float, ...]
    thumbnail: np.ndarray
    embedding: np.ndarray
    pose: np.ndarray
    score: float


class Drift:
    def __init__(
        self, evidence: Mapping[str, np.ndarray], scores: Sequence[float], turns_freely: bool
    ) -> None:
        """`scores` are those of the calibration."""
        self._recent: deque[_Seen] = deque(maxlen=WINDOW)
        levels = _light_and_focus(evidence["looks"][evidence["drift_rows"]], evidence["thumbnails"])
        self._levels = _trimmed_mean(levels)
        self._limits = _limits(levels, [LEAST_LIGHT, LEAST_LIGHT, LEAST_FOCUS])
        self._score = _trimmed_mean(np.array(scores))
        self._score_limit = _limits(np.array(scores), LEAST_SCORES)
        # A model of format 3 or earlier stored no poses.
        self._poses, self._turns_freely = evidence.get("poses", np.zeros((0, 3))), turns_freely

        self._scene = evidence["thumbnails"].mean(0, dtype=np.float32)
        # A shift can be measured only if the parts are aligned.
        self._aligned = aligned(evidence["thumbnails"])
        self._shows_turns = not _is_round(self._scene)

        points = evidence["embeddings"]
        self._centre = _trimmed_mean(points)
        # After this whitening, a good frame lies at a distance of about 1 from the centre.
        variances, axes = np.linalg.eigh(np.cov(points.T))
        whitening = axes / np.sqrt(variances.clip(0) + variances.mean() + 1e-12)
        self._whitening = whitening / max(
            np.linalg.norm((points - self._centre) @ whitening, axis=1).mean(), 1e-6
        )
        none = np.zeros((1, points.shape[1]))  # Older models have no trials of grain or turns.
        self._moves = {c: evidence.get(f"moves_{c}", none) @ self._whitening for c in TRIALS}
        self._product_limit = max(
            LEAST_PRODUCT, STANDARD_ERRORS * math.sqrt(1 / WINDOW + 1 / len(points))
        )

    def add(self, output: NetworkOutput, score: float) -> None:
        stats, thumbnail = astuple(ImageStats.of(output)), output.arrays["thumbnail"]
        pose = _poses([output] if score < MOST_SCORE_FOR_POSE else [])
        self._recent.append(_Seen(stats, thumbnail, output.embedding(), pose, score))

    def _movement(self, poses: np.ndarray, thumbnails: np.ndarray) -> tuple[float, float]:
        """The strengths of a shift and of a turn."""
        if len(self._poses) and len(poses) > WINDOW / 2:
            limits = _limits(self._poses, [LEAST_SHIFT, LEAST_SHIFT, LEAST_TURN])
            x, y, turn = (_trimmed_mean(poses) - _trimmed_mean(self._poses)) / limits
            return math.hypot(x, y), 0.0 if self._turns_freely else abs(float(turn))
        if not self._aligned:
            return 0.0, 0.0
        shift, turn = _offset(self._scene, thumbnails.mean(0, dtype=np.float32))
        return shift / LEAST_SHIFT, turn / LEAST_TURN if self._shows_turns else 0.0

    def strengths(self) -> dict[str, float]:
        """The drift of the recent frames for each cause. A value above 1 is past the limit."""
        if len(self._recent) < WINDOW:
            return dict.fromkeys(CAUSES, 0.0)
        stats, thumbnails, points, poses, scores = zip(*self._recent, strict=True)
        levels = _light_and_focus(np.array(stats), np.array(thumbnails))
        *light, focus = np.abs(_trimmed_mean(levels) - self._levels) / self._limits
        shift, turn = self._movement(np.concatenate(poses), np.array(thumbnails))
        found = {"light": float(max(light)), "focus": float(focus), "shift": shift, "turn": turn}
        rise = (_trimmed_mean(np.array(scores)) - self._score) / self._score_limit

        # A change of product is the part of the embedding's move that other causes do not explain.
        move = (_trimmed_mean(np.array(points)) - self._centre) @ self._whitening
        suspects = [self._moves[cause] for cause, strength in found.items() if strength > 0.5]
        basis = np.concatenate([self._moves["grain"], -self._moves["grain"], *suspects]).T
        unexplained = move - basis @ nnls(basis, move)[0].clip(max=2)
        limit = max(self._product_limit, 0.75 * float(np.linalg.norm(move)))
        product = float(np.linalg.norm(unexplained)) / limit
        return found | {"product": product, "scores": max(0.0, float(rise))}


def cause_of(strengths: Mapping[str, float]) -> str | None:
    """The most likely cause of drift, or None if no cause is past its limit.

    A movement comes first: if the same scene has moved, that explains the other changes too. The
    product comes next, because a new product may also look darker or less sharp. The scores come
    last, since any other cause raises them.
    """
    ranks = ("shift", "turn"), ("product",), ("light", "focus"), ("scores",)
    order = (cause for rank in ranks for cause in sorted(rank, key=lambda one: -strengths[one]))
    return next((cause for cause in order if strengths[cause] > 1), None)
