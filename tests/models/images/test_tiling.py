import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from models.errors import ImageTooLarge
from models.images.tiling import Tiling, shares

sides = st.integers(1, 5000)
tilings = st.builds(
    Tiling, patches=st.sampled_from([81, 196, 900]), smallest_defect=st.none() | st.floats(12, 100)
)


@given(tilings, sides, sides)
def test_every_patch_has_one_owner_with_context_around_it(tiling, width, height):
    plan = tiling.plan(width, height)
    owners, bands = np.zeros((plan.rows, plan.columns)), np.zeros((8, 8))
    for rows, columns in plan.places:
        owners[rows.in_frame(), columns.in_frame()] += 1
        bands += np.outer(shares(rows, 8).sum(1), shares(columns, 8).sum(1))
        assert (rows.stop - rows.start) * (columns.stop - columns.start) <= tiling.tile_side**2
        for span in (rows, columns):
            assert span.start == 0 or span.own_start - span.start >= tiling.overlap // 2
            assert span.stop == span.frame or span.stop - span.own_stop >= tiling.overlap // 2
    assert (owners == 1).all()
    np.testing.assert_allclose(bands, 1, atol=1e-4)


@given(tilings, st.integers(32, 5000), st.integers(32, 5000))
def test_patches_are_square_and_small_enough_for_the_defect(tiling, width, height):
    plan = tiling.plan(width, height)
    assert width / plan.columns == pytest.approx(height / plan.rows, rel=0.1)
    if tiling.smallest_defect:
        assert plan.smallest_defect <= 1.15 * tiling.smallest_defect


@pytest.mark.parametrize("size", [(1001, 333), (4003, 3001), (90, 2000)])
def test_tiles_join_into_the_whole_frame(size):
    y, x = np.mgrid[: size[1], : size[0]]
    image = Image.fromarray((128 + 100 * np.sin(x / 31) * np.cos(y / 47)).astype(np.uint8))
    plan = Tiling(patches=1500).plan(*size)
    assert len(plan.places) > 1
    whole = np.asarray(image.resize((plan.columns * 14, plan.rows * 14))).astype(int)
    for index, (rows, columns) in enumerate(plan.places):
        expected = whole[rows.start * 14 : rows.stop * 14, columns.start * 14 : columns.stop * 14]
        tile = plan.cut(np.asarray(image.reduce(plan.shrink)), index)
        snap = plan.shrink * 100 / 31  # What one decoded pixel changes on the steepest slope.
        assert np.abs(tile.pixels[..., 0] - expected).max() <= 1 + snap


@pytest.mark.parametrize("side", [250, 380, 1500, 9000])
def test_a_hairline_keeps_its_weight_wherever_it_falls(side):
    plan, weights = Tiling(patches=196).plan(side, side), []
    for x in range(100, 112):
        pixels = np.zeros((-(-side // plan.shrink),) * 2, np.uint8)
        pixels[:, x] = 255
        weights.append(plan.cut(pixels, 0).pixels[50, :, 0].sum())
    assert min(weights) > 0.95 * max(weights)


def test_a_frame_of_too_many_patches_is_refused():
    with pytest.raises(ImageTooLarge, match="smallest-defect"):
        Tiling(patches=196, smallest_defect=2).plan(9000, 7000)
