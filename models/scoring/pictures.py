"""Draws results as pictures: heat maps, overlays and label images."""

import io

import cv2
import numpy as np
from PIL import Image

from models.scoring.masks import Mask

FULL_HEAT = 3.0  # The top of the colour scale. It is fixed, so that a good part looks dark.
RED = (40, 40, 255)


def label_png(labels: np.ndarray) -> bytes:
    """A palette PNG whose pixel values are the labels."""
    # Steps near the golden angle give consecutive labels distinct hues.
    hues = np.arange(256) * 69 % 180
    palette = np.stack([hues, np.full(256, 170), 235 * (np.arange(256) > 0)], 1).astype(np.uint8)
    image, file = Image.fromarray(labels), io.BytesIO()
    image.putpalette(cv2.cvtColor(palette[None], cv2.COLOR_HSV2RGB).tobytes())
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def colours(heat: np.ndarray) -> np.ndarray:
    levels = (heat * (255 / FULL_HEAT)).clip(0, 255).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)


def overlay(mask: Mask, frame: np.ndarray) -> np.ndarray:
    """The grey or RGB frame with its defects tinted and outlined."""
    picture = cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR if frame.ndim == 2 else cv2.COLOR_RGB2BGR)
    defects = mask.pixels()
    tinted = cv2.transform(picture, np.c_[0.7 * np.eye(3), 0.3 * np.array(RED)])
    cv2.copyTo(tinted, defects, picture)
    return outline(picture, defects)


def outline(picture: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Draws on the BGR picture, around the pixels that are not 0 in `marked`."""
    outlines = cv2.findContours(marked, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(picture, outlines, -1, RED, max(1, min(marked.shape) // 250))
