"""What the reader of each format gives: the facts of a file's header, and a way to its pixels."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image

from models.errors import UnsupportedImage

# Grey or RGB, perhaps with alpha last. Arrays are [height, width] or [height, width, channels].
Pixels = np.ndarray | Image.Image


@dataclass(frozen=True)
class Header:
    width: int
    height: int
    read: Callable[[int], Pixels]  # May reduce the image by the given factor, if that is quicker.
    deep: bool = False  # Pixels are uint16, not uint8.
    white: int | None = None  # If a deep file states its own range.
    orientation: int = 1  # As in EXIF.
    lossy: bool = False
    content: bytes | memoryview = b""  # The pixels' own bytes, where `read` does not give them all.


def several_images() -> UnsupportedImage:
    """Every image but the first would go uninspected."""
    return UnsupportedImage("the file holds several images: send one at a time")


def exif_orientation(block: bytes) -> int:
    with suppress(Exception):  # Like a viewer, take a blank or damaged block as "upright".
        exif = Image.Exif()
        exif.load(block)
        return int(exif[ExifTags.Base.Orientation])
    return 1


def cmyk_to_rgb(inks: np.ndarray) -> np.ndarray:
    """Without a colour profile."""
    white = np.iinfo(inks.dtype).max
    light = (white - inks[..., :3]) * ((white - inks[..., 3:4]) / np.float32(white))
    return light.round().astype(inks.dtype)
