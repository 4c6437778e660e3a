"""Finds the marked pixels in a mask file from any labelling tool or paint program."""

import cv2
import numpy as np

from models.errors import UnsupportedImage
from models.images.photo import Photo

MOST_CLASSES = 32  # A mask with more shades than this is taken to have soft edges.
NOISE = 0.25  # Shades below this share of the strongest mark are blur or JPEG noise.
LEAST_LOSSY_CONTRAST = 32


def marked_pixels(photo: Photo, may_surround: bool = False) -> np.ndarray:
    """True where the image differs from its background, which is dark or transparent.

    A mask that is marked along its whole border is usually inverted, so it is refused.
    `may_surround` allows this for white paint, as in a mask that ignores the background.
    """
    colours = _visible(photo.rgba())
    if (colours == colours[0, 0]).all():
        return np.full(colours.shape[:2], _all_marked(colours[0, 0]))
    background = _background(colours)
    strength = _channel_max(cv2.absdiff(colours, np.full_like(colours, background)))
    soft = photo.header.lossy or len(np.unique(strength[strength > 0])) > MOST_CLASSES
    marked = _cut_at_half(strength, soft)
    if photo.header.lossy and strength.max() < LEAST_LOSSY_CONTRAST:
        raise UnsupportedImage("the mask is too faint for a lossy format: save it as a PNG")
    edge = np.concatenate([marked[0], marked[-1], marked[:, 0], marked[:, -1]])
    surrounds = edge.mean() > 0.9 and marked.mean() > 0.5
    if surrounds and not (may_surround and colours[marked].mean() > 200 and background.max() < 128):
        raise UnsupportedImage(
            "the mask seems to be dark on a light background: paint it white on black"
        )
    return marked


def _visible(rgba: np.ndarray) -> np.ndarray:
    """RGB, black where the file is transparent."""
    colours, alpha = np.ascontiguousarray(rgba[..., :3]), rgba[..., 3]
    if alpha.min() == alpha.max():
        return colours
    painted = alpha > alpha.max() / 2
    shown = colours[painted]
    # On a transparent layer, black paint is a mark. But if most of the paint is black and some is
    # not, black is the background.
    black_background = shown.any() and (~shown.any(1)).mean() > 0.5
    return (
        colours * painted[..., None]
        if black_background
        else cv2.merge([painted * np.uint8(255)] * 3)
    )


def _all_marked(colour: np.ndarray) -> bool:
    if colour.any() and colour.min() < 200:
        raise UnsupportedImage("the mask is all one colour: use black for nothing, white for all")
    return bool(colour.any())


def _channel_max(colours: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(cv2.split(colours))


def _local_range(values: np.ndarray, side: int) -> np.ndarray:
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))


def _background(colours: np.ndarray) -> np.ndarray:
    """The darkest colour that fills an area of at least 3 x 3 pixels."""
    brightness = colours.sum(2, dtype=np.float32)
    brightness[_channel_max(_local_range(colours, 3)) > 0] += 2**18
    return colours.reshape(-1, 3)[brightness.argmin()]


def _cut_at_half(strength: np.ndarray, soft: bool) -> np.ndarray:
    """Thresholds each mark at half the strength of its weakest uniform colour.

    A mark with no uniform colour uses its peak instead. So a soft edge is cut in the middle, and a
    weak class next to a strong one is not lost.
    """
    candidates = strength > (NOISE * strength.max() if soft else 0)
    count, found = cv2.connectedComponents(candidates.view(np.uint8))
    labels = np.asarray(found, np.int32)
    flat = candidates & (_local_range(strength, 5 if soft else 3) <= strength // 10)
    levels = np.zeros(count, strength.dtype)
    np.maximum.at(levels, labels[candidates], strength[candidates])
    np.minimum.at(levels, labels[flat], strength[flat])
    return candidates & (strength > (levels // 2)[labels])
