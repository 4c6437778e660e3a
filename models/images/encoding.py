"""Encodes pixels as the bytes of an image file."""

import cv2
import numpy as np


def png(pixels: np.ndarray) -> bytes:
    """Takes grey or BGR pixels."""
    return cv2.imencode(".png", pixels)[1].tobytes()


def bmp(pixels: np.ndarray) -> bytes:
    """Takes RGB pixels. BMP is the fastest way to send pixels through the same code as a file."""
    return cv2.imencode(".bmp", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
