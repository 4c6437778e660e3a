"""The engineer's settings. A change needs no new fit."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from models.detectors.base import DetectorConfig
from models.errors import GyroscanError
from models.heads.scorer import Maps, Scorer, Scores
from models.images.encoding import as_text, from_text
from models.images.painted import marked_pixels
from models.images.photo import Photo
from models.scoring.fusion import Fusion
from models.scoring.output import NetworkOutput

Localisation = Literal["reconstruction", "gradient"]

ZONE_SIDE = 1024
# For each margin: a patch is ignored if zones cover more than this share of it, and so are this
# many patches around it.
SEAM_MARGINS = ((0.9, 0), (0.5, 0), (0.0, 0), (0.0, 1), (0.0, 2))


@dataclass(frozen=True)
class Rules:
    false_reject_rate: float = 0.01
    threshold: float | None = None  # Overrides the rate.
    # For the paper preset: the map that the mask is cut from.
    localisation: Localisation = "reconstruction"
    ignore: str | None = None  # A base64 PNG that is white in the ignored zones.
    # A base64 PNG: a reduced copy of the photograph on which the zones were painted.
    painted_on: str | None = None
    least_area: int = 0  # Smaller defects are ignored. In pixels of the training images.
    mm_per_pixel: float | None = None
    allow_repeats: bool = False  # One frame may come with several part ids.

    def __post_init__(self) -> None:
        if not 0 < self.false_reject_rate <= 0.5:
            raise GyroscanError("the false-reject rate is a fraction above 0 and at most 0.5")
        if not all(math.isfinite(value or 0) for value in (self.threshold, self.mm_per_pixel)):
            raise GyroscanError("the threshold and the scale must be finite numbers")

    @cached_property
    def zones(self) -> np.ndarray | None:
        """1 in the ignored zones and 0 elsewhere. Its resolution may differ from the frame's."""
        if not self.ignore:
            return None
        return from_text(self.ignore) / np.float32(255)

    def same_zones(self, other: Rules) -> bool:
        return (self.ignore, self.painted_on) == (other.ignore, other.painted_on)


@dataclass(frozen=True)
class Seam:
    """What is done about the edge of zones that are painted over."""

    margin: int = 0  # An index of SEAM_MARGINS.
    # What the paint adds to the square of each head's score, for a good part. The scores are
    # distances, and independent changes add up in their squares.
    squares: dict[str, float] = field(default_factory=dict)

    def added_to(self, scores: Scores) -> Scores:
        return scores | {
            name: math.sqrt(scores[name] ** 2 + square) for name, square in self.squares.items()
        }

    @property
    def reach(self) -> float:
        """How far past a zone a defect may be ignored, in patches. Slivers do not count."""
        share, patches = SEAM_MARGINS[self.margin]
        return patches + 1 - share if self.margin else 0

    def ignored(self, zones: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """For each place of a map of this shape, whether it is ignored."""
        share, patches = SEAM_MARGINS[self.margin]
        inside = cv2.resize(zones, shape[::-1], interpolation=cv2.INTER_AREA) > share
        side = 1 + 2 * round(patches * 2 * shape[0] / len(zones))
        return cv2.dilate(inside.view(np.uint8), np.ones((side, side))) > 0


def require_shape(photo: Photo, frame_size: tuple[int, int], what: str) -> None:
    width, height = frame_size
    if not math.isclose(photo.width / photo.height, width / height, rel_tol=0.02):
        raise GyroscanError(f"the {what} must have the shape of the frames, {width} x {height}")


def zones_from(photo: Photo, frame_size: tuple[int, int]) -> str | None:
    """The value of `Rules.ignore` for a mask image."""
    require_shape(photo, frame_size, "mask")
    mask = marked_pixels(photo, may_surround=True)
    if mask.mean() > 0.95:
        raise GyroscanError("the mask would ignore the whole frame: paint only the zones white")
    scale = min(1.0, ZONE_SIDE / max(mask.shape))
    small = cv2.resize(
        mask.view(np.uint8) * 255, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
    )
    return as_text(small) if mask.any() else None


def hide_zones(
    maps: Maps, zones: np.ndarray, output: NetworkOutput, network: DetectorConfig, fusion: Fusion
) -> dict[str, np.ndarray]:
    """The maps, with the values inside the frame's zones lowered to those of a good part."""
    hidden = dict(maps)
    if (objects := maps.get("surroundings")) is not None:
        cover = cv2.resize(zones, objects.shape[::-1], interpolation=cv2.INTER_AREA)
        hidden["surroundings"] = objects * (cover == 0)
    zones = output.view.cut(zones, output.size)
    for name, scorer in network.scorers.items():
        hidden[name] = scorer.hide(maps[name], zones, fusion.floors[name])
    for name in network.pixel_maps:
        hidden[name] = Scorer.hide(maps[name], zones, 0)
    return hidden
