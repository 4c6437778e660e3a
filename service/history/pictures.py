"""A kept image as a picture for people, or as a file that a model can read."""

import cv2

from models.images import raw
from models.images.levels import Levels
from models.images.photo import Photo
from service.history.records import Details


def _raw(of: Details) -> raw.Raw | None:
    if not (sent := of.raw):
        return None
    return raw.Raw(sent.width, sent.height, raw.PixelFormat.parse(sent.pixel_format))


def picture(image: bytes, of: Details, side: int, max_pixels: int) -> bytes:
    """A JPEG as the model saw it: upright and with its levels. It is at most `side` px long."""
    photo = Photo(image, max_pixels, _raw(of))
    scale = min(1, side / max(photo.width, photo.height))
    pixels = photo.pixels(Levels(**of.levels), max(n for n in (1, 2, 4, 8) if n * scale <= 1))
    size = max(1, round(scale * photo.width)), max(1, round(scale * photo.height))
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    small = small if small.ndim == 2 else cv2.cvtColor(small, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 88])[1].tobytes()


def as_file(image: bytes, of: Details) -> bytes:
    """A raw frame becomes a file that gets the same result. A file stays as it is."""
    frame = _raw(of)
    return raw.as_file(image, frame, bool(of.levels.get("mosaic")))[0] if frame else image
