"""Finds the regions whose defect is smaller than the least area."""

import math

import cv2
import numpy as np

from models.detectors.base import DetectorConfig
from models.heads.scorer import Maps
from models.images.view import rotation
from models.scoring.fusion import Fusion
from models.scoring.masks import Mask, Region
from models.scoring.output import NetworkOutput

RASTER_SIDE = 1024
MOST_SPECK_SHARE = 0.15  # Specks that together cover more of the frame count as a defect.
EDGE = 0.4  # A speck ends where its contrast falls below this share of its peak.
CLEAR = 2.0  # Its peak must be this many times the contrast of what lies around it.
HALO = 1.5  # The region of a speck reaches about this many patches past the speck.
ZOOM = 4
SPILL = 0.5  # A speck raises a head that cannot locate it by at most this share of its own score.


def own_area(region: Region, output: NetworkOutput) -> float:
    """The area of the mark that caused a region, measured in the frame's grey picture.

    A region is larger than its mark, since it is made of patches. If no clear mark explains the
    whole region, this gives the region's area. So a faint, wide defect is never taken for a speck.
    """
    if (guide := output.arrays.get("guide")) is None:
        return region.area
    view, (x, y, width, height) = output.view, region.box
    steps = np.divide(
        (view.width, view.height), guide.shape[::-1]
    )  # Frame pixels in a guide pixel.
    centre = (x + width / 2 - view.x, y + height / 2 - view.y) @ rotation(view.angle)
    column, row = centre / steps + np.subtract(guide.shape[::-1], 1) / 2
    reach = math.ceil(max(width, height, output.patch_side) / 2 / steps.min())
    if not (0 <= row < len(guide) and 0 <= column < guide.shape[1]) or reach > 60:
        return region.area

    window = cv2.getRectSubPix(guide, (4 * reach + 1,) * 2, (round(column), round(row)))
    difference = cv2.absdiff(window, cv2.medianBlur(window, 2 * reach + 1))
    contrast = cv2.resize(difference.astype(np.float32), None, fx=ZOOM, fy=ZOOM)
    inner = np.zeros(contrast.shape, bool)
    inner[ZOOM * reach : -ZOOM * reach, ZOOM * reach : -ZOOM * reach] = True
    peak, around = contrast[inner].max(), np.quantile(contrast[~inner], 0.95)
    labels = cv2.connectedComponents((contrast > EDGE * peak).view(np.uint8))[1]
    mark = (labels > 0) & np.isin(labels, labels[inner])
    pixel = float(steps.prod()) / ZOOM**2
    distances = cv2.distanceTransform((~mark).view(np.uint8), cv2.DIST_L2, 3) * math.sqrt(pixel)
    explained = pixel * np.count_nonzero(distances <= HALO * output.patch_side)
    if peak <= CLEAR * (around + 1) or explained < region.area:
        return region.area
    return min(region.area, pixel * np.count_nonzero(mark))


def speck_zones(
    mask: Mask, output: NetworkOutput, least_area: float, own_areas: bool
) -> np.ndarray | None:
    """A raster of the frame that covers the specks' regions, each widened by a patch."""
    margin = output.patch_side
    areas = [own_area(region, output) if own_areas else region.area for region in mask.regions]
    small = [r.box for r, area in zip(mask.regions, areas, strict=True) if area < least_area]
    if not small:
        return None
    scale = min(1.0, RASTER_SIDE / max(output.size), 8 / margin)
    zones = np.zeros([math.ceil(side * scale) for side in output.size[::-1]], np.float32)
    for x, y, w, h in small:
        corners = scale * np.array([x - margin, y - margin, x + w + margin, y + h + margin])
        left, top, right, bottom = corners.clip(0).round().astype(int)
        zones[top:bottom, left:right] = 1
    return zones if zones.mean() <= MOST_SPECK_SHARE else None


def without_spill(before: Maps, hidden: Maps, network: DetectorConfig, fusion: Fusion) -> Maps:
    """Lowers the heads that could not hide the specks, by as much as the specks can explain."""
    raw, maps = network.raw_scores(hidden), dict(hidden)
    old, new = fusion.standardise(network.raw_scores(before)), fusion.standardise(raw)
    explained = SPILL * max(old[name] - new[name] for name in old)
    for name, (_, deviation) in fusion.scales.items():
        if hidden[name] is before[name] and min(new[name], raw[name]) > 0:
            maps[name] = hidden[name] * (1 - min(explained, new[name]) * deviation / raw[name])
    return maps
