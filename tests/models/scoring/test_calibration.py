import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import lognorm

from models.scoring.calibration import ALIGNED_CAUTION, Calibration
from models.scoring.masks import Mask
from tests.support import good


@pytest.mark.parametrize(
    ("images", "rate", "low", "high"),
    [
        (300, 0.01, 0.008, 0.012),
        (100, 0.05, 0.045, 0.055),
        (30, 0.01, 0.005, 0.02),
        (8, 0.01, 0.005, 0.04),
    ],
)
def test_unseen_good_parts_are_rejected_at_about_the_rate(images, rate, low, high):
    samples = np.random.default_rng(0).gumbel(size=(500, images))
    thresholds = np.array([Calibration(list(scores)).threshold(rate) for scores in samples])
    assert low < np.mean(1 - np.exp(-np.exp(-thresholds))) < high


@pytest.mark.parametrize("images", [16, 32, 64, 100])
def test_few_images_keep_within_twice_the_rate_even_if_good_scores_have_a_long_tail(images):
    samples = np.random.default_rng(0).lognormal(0, 0.7, (500, images))
    thresholds = [Calibration(list(row), ALIGNED_CAUTION).threshold(0.01) for row in samples]
    assert 0.003 < lognorm(0.7).sf(thresholds).mean() < 0.02


@given(st.integers(4, 300), st.floats(1e-4, 0.5), st.integers(0, 1000), st.floats(0, 14))
def test_p_value_falls_with_the_score_and_is_the_rate_at_the_threshold(images, rate, seed, caution):
    calibration = Calibration(list(np.random.default_rng(seed).normal(size=images)), caution)
    assert calibration.p_value(calibration.threshold(rate)) == pytest.approx(rate)
    values = [calibration.p_value(score) for score in np.linspace(-10, 300, 500)]
    assert values == sorted(values, reverse=True)
    assert values[0] == 1 and values[-1] < 1e-6


@pytest.mark.parametrize("head", ["sp_vae", "novelty", "flaw", "layout", "positions", "whole"])
def test_every_head_can_reject_a_part_and_the_score_is_not_clamped(tiny_inspector, head):
    scores = tiny_inspector.spec.network.raw_scores(tiny_inspector.inspect(good(0)).output.arrays)
    fusion = tiny_inspector.spec.fusion
    worse, worst = (fusion.fuse(scores | {head: scores[head] * n}) for n in (100, 1000))
    assert tiny_inspector.threshold < worse < worst


@given(st.integers(1, 900), st.integers(1, 900), st.integers(0, 1000), st.booleans())
def test_mask_regions_and_run_lengths_are_one_result(width, height, seed, rejected):
    rng = np.random.default_rng(seed)
    heat = rng.normal(rng.uniform(-4, 4), rng.uniform(0, 3), rng.integers(1, 20, 2))
    mask = Mask(lambda: heat.astype(np.float32), width, height, rejected)
    pixels, counts = mask.pixels(), mask.run_lengths()
    assert pixels.shape == (height, width) and set(np.unique(pixels)) <= {0, 255}
    assert pixels.any() == rejected == bool(mask.regions)
    assert sum(region.area for region in mask.regions) == np.count_nonzero(pixels)
    assert (np.repeat(np.arange(len(counts)) % 2 * 255, counts) == pixels.T.ravel()).all()
    for x, y, w, h in (region.box for region in mask.regions):
        box = pixels[y : y + h, x : x + w]
        assert box[0].any() and box[-1].any() and box[:, 0].any() and box[:, -1].any()


def test_a_clear_defect_is_marked_beside_a_far_stronger_one():
    heat = np.zeros((14, 14), np.float32)
    heat[2, 2], heat[10, 11], heat[2, 11] = 20, 3, 1
    boxes = [region.box for region in Mask(lambda: heat, 140, 140, rejected=True).regions]
    assert [(x // 10, y // 10) for x, y, _, _ in boxes] == [(2, 2), (11, 10)]
