"""Reads the one full-size page of a TIFF file, and checks that no strip is missing."""

import io
import logging
import math
from itertools import islice
from typing import Any

import cv2
import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from models.errors import UnsupportedImage
from models.images.header import Header, cmyk_to_rgb, several_images
from models.images.jpeg import Jpeg

SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
MOST_PAGES = 32
LARGEST_SPARE_TILE = 2048**2  # A tile may be this large even if the image is smaller.
CHANNELS = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
FAX = {COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4}
FAX_END, FAX_MARK = 2 * "000000000001", "0010011010111"
# Only these are accepted, because a truncated strip can be detected in them.
COMPRESSIONS = FAX | {
    COMPRESSION[name]
    for name in ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "ZSTD", "LZMA", "JPEG")
}


def header(data: bytes) -> Header:
    page = _main_page(TiffFile(io.BytesIO(data)), data)
    _check_pixel_type(page)
    _check_strips(page, len(data))
    deep = page.bitspersample > 8 and page.photometric != PHOTOMETRIC.PALETTE
    return Header(
        page.imagewidth,
        page.imagelength,
        lambda _: _read(page, data),
        deep,
        white=2**page.bitspersample - 1 if deep and page.bitspersample < 16 else None,
        orientation=int(page.tags.valueof("Orientation", 1)),
        lossy=page.compression == COMPRESSION.JPEG,
    )


def _main_page(file: TiffFile, data: bytes) -> TiffPage:
    pages = [page.aspage() for page in islice(file.pages, MOST_PAGES)]
    pages += [sub.aspage() for page in pages for sub in islice(page.pages or (), MOST_PAGES)]
    full = [page for page in pages if not page.is_reduced and not page.is_mask]
    # ImageJ can store more images than the file has pages.
    stacked = (file.imagej_metadata or {}).get("images", 1) > 1
    if len(full) > 1 or len(pages) >= MOST_PAGES or stacked or pages[0].imagedepth > 1:
        raise several_images()
    link = file.pages.next_page_offset or 0
    if any(data[link : link + file.tiff.offsetsize]):
        raise ValueError("a page is missing")
    if not full or any(_area(page) > _area(full[0]) for page in pages):
        raise UnsupportedImage("the TIFF holds only a reduced preview of its image")
    return full[0]


class _StrictLog(logging.Logger):
    """tifffile fills a short strip with black, and says so only in its log."""

    def error(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if "padded" in str(msg):
            raise ValueError("its strips end early")


# Not a filter on its usual logger, which a program's log settings could switch off.
_LOG = _StrictLog("tifffile", logging.CRITICAL)
vars(tifffile.tifffile)["logger"] = lambda: _LOG


def _area(page: TiffPage) -> int:
    return int(page.imagewidth) * int(page.imagelength)


def _check_pixel_type(page: TiffPage) -> None:
    if page.dtype is None or page.dtype.kind not in "bu" or page.bitspersample > 16:
        raise UnsupportedImage(
            "signed, floating-point and 32-bit pixels have no fixed scale: use 8 or 16 bits"
        )
    for value, known in ((page.photometric, CHANNELS), (page.compression, COMPRESSIONS)):
        if value not in known:
            raise UnsupportedImage(
                f"a TIFF of kind {getattr(value, 'name', value)} is not read: "
                "save it as grey or RGB, uncompressed or with LZW"
            )
    channels = CHANNELS[PHOTOMETRIC(page.photometric)]
    # In a grey image, an extra channel that is not marked as alpha is a second image.
    spare = channels > 1 or any(page.extrasamples)
    if not channels <= page.samplesperpixel <= channels + spare:
        raise UnsupportedImage(
            f"the TIFF has {page.samplesperpixel} channels, and only {channels} would be inspected"
        )


def _check_strips(page: TiffPage, file_size: int) -> None:
    """tifffile would fill a missing strip or tile with black."""
    starts, sizes = np.array(page.dataoffsets), np.array(page.databytecounts)
    if not len(starts) == len(sizes) == math.prod(page.chunked) or not (starts * sizes).all():
        raise ValueError("some of its strips are missing")
    least = _area(page) * page.samplesperpixel * page.bitspersample // 8
    short = page.compression == COMPRESSION.NONE and sizes.sum() < least
    if short or (starts + sizes).max() > file_size:
        raise ValueError("its strips end early")
    if page.tilewidth * page.tilelength * page.tiledepth > max(2 * _area(page), LARGEST_SPARE_TILE):
        raise ValueError("its tiles are far larger than the image")


def _check_lenient_strips(page: TiffPage, data: bytes) -> None:
    """Checks each strip, because the JPEG and fax decoders silently fill in missing data."""
    places = zip(page.dataoffsets, page.databytecounts, strict=True)
    for index, (start, size) in enumerate(places):
        strip = data[start : start + size]
        if page.compression in FAX:
            plain, longer = (page.decode(one, index)[0] for one in (strip, _continued_fax(strip)))
            if plain is None or longer is None or not np.array_equal(plain, longer):
                raise ValueError("its strips end early")
            continue
        jpeg = Jpeg(page.jpegtables[:-2] + strip[2:] if page.jpegtables else strip)
        width, height = page.tilewidth or page.imagewidth, page.tilelength or page.rowsperstrip
        if jpeg.width > width + 16 or jpeg.height > height + 16:
            raise ValueError("a strip is larger than its place")
        jpeg.samples(shrink=8)


def _continued_fax(strip: bytes) -> bytes:
    """Replaces the end code with one more black run. A complete strip still decodes the same."""
    tail = f"{int.from_bytes(strip[-8:]):0{8 * len(strip[-8:])}b}"
    if tail.rstrip("0").endswith(FAX_END):
        tail = tail.rstrip("0").removesuffix(FAX_END)
    return strip[:-8] + int((tail + FAX_MARK).ljust(256, "1"), 2).to_bytes(32)


def _read(page: TiffPage, data: bytes) -> np.ndarray:
    if page.compression in (*FAX, COMPRESSION.JPEG):
        _check_lenient_strips(page, data)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples]
    pixels = planes[0] if len(planes) == 1 else np.concatenate(planes, 2)
    white = 2**page.bitspersample - 1
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return palette.take(pixels[..., 0], 0)
    if white < 255:
        pixels, white = (np.arange(white + 1) * 255 // white).astype(np.uint8).take(pixels), 255
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = white - pixels[..., 0]
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        return cmyk_to_rgb(pixels)
    elif page.photometric == PHOTOMETRIC.YCBCR and (
        # Otherwise the JPEG decoder has already converted to RGB.
        page.compression != COMPRESSION.JPEG or len(planes) > 1
    ):
        return cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    if EXTRASAMPLE.ASSOCALPHA in page.extrasamples:  # The colours were multiplied by alpha.
        clear = pixels[..., -1] < white
        coarse = pixels[clear] // ((white + 1) // 256)  # Finer values would be mostly noise.
        colours = coarse[:, :-1] / np.maximum(coarse[:, -1:], 1)
        pixels[clear, :-1] = white * colours.clip(max=1)
    return pixels
