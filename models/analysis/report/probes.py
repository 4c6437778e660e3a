"""Tests on good images: the smallest defect that is found, and the disturbances that still pass."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from models.images.disturbances import lit, moved
from models.images.view import rotation
from models.inspector import Inspector

PLACES = 5  # Test spots lie on a grid of PLACES x PLACES positions in the view.
SIZES = (0.125, 0.25, 0.5, 1, 2, 4, 8)  # Spot diameters, as multiples of `Plan.smallest_defect`.
CONTRAST = 90

TRIALS: dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]] = {
    "Light": {
        f"{gain - 1:+.0%}": partial(lit, gain=gain) for gain in (0.5, 0.7, 0.85, 1, 1.15, 1.3, 1.5)
    },
    "Position": {
        f"{share:.0%}": partial(moved, right=share, down=share)
        for share in (0, 0.01, 0.02, 0.05, 0.1)
    },
}


@dataclass(frozen=True)
class Spot:
    x: int
    y: int
    smallest: int | None  # The smallest diameter that is found here, or None if no spot is found.


def _finds(inspector: Inspector, pixels: np.ndarray, x: int, y: int, diameter: int) -> bool:
    spot = np.zeros(pixels.shape[:2], np.uint8)
    cv2.circle(spot, (16 * x, 16 * y), 8 * diameter, 255, -1, cv2.LINE_AA, 4)
    on_light = cv2.mean(pixels, spot)[1] > 127
    marked = (cv2.subtract if on_light else cv2.add)(
        pixels, cv2.merge([lit(spot, CONTRAST / 255)] * 3)
    )
    result = inspector.inspect_pixels(marked)
    return result.verdict == "reject" and bool(result.mask.pixels()[spot > 0].any())


def spots(inspector: Inspector, pixels: np.ndarray) -> list[Spot]:
    """Finds by bisection, at each position, the smallest spot that is rejected and masked."""
    height, width = pixels.shape[:2]
    usual = inspector.spec.tiling.plan(width, height).smallest_defect
    sizes = sorted({max(1, round(usual * share)) for share in SIZES})
    view, found = inspector.inspect_pixels(pixels).output.view, []
    for row, column in np.ndindex(PLACES, PLACES):
        offset = 0.9 * (np.array([column, row]) / (PLACES - 1) - 0.5) * (view.width, view.height)
        point = (view.x, view.y) + rotation(view.angle) @ offset
        x, y = point.clip(0, (width - 1, height - 1)).round().astype(int).tolist()
        first = bisect_left(sizes, True, key=partial(_finds, inspector, pixels, x, y))
        found.append(Spot(x, y, sizes[first] if first < len(sizes) else None))
    return found


def tolerance(inspector: Inspector, images: Sequence[np.ndarray]) -> dict[str, dict[str, int]]:
    """How many of the good images still pass under each disturbance."""
    return {
        kind: {
            label: sum(
                inspector.inspect_pixels(change(pixels)).verdict == "pass" for pixels in images
            )
            for label, change in trials.items()
        }
        for kind, trials in TRIALS.items()
    }
