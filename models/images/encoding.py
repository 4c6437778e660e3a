"""Encodes pixels as the bytes of an image file."""

import base64

import cv2
import numpy as np


def png(pixels: np.ndarray) -> bytes:
    """Takes grey or BGR pixels."""
    return cv2.imencode(".png", pixels)[1].tobytes()


def as_text(pixels: np.ndarray) -> str:
    """A base64 PNG, for a small picture inside a model's JSON."""
    return base64.b64encode(png(pixels)).decode()


def from_text(text: str) -> np.ndarray:
    pixels = cv2.imdecode(np.frombuffer(base64.b64decode(text), np.uint8), cv2.IMREAD_UNCHANGED)
    return np.asarray(pixels)


def bmp(pixels: np.ndarray) -> bytes:
    """Takes RGB pixels. BMP is the fastest way to send pixels through the same code as a file."""
    return cv2.imencode(".bmp", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()
