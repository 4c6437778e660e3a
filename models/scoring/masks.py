"""Turns a heat map into the defect mask and its regions. The two always match exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

WORKING_PIXELS = 192 * 192
EDGE_SHARE = 0.55  # A defect ends where the heat falls below this share of its own peak.
CRUMB_SHARE = 0.05  # A loose piece with less of its defect's area than this is dropped.
DEFECT_HEAT = 2.0  # A peak this high is always marked, even if another one is much higher.


@dataclass(frozen=True)
class Region:
    box: tuple[int, int, int, int]  # x, y, width, height
    area: int
    peak: float


class Mask:
    """A defect mask, computed on a small raster.

    Each raster pixel stands for a block of frame pixels. So finding the regions costs the same for
    any frame size.
    """

    def __init__(
        self,
        heat: Callable[[], np.ndarray],
        width: int,
        height: int,
        rejected: bool,
        cut: float | None = None,
        grain: float = 0,
    ) -> None:
        """`heat` gives a raster of the frame. Most parts pass, and then it is not called.

        Without a `cut`, each defect's edge is found from its own peak. Heat that follows the
        image's grain leaves crumbs, up to `grain` pixels from that edge.
        """
        self._make_heat, self._rejected, self._cut = heat, rejected, cut
        self.width, self.height, self._grain = width, height, grain

    @cached_property
    def _heat(self) -> np.ndarray:
        return self._make_heat()

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """The frame coordinates of the boundaries between the raster's rows, and its columns."""
        zoom = max(2, math.sqrt(WORKING_PIXELS / self._heat.size))
        rows, columns = (
            np.linspace(0, pixels, min(pixels, round(patches * zoom)) + 1).round().astype(int)
            for patches, pixels in zip(self._heat.shape, (self.height, self.width), strict=True)
        )
        return rows, columns

    @cached_property
    def _found(self) -> tuple[np.ndarray, list[Region]]:
        rows, columns = self._edges
        size = len(columns) - 1, len(rows) - 1
        if not self._rejected:
            return np.zeros(size[::-1], np.uint8), []
        if self._cut is None:
            heat = cv2.resize(self._heat, size)
            raster = _around_peaks(heat, math.ceil(self._grain * size[0] / self.width)).view(
                np.uint8
            )
        else:
            heat = cv2.resize(self._heat, size, interpolation=cv2.INTER_NEAREST_EXACT)
            raster = (heat >= min(self._cut, heat.max())).view(np.uint8)
        regions = []
        for (y, x), component in _components(raster):
            ys, xs = rows[y.start : y.stop + 1], columns[x.start : x.stop + 1]
            box = int(xs[0]), int(ys[0]), int(xs[-1] - xs[0]), int(ys[-1] - ys[0])
            area = int(np.diff(ys) @ component @ np.diff(xs))
            regions.append(Region(box, area, float(heat[y, x][component].max())))
        return raster, sorted(regions, key=lambda region: -region.peak)

    @property
    def regions(self) -> list[Region]:
        """The connected components of the mask, highest peak first."""
        return self._found[1] if self._rejected else []

    def pixels(self) -> np.ndarray:
        """uint8 [height, width]: 255 on defects and 0 elsewhere."""
        rows, columns = self._edges
        return (self._found[0] * 255).repeat(np.diff(columns), 1).repeat(np.diff(rows), 0)

    def run_lengths(self) -> list[int]:
        """COCO's run-length encoding: column by column, starting with a run of zeros."""
        rows, columns = self._edges
        values = self._found[0].repeat(np.diff(columns), 1).T.ravel()
        starts = (np.arange(self.width)[:, None] * self.height + rows[:-1]).ravel()
        changes = starts[np.diff(values, prepend=0) != 0]
        return np.diff([0, *changes, self.width * self.height]).tolist()

    def heat(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """The heat map as float32 [height, width]. A frame that passed has one too."""
        return cv2.resize(self._heat, size or (self.width, self.height))


def _around_peaks(heat: np.ndarray, grain: int) -> np.ndarray:
    """Thresholds at a low level, then thresholds each component at a share of its own peak."""
    top, raster = float(heat.max()), np.zeros(heat.shape, bool)
    warm = (heat >= min(top, EDGE_SHARE * min(top, DEFECT_HEAT))).view(np.uint8)
    for window, component in _components(cv2.dilate(warm, np.ones((grain + 1,) * 2))):
        peak = float(heat[window][component].max())
        if peak >= min(DEFECT_HEAT, top - 0.15 * abs(top)):
            defect = component & (heat[window] >= min(peak, EDGE_SHARE * peak))
            raster[window] |= _without_crumbs(defect, heat[window] == peak) if grain else defect
    return raster


def _without_crumbs(defect: np.ndarray, at_peak: np.ndarray) -> np.ndarray:
    labels = cv2.connectedComponents(defect.view(np.uint8))[1]
    kept = np.bincount(labels.ravel().astype(int)) >= CRUMB_SHARE * defect.sum()
    kept[labels[at_peak]] = True
    return np.asarray(defect & kept[labels])


def _components(raster: np.ndarray) -> list[tuple[tuple[slice, slice], np.ndarray]]:
    """Each connected component, as the slices of its bounding box and its mask in that box."""
    # Crop first, because most of the raster is empty.
    left, top, width, height = cv2.boundingRect(raster.view(np.uint8))
    if not width:
        return []
    inside = raster.view(np.uint8)[top : top + height, left : left + width]
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(inside)
    return [
        (
            (slice(top + y, top + y + h), slice(left + x, left + x + w)),
            labels[y : y + h, x : x + w] == label,
        )
        for label, (x, y, w, h, _) in enumerate(boxes[1:].tolist(), 1)
    ]
