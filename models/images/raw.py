"""Reads a camera's raw buffer, whose size and GenICam pixel format are given beside it."""

import math
import re
from dataclasses import dataclass

import cv2
import numpy as np

from models.errors import GyroscanError, UnreadableImage
from models.images.encoding import png
from models.images.header import Header, reduced

# Values of over 8 bits take two bytes, little-endian, and lie in the low bits.
_PIXEL_FORMAT = r"(Mono|RGB|BGR|Bayer(?:RG|GR|GB|BG))(8|10|12|14|16)"
# GenICam names a pattern by its first row.
_DEMOSAIC = {
    "BayerRG": cv2.COLOR_BayerRGGB2RGB,
    "BayerGR": cv2.COLOR_BayerGRBG2RGB,
    "BayerGB": cv2.COLOR_BayerGBRG2RGB,
    "BayerBG": cv2.COLOR_BayerBGGR2RGB,
}


@dataclass(frozen=True)
class PixelFormat:
    colours: str  # Mono, RGB, BGR, BayerRG and so on.
    bits: int

    @classmethod
    def parse(cls, name: str) -> PixelFormat:
        if not (found := re.fullmatch(_PIXEL_FORMAT, name)):
            raise GyroscanError(
                f"the pixel format {name!r} is not Mono, RGB, BGR, BayerRG, BayerGR, BayerGB or "
                "BayerBG, followed by 8, 10, 12, 14 or 16. Set the camera to an unpacked format"
            )
        return cls(found[1], int(found[2]))

    def __str__(self) -> str:
        return f"{self.colours}{self.bits}"

    @property
    def mosaic(self) -> str | None:
        return self.colours if self.colours in _DEMOSAIC else None

    @property
    def stated_depth(self) -> int | None:
        """Many cameras put 10 or 12 bits into a 16-bit format. So that one states no depth."""
        return self.bits if 8 < self.bits < 16 else None


@dataclass(frozen=True)
class Raw:
    """Says how to read a buffer: row by row from the top, with nothing between the rows."""

    width: int
    height: int
    format: PixelFormat

    def __str__(self) -> str:
        return f"{self.width}x{self.height}-{self.format}"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.height, self.width, *[3] * (self.format.colours in ("RGB", "BGR"))

    @property
    def length(self) -> int:
        """In bytes."""
        return math.prod(self.shape) * (1 + (self.format.bits > 8))

    def header(self, data: bytes) -> Header:
        colours, bits, deep = self.format.colours, self.format.bits, self.format.bits > 8
        if len(data) != (length := self.length):
            raise UnreadableImage(
                f"{self.width} x {self.height} px of {colours}{bits} are {length:,} bytes, "
                f"and the body has {len(data):,}"
            )

        def read(shrink: int) -> np.ndarray:
            pixels = np.frombuffer(data, "<u2" if deep else np.uint8).reshape(self.shape)
            if self.format.mosaic:
                return demosaiced(pixels, colours)
            if colours == "BGR":
                return cv2.cvtColor(reduced(pixels, shrink), cv2.COLOR_BGR2RGB)
            return pixels

        white = 2**bits - 1 if self.format.stated_depth else None
        return Header(self.width, self.height, read, deep, white, content=data)


def as_file(data: bytes, raw: Raw, grey_as_rgb: bool = False) -> tuple[bytes, str]:
    """An image file that gets the same result as this raw frame, and its suffix.

    A model of Bayer files needs `grey_as_rgb`, since it would read a grey file as a mosaic.
    """
    header = raw.header(data)
    samples = np.asarray(header.read(1))
    if grey_as_rgb and samples.ndim == 2:
        samples = cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB)
    grey = samples.ndim == 2
    if header.white:  # Only a PGM or PPM file can state it.
        head = f"P{5 if grey else 6} {raw.width} {raw.height} {header.white}\n"
        return head.encode() + samples.astype(">u2").tobytes(), ".pgm" if grey else ".ppm"
    return png(samples if grey else cv2.cvtColor(samples, cv2.COLOR_RGB2BGR)), ".png"


def demosaiced(mosaic: np.ndarray, pattern: str) -> np.ndarray:
    """RGB pixels, by bilinear interpolation."""
    if min(mosaic.shape) < 3:  # OpenCV would give black.
        raise ValueError("it is too small for a Bayer pattern")
    return cv2.cvtColor(mosaic, _DEMOSAIC[pattern])
