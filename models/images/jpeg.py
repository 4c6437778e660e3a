"""Reads JPEG files and checks that they are complete, since decoders silently fill in gaps."""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product

import imagecodecs
import numpy as np
import simplejpeg

from models.errors import UnsupportedImage
from models.images.header import Header, cmyk_to_rgb, exif_orientation, several_images

SIGNATURE = b"\xff\xd8\xff"
END = b"\xff\xd9"
BASELINE, EXTENDED, PROGRESSIVE, LOSSLESS = 0xC0, 0xC1, 0xC2, 0xC3
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
END_OF_IMAGE, SCAN, EXIF = 0xD9, 0xDA, 0xE1
METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
MOST_SEGMENTS, MOST_SCANS, MOST_PREVIEWS = 5000, 200, 16
# An extra image is a preview if it has less than this share of the main image's area. Otherwise it
# is a second frame.
PREVIEW_AREA = 0.75
MOST_SPARE_BYTES = 64  # Some cameras add a few bytes after the data. More means damage.

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")  # Restart markers belong to a scan's data.
_DAMAGE = re.compile("premature|bad huffman|instead of RST|inconsistent", re.IGNORECASE)
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes")
_FILLER = bytes(range(1, 255))
_MORE_DATA = _FILLER + b"".join(bytes([0xFF, 0xD0 + restart]) + _FILLER for restart in range(8))


def header(data: bytes) -> Header:
    jpeg = Jpeg(data)
    if any(
        area >= PREVIEW_AREA * jpeg.width * jpeg.height
        for area in _extra_image_areas(data, jpeg.end)
    ):
        raise several_images()
    deep = jpeg.bits > 8
    white = 2**jpeg.bits - 1 if 8 < jpeg.bits < 16 else None
    lossy = jpeg.coding != LOSSLESS
    size = jpeg.width, jpeg.height
    return Header(*size, jpeg.read, deep, white, jpeg.orientation, lossy, jpeg.last_scan)


def _segments(data: bytes, start: int) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start and stop, for the image that begins at `start`."""
    stop = start + 2
    for _ in range(MOST_SEGMENTS):
        found = _MARKER.search(data, stop)
        if not found:
            raise ValueError("it has no end marker")
        marker, start = found[0][1], found.start()
        if marker == END_OF_IMAGE:
            yield marker, start, found.end()
            return
        stop = found.end() + int.from_bytes(data[start + 2 : start + 4])
        if marker == SCAN and (following := _MARKER.search(data, stop)):
            stop = following.start()
        yield marker, start, stop
    raise ValueError(f"it has over {MOST_SEGMENTS} segments")


def _extra_image_areas(data: bytes, start: int) -> Iterator[int]:
    """The pixel counts of the images that follow the first, as in an MPO file."""
    for found in islice(re.compile(SIGNATURE).finditer(data, start), MOST_PREVIEWS):
        with suppress(ValueError, struct.error):  # The signature may occur by chance.
            for marker, at, _ in islice(_segments(data, found.start()), 50):
                if marker in FRAMES:
                    bits, height, width, count = struct.unpack_from(">BHHB", data, at + 4)
                    if bits <= 16 and data[at + 2 : at + 4] == bytes([0, 8 + 3 * count]):
                        yield height * width
                    break


class Jpeg:
    """The first image in the data. The constructor checks that its scans are complete."""

    def __init__(self, data: bytes) -> None:
        self.orientation, view = 1, memoryview(data)
        self._kept, frames, scans = [view[:2]], [], []
        for marker, start, self.end in _segments(data, 0):
            body = view[start + 4 : self.end]
            if marker in FRAMES:
                frames.append((marker, body))
            elif marker == SCAN:
                scans.append(body)
            elif marker == EXIF and data.startswith(b"Exif\0\0", start + 4):
                self.orientation = exif_orientation(bytes(body))
            # Metadata is dropped. The decoder reports only its first warning, so a warning about
            # metadata would hide one about the pixels.
            if marker not in METADATA and marker != END_OF_IMAGE:
                self._kept.append(view[start : self.end])
        if len(frames) != 1 or len(scans) > MOST_SCANS:
            raise ValueError(f"it has {len(frames)} frame headers and {len(scans)} scans")
        self.coding, frame = frames[0]
        self.bits, self.height, self.width, self._channels = struct.unpack_from(">BHHB", frame)
        if self.coding not in (BASELINE, EXTENDED, PROGRESSIVE, LOSSLESS):
            raise UnsupportedImage(
                "an arithmetic-coded or hierarchical JPEG does not show whether it is incomplete: "
                "save it as an ordinary JPEG"
            )
        if self._channels not in (1, 3, 4) or self.bits < 8:
            raise UnsupportedImage(f"the JPEG has {self._channels} channels of {self.bits} bits")
        if set(product(frame[6::3], range(64))) - self._complete_coefficients(scans):
            raise ValueError("some of its scans are missing")
        self.last_scan = scans[-1]

    def _complete_coefficients(self, scans: list[memoryview]) -> set[tuple[int, int]]:
        """The (channel, coefficient) pairs whose last bit is in these scans."""
        finished: set[tuple[int, int]] = set()
        for scan in scans:
            channels = scan[1 : 1 + 2 * scan[0] : 2]
            first, last, bits = scan[1 + 2 * scan[0] : 4 + 2 * scan[0]]
            if self.coding != PROGRESSIVE:
                finished.update(product(channels, range(64)))
            elif bits % 16 == 0:
                finished.update(product(channels, range(first, last + 1)))
        return finished

    def read(self, shrink: int) -> np.ndarray:
        pixels = self.samples(shrink)
        return cmyk_to_rgb(~pixels) if self._channels == 4 else pixels  # Adobe inverts the inks.

    def samples(self, shrink: int) -> np.ndarray:
        data = b"".join([*self._kept, END])
        # simplejpeg writes past its buffer if it is asked to reduce a lossless file.
        reduces = shrink > 1 and self.coding != LOSSLESS
        size = [-(-side // shrink) if reduces else 0 for side in (self.height, self.width)]
        space = {1: "GRAY", 3: "RGB", 4: "CMYK"}[self._channels]
        if self.bits > 8:
            return _read_leniently(data, "")
        try:
            return simplejpeg.decode_jpeg(data, space, False, False, *size)
        except ValueError as complaint:
            if _DAMAGE.search(str(complaint)):
                raise
            return _read_leniently(data, str(complaint))


def _read_leniently(data: bytes, complaint: str) -> np.ndarray:
    """Reads valid files that simplejpeg refuses: over 8 bits, rare subsampling, or padding.

    This decoder does not report missing data. So the image is decoded twice, the second time with
    extra data at the end. Only a complete image gives the same pixels both times.
    """
    data = data.removesuffix(END)
    padding = len(data) - len(data.rstrip(b"\0"))
    if (spare := _SPARE_BYTES.search(complaint)) and int(spare[1]) > padding + MOST_SPARE_BYTES:
        raise ValueError(complaint)
    if spare:  # Zeros are valid data, so padding could hide that data is missing.
        data = data[: len(data) - max(padding - 8, 0)]
    pixels: np.ndarray = imagecodecs.jpeg8_decode(data + END)
    if not np.array_equal(pixels, imagecodecs.jpeg8_decode(data + _MORE_DATA + END)):
        raise ValueError("its data ends before the image does")
    return pixels
