"""Unusual files that are whole, files that are not, and files that hold more than one image."""

import io
import re
import struct
import subprocess
import zlib
from functools import cache

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from models.errors import GyroscanError, UnreadableImage, UnsupportedImage
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.synthetic import flange
from tests.support import DATA, encode, needs_data, require

PART = flange(0, scratched=True)[40:200, 100:340].copy()
GREY, SMALL = PART[..., 1].copy(), PART[::4, ::4].copy()
END = b"\xff\xd9"


def read(data, shrink=1):
    return np.asarray(Photo(data).decode(Levels(), shrink).convert("RGB")).astype(int)


def tiff(*pages, bigtiff=False, byteorder="<", **options):
    """Each page is pixels, or pixels with options of their own."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=byteorder) as writer:
        for page in pages:
            pixels, own = page if isinstance(page, tuple) else (page, {})
            writer.write(pixels, **{"metadata": None, **options, **own})
    return file.getvalue()


def with_tag(data, name, change):
    file = io.BytesIO(data)
    with tifffile.TiffFile(file, mode="r+") as opened:
        tag = opened.pages[0].tags[name]
        tag.overwrite(change(tag.value))
    return file.getvalue()


def cjpeg(*options):
    command = [require("cjpeg"), "-quality", "95", *map(str, options)]
    return subprocess.run(
        command, input=encode(PART, "PPM"), capture_output=True, check=True
    ).stdout


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def scaled(pixels, bits):
    return (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)


def long_notes():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("compressed", "x" * 20_000_000, zip=True)
    notes.add_text("plain", "x" * 9_000_000)
    return encode(PART, pnginfo=notes)


def after_start(jpeg, marker, body):
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body + jpeg[2:]


PREVIEW = SMALL, {"subfiletype": 1}
PLANES = {"photometric": "rgb", "planarconfig": "separate"}
COLOUR_TWINS = {
    "lossless JPEG": lambda: imagecodecs.jpeg8_encode(PART, lossless=True),
    "planar TIFF": lambda: tiff(PART.transpose(2, 0, 1), **PLANES),
    "planar 16-bit TIFF": lambda: tiff(scaled(PART, 16).transpose(2, 0, 1), **PLANES),
    "big-endian BigTIFF": lambda: tiff(scaled(PART, 16), bigtiff=True, byteorder=">"),
    "tiled TIFF": lambda: tiff(PART, tile=(64, 64), compression="zstd", predictor=True),
    "preview last": lambda: tiff(PART, PREVIEW),
    "preview first": lambda: tiff(PREVIEW, PART),
    "image below its preview": lambda: tiff((SMALL, {"subfiletype": 1, "subifds": 1}), PART),
    "private TIFF tag": lambda: tiff(PART, extratags=[(65000, "s", 0, "camera 7")]),
    "packed colour": lambda: tiff(scaled(PART, 12), bitspersample=12),
    "PNG with long notes": long_notes,
    "PNG with blank EXIF": lambda: (png := encode(PART))[:33] + chunk(b"eXIf", bytes(9)) + png[33:],
    "WebP with blank EXIF": lambda: encode(PART, "WEBP", lossless=True, exif=bytes(20)),
    "PPM with a long comment": lambda: b"P6\n#" + b"x" * 99_000 + encode(PART, "PPM")[2:],
    "PPM as text": lambda: b"P3 240 160 255\n" + " ".join(map(str, PART.flat)).encode(),
}
GREY_TWINS = {
    "lossless 16-bit JPEG": lambda: imagecodecs.jpeg8_encode(
        scaled(GREY, 16), lossless=True, bitspersample=16
    ),
    "WhiteIsZero": lambda: tiff(~GREY, photometric="miniswhite"),
    "WhiteIsZero in 16 bits": lambda: tiff(~scaled(GREY, 16), photometric="miniswhite"),
    "palette TIFF": lambda: encode(Image.fromarray(GREY).convert("P"), "TIFF"),
    "grey TIFF with alpha": lambda: encode(Image.fromarray(GREY).convert("LA"), "TIFF"),
    **{
        f"packed {bits} bits": lambda bits=bits: tiff(scaled(GREY, bits), bitspersample=bits)
        for bits in (10, 12, 14)
    },
}


@pytest.mark.parametrize("shrink", [1, 4])
@pytest.mark.parametrize("name", COLOUR_TWINS | GREY_TWINS)
def test_a_whole_file_gives_the_pixels_of_its_plain_twin(name, shrink):
    plain = encode(PART if name in COLOUR_TWINS else GREY)
    assert (read((COLOUR_TWINS | GREY_TWINS)[name](), shrink) == read(plain, shrink)).all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiff(PART, compression="jpeg", rowsperstrip=48),
        lambda: tiff(PART, compression="jpeg", tile=(64, 64)),
        lambda: encode(PART, "TIFF", compression="jpeg", quality=95),
        lambda: encode(Image.fromarray(PART).convert("YCbCr"), "TIFF"),
        lambda: encode(Image.fromarray(PART).convert("CMYK"), "JPEG", quality=95),
        lambda: imagecodecs.jpeg8_encode(scaled(PART, 12), 95, bitspersample=12),
        lambda: cjpeg("-sample", "3x1"),
        lambda: b"P6 240 160 127\n" + (PART // 2).tobytes(),
    ],
)
def test_a_lossy_file_is_close_to_its_plain_twin(make):
    assert np.abs(read(make()) - PART).mean() < 2


@pytest.mark.parametrize(
    "change",
    [
        lambda jpeg: after_start(jpeg, 0xE1, b"Exif\0\0" + bytes(40)),
        lambda jpeg: after_start(jpeg, 0xE1, b"Exif\0\0"),
        lambda jpeg: after_start(jpeg, 0xE2, b"ICC_PROFILE\0\7\1broken"),
        lambda jpeg: after_start(jpeg, 0xE1, b"Exif\0\0II*\0" + encode(SMALL, "JPEG")),
        lambda jpeg: jpeg.replace(b"JFIF\0\1", b"JFIF\0\7"),
        lambda jpeg: jpeg[:-2] + b"a few spare bytes here" + END,
        lambda jpeg: jpeg[:-2] + bytes(4000) + END,
        lambda jpeg: jpeg + encode(SMALL, "JPEG"),
    ],
    ids=["blank", "empty", "profile", "thumbnail", "version", "spare", "padded", "preview"],
)
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_quirks_of_a_jpeg_change_nothing_and_hide_no_cut(change, options):
    plain = encode(PART, "JPEG", quality=95, **options)
    assert (read(change(plain)) == read(plain)).all()
    restarts = [found.start() for found in re.finditer(b"\xff[\xd0-\xd7]", plain)]
    for cut in (len(plain) // 2, len(plain) - 300, *restarts[-2:]):
        with pytest.raises(UnreadableImage, match="incomplete"):
            read(change(plain[:cut] + END))


@pytest.mark.parametrize("kind", ["progressive", "channel by channel", "lossless", "oddly sampled"])
def test_a_jpeg_cut_anywhere_before_an_end_marker_is_refused(kind, tmp_path):
    (tmp_path / "scans").write_text("0; 1; 2;")
    data = {
        "progressive": lambda: cjpeg("-progressive"),
        "channel by channel": lambda: cjpeg("-scans", tmp_path / "scans"),
        "lossless": COLOUR_TWINS["lossless JPEG"],
        "oddly sampled": lambda: cjpeg("-sample", "3x1"),
    }[kind]()
    assert np.abs(read(data) - PART).mean() < 2
    between_scans = [found.start() for found in re.finditer(b"\xff[\xda\xc4]", data)]
    for cut in (*between_scans, *range(700, len(data) - 20, len(data) // 40)):
        with pytest.raises(UnreadableImage):
            read(data[:cut] + END, shrink=2)


def test_a_jpeg_with_a_gap_is_refused():
    data = encode(PART, "JPEG", quality=95)
    for gap in (b"", bytes(3000)):
        with pytest.raises(UnreadableImage):
            read(data[:4000] + gap + data[7000:])


def test_an_arithmetic_jpeg_is_refused_since_a_cut_would_not_show():
    with pytest.raises(UnsupportedImage, match="arithmetic"):
        Photo(cjpeg("-arithmetic"))


@pytest.mark.parametrize("pixels", [PART, GREY, scaled(GREY, 16)], ids=["colour", "grey", "deep"])
def test_a_png_with_rows_missing_is_refused(pixels):
    short = encode(pixels[:-1])
    with pytest.raises(UnreadableImage):
        read(encode(pixels)[:33] + short[33:])


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "packbits", "zstd", "jpeg", "fax"])
@pytest.mark.parametrize(
    ("tag", "change"),
    [
        ("ImageLength", lambda rows: rows + 3),
        ("ImageLength", lambda rows: rows + 64),
        ("StripByteCounts", lambda sizes: (*sizes[:-1], 0)),
        ("StripByteCounts", lambda sizes: (sizes[0], sizes[1] * 3 // 4, *sizes[2:])),
        ("StripOffsets", lambda starts: (0, *starts[1:])),
    ],
    ids=["rows", "strips", "empty strip", "short strip", "no place"],
)
def test_a_tiff_with_rows_missing_is_refused(compression, tag, change):
    if compression == "fax":
        data = encode(GREY > 165, "TIFF", compression="group4", strip_size=48 * 30)
        assert (read(data)[..., 0] == 255 * (GREY > 165)).all()
    else:
        data = tiff(PART, compression=compression, rowsperstrip=48)
    with pytest.raises(UnreadableImage):
        read(with_tag(data, tag, change))


def frames(kind):
    return encode(PART, kind, save_all=True, append_images=[Image.fromarray(~PART)])


@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: frames(kind) for kind in ("MPO", "PNG", "WEBP", "TIFF")),
        *(
            lambda kind=kind: 2 * encode(PART, kind)
            for kind in ("JPEG", "PNG", "PPM", "BMP", "WEBP")
        ),
        lambda: encode(GREY, "PPM") + b"\n" + encode(GREY, "PPM"),
        lambda: 2 * b"P2 2 1 255\n7 9\n",
        lambda: encode(SMALL, "JPEG") + encode(PART, "JPEG"),
        lambda: tiff(PART, SMALL),
        lambda: tiff(PREVIEW, PART, PART),
        lambda: tiff(GREY, description="ImageJ=1.54\nimages=2\n"),
    ],
)
def test_a_second_image_is_refused(make):
    with pytest.raises(UnsupportedImage, match="several images"):
        Photo(make())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tiff(PREVIEW), "preview"),
        (lambda: tiff(PART, PART)[: len(tiff(PART))], "page is missing"),
        (lambda: tiff(GREY.view(np.int8)), "signed"),
        (lambda: tiff(PART.astype(np.float16), photometric="rgb"), "floating"),
        (lambda: tiff(PART, photometric="cielab"), "CIELAB"),
        (lambda: tiff(PART, photometric="minisblack", planarconfig="contig"), "3 channels"),
        (lambda: with_tag(tiff(SMALL, tile=(64, 64)), "TileWidth", lambda _: 2**30), "tiles"),
    ],
)
def test_a_tiff_that_cannot_be_inspected_says_why(make, cause):
    with pytest.raises(GyroscanError, match=cause):
        Photo(make())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_the_checksum_is_of_the_pixels_and_not_of_the_metadata(kind):
    def checksum(pixels, time):
        exif = Image.Exif()
        exif[0x0132] = time
        photo = Photo(encode(pixels, kind, exif=exif, lossless=True) + time.encode())
        photo.decode(shrink=4)
        return photo.checksum

    other = PART.copy()
    other[80, 80] ^= 128 if kind == "JPEG" else 1
    assert checksum(PART, "09:15:00") == checksum(PART, "09:15:01.5") != checksum(other, "09:15:00")


@cache
def fuzz_samples():
    tiny = PART[:40, :40].copy()
    return [
        *(encode(tiny, kind) for kind in ("JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP")),
        *(tiff(tiny, compression=kind, rowsperstrip=16) for kind in ("lzw", "packbits", "jpeg")),
        tiff(
            scaled(tiny, 12), (tiny[:9, :9], {"subfiletype": 1}), tile=(16, 16), compression="zlib"
        ),
        tiff(scaled(tiny[..., 0], 10), bitspersample=10, bigtiff=True),
        encode(tiny[..., 0] > 99, "TIFF", compression="group4"),
        encode(Image.fromarray(tiny).convert("P"), "TIFF"),
        encode(tiny, "JPEG", progressive=True),
        imagecodecs.jpeg8_encode(tiny, lossless=True),
        imagecodecs.jpeg8_encode(scaled(tiny, 12), bitspersample=12),
        cv2.imencode(".png", scaled(tiny, 16))[1].tobytes(),
        cv2.imencode(".ppm", scaled(tiny, 16))[1].tobytes(),
    ]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        # Headers are at either end.
        at = int(rng.choice([rng.integers(-300, 300), rng.integers(len(data))])) % len(data)
        match rng.integers(6):
            case 0:
                del data[at : at + rng.integers(1, 30)]
            case 1:
                data[at:at] = data[rng.integers(len(data)) :][: rng.integers(1, 60)]
            case 2:
                data[at] = rng.choice([0, 1, 2, 3, 4, 16, 255])
            case _:
                data[at] = rng.integers(256)
    return bytes(data)


def read_or_refuse(data, shrink):
    try:
        photo = Photo(data, max_pixels=10**6)
        image = photo.decode(Levels(16), shrink)
    except GyroscanError as error:
        assert str(error)
        return False
    assert image.mode in ("L", "RGB")
    assert image.size == (-(-photo.width // shrink), -(-photo.height // shrink))
    return True


@pytest.mark.parametrize("sample", range(18))
def test_damage_gives_pixels_of_the_stated_size_or_our_own_error(sample):
    rng, data = np.random.default_rng(sample), fuzz_samples()[sample]
    assert read_or_refuse(data, 1)
    assert not all([read_or_refuse(mutated(data, rng), 2 ** (n % 4)) for n in range(300)])  # noqa: C419


@needs_data
def test_the_fault_files_get_what_they_are_owed():
    plain = (DATA / "faults" / "plain.png").read_bytes()
    same, refused = (sorted(DATA.glob(f"faults/{kind}-*")) for kind in ("same", "refuse"))
    assert (len(same), len(refused)) == (5, 4)
    for file in same:
        lossy = file.name == "same-blank-exif.jpg"
        twin = encode(np.asarray(Image.open(file))) if lossy else plain
        assert (read(file.read_bytes()) == read(twin)).all(), file.name
    for file, cause in zip(refused, ("scans", "floating", "signed", "several"), strict=True):
        with pytest.raises(GyroscanError, match=cause):
            read(file.read_bytes())
