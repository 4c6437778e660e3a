import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from models.images.blanking import Blanking, Sample
from models.images.synthetic import flange
from models.images.tiling import Tiling
from models.images.view import View, rotation
from models.images.zones import Zones

FRAME = (384, 384)
SAMPLES = [
    Sample.of(Image.fromarray(flange(seed)), Tiling(patches=64).plan(*FRAME)) for seed in range(3)
]


@settings(max_examples=20)
@given(st.tuples(*[st.integers(0, 300)] * 2), st.tuples(*[st.integers(8, 200)] * 2), st.booleans())
def test_the_painted_view_does_not_depend_on_what_the_zone_held(corner, size, grey):
    (x, y), (width, height), painted = corner, size, np.zeros(FRAME, np.float32)
    painted[y : y + height, x : x + width] = 1
    blanking, pixels = Blanking(Zones(painted, FRAME), SAMPLES), flange(7)
    noise = np.random.default_rng(x).integers(0, 256, pixels.shape, np.uint8)
    marked = np.where(painted[..., None] > 0, noise, pixels)
    plain, other = (
        blanking.blank(p[..., 1] if grey else p, View.whole(*FRAME), FRAME)[0]
        for p in (pixels, marked)
    )
    assert (plain == other).all()
    away = np.ones(FRAME, bool)
    away[max(0, y - 1) : y + height + 1, max(0, x - 1) : x + width + 1] = False
    assert (plain[away][:, 1] == pixels[away][:, 1]).all()


def test_the_paint_takes_the_light_of_the_frame():
    painted = np.zeros(FRAME, np.float32)
    painted[255:295, 170:215] = 1
    brighter = flange(7) + np.uint8(30)
    blanked = Blanking(Zones(painted, FRAME), SAMPLES).blank(brighter, View.whole(*FRAME), FRAME)[0]
    assert abs(blanked[painted > 0].mean() - brighter[painted > 0].mean()) < 3


@given(st.floats(-180, 180), st.floats(-180, 180), st.sampled_from([1, 2]))
def test_a_picture_is_carried_from_one_view_to_another(first, second, zoom):
    here, there = (
        View(50, 40, 40, 20, first),
        View(70 * zoom, 45 * zoom, 40 * zoom, 20 * zoom, second),
    )
    x, y = ((here.x, here.y) + rotation(first) @ (15, 5)).astype(int)
    picture = np.zeros((80, 120), np.float32)
    picture[y, x] = 1
    carried = here.carry(picture, (120, 80), there, (120 * zoom, 80 * zoom), (120, 80))
    found = np.unravel_index(carried.argmax(), carried.shape)[::-1]
    assert np.abs(found - ((70, 45) + rotation(second) @ (15, 5) - 0.5)).max() < 1.6
