"""Masks as labelling tools and paint programs save them."""

import cv2
import numpy as np
import pytest
from PIL import Image

from models.errors import UnsupportedImage
from models.images.painted import marked_pixels
from models.images.photo import Photo
from tests.support import DATA, encode, needs_data

CLASSES = np.zeros((120, 160), np.uint8)
CLASSES[20:60, 30:80], CLASSES[40:70, 80:110], CLASSES[90:93, 20:140] = 1, 2, 1
TRUTH = CLASSES > 0


def painted(*colours, dtype=np.uint8):
    return np.array(colours, dtype)[CLASSES]


def palette(*colours, **options):
    image = Image.fromarray(CLASSES)
    image.putpalette(bytes(np.array(colours, np.uint8)))
    return encode(image, **options)


def marks(data, **options):
    return marked_pixels(Photo(data), **options)


EXACT = {
    "white": encode(painted(0, 255, 255)),
    "one bit": encode(TRUTH),
    "class numbers": encode(CLASSES),
    "class numbers from 1": encode(CLASSES + 1),
    "a class beside 255": encode(painted(0, 1, 255)),
    "16-bit class numbers": encode(painted(0, 1, 300, dtype=np.uint16)),
    "greys": encode(painted(0, 60, 250)),
    "palette": palette((0, 0, 0), (128, 0, 0), (0, 128, 0)),
    "clear palette": palette((255, 255, 255), (128, 0, 0), (0, 0, 9), transparency=0),
    "dark and bright": encode(painted((0, 0, 0), (20, 60, 20), (255, 90, 50))),
    "on brown": encode(painted((96, 64, 32), (250, 50, 80), (50, 250, 80))),
    "in alpha": encode(painted((9, 99, 9, 0), (9, 99, 9, 255), (9, 99, 9, 255))),
    "black on a clear layer": encode(painted((0, 0, 0, 0), (0, 0, 0, 255), (0, 0, 0, 255))),
    "half-clear paint": encode(painted((255, 255, 255, 0), (255, 0, 0, 90), (0, 0, 255, 90))),
    "unused alpha": encode(painted((0, 0, 0, 0), (255, 255, 255, 0), (255, 255, 255, 0))),
}
CLOSE = {
    "JPEG": encode(painted(0, 255, 255), "JPEG", quality=60),
    "dark red JPEG": encode(painted((0, 0, 0), (128, 0, 0), (128, 0, 0)), "JPEG"),
    "two-colour JPEG": encode(painted((0, 0, 0), (40, 110, 30), (255, 90, 50)), "JPEG"),
    "JPEG on brown": encode(painted((96, 64, 32), (250, 250, 80), (250, 250, 80)), "JPEG"),
    "soft edges": encode(cv2.GaussianBlur(painted(0, 255, 255), (0, 0), 1)),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_mask_marks_what_was_drawn(name):
    assert (marks(EXACT[name]) == TRUTH).all()


@pytest.mark.parametrize("name", CLOSE)
def test_noise_and_soft_edges_move_a_mask_very_little(name):
    assert (marks(CLOSE[name]) != TRUTH).sum() < 0.06 * TRUTH.sum()


def test_a_rotated_mask_comes_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert (marks(encode(np.rot90(CLASSES), exif=exif)) == TRUTH).all()


def test_black_marks_nothing_and_white_everything():
    assert not marks(encode(CLASSES * 0)).any() and marks(encode(CLASSES * 0 + 255)).all()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (encode(painted(255, 0, 0)), "light background"),
        (encode(painted((255, 255, 255), (255, 0, 0), (255, 0, 0))), "light background"),
        (encode(CLASSES * 4, "JPEG"), "too faint"),
        (encode(CLASSES * 0 + 90), "one colour"),
    ],
    ids=["inverted", "red on white", "faint JPEG", "grey"],
)
def test_an_ambiguous_mask_is_refused(data, cause):
    with pytest.raises(UnsupportedImage, match=cause):
        marks(data)


def test_a_white_zone_may_surround_the_part():
    assert (marks(encode(painted(255, 0, 0)), may_surround=True) == ~TRUTH).all()
    with pytest.raises(UnsupportedImage, match="white on black"):
        marks(encode(painted((255, 255, 255), (255, 0, 0), (255, 0, 0))), may_surround=True)


@needs_data
def test_the_fault_masks_mark_what_the_plain_one_marks():
    masks = {file.stem: marks(file.read_bytes()) for file in DATA.glob("faults/mask-*")}
    plain = masks.pop("mask-plain")
    assert len(masks) == 5 and plain.sum() == 5120
    for name, mask in masks.items():
        assert mask[plain].all() and mask.sum() <= 5120 + 392 * ("void" in name), name
