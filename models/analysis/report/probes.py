"""Tests on good images: the smallest defect that is found, and the disturbances that still pass."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np
from PIL import Image

from models.images import foreground
from models.images.disturbances import compressed, lit, moved
from models.images.photo import Photo
from models.images.view import Size
from models.inspector import Inspector
from models.scoring.result import Inspection
from models.storage.model import Model

PLACES = 16
SIZES = (0.25, 0.5, 1, 1.5, 2, 4, 8)  # Spot diameters, as multiples of `Plan.smallest_defect`.
CONTRASTS = {"Clear": 90, "Faint": 30}  # In grey levels.

TRIALS: dict[str, dict[str, Callable[[np.ndarray], np.ndarray]]] = {
    "Light": {
        f"{gain - 1:+.0%}": partial(lit, gain=gain) for gain in (0.5, 0.7, 0.85, 1.15, 1.3, 1.5)
    },
    "Position": {f"{n}%": partial(moved, right=n / 100, down=n / 100) for n in (1, 2, 5, 10)},
    "Rotation": {f"{n}°": partial(moved, right=0, down=0, degrees=n) for n in (2, 5, 10, 20)},
    "JPEG quality": {f"{n}": partial(compressed, quality=n) for n in (90, 70, 50, 30)},
}


@dataclass(frozen=True)
class Picture:
    """A frame that is reduced as far as the model would reduce it, so that trials are quick."""

    pixels: np.ndarray  # RGB
    frame: Size

    @classmethod
    def of(cls, data: bytes, model: Model) -> Picture:
        photo = Photo(data)
        frame = photo.width, photo.height
        image = photo.decode(model.spec.levels, model.spec.tiling.plan(*frame).shrink)
        return cls(np.asarray(image.convert("RGB")), frame)

    def inspect(
        self, inspector: Inspector, change: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> Inspection:
        return inspector.inspect_pixels(change(self.pixels), self.frame)


@dataclass(frozen=True)
class Spot:
    x: float  # In the frame's pixels.
    y: float
    smallest: int | None  # The smallest diameter that is found here, or None if no spot is found.


def places(model: Model, inspector: Inspector, picture: Picture) -> list[tuple[float, float]]:
    """Points that are spread over the part, outside the zones."""
    output = picture.inspect(inspector).output
    small = foreground.small_copy(Image.fromarray(picture.pixels), *picture.frame)
    raster = small.shape[1], small.shape[0]
    zoom = np.divide(picture.frame, raster)
    allowed = output.view.paste(np.pad(np.ones((98, 98), np.uint8), 1), picture.frame, raster) > 0
    if zones := model.zones():
        allowed &= zones.in_frame(output.view, picture.frame, raster) == 0
    elif (painted := model.spec.rules.zones) is not None:
        allowed &= cv2.resize(painted, raster, interpolation=cv2.INTER_AREA) == 0
    on_part = allowed & foreground.part_in(small, picture.frame, output.arrays.get("outline"))
    area = (on_part if on_part.any() else allowed).view(np.uint8)

    depth = cv2.distanceTransform(np.pad(area, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    points = np.argwhere(depth >= min(4, depth.max()))[:, ::-1] + 0.5
    # The farthest point each time, beginning in the middle.
    chosen = [points[np.hypot(*(points - points.mean(0)).T).argmin()]]
    while len(chosen) < min(PLACES, len(points)):
        gaps = np.linalg.norm(points[:, None] - chosen, axis=2).min(1)
        chosen.append(points[gaps.argmax()])
    return [(x, y) for x, y in (np.array(chosen) * zoom).tolist()]


def spots(
    inspector: Inspector, picture: Picture, points: Sequence[tuple[float, float]], contrast: int
) -> list[Spot]:
    """Finds by bisection, at each point, the smallest spot that is rejected and marked."""
    usual = inspector.spec.tiling.plan(*picture.frame).smallest_defect
    sizes = sorted({max(1, round(usual * share)) for share in SIZES})
    scale = picture.pixels.shape[1] / picture.frame[0]
    rows, columns = (np.arange(side, dtype=np.float32) + 0.5 for side in picture.pixels.shape[:2])

    def finds(x: float, y: float, diameter: int) -> bool:
        distances = np.hypot(columns - scale * x, rows[:, None] - scale * y)
        spot = lit((scale * diameter / 2 + 0.5 - distances).clip(0, 1), 255)
        draw = cv2.subtract if cv2.mean(picture.pixels, spot)[1] > 127 else cv2.add
        paint = cv2.merge([lit(spot, contrast / 255)] * 3)
        regions = picture.inspect(inspector, lambda pixels: draw(pixels, paint)).mask.regions
        return any(
            abs(left + w / 2 - x) < (w + diameter) / 2 and abs(top + h / 2 - y) < (h + diameter) / 2
            for left, top, w, h in (region.box for region in regions)
        )

    firsts = (bisect_left(sizes, True, key=partial(finds, x, y)) for x, y in points)
    return [Spot(*point, [*sizes, None][n]) for point, n in zip(points, firsts, strict=True)]


def tolerance(inspector: Inspector, pictures: Sequence[Picture]) -> dict[str, dict[str, int]]:
    """How many of the good images still pass under each disturbance."""
    return {
        kind: {
            label: sum(one.inspect(inspector, change).verdict == "pass" for one in pictures)
            for label, change in trials.items()
        }
        for kind, trials in TRIALS.items()
    }
