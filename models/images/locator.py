"""Finds the part in a frame: its position, its rotation and its outline."""

from dataclasses import dataclass, replace
from functools import cached_property

import cv2
import numpy as np

from models.images import foreground
from models.images.encoding import from_text
from models.images.registration import Template, shape_picture
from models.images.view import View, rotation

SURROUNDINGS_STEP = 2  # One value of the surroundings map covers this many small pixels each way.
OUTLINE_ERROR = 0.7  # How far the reported outline may be from the found one, in small pixels.
MISPLACED = 3  # A misplaced part counts as this many times the clutter.
OVERHANG = 3  # The usual outline is about this much wider than the part.
EDGE_SPREAD = 3  # A sharp edge bends the small copy this many pixels away.
SAME_OUTLINE = 0.85  # Of the intersection over the union.
TEMPLATE_GAIN = 16  # Brings a `shape_picture` to the range of 8 bits.

Point = tuple[float, float]


@dataclass(frozen=True)
class Pose:
    """In the frame's pixels."""

    x: float  # Of the part's centre.
    y: float
    angle: float  # In degrees, clockwise from the pose in which the part is inspected.
    outline: np.ndarray  # [points, 2]


@dataclass(frozen=True)
class Located:
    view: View
    pose: Pose | None  # None if no part was found.
    cover: np.ndarray  # A map of the view: 1 on the part and where it should be, otherwise 0.
    # A map of the whole frame. It is above 0 where something lies that should not be there.
    surroundings: np.ndarray


@dataclass(frozen=True)
class Locator:
    """Lengths are in pixels of the small copy."""

    cut: float  # The part has more contrast than this.
    clutter: tuple[float, float]  # The surroundings of good parts have less contrast, and bend.
    areas: tuple[float, float]  # An object outside this range is not the part.
    template: str  # The mean `shape_picture` of the upright parts, as a base64 PNG.
    # These two are for a part that has its centre at (0, 0) and is not turned.
    outline: tuple[Point, ...]
    box: View  # What is inspected.
    # A part outside these limits is misplaced.
    places: tuple[Point, Point]  # The least x and y and the most, as shares of the frame's sides.
    reach: float  # In degrees, either way from the template.

    @cached_property
    def _template(self) -> Template:
        return Template(from_text(self.template).astype(np.float32) / TEMPLATE_GAIN)

    def view_size(self, width: int, height: int) -> tuple[int, int]:
        scale = foreground.scale_for(width, height)
        return max(1, round(scale * self.box.width)), max(1, round(scale * self.box.height))

    def find(self, small: np.ndarray, width: int, height: int) -> Located:
        """`small` is the `foreground.small_copy` of a frame of this width and height."""
        size = small.shape[1], small.shape[0]
        zoom, contrasts = np.divide((width, height), size), foreground.contrast(small)
        seen = foreground.with_bends(contrasts)
        outline = next(iter(foreground.outlines(contrasts, self.cut)), None)
        if outline is None or not self.areas[0] <= cv2.contourArea(outline) <= self.areas[1]:
            view, pose = self.around(np.mean(self.places, 0) * size - 0.5, 0), None
            cover = np.ones((1, 1), np.float32)
        else:
            centre, angle = self._template.register(
                shape_picture(contrasts), foreground.centre_of(outline), self.reach
            )
            view = self.around(centre, angle)
            # A misplaced part counts as an object in the surroundings. So does a piece of the part
            # that the view misses.
            cv2.fillPoly(seen, [outline], [MISPLACED * self.clutter[0]])
            if self._is_in_place(centre, angle, size):
                seen = outside(seen, view)
            cover = self._cover((outline - centre) @ rotation(angle), np.array(self.outline))
            corners = cv2.approxPolyDP(outline, OUTLINE_ERROR, closed=True)[:, 0]
            x, y = (centre + 0.5) * zoom
            pose = Pose(x, y, (view.angle + 180) % 360 - 180, (corners + 0.5) * zoom)
        view = View(view.x * zoom[0], view.y * zoom[1], *self.view_size(width, height), view.angle)
        return Located(view, pose, cover, self._surroundings(seen))

    @property
    def turns_freely(self) -> bool:
        return self.reach > 180

    def usual_view(self, width: int, height: int) -> View:
        """The view in the frame, for a part in the middle of its usual places."""
        scale = foreground.scale_for(width, height)
        x, y = np.mean(self.places, 0) * (width, height) + scale * np.array(
            (self.box.x, self.box.y)
        )
        return View(x, y, *self.view_size(width, height), self.box.angle)

    def usual_cover(self) -> np.ndarray:
        """A map of the view: 1 where the part should be, otherwise 0."""
        return self._cover(np.array(self.outline))

    def has_usual_outline(self, pose: Pose, width: int, height: int) -> bool:
        upright = (pose.outline - (pose.x, pose.y)) @ rotation(pose.angle - self.box.angle)
        found, usual = (
            self._cover(upright / foreground.scale_for(width, height)),
            self.usual_cover(),
        )
        return bool(np.minimum(found, usual).sum() > SAME_OUTLINE * np.maximum(found, usual).sum())

    def around(self, centre: np.ndarray, angle: float) -> View:
        """The view in the small copy, for a part at these pixel indices."""
        x, y = centre + 0.5 + rotation(angle) @ (self.box.x, self.box.y)
        return replace(self.box, x=x, y=y, angle=self.box.angle + angle)

    def allowing(self, peak: float) -> Locator:
        """Takes surroundings up to this peak as usual clutter. A misplaced part still counts."""
        factor = 1.25 * (1 + peak)
        return replace(self, clutter=(factor * self.clutter[0], factor * self.clutter[1]))

    def _is_in_place(self, centre: np.ndarray, angle: float, size: tuple[int, int]) -> bool:
        place = (centre + 0.5) / size
        expected = centre + 0.5 + np.array(self.outline) @ rotation(angle).T
        return bool(
            abs(angle) <= self.reach
            and (np.clip(place, *self.places) == place).all()
            # What lies past the frame's edge cannot be inspected.
            and np.abs(expected - expected.clip(0, size)).max() <= OVERHANG
        )

    def _cover(self, *upright_outlines: np.ndarray) -> np.ndarray:
        box = self.box
        cover = np.zeros((round(box.height), round(box.width)), np.float32)
        for outline in upright_outlines:
            points = (outline - (box.x, box.y)) @ rotation(box.angle)
            points += (box.width - 1) / 2, (box.height - 1) / 2
            cv2.fillPoly(cover, [points.round().astype(np.int32)], 1)
        return cover

    def _surroundings(self, seen: np.ndarray) -> np.ndarray:
        objects = np.maximum(seen[..., 0] / self.clutter[0], seen[..., 1] / self.clutter[1])
        step = SURROUNDINGS_STEP
        peaks = cv2.dilate(objects, np.ones((step, step)), anchor=(0, 0))[::step, ::step]
        return np.asarray((peaks - 1).clip(0), np.float32)


def outside(seen: np.ndarray, view: View) -> np.ndarray:
    """The contrasts and bends [height, width, 2], set to 0 where the view covers them."""
    planes = cv2.split(seen)
    for plane, extra in zip(planes, (0, 2 * EDGE_SPREAD), strict=True):
        box = (view.x - 0.5, view.y - 0.5), (view.width + extra, view.height + extra), view.angle
        cv2.fillConvexPoly(plane, cv2.boxPoints(box).round().astype(np.int32), 0)
    return cv2.merge(planes)
