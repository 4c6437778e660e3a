"""Where the ignored zones lie in a frame. Those on or around a located part move with it."""

from functools import lru_cache

import cv2
import numpy as np

from models.images.locator import Locator
from models.images.view import Size, View


class Zones:
    def __init__(
        self,
        painted: np.ndarray,
        frame: Size,
        locator: Locator | None = None,
        anchor: View | None = None,
    ) -> None:
        """`painted` is a raster of the frame, from 0 to 1. `anchor` is the part's view in it.

        Without an anchor, all zones stay at their place in the frame.
        """
        self._frame, self._anchor = frame, anchor
        self._part = locator.usual_cover() if locator else None
        self._following = np.zeros_like(painted)
        if anchor and self._part is not None:
            part = anchor.paste(self._part, frame, (painted.shape[1], painted.shape[0])) > 0
            self._following = painted * _touching_or_around(painted > 0, part)
        self._fixed, self.follow = painted - self._following, bool(self._following.any())
        both = self._fixed, self._following
        self._resized = lru_cache(maxsize=8)(
            lambda size: [cv2.resize(one, size, interpolation=cv2.INTER_AREA) for one in both]
        )

    def in_frame(self, view: View, frame: Size, raster: Size) -> np.ndarray:
        """A raster of a frame that has this view: how much of each pixel the zones cover."""
        cover, painted = self._resized(raster)
        # A part that moves under a fixed zone must still be inspected.
        if self._part is not None and cover.any():
            cover = cover * (1 - view.paste(self._part, frame, raster))
        if self._anchor and self.follow:
            cover = np.maximum(cover, self._anchor.carry(painted, self._frame, view, frame, raster))
        return cover

    def in_view(self, view: View, frame: Size, size: Size) -> np.ndarray:
        """The same, as a raster of the view."""
        raster = self._fixed.shape[1], self._fixed.shape[0]
        cover = view.cut(self.in_frame(view, frame, raster), frame)
        return cv2.resize(cover, size, interpolation=cv2.INTER_AREA)


def _touching_or_around(zones: np.ndarray, part: np.ndarray) -> np.ndarray:
    """The connected zones whose convex hull meets the part."""
    count, labels = cv2.connectedComponents(zones.view(np.uint8))
    chosen = np.zeros(count, bool)
    for outline in cv2.findContours(zones.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[
        0
    ]:
        hull = cv2.fillConvexPoly(np.zeros(zones.shape, np.uint8), cv2.convexHull(outline), 1)
        x, y = outline[0, 0]
        chosen[labels[y, x]] |= hull[part].any()
    return np.asarray(chosen.take(labels.astype(int)))
