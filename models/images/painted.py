"""What a mask file marks, however a labelling tool or a paint program saved it."""

import cv2
import numpy as np

from models.errors import UnsupportedImage
from models.images.photo import Photo

MOST_CLASSES = 32  # More shades than this come from soft edges.
NOISE = 0.25  # Of the strongest mark: weaker shades are blur or JPEG noise.
LEAST_LOSSY_CONTRAST = 32


def marked_pixels(photo: Photo, may_surround: bool = False) -> np.ndarray:
    """True where the image differs from its background, which is dark or transparent.

    Paint all round the edge usually means an inverted mask, and is refused. With `may_surround`,
    white paint may do that, as an ignored background does.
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
    # Black paint on a clear layer is a mark, unless it is the ground for other paint.
    ground = shown.any() and (~shown.any(1)).mean() > 0.5
    return colours * painted[..., None] if ground else cv2.merge([painted * np.uint8(255)] * 3)


def _all_marked(colour: np.ndarray) -> bool:
    if colour.any() and colour.min() < 200:
        raise UnsupportedImage("the mask is all one colour: use black for nothing, white for all")
    return bool(colour.any())


def _channel_max(colours: np.ndarray) -> np.ndarray:
    return np.maximum.reduce(cv2.split(colours))


def _spread(values: np.ndarray, side: int) -> np.ndarray:
    return cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((side, side), np.uint8))


def _background(colours: np.ndarray) -> np.ndarray:
    """The darkest colour that fills an area."""
    brightness = colours.sum(2, dtype=np.float32)
    brightness[_channel_max(_spread(colours, 3)) > 0] += 2**18
    return colours.reshape(-1, 3)[brightness.argmin()]


def _cut_at_half(strength: np.ndarray, soft: bool) -> np.ndarray:
    """Each mark ends at half the strength of its weakest flat colour, or else of its peak.

    So a soft edge is cut in its middle, and a weak class stays whole beside a strong one.
    """
    candidates = strength > (NOISE * strength.max() if soft else 0)
    count, found = cv2.connectedComponents(candidates.view(np.uint8))
    labels = np.asarray(found, np.int32)
    flat = candidates & (_spread(strength, 5 if soft else 3) <= strength // 10)
    levels = np.zeros(count, strength.dtype)
    np.maximum.at(levels, labels[candidates], strength[candidates])
    np.minimum.at(levels, labels[flat], strength[flat])
    return candidates & (strength > (levels // 2)[labels])
