"""Detects a file's format from its first bytes, and reads PNG, PNM, BMP and WebP.

The decoder for each format was chosen because it is fast and detects missing rows.
"""

import io
import re
import struct
from typing import Any

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from models.errors import UnreadableImage
from models.images import jpeg, tiff
from models.images.header import Header, Pixels, exif_orientation, reduced, several_images

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".bmp", ".tif", ".tiff", ".webp"),
    *(".pbm", ".pgm", ".ppm", ".pnm"),
}
PNG = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND"
_PNM_NUMBER = rb"\s++(?:#[^\r\n]*+\s++)*+(\d{1,9})"
_PNM = re.compile(rb"P[14]" + 2 * _PNM_NUMBER + rb"\s|P[2356]" + 3 * _PNM_NUMBER + rb"\s")


def read_header(data: bytes) -> Header:
    if data.startswith(jpeg.SIGNATURE):
        return jpeg.header(data)
    if data.startswith(tiff.SIGNATURES):
        return tiff.header(data)
    if data.startswith(PNG):
        return _png(data)
    if found := _PNM.match(data):
        return _pnm(data, found)
    if data.startswith(b"BM"):
        return _bmp_or_webp(data, "BMP", end=int.from_bytes(data[2:6], "little"))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return _bmp_or_webp(data, "WEBP", end=8 + int.from_bytes(data[4:8], "little"))
    raise UnreadableImage("not a JPEG, PNG, BMP, TIFF, PGM/PPM or WebP image")


def _png(data: bytes) -> Header:
    width, height, bits = struct.unpack_from(">IIB", data, 16)
    view, at, orientation, kind = memoryview(data), len(PNG), 1, b""
    kept = [view[:at]]  # Metadata is dropped, because libpng has its own limits on it.
    for count in range(1000 + len(data) // 32):
        if at + 12 > len(data):
            break
        size, kind = struct.unpack_from(">I4s", data, at)
        if (kind == b"IHDR") != (count == 0):
            raise ValueError("its header is out of place")
        if kind in PNG_PIXEL_CHUNKS:
            kept.append(view[at : at + size + 12])
        elif kind == b"eXIf":
            orientation = exif_orientation(data[at + 8 : at + 8 + size])
        elif kind == b"fdAT":
            raise several_images()
        at += size + 12
        if kind == b"IEND":
            break
    if kind != b"IEND":
        raise ValueError("it has no end marker")
    if data.startswith(PNG, at):
        raise several_images()

    def read(_: int) -> np.ndarray:
        return imagecodecs.png_decode(data if sum(map(len, kept)) == at else b"".join(kept))

    return Header(width, height, read, deep=bits == 16, orientation=orientation)


def _pnm(data: bytes, found: re.Match[bytes]) -> Header:
    width, height, white = [*(int(number) for number in found.groups() if number), 1][:3]
    kind, sample = data[1:2], 1 + (white > 255)
    # Bytes per row. It is 0 for the text formats P1 to P3, whose rows have no fixed length.
    row = {b"4": -(-width // 8), b"5": width * sample, b"6": 3 * width * sample}.get(kind, 0)
    if _PNM.search(data, found.end() + height * row):
        raise several_images()

    def read(_: int) -> np.ndarray:
        flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
        pixels = cv2.imdecode(np.frombuffer(data if row else data + b"\n", np.uint8), flags)
        if pixels is None:
            raise ValueError("its data ends before the image does")
        if kind in b"56" and white < 255:  # OpenCV scales the other kinds, but not P5 and P6.
            pixels = cv2.convertScaleAbs(pixels, alpha=255 / white)
        return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels)

    return Header(width, height, read, white > 255, white if 255 < white < 65535 else None)


def _bmp_or_webp(data: bytes, kind: str, end: int) -> Header:
    image = Image.open(io.BytesIO(data), formats=[kind])
    if getattr(image, "is_animated", False) or (end and data.startswith(data[:2], end)):
        raise several_images()

    tile = image.tile[0] if kind == "BMP" else None  # Pillow forgets it when it loads the image.

    def read(shrink: int) -> Pixels:
        if tile and (pixels := _plain_bmp(data, image.size, tile, shrink)) is not None:
            return pixels
        image.load()
        return image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGB")

    orientation = exif_orientation(image.info.get("exif", b""))
    content = memoryview(data)[tile.offset : end or None] if tile else b""
    return Header(*image.size, read, orientation=orientation, lossy=kind == "WEBP", content=content)


def _plain_bmp(data: bytes, size: tuple[int, int], tile: Any, shrink: int) -> np.ndarray | None:
    """Reads the two kinds that cameras write in place, where Pillow would copy them twice."""
    codec, _, offset, layout = tile
    if codec != "raw" or not isinstance(layout, tuple) or layout[0] not in ("L", "BGR"):
        return None
    (width, height), (channels, stride, direction) = size, layout
    shape, strides = (height, width, len(channels)), (stride, len(channels), 1)
    pixels: np.ndarray = np.ndarray(shape, np.uint8, data, offset, strides)
    if height % shrink == 0:  # Otherwise the blocks would start at the image's bottom.
        pixels = reduced(pixels, shrink)
    return (pixels if channels == "L" else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))[::direction]
