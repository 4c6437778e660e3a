"""Simulates changes of light, focus and camera position on an image."""

import cv2
import numpy as np


def lit(pixels: np.ndarray, gain: float) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=gain)


def blurred(pixels: np.ndarray, share: float) -> np.ndarray:
    """Gaussian blur. Its standard deviation is this share of the frame's side."""
    return cv2.GaussianBlur(pixels, (0, 0), share * (pixels.shape[0] * pixels.shape[1]) ** 0.5)


def shifted(pixels: np.ndarray, right: float, down: float) -> np.ndarray:
    """Shifts the image by a number of pixels."""
    matrix = np.array([[1, 0, right], [0, 1, down]], float)
    return cv2.warpAffine(pixels, matrix, pixels.shape[1::-1], borderMode=cv2.BORDER_REFLECT)


def moved(pixels: np.ndarray, right: float, down: float) -> np.ndarray:
    """Shifts the image by a share of its width and height."""
    return shifted(pixels, round(right * pixels.shape[1]), round(down * pixels.shape[0]))
