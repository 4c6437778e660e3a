"""A result as a picture of the frame's size."""

import cv2
import numpy as np

from models.masks import Mask

FULL_HEAT = 3.0  # The same scale for every frame, so that a good part looks cold.
RED = (40, 40, 255)


def png(pixels: np.ndarray) -> bytes:
    """Of grey or BGR pixels."""
    return cv2.imencode(".png", pixels)[1].tobytes()


def heatmap(mask: Mask) -> np.ndarray:
    levels = (mask.heat() * (255 / FULL_HEAT)).clip(0, 255).astype(np.uint8)
    return cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO)


def overlay(mask: Mask, frame: np.ndarray) -> np.ndarray:
    """The grey or RGB frame with its defects tinted and outlined."""
    picture = cv2.cvtColor(frame, cv2.COLOR_GRAY2BGR if frame.ndim == 2 else cv2.COLOR_RGB2BGR)
    defects = mask.pixels()
    tinted = cv2.transform(picture, np.c_[0.7 * np.eye(3), 0.3 * np.array(RED)])
    cv2.copyTo(tinted, defects, picture)
    outlines = cv2.findContours(defects, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.drawContours(picture, outlines, -1, RED, max(1, min(defects.shape) // 250))
