"""The engineer's settings. A change needs no new fit, and cached network outputs stay valid."""

import base64
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from models.detectors.base import DetectorConfig
from models.errors import GyroscanError
from models.heads.scorer import Maps, Scorer
from models.images.encoding import png
from models.images.painted import marked_pixels
from models.images.photo import Photo
from models.scoring.fusion import Fusion
from models.scoring.masks import Mask
from models.scoring.output import NetworkOutput

Localisation = Literal["reconstruction", "gradient"]

ZONE_SIDE = 1024
# Specks (regions under the least area) count as a defect if together they cover more than this
# share of the frame.
MOST_SPECK_SHARE = 0.15


@dataclass(frozen=True)
class Rules:
    false_reject_rate: float = 0.01
    threshold: float | None = None  # Overrides the rate.
    # For the paper preset: the map that the mask is cut from.
    localisation: Localisation = "reconstruction"
    ignore: str | None = None  # A base64 PNG that is white in the ignored zones.
    least_area: int = 0  # Smaller regions are ignored. In pixels of the training images.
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
        return np.asarray(Photo(base64.b64decode(self.ignore)).decode()) / np.float32(255)


def zones_from(photo: Photo, frame_size: tuple[int, int]) -> str | None:
    """The value of `Rules.ignore` for a mask image."""
    if not math.isclose(photo.width / photo.height, frame_size[0] / frame_size[1], rel_tol=0.02):
        raise GyroscanError(
            "the mask must have the shape of the frames, {} x {}".format(*frame_size)
        )
    mask = marked_pixels(photo, may_surround=True)
    if mask.mean() > 0.95:
        raise GyroscanError("the mask would ignore the whole frame: paint only the zones white")
    scale = min(1.0, ZONE_SIDE / max(mask.shape))
    small = cv2.resize(
        mask.view(np.uint8) * 255, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA
    )
    return base64.b64encode(png(small)).decode() if mask.any() else None


def speck_zones(mask: Mask, least_area: float, margin: float) -> np.ndarray | None:
    """Ignore zones that cover the regions under `least_area`, each widened by `margin` pixels."""
    width, height = mask.width, mask.height
    small = [region.box for region in mask.regions if region.area < least_area]
    if not small:
        return None
    scale = min(1.0, ZONE_SIDE / max(width, height), 8 / margin)
    zones = np.zeros((math.ceil(height * scale), math.ceil(width * scale)), np.float32)
    for x, y, w, h in small:
        corners = (scale * np.array([x - margin, y - margin, x + w + margin, y + h + margin])).clip(
            0
        )
        left, top, right, bottom = corners.round().astype(int)
        zones[top:bottom, left:right] = 1
    return zones if zones.mean() <= MOST_SPECK_SHARE else None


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
