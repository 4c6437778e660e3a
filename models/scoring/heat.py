"""Brings a heat map from the patches of the view to the pixels of the frame."""

import math

import cv2
import numpy as np

from models.images.view import View
from models.scoring.masks import DEFECT_HEAT
from models.scoring.output import NetworkOutput

MOST_PIXELS = 768 * 768  # Of the raster of a whole frame.
WINDOW = 1.3  # The side of the guided filter's window, in patches.
EDGE_CONTRAST = 6  # Grey levels. The heat follows differences in the guide that are above this.


def in_frame(
    heat: np.ndarray, output: NetworkOutput, surroundings: np.ndarray | None
) -> np.ndarray:
    """A raster that covers the whole frame."""
    if (guide := output.arrays.get("guide")) is not None:
        heat = _guided(heat, guide, 1 + 2 * round(WINDOW * len(guide) / output.rows / 2))
    view = output.view
    if view != View.whole(*output.size):
        fine = max(heat.shape[1], 4 * output.columns) / view.width
        scale = min(1.0, fine, math.sqrt(MOST_PIXELS / (output.width * output.height)))
        raster = math.ceil(scale * output.width), math.ceil(scale * output.height)
        inside = math.ceil(scale * view.width), math.ceil(scale * view.height)
        heat = view.paste(cv2.resize(heat, inside), output.size, raster)
    if surroundings is not None and surroundings.any():
        objects = cv2.resize(surroundings, heat.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        heat = np.where(objects > 0, np.maximum(heat, DEFECT_HEAT + objects), heat)
    return heat


def _guided(heat: np.ndarray, guide: np.ndarray, window: int) -> np.ndarray:
    """The guided filter of He et al. 2010: in each window, heat = slope * guide + offset.

    So the heat changes where the image has an edge, and not where the patches meet.
    """

    def mean(values: np.ndarray) -> np.ndarray:
        return cv2.blur(values, (window, window))

    grey = guide.astype(np.float32)
    heat = cv2.resize(heat, guide.shape[::-1], interpolation=cv2.INTER_CUBIC)
    mean_grey, mean_heat = mean(grey), mean(heat)
    variance = mean(grey * grey) - mean_grey**2
    slope = (mean(grey * heat) - mean_grey * mean_heat) / (variance + EDGE_CONTRAST**2)
    return np.asarray(mean(slope) * grey + mean(mean_heat - slope * mean_grey))
