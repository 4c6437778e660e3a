"""A kept image as a picture for people, or as a file that a model can read."""

import cv2
import numpy as np

from models.images.encoding import png
from models.images.levels import Levels
from models.images.photo import MAX_PIXELS, Photo
from models.images.raw import PixelFormat, Raw
from service.history.records import Details


def _photo(image: bytes, of: Details, max_pixels: int = MAX_PIXELS) -> Photo:
    if not (raw := of.raw):
        return Photo(image, max_pixels)
    return Photo(image, max_pixels, Raw(raw.width, raw.height, PixelFormat.parse(raw.pixel_format)))


def _bgr(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR)


def picture(image: bytes, of: Details, side: int, max_pixels: int) -> bytes:
    """A JPEG as the model saw it: upright and with its levels. It is at most `side` px long."""
    photo = _photo(image, of, max_pixels)
    scale = min(1, side / max(photo.width, photo.height))
    pixels = photo.pixels(Levels(**of.levels), max(n for n in (1, 2, 4, 8) if n * scale <= 1))
    size = max(1, round(scale * photo.width)), max(1, round(scale * photo.height))
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.imencode(".jpg", _bgr(small), [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def as_file(image: bytes, of: Details) -> bytes:
    """A raw frame becomes a file that gets the same result. A file stays as it is."""
    if not of.raw:
        return image
    photo = _photo(image, of)
    samples = photo.samples()
    if samples.ndim == 2 and of.levels.get("mosaic"):  # A grey file would be read as a mosaic.
        samples = cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB)
    if white := photo.header.white:  # Only a PGM or PPM file can state it.
        head = f"P{samples.ndim + 3} {photo.width} {photo.height} {white}\n"
        return head.encode() + samples.astype(">u2").tobytes()
    return png(_bgr(samples))
