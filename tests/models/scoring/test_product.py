from dataclasses import replace

import cv2
import numpy as np
import pytest

from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from tests.support import TINY, fit_tiny, tissue, write_images


@pytest.fixture(scope="module")
def inspector(real_model):
    return Inspector(real_model, "cpu")


def test_another_product_and_an_empty_fixture_are_no_scrap(inspector):
    belt = np.random.default_rng(0).normal(38, 2, (384, 384, 3)).astype(np.uint8)
    cloth = belt.copy()
    cloth[60:320, 60:320] = tissue(0, (260, 260), 2)
    result = inspector.inspect_pixels(cloth)
    assert result.verdict == "uninspectable" and "wrong product" in result.reason
    assert inspector.inspect_pixels(belt).verdict == "uninspectable"


def test_a_badly_broken_part_is_rejected(inspector):
    pixels = flange(1)
    pixels[:, 210:] = 38
    assert inspector.inspect_pixels(pixels).verdict == "reject"


def printed(seed):
    y, x = np.random.default_rng(seed).normal(0, 2, 2).round().astype(int)  # The flange's shift.
    return cv2.putText(flange(seed), "R47F", (135 + x, 290 + y), 0, 1.6, (90,) * 3, 4)


def test_a_mirror_image_never_passes_unless_the_part_is_symmetric(
    real_model, tiny_backbone, tmp_path
):
    assert real_model.spec.handedness is None
    files = write_images(tmp_path, map(printed, range(24)))
    tiling = replace(TINY.tiling, patches=196, guided=True)
    lenient = Inspector(fit_tiny(files, tiny_backbone, Rules(threshold=1e9), tiling).model)
    for seed in range(100, 110):
        assert lenient.inspect_pixels(printed(seed)).verdict == "pass"
        assert "mirrored" in lenient.inspect_pixels(cv2.flip(printed(seed), 1)).reason
    assert lenient.inspect_pixels(flange(100)).reason is None  # Without its print.
