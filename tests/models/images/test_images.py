import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from models.errors import ImageTooLarge, UnreadableImage, UnsupportedImage
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.synthetic import flange
from tests.support import DATA, encode, needs_data

PART = flange(0, scratched=True)[40:200, 100:340]
KINDS = ["JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP"]
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def read(data, bit_depth=None, shrink=1):
    photo = Photo(data)
    image = photo.decode(Levels(bit_depth), shrink)
    assert image.size == (-(-photo.width // shrink), -(-photo.height // shrink))
    return np.asarray(image.convert("RGB")).astype(int)


def deep(pixels, bits, suffix):
    values = (pixels * ((2**bits - 1) / 255)).round().astype(np.uint16)
    return cv2.imencode(suffix, values[..., ::-1] if values.ndim == 3 else values)[1].tobytes()


@pytest.mark.parametrize("kind", KINDS[1:])
def test_lossless_formats_give_the_same_pixels(kind):
    assert (read(encode(PART, kind, lossless=True)) == PART).all()
    assert (read(encode(PART[..., 1], kind, lossless=True)) == PART[..., 1:2]).all()


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("pixels", [PART, PART[..., 1]], ids=["colour", "grey"])
def test_deep_files_equal_their_8_bit_twins(pixels, suffix, bits):
    assert (read(deep(pixels, bits, suffix), bits) == np.atleast_3d(pixels)).all()


def test_a_pgm_that_states_its_12_bit_range_is_scaled_once():
    values = (PART[..., 1] * (4095 / 255)).round().astype(">u2")
    data = b"P5 240 160 4095\n" + values.tobytes()
    assert (read(data, 12) == PART[..., 1:2]).all()
    assert (read(data) == PART[..., 1:2]).all()


def test_the_scale_is_the_models_not_the_frames():
    assert (read(deep(PART // 8, 12, ".png"), 12) == PART // 8).all()
    assert (read(deep(PART, 16, ".png")) == PART).all()
    with pytest.raises(UnsupportedImage, match="12-bit camera"):
        read(deep(PART, 16, ".png"), 12)
    with pytest.raises(UnsupportedImage, match="--bit-depth"):
        read(deep(PART, 12, ".png"))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", TURNS)
def test_exif_orientation_is_undone(orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {} if kind == "TIFF" else {"quality": 98, "lossless": True}
    data = encode(Image.fromarray(PART).transpose(TURNS[orientation]), kind, exif=exif, **options)
    assert np.abs(read(data) - PART).mean() < 1.5
    assert np.abs(read(data, shrink=2) - read(encode(PART), shrink=2)).mean() < 1.5


@pytest.mark.parametrize("shrink", [2, 4, 8])
def test_jpeg_shrinks_like_other_formats(shrink):
    jpeg = encode(PART[:157, :233], "JPEG", quality=95)
    twin = encode(read(jpeg).astype(np.uint8))
    assert np.abs(read(jpeg, shrink=shrink) - read(twin, shrink=shrink)).mean() < 0.8


def test_padding_after_a_jpeg_is_fine():
    jpeg = encode(PART, "JPEG")
    assert (read(jpeg + bytes(5000)) == read(jpeg)).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", [0.02, 0.5, 0.97])
def test_a_truncated_file_is_refused(kind, kept):
    data = encode(PART, kind)
    with pytest.raises(UnreadableImage):
        read(data[: int(kept * len(data))], shrink=2)


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("tail", [b"\xff\xd9", bytes(50_000)], ids=["end marker", "zeros"])
def test_a_truncated_jpeg_is_refused_whatever_follows(tail, progressive):
    data = encode(PART, "JPEG", quality=95, progressive=progressive)
    with pytest.raises(UnreadableImage):
        read(data[: len(data) // 2] + tail)


def test_a_quirk_in_a_jpeg_header_is_harmless_and_hides_no_truncation():
    plain = encode(PART, "JPEG", quality=95)
    quirky = plain.replace(b"\xff\xdb", b"stray\xff\xdb", 1)
    assert (read(quirky) == read(plain)).all()
    with pytest.raises(UnreadableImage, match="incomplete"):
        read(quirky[: len(quirky) // 2] + b"\xff\xd9")


def test_too_many_pixels_are_refused_from_the_header():
    def claiming(width, height):
        png, header = encode(PART), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
        return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]

    assert Photo(claiming(9344, 7000)).width == 9344  # A 65-megapixel camera.
    with pytest.raises(ImageTooLarge, match="30000 x 30000"):
        Photo(claiming(30_000, 30_000))


def test_files_that_cannot_be_inspected_whole_or_to_scale_are_refused():
    pages = encode(PART, "TIFF", save_all=True, append_images=[Image.fromarray(PART)])
    with pytest.raises(UnsupportedImage, match="several images"):
        Photo(pages)
    with pytest.raises(UnsupportedImage, match="32-bit"):
        Photo(encode(PART[..., 0].astype(np.float32), "TIFF"))


@needs_data
def test_every_kind_of_png_agrees_with_libpng():
    files = sorted((DATA / "formats" / "pngsuite").glob("*.png"))
    assert len(files) > 150
    for file in files:
        expected = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
        assert np.abs(read(file.read_bytes()) - expected).max() <= 1, file.name


@needs_data
def test_photographs_in_every_orientation_come_upright():
    upright, *others = (read(f.read_bytes()) for f in sorted(DATA.glob("formats/exif/*.jpg")))
    assert len(others) == 8
    assert all(np.abs(other - upright).mean() < 5 for other in others)


@needs_data
@pytest.mark.parametrize(
    ("name", "twin", "gap"),
    [
        ("16bit.MM.cropped.tif", "16bit.cropped.tif", 0),
        ("16bit.deflate.tif", "16bit.cropped.tif", 0),
        ("tiff_16bit_RGB.tiff", "tiff_16bit_RGB_target.png", 1),
        ("tiff_16bit_RGBa.tiff", "tiff_16bit_RGBa_target.png", 1),
        ("tiff_strip_cmyk_jpeg.tif", "pil_sample_cmyk.jpg", 1),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg", 12),
    ],
)
def test_tiff_and_cmyk_files_match_their_twins(name, twin, gap):
    bits = 10 if name.startswith("16bit") else 16
    pair = [
        read((DATA / "formats" / "tiff_cmyk" / file).read_bytes(), bits) for file in (name, twin)
    ]
    assert pair[0].std() > 5
    assert np.abs(pair[0] - pair[1]).mean() <= gap
