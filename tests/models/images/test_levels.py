"""16-bit cameras: the range that is learnt from their images."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import UnsupportedImage
from models.images.levels import Levels, value_range
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training.fit import fit
from models.training.presets import PRESETS
from models.training.survey import survey
from tests.support import TINY, encode, write_images

GREY = flange(0)[..., 1]


def twelve_bits(grey):
    return (grey * (4095 / 255)).round().astype(np.uint16)


def thermal(seed, hot=0):
    counts = 29_100 + (3.5 * flange(seed)[..., 1]).astype(np.uint16)
    counts[100:150, 240:290] += hot
    return counts


def stuck(counts):
    counts = counts.copy()
    counts[7, 9] = counts[:, 300] = counts[20:24, 20:24] = 65535
    counts[0], counts[50, 50] = 0, 40_000
    return counts


def test_a_thermal_camera_keeps_its_contrast(tmp_path):
    files = write_images(tmp_path / "good", (stuck(thermal(seed)) for seed in range(16)))
    fit(files, replace(PRESETS["fast"], training=TINY.training), Rules()).model.save(tmp_path)
    inspector = Inspector(Model.load(tmp_path, "it"), "cpu")
    inspector.self_test()
    pixels = Photo(encode(thermal(99))).decode(inspector.spec.levels)
    assert 150 < np.ptp(np.asarray(pixels)) < 200
    verdicts = [
        inspector.inspect(encode(stuck(thermal(99, hot)))).verdict for hot in (0, 300, 9000)
    ]
    assert verdicts == ["pass", "reject", "reject"]
    assert inspector.inspect(encode(thermal(99) + 5000)).verdict == "uninspectable"
    with pytest.raises(UnsupportedImage, match="16-bit file"):
        inspector.inspect(encode(GREY))


def test_stuck_pixels_do_not_change_the_bit_depth(tmp_path):
    frame = stuck(twelve_bits(GREY))
    assert survey(write_images(tmp_path, [frame, twelve_bits(GREY)])).levels == Levels(12)
    assert (np.asarray(Photo(encode(frame)).decode(Levels(12))) == GREY).mean() > 0.99
    with pytest.raises(UnsupportedImage, match="--bit-depth"):
        Photo(encode(frame)).decode()


def test_hot_defects_among_the_good_images_do_not_widen_the_window():
    ranges = [value_range(thermal(seed, hot=20_000 * (seed < 2))) for seed in range(10)]
    black, white = Levels.learn(ranges, None, plain=False).window
    assert white - black < 1000


def test_a_folder_with_8_bit_files_too_gets_no_window(tmp_path):
    assert survey(write_images(tmp_path, [thermal(0), GREY])).levels == Levels(16)


@given(low=st.integers(0, 65535), span=st.integers(0, 65535))
def test_the_learnt_scale_keeps_the_order_and_enough_shades(low, span):
    high = min(low + span, 65535)
    ramp = np.arange(low, high + 1, dtype=np.uint16)[None]
    shades = Levels.learn([(low, high)], None, plain=False).to_8_bits(ramp, None).astype(int)
    assert (np.diff(shades) >= 0).all() and np.ptp(shades) >= min(63, 0.6 * (high - low) - 1)
