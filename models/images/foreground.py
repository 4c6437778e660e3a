"""Separates a part from a plain background, in a small copy of the frame."""

import math
from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

PIXELS = 160 * 160  # Of the small copy.
LEAST_SIDE = 32  # Of a frame and its small copy.
BACKDROP_CONTRAST = 8
BORDER = 4  # This many pixels along each edge are taken to be mostly background.


def scale_for(width: int, height: int) -> float:
    """The side of one pixel of the small copy, in the frame's pixels."""
    return math.sqrt(width * height / PIXELS)


def small_copy(image: Image.Image, width: int, height: int) -> np.ndarray:
    """float32 RGB, from an image that shows a frame of this size and may have been reduced."""
    return smoothed(reduced(image, width, height))


def reduced(image: Image.Image, width: int, height: int) -> np.ndarray:
    scale = scale_for(width, height)
    size = max(1, round(width / scale)), max(1, round(height / scale))
    return np.asarray(image.resize(size, Image.Resampling.BOX, reducing_gap=1).convert("RGB"))


def smoothed(pixels: np.ndarray) -> np.ndarray:
    """So that grain and noise do not count."""
    return cv2.GaussianBlur(pixels.astype(np.float32), (5, 5), 0.8)


@lru_cache(maxsize=16)
def border(height: int, width: int) -> np.ndarray:
    """The flat indices of the pixels along the edges."""
    edge = np.ones((height, width), bool)
    edge[BORDER:-BORDER, BORDER:-BORDER] = False
    return np.flatnonzero(edge)


@lru_cache(maxsize=16)
def _quadratic_terms(height: int, width: int) -> np.ndarray:
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].reshape(2, -1)
    return np.c_[np.ones_like(x), x, y, x * x, x * y, y * y].astype(np.float32)


def contrast(small: np.ndarray) -> np.ndarray:
    """How much each pixel differs from the background, in grey levels.

    The background is a smooth surface that is fitted to this frame's border. So it follows changes
    of light.
    """
    height, width = small.shape[:2]
    pixels, terms = small.reshape(-1, 3), _quadratic_terms(height, width)
    edge = border(height, width)[::3]
    known, colours = terms[edge], pixels[edge]
    expected = np.median(colours, 0)
    for _ in range(3):  # Each round gives less weight to the pixels where a part meets the edge.
        errors = np.square(colours - expected).sum(1, keepdims=True)
        weighted = known / (1 + errors / (4 * np.median(errors) + 4)) ** 2
        surface = np.linalg.solve(weighted.T @ known + 1e-3 * np.eye(6), weighted.T @ colours)
        expected = known @ surface
    difference = pixels - terms @ surface.astype(np.float32)
    return np.sqrt(np.einsum("nc,nc->n", difference, difference) / 3).reshape(height, width)


def outlines(contrasts: np.ndarray, cut: float) -> list[np.ndarray]:
    """The outer outline [points, 2] of each object with more contrast than `cut`, largest first."""
    objects = cv2.morphologyEx((contrasts > cut).view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5)))
    found = cv2.findContours(objects, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return sorted((outline[:, 0] for outline in found), key=cv2.contourArea, reverse=True)


def part_in(small: np.ndarray, frame: tuple[int, int], outline: np.ndarray | None) -> np.ndarray:
    """True where the small copy shows the part. `outline` is a located part's, in the frame.

    A part that is not located may still have a plain backdrop around it.
    """
    if outline is None:
        outline = next(iter(outlines(contrast(small), BACKDROP_CONTRAST)), None)
        if outline is None or cv2.contourArea(outline) < 0.4 * PIXELS:
            return np.ones(small.shape[:2], bool)
    else:
        outline = outline * np.divide(small.shape[1::-1], frame)
    return cv2.fillPoly(np.zeros(small.shape[:2], np.uint8), [outline.astype(np.int32)], 1) > 0


def centre_of(outline: np.ndarray) -> np.ndarray:
    moments = cv2.moments(outline)
    return np.array([moments["m10"], moments["m01"]]) / moments["m00"]


def bends(picture: np.ndarray) -> np.ndarray:
    """Is high at sharp edges: about a quarter of their step. A soft shadow has no bend."""
    return np.abs(cv2.Laplacian(picture, -1))


def with_bends(contrasts: np.ndarray) -> np.ndarray:
    """[height, width, 2]: the two measures by which an object stands out."""
    return np.dstack([contrasts, bends(contrasts)])
