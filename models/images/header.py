"""What every format's reader returns: the header's fields, and a function to read the pixels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import ExifTags, Image

from models.errors import UnsupportedImage

# Grey or RGB, perhaps with alpha last. Arrays are [height, width] or [height, width, channels].
Pixels = np.ndarray | Image.Image


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    # Its argument is a factor by which it may shrink the image, if that is faster.
    read: Callable[[int], Pixels]
    deep: bool = False  # Pixels are uint16, not uint8.
    white: int | None = None  # The value of white, if a deep file states it.
    orientation: int = 1  # As in EXIF.
    lossy: bool = False
    # The encoded pixels, for the checksum. Set where `read` may not return all of the data.
    content: bytes | memoryview = b""


def reduced(pixels: np.ndarray, shrink: int) -> np.ndarray:
    """Averages blocks of 1, 2, 4 or 8 pixels a side. OpenCV has fast code only for halving."""
    for _ in range(shrink.bit_length() - 1):
        height, width = pixels.shape[:2]
        if height % 2 or width % 2:
            pixels = cv2.copyMakeBorder(pixels, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        pixels = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return pixels


def several_images() -> UnsupportedImage:
    """Such a file is refused, because only its first image would be inspected."""
    return UnsupportedImage("the file holds several images: send one at a time")


def exif_orientation(block: bytes) -> int:
    with suppress(Exception):  # An empty or damaged block means "upright", as in image viewers.
        exif = Image.Exif()
        exif.load(block)
        return int(exif[ExifTags.Base.Orientation])
    return 1


def cmyk_to_rgb(inks: np.ndarray) -> np.ndarray:
    """A simple conversion that uses no colour profile."""
    white = np.iinfo(inks.dtype).max
    light = (white - inks[..., :3]) * ((white - inks[..., 3:4]) / np.float32(white))
    return light.round().astype(inks.dtype)
