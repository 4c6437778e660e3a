"""Simulates changes of light, focus, position and image quality."""

import io
from functools import partial

import cv2
import numpy as np
from PIL import Image

from models.images.view import rotation


def lit(pixels: np.ndarray, gain: float) -> np.ndarray:
    return cv2.convertScaleAbs(pixels, alpha=gain)


def blurred(pixels: np.ndarray, share: float) -> np.ndarray:
    """Gaussian blur. Its standard deviation is this share of the frame's side."""
    return cv2.GaussianBlur(pixels, (0, 0), share * (pixels.shape[0] * pixels.shape[1]) ** 0.5)


def shaded(pixels: np.ndarray, change: float, degrees: float = 0) -> np.ndarray:
    """Light that changes by this share from one side of the frame to the other."""
    height, width = pixels.shape[:2]
    x, y = (np.linspace(-0.5, 0.5, side, dtype=np.float32) for side in (width, height))
    across, down = (rotation(degrees) @ (change, 0)).tolist()
    gains = cv2.merge([1 + across * x + down * y[:, None]] * (pixels.size // (height * width)))
    return cv2.multiply(pixels, gains, dtype=cv2.CV_8U)


def moved(pixels: np.ndarray, right: float, down: float, degrees: float = 0) -> np.ndarray:
    """Shifts the image by a share of its width and height, and turns it clockwise."""
    height, width = pixels.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), -degrees, 1)
    matrix[:, 2] += round(right * width), round(down * height)
    return cv2.warpAffine(pixels, matrix, (width, height), borderMode=cv2.BORDER_REFLECT)


def compressed(pixels: np.ndarray, quality: int) -> np.ndarray:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def noisy(
    pixels: np.ndarray, deviation: float, seed: int | np.random.Generator, grey: bool = False
) -> np.ndarray:
    """`grey` noise is the same in each colour."""
    shape = (*pixels.shape[:2], 1) if grey and pixels.ndim == 3 else pixels.shape
    noise = deviation * np.random.default_rng(seed).standard_normal(shape, np.float32)
    noise = np.broadcast_to(noise, pixels.shape)
    return cv2.add(pixels, noise, dtype=cv2.CV_8U)


def unfamiliar(image: Image.Image) -> Image.Image:
    """A training image, moved a little so that the heads do not know it by heart."""
    return Image.fromarray(moved(np.asarray(image), 0.01, 0.01))


def ordinary(pixels: np.ndarray, most_shift: float, rng: np.random.Generator) -> np.ndarray:
    """A random mix of the changes that any line has, and that must not reject a part."""
    changes = (
        partial(moved, right=0, down=0, degrees=rng.uniform(-6, 6)),
        partial(moved, right=most_shift * rng.uniform(-1, 1), down=most_shift * rng.uniform(-1, 1)),
        partial(lit, gain=rng.uniform(0.8, 1.2)),
        partial(shaded, change=rng.uniform(0, 0.2), degrees=rng.uniform(0, 360)),
        partial(noisy, deviation=rng.uniform(0, 4), seed=rng),
        partial(compressed, quality=int(rng.integers(60, 90))),
    )
    for change in changes:
        if rng.random() < 0.5:
            pixels = change(pixels)
    return pixels
