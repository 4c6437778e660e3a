"""The rectangle of a frame that the network sees, and the mapping between the two."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

Size = tuple[int, int]  # A width and a height.


@dataclass(frozen=True)
class View:
    """In the frame's pixels. (0, 0) is the top left corner of the frame."""

    x: float  # Of the centre.
    y: float
    width: float
    height: float
    angle: float = 0.0  # In degrees, clockwise.

    @classmethod
    def whole(cls, width: int, height: int) -> View:
        return cls(width / 2, height / 2, width, height)

    def distance_to(self, other: View) -> float:
        """About how far a corner moves, from this view to one of the same size."""
        turn = math.radians(abs((other.angle - self.angle + 180) % 360 - 180))
        radius = math.hypot(self.width, self.height) / 2
        return math.hypot(other.x - self.x, other.y - self.y) + turn * radius

    def matrix(self, size: Size, frame: Size, frame_raster: Size) -> np.ndarray:
        """Maps pixel indices in a raster of the view to those in a raster of the frame."""
        shrink = np.divide(frame_raster, frame)
        steps = shrink[:, None] * rotation(self.angle) * np.divide((self.width, self.height), size)
        centre = shrink * (self.x, self.y) - 0.5
        return np.c_[steps, centre - steps @ (np.subtract(size, 1) / 2)]

    def cut(
        self, picture: np.ndarray, frame: Size, interpolation: int = cv2.INTER_LINEAR
    ) -> np.ndarray:
        """The view, upright, from a picture of the whole frame at any resolution."""
        if self == View.whole(*frame):
            return picture
        raster = picture.shape[1], picture.shape[0]
        size = (
            max(1, round(self.width * raster[0] / frame[0])),
            max(1, round(self.height * raster[1] / frame[1])),
        )
        return cv2.warpAffine(
            picture,
            self.matrix(size, frame, raster),
            size,
            flags=interpolation | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )

    def paste(self, values: np.ndarray, frame: Size, raster: Size) -> np.ndarray:
        """A map of the view as a raster of the whole frame. Outside, it has its lowest value."""
        matrix = self.matrix((values.shape[1], values.shape[0]), frame, raster)
        return cv2.warpAffine(values, matrix, raster, borderValue=[float(values.min())])

    def carry(
        self, picture: np.ndarray, frame: Size, to: View, its_frame: Size, raster: Size
    ) -> np.ndarray:
        """A picture of the whole frame, moved so that this view lands on one in another frame."""
        here = self.matrix((1, 1), frame, (picture.shape[1], picture.shape[0]))
        there = to.matrix((1, 1), its_frame, raster)
        matrix = there @ np.r_[cv2.invertAffineTransform(here), [[0, 0, 1]]]
        return cv2.warpAffine(picture, matrix, raster, borderMode=cv2.BORDER_REPLICATE)


def rotation(degrees: float) -> np.ndarray:
    """Turns (x, y) clockwise, as seen in an image."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, -sin], [sin, cos]])
