"""Paints over the ignored zones with the same place of a good image, before anything reads them.

So the network never sees what is in a zone, and the heads still see a complete, good part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from PIL import Image

from models.images import foreground
from models.images.locator import Located, Locator
from models.images.tiling import Plan
from models.images.view import Size, View
from models.images.zones import Zones

COARSE = (128, 128)  # Views are compared, and their light is matched, at this size.
MOST_PIXELS = 1024 * 1024  # Of a sample's view.
SMOOTHING_ROUNDS = 4
REFINEMENTS = 4
THIN_MARK = 9  # A median of this many small pixels removes lines, and leaves most parts.
GROW = np.ones((3, 3), np.uint8)  # Resizing smears a mark by about one pixel.


@dataclass(frozen=True)
class Sample:
    """A good image. All pictures are RGB."""

    frame: Size
    view: View
    reduced: np.ndarray  # The whole frame, as `foreground.reduced` gives it.
    upright: np.ndarray
    coarse: np.ndarray

    @classmethod
    def of(cls, image: Image.Image, plan: Plan) -> Sample:
        frame = plan.width, plan.height
        reduced, view = foreground.reduced(image, *frame), plan.view
        if plan.locator:
            view = plan.locator.find(foreground.smoothed(reduced), *frame).view
        upright = view.cut(np.asarray(image.convert("RGB")), frame, cv2.INTER_CUBIC)
        # The size of a frame's view. The heads notice the loss of grain from any further resizing.
        scale = min(1 / plan.shrink, math.sqrt(MOST_PIXELS / (view.width * view.height)))
        upright = _resized(upright, (round(scale * view.width), round(scale * view.height)))
        return cls(
            frame, view, reduced, upright, cv2.resize(upright, COARSE, interpolation=cv2.INTER_AREA)
        )


class Blanking:
    def __init__(self, zones: Zones, samples: Sequence[Sample]) -> None:
        self.zones, self.samples = zones, samples

    def locate(self, locator: Locator, reduced: np.ndarray, frame: Size) -> Located:
        """The zones follow the part, but a mark in them can mislead the locator.

        So the part is found roughly first, and then again without the marks in the zones. If those
        two disagree, other first guesses are tried, and the pose that fits best wins.
        """

        def find(pixels: np.ndarray) -> Located:
            return locator.find(foreground.smoothed(pixels), *frame)

        def guesses() -> Iterator[View]:
            yield find(reduced).view
            yield find(cv2.medianBlur(reduced, THIN_MARK)).view
            yield locator.usual_view(*frame)

        def unmarked(view: View) -> tuple[np.ndarray, float]:
            return self._without_marks(reduced, view, frame, locator.clutter[0])

        tries: list[Located] = []
        pixel = foreground.scale_for(*frame)
        for first in guesses():
            view = first
            for _ in range(REFINEMENTS):
                found = find(unmarked(view)[0])
                moved, view = view.distance_to(found.view), found.view
                if moved < pixel / 2:
                    break
            free = self.zones.in_frame(view, frame, found.surroundings.shape[::-1]) == 0
            tries.append(replace(found, surroundings=found.surroundings * free))
            if len(tries) == 1 and found.pose and first.distance_to(view) < pixel:
                return tries[0]
        return min(tries, key=lambda one: (not one.pose, unmarked(one.view)[1]))

    def _without_marks(
        self, reduced: np.ndarray, view: View, frame: Size, contrast: float
    ) -> tuple[np.ndarray, float]:
        """Also gives how much the frame differs from a good one with this view, outside the zones.

        Only marks above this contrast are painted over. Other shadows would move the pose a little.
        """
        raster, sample = (reduced.shape[1], reduced.shape[0]), self.samples[0]
        inside = self.zones.in_frame(view, frame, raster) > 0
        if inside.all():
            return reduced, math.inf
        good = sample.view.carry(sample.reduced, sample.frame, view, frame, raster)
        change = reduced.astype(np.float32) - good
        # The median, since the light matters here, and not how this part differs from that one.
        light = np.median(change[~inside], 0)
        change = np.sqrt(np.square(change - light).mean(2))
        marks = inside & (cv2.dilate((inside & (change > contrast)).view(np.uint8), GROW) > 0)
        return np.where(marks[..., None], good + light, reduced), float(change[~inside].mean())

    def blank(self, upright: np.ndarray, view: View, frame: Size) -> tuple[np.ndarray, np.ndarray]:
        """The view in RGB with its zones painted over, and the zones as a raster of the view."""
        size = upright.shape[1], upright.shape[0]
        scale = min(1.0, math.sqrt(MOST_PIXELS / math.prod(size)))
        cover = self.zones.in_view(view, frame, (round(scale * size[0]), round(scale * size[1])))
        if not cover.any():
            return upright, cover
        inside = cv2.dilate((cover > 0).view(np.uint8), GROW)
        pixels = upright.copy() if upright.ndim == 3 else cv2.cvtColor(upright, cv2.COLOR_GRAY2RGB)
        known = cv2.resize(inside * np.float32(1), COARSE, interpolation=cv2.INTER_AREA) == 0
        inside = cv2.resize(inside, size, interpolation=cv2.INTER_NEAREST_EXACT)
        fill = self._fill(cv2.resize(pixels, COARSE, interpolation=cv2.INTER_AREA), known)
        return cv2.copyTo(_resized(fill, size), inside, pixels), cover

    def _fill(self, coarse: np.ndarray, known: np.ndarray) -> np.ndarray:
        """The sample that is most like the `known` pixels, lit so that no seam shows."""
        if not known.any():
            return self.samples[0].upright

        def unlikeness(sample: Sample) -> float:
            change = cv2.subtract(coarse, sample.coarse, dtype=cv2.CV_16S)
            return float(cv2.meanStdDev(change, mask=known.view(np.uint8))[1].sum())

        sample = min(self.samples, key=unlikeness)
        weights = np.dstack([known.astype(np.float32)] * 3)
        light = _spread((coarse.astype(np.float32) - sample.coarse) * weights, weights)
        light = cv2.resize(light, sample.upright.shape[1::-1])
        return cv2.add(sample.upright, light, dtype=cv2.CV_8U)


def _resized(picture: np.ndarray, size: Size) -> np.ndarray:
    how = cv2.INTER_CUBIC if size[0] > picture.shape[1] else cv2.INTER_AREA
    return cv2.resize(picture, size, interpolation=how)


def _spread(weighted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fills the gaps smoothly, from ever coarser means of the known values."""
    if len(weights) == 1:
        return weighted
    half = len(weights) // 2, len(weights) // 2
    sums, shares = _resized(weighted, half), _resized(weights, half)
    known = (shares > 0).astype(np.float32)
    coarser = _spread(sums / shares.clip(1e-6), known)
    values = cv2.resize(coarser, weights.shape[1::-1])
    for _ in range(SMOOTHING_ROUNDS):
        values = weighted + (1 - weights) * cv2.blur(values, (3, 3))
    return values
