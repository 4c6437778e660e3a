"""A file's bytes to upright 8-bit pixels: one reader for fitting, scoring and serving."""

import io
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from models.errors import ImageTooLarge, UnreadableImage, UnsupportedImage

FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP")
SUFFIXES = {s for s, kind in Image.registered_extensions().items() if kind in FORMATS}
BIT_DEPTHS = (10, 12, 14, 16)
MAX_PIXELS = 100_000_000
MAX_SIDE = 65_535
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BROKEN_JPEG = re.compile("premature|bad (huffman|arithmetic)|instead of RST", re.IGNORECASE)

Image.MAX_IMAGE_PIXELS = None  # Photo has its own limit, with a better message.
warnings.filterwarnings("ignore", module=r"PIL\.")  # Remarks on metadata that we do not use.


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImage("not a JPEG, PNG, BMP, TIFF, PGM/PPM or WebP image") from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError, KeyError, struct.error) as error:
        raise UnreadableImage(f"the image is damaged or incomplete: {error}") from None


class Photo:
    """An image whose header has been checked, and whose pixels `decode` reads."""

    def __init__(self, data: bytes, max_pixels: int = MAX_PIXELS) -> None:
        if not data:
            raise UnreadableImage("the image is empty (0 bytes)")
        self._data = data
        with _reading():
            self._image = image = Image.open(io.BytesIO(data), formats=FORMATS)
            _check_size(*image.size, max_pixels)
            # A second page would go uninspected. A JPEG's further images are only previews.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise UnsupportedImage("the file holds several images: send one at a time")
            # The base class reads the header only; PNG's override would decode every pixel.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
            raise UnsupportedImage("signed and 32-bit pixels have no fixed scale: use 8 or 16 bits")
        # Pillow turns a TIFF upright by itself.
        self._turn = None if image.format == "TIFF" else _TURNS.get(orientation)
        sideways = self._turn is not None and orientation >= 5
        self.width, self.height = image.size[::-1] if sideways else image.size
        layouts = " ".join(str(tile.args) for tile in image.tile)  # Such as "RGB;16B".
        self.deep = image.mode.startswith("I") or bool(re.search(r"(RGB|RGB[AX]|LA);16", layouts))
        self.white: int | None = None  # If a deep file states its own range.
        if image.format == "PPM" and isinstance(layout := image.tile[0].args, tuple):
            self.deep |= layout[-1] > 255
            self.white = layout[-1] if 255 < layout[-1] < 65535 else None

    def samples(self) -> np.ndarray:
        """The upright values of a `deep` (16-bit) file, as stored."""
        if self._image.format != "PPM":  # Which Pillow would rescale, pixel by pixel in Python.
            with _reading():
                self._image.load()
            if self._image.mode.startswith("I"):
                return np.asarray(self._upright(self._image)).astype(np.uint16, copy=False)
        # Pillow keeps only the high byte of 16-bit colour, which ruins 10 and 12 bits.
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
        samples = cv2.imdecode(np.frombuffer(self._data, np.uint8), flags)
        if samples is None or samples.shape[:2] != (self.height, self.width):
            raise UnreadableImage("the 16-bit image is damaged or incomplete")
        return samples if samples.ndim == 2 else cv2.cvtColor(samples, cv2.COLOR_BGR2RGB)

    def bits_in_use(self) -> int | None:
        """The least usual depth that holds its values, if the file leaves its scale open."""
        if not self.deep or self.white:
            return None
        peak = self.samples().max()
        return next(bits for bits in BIT_DEPTHS if int(peak) < 2**bits)

    def decode(self, bit_depth: int | None = None, shrink: int = 1) -> Image.Image:
        """Grey or RGB pixels, each the mean of `shrink` (1, 2, 4 or 8) squared of the file's.

        `bit_depth` is how many bits of a 16-bit file the camera uses, if that is known.
        """
        if self.deep:
            samples = self.samples()
            white = self.white or _white(int(samples.max()), bit_depth)
            return _reduced(
                Image.fromarray(cv2.convertScaleAbs(samples, alpha=255 / white)), shrink
            )
        with _reading():
            if self._image.format in ("JPEG", "MPO") and (image := self._whole_jpeg(shrink)):
                return self._upright(image)
            self._image.load()
            image = self._upright(self._image)
            return _reduced(image if image.mode in ("L", "RGB") else image.convert("RGB"), shrink)

    def as_mask(self) -> np.ndarray:
        """True where marked. Masks come as 0 and 1, 0 and 255, class numbers, or soft-edged."""
        values = np.atleast_3d(self.samples() if self.deep else np.asarray(self.decode())).max(2)
        return values > (127 if values.max() >= 255 else 0)

    def _whole_jpeg(self, shrink: int) -> Image.Image | None:
        """Pillow fills a JPEG whose data ends early with grey, and says nothing; this does not.

        Returns None for a whole file with a quirk, which is Pillow's to read.
        """
        width, height = (-(-side // shrink) for side in self._image.size)
        space = {"L": "GRAY", "CMYK": "CMYK"}.get(self._image.mode, "RGB")
        try:
            # It averages while it decodes, which gives what `reduce` gives for other formats.
            pixels = simplejpeg.decode_jpeg(self._data, space, False, False, height, width)
        except ValueError as error:
            # Only the first complaint is heard, so a quirk can hide that the data ends early.
            if _BROKEN_JPEG.search(str(error)) or self._ends_in_filler():
                raise
            return None
        if space == "CMYK" or pixels.shape[:2] != (height, width):
            return None
        return Image.fromarray(pixels[..., 0] if space == "GRAY" else pixels)

    def _ends_in_filler(self) -> bool:
        width, height = self._image.size
        corner = self._image.crop((max(0, width - 8), max(0, height - 8), width, height))
        return bool((np.asarray(corner) == 128).all())

    def _upright(self, image: Image.Image) -> Image.Image:
        return image if self._turn is None else image.transpose(self._turn)


def _reduced(image: Image.Image, shrink: int) -> Image.Image:
    return image.reduce(shrink) if shrink > 1 else image


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels or max(width, height) > MAX_SIDE:
        raise ImageTooLarge(
            f"{width} x {height} px is past the limit of {max_pixels:,} pixels, {MAX_SIDE:,} a side"
        )


def _white(peak: int, bit_depth: int | None) -> int:
    white: int = 2 ** (bit_depth or 16) - 1
    if peak > white:
        raise UnsupportedImage(
            f"the image has values up to {peak}, but the model is for a {bit_depth}-bit camera: "
            "fit with the right --bit-depth"
        )
    if bit_depth is None and 0 < peak < 2**12:
        raise UnsupportedImage(
            f"this 16-bit image peaks at {peak}, so it is either very dark or from a 10- or 12-bit "
            "camera, and the model has seen only 8-bit files: fit with --bit-depth"
        )
    return white
