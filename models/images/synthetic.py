"""Drawn parts, for the demo and for tests: a brushed steel flange on a dark belt."""

import cv2
import numpy as np

SIDE = 384
DEFECTS = "scratch", "stain", "chip"


def flange(seed: int, scratched: bool = False) -> np.ndarray:
    """RGB pixels of one part. Light, position and grain differ from seed to seed."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:SIDE, :SIDE] - (SIDE / 2 + rng.normal(0, 2, 2))[:, None, None]
    radius = np.hypot(x, y)
    metal = np.minimum(160 - radius, radius - 48)
    for angle in np.arange(6) * np.pi / 3 + rng.normal(0, 0.02):
        metal = np.minimum(metal, np.hypot(x - 128 * np.cos(angle), y - 128 * np.sin(angle)) - 14)
    grain = np.interp(radius, np.arange(SIDE), rng.normal(0, 3, SIDE))
    steel = 165 + grain + 18 * np.cos(2 * np.arctan2(y, x) + rng.normal(0, 0.15))
    grey = 38 + (steel - 38) * metal.clip(0, 1.5) / 1.5
    if scratched:
        angle = rng.uniform(0, 2 * np.pi) + np.linspace(0, 0.7, 8)
        reach = np.linspace(66, 104, 8) + rng.normal(0, 1.5, 8)
        points = SIDE / 2 + reach[:, None] * np.c_[np.cos(angle), np.sin(angle)]
        mark = np.zeros((SIDE, SIDE), np.uint8)
        cv2.polylines(mark, [points.astype(np.int32)], False, 255, 2, cv2.LINE_AA)
        grey *= 1 - 0.65 * mark / 255
    pixels = grey[..., None] * rng.normal(1, 0.03) * [0.97, 1, 1.05] + rng.normal(
        0, 2, (SIDE, SIDE, 1)
    )
    return np.asarray(pixels.clip(0, 255).astype(np.uint8))


def flawed_flange(seed: int, kind: str) -> np.ndarray:
    """A part with one of the DEFECTS."""
    pixels, rng = flange(seed, kind == "scratch"), np.random.default_rng(seed)
    angle = np.pi / 6 + rng.integers(6) * np.pi / 3 + rng.uniform(-0.15, 0.15)  # Between two holes.
    reach = rng.uniform(80, 125) if kind == "stain" else 160
    x, y = (SIDE / 2 + reach * np.array([np.cos(angle), np.sin(angle)])).round().astype(int)
    mark = np.zeros((SIDE, SIDE), np.float32)
    if kind == "stain":
        cv2.ellipse(mark, (x, y), rng.integers(10, 20, 2).tolist(), seed % 180, 0, 360, 0.7, -1)
        mark, colour = np.asarray(cv2.GaussianBlur(mark, (0, 0), 3)), (140, 80, 30)
    elif kind == "chip":
        corners = cv2.convexHull(np.add((x, y), rng.integers(-22, 23, (12, 2))).astype(np.int32))
        mark, colour = np.asarray(cv2.fillConvexPoly(mark, corners, 1)), (37, 38, 40)
    else:
        return pixels
    return (pixels + mark[..., None] * (np.array(colour) - pixels)).astype(np.uint8)
