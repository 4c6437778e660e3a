"""Decodes a file's bytes to upright 8-bit pixels. Fitting, scoring and serving all use it."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from models.errors import GyroscanError, ImageTooLarge, UnreadableImage, UnsupportedImage
from models.images.formats import read_header
from models.images.header import Pixels, reduced
from models.images.levels import Levels
from models.images.raw import Raw, demosaiced

MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # Photo has its own limit, with a better message.
# The decoders warn only about metadata, or about files that we refuse with our own message.
warnings.filterwarnings("ignore", module=r"PIL\.|tifffile")
logging.getLogger("imagecodecs").disabled = True
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_FATAL)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except GyroscanError, MemoryError:
        raise
    except Exception as error:  # A damaged file can make a decoder raise almost any exception.
        raise UnreadableImage(f"the image is damaged or incomplete: {error}") from None


class Photo:
    """An image file or a raw frame. The constructor checks the header and reads no pixels."""

    checksum: int  # Covers the pixels but not the metadata. Set when the pixels are read.

    def __init__(self, data: bytes, max_pixels: int = MAX_PIXELS, raw: Raw | None = None) -> None:
        if not data:
            raise UnreadableImage("the image is empty (0 bytes)")
        with _reading():
            self.header = header = raw.header(data) if raw else read_header(data)
            _check_size(header.width, header.height, max_pixels)
        self._is_file = raw is None
        self._turn = _EXIF_TRANSPOSES.get(header.orientation)
        size = header.width, header.height
        self.width, self.height = size[::-1] if 5 <= header.orientation <= 8 else size

    def decode(self, levels: Levels = Levels(), shrink: int = 1) -> Image.Image:
        return Image.fromarray(self.pixels(levels, shrink))

    def pixels(self, levels: Levels = Levels(), shrink: int = 1) -> np.ndarray:
        """Grey or RGB pixels. `shrink` (1, 2, 4 or 8) reduces each side by averaging."""
        if self.header.deep:
            pixels = levels.to_8_bits(self.samples(levels.mosaic), self.header.white)
        else:
            levels.require_8_bit_files()
            pixels = self.samples(levels.mosaic, shrink)
        if self._turn is not None:
            pixels = np.asarray(self._upright(pixels))
        return reduced(pixels, shrink if pixels.shape[:2] == (self.height, self.width) else 1)

    def samples(self, mosaic: str | None = None, shrink: int = 1) -> np.ndarray:
        """Grey or RGB values, neither scaled nor turned upright. They may have been shrunk.

        With `mosaic`, a grey file holds that Bayer pattern. A raw frame states its own format.
        """
        mosaic = mosaic if self._is_file else None
        samples = np.atleast_3d(np.asarray(self._read(1 if mosaic else shrink)))
        samples = np.ascontiguousarray(
            samples[..., :3] if samples.shape[2] > 2 else samples[..., 0]
        )
        if not mosaic or samples.ndim == 3:
            return samples
        if self.header.lossy:
            raise UnsupportedImage(
                "lossy compression destroys a Bayer pattern: save the frame as PNG, BMP or TIFF"
            )
        with _reading():
            return demosaiced(samples, mosaic)

    def rgba(self) -> np.ndarray:
        """Upright RGBA pixels, at the file's own bit depth."""
        samples = np.atleast_3d(np.asarray(self._read(1)))
        planes = [np.asarray(self._upright(plane)) for plane in cv2.split(samples)]
        alpha = planes.pop() if len(planes) % 2 == 0 else np.ones_like(planes[0])
        return cv2.merge([*(planes * 3)[:3], alpha])

    def _read(self, shrink: int) -> Pixels:
        header = self.header
        with _reading():
            pixels = header.read(shrink)
            content: Any = header.content or np.ascontiguousarray(pixels)
            self.checksum = imagecodecs.deflate_crc32(content)
            if isinstance(pixels, np.ndarray):
                sizes = [(-(-header.height // n), -(-header.width // n)) for n in (1, shrink)]
                if pixels.shape[:2] not in sizes or pixels.itemsize != 1 + header.deep:
                    raise ValueError("its pixels do not match its header")
                if pixels.shape[2:] == (1,):
                    return pixels[..., 0]
            return pixels

    def _upright(self, pixels: Pixels) -> Image.Image:
        image = Image.fromarray(pixels) if isinstance(pixels, np.ndarray) else pixels
        return image if self._turn is None else image.transpose(self._turn)


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if min(width, height) < 1:
        raise ValueError("it has no pixels")
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        raise ImageTooLarge(
            f"{width} x {height} px is past the limit of {max_pixels:,} pixels, {MAX_SIDE:,} a side"
        )
