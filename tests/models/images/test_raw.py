"""Raw frames, Bayer files, and the quick ways to read and reduce large frames."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from models.errors import GyroscanError, ImageTooLarge, UnreadableImage, UnsupportedImage
from models.images.header import reduced
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.raw import PixelFormat, Raw
from tests.support import encode, mosaic

sides, shrinks = st.integers(3, 40), st.sampled_from([1, 2, 4, 8])
depths = st.sampled_from([8, 10, 12, 14, 16])
patterns = st.sampled_from(["BayerRG", "BayerGR", "BayerGB", "BayerBG"])


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def raw_photo(pixels, colours, bits=8):
    values = pixels if bits == 8 else (pixels / 255 * (2**bits - 1)).round().astype("<u2")
    raw = Raw(*pixels.shape[1::-1], PixelFormat.parse(f"{colours}{bits}"))
    return Photo(values.tobytes(), raw=raw)


@given(sides, sides, st.sampled_from(["Mono", "RGB", "BGR"]), depths, shrinks)
def test_a_raw_frame_reads_like_its_png(height, width, colours, bits, shrink):
    pixels = noise(height, width) if colours == "Mono" else noise(height, width, 3)
    photo = raw_photo(pixels[..., ::-1] if colours == "BGR" else pixels, colours, bits)
    expected = Photo(encode(pixels)).pixels(shrink=shrink)
    np.testing.assert_allclose(photo.pixels(shrink=shrink), expected, atol=int(bits > 8))


@given(sides, sides, patterns, depths, shrinks)
def test_a_bayer_frame_keeps_its_colours(height, width, pattern, bits, shrink):
    colour = np.full((height, width, 3), (200, 120, 30), np.uint8)
    found = raw_photo(mosaic(colour, pattern), pattern, bits).pixels(shrink=shrink)
    np.testing.assert_array_equal(found, reduced(colour, shrink))


@given(sides, sides, patterns, shrinks, st.sampled_from(["PNG", "BMP", "TIFF", "PPM"]))
def test_a_bayer_file_reads_like_the_raw_frame(height, width, pattern, shrink, kind):
    pixels = noise(height, width)
    found = Photo(encode(pixels, kind)).pixels(Levels(mosaic=pattern), shrink)
    np.testing.assert_array_equal(found, raw_photo(pixels, pattern).pixels(shrink=shrink))


def test_a_model_of_bayer_files_takes_other_frames_as_they_are():
    levels, grey, colour = Levels(mosaic="BayerRG"), noise(8, 8), noise(8, 8, 3)
    np.testing.assert_array_equal(Photo(encode(colour)).pixels(levels), colour)
    np.testing.assert_array_equal(raw_photo(grey, "Mono").pixels(levels), grey)
    with pytest.raises(UnsupportedImage, match="lossy"):
        Photo(encode(grey, "JPEG")).pixels(levels)


@given(sides, sides, st.sampled_from([(), (3,)]), shrinks)
def test_a_bmp_reads_like_its_png_and_is_reduced_by_averaging(height, width, channels, shrink):
    pixels = noise(height, width, *channels)
    found = Photo(encode(pixels, "BMP")).pixels(shrink=shrink)
    np.testing.assert_array_equal(found, Photo(encode(pixels)).pixels(shrink=shrink))
    means, whole = (
        Image.fromarray(pixels).reduce(shrink),
        np.s_[: height // shrink, : width // shrink],
    )
    assert found.shape == np.shape(means)
    np.testing.assert_allclose(found[whole], np.asarray(means)[whole], atol=2)


def test_a_palette_bmp_can_be_read_twice():
    image = Image.fromarray(noise(8, 8, 3)).quantize(16)
    photo = Photo(encode(image, "BMP"))
    for _ in range(2):
        np.testing.assert_array_equal(photo.pixels(), image.convert("RGB"))


def test_a_bmp_without_its_last_rows_is_refused():
    with pytest.raises(UnreadableImage):
        Photo(cv2.imencode(".bmp", noise(16, 16, 3))[1].tobytes()[:-60]).pixels()


def test_a_wrong_length_size_or_name_is_refused():
    mono = PixelFormat.parse("Mono12")
    for length in (16, 31, 33):
        with pytest.raises(
            UnreadableImage, match=f"Mono12 are 32 bytes, and the body has {length}"
        ):
            Photo(bytes(length), raw=Raw(4, 4, mono))
    with pytest.raises(ImageTooLarge):
        Photo(bytes(32), 15, Raw(4, 4, mono))
    with pytest.raises(UnreadableImage, match="too small"):
        raw_photo(noise(2, 8), "BayerRG").pixels()
    for name in ("Mono12p", "Mono12Packed", "mono8", "Mono9", "YUV422_8", "Mono8\n", ""):
        with pytest.raises(GyroscanError, match="pixel format"):
            PixelFormat.parse(name)
