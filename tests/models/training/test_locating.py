"""Finding the part, on drawn keys: a long part with two different ends."""

from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from models.errors import GyroscanError
from models.images import foreground
from models.images.disturbances import lit, shaded
from models.images.photo import Photo
from models.images.view import View, rotation
from models.inspector import Inspector
from models.scoring.output import NetworkOutput
from models.scoring.rules import Rules, zones_from
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.locating import NoSinglePart, learn
from models.training.ruling import anchor_from, with_rules
from models.training.teaching import teach
from tests.support import encode, fit_tiny, tissue, verdicts, write_images

WIDTH, HEIGHT = 480, 360
BOW, STAIN = (-55, 0), (30, 0)  # Places on the key.


def at(place, x=240, y=180, angle=0):
    """The pixel that shows a place on the key."""
    return tuple(((x, y) + rotation(angle) @ place).round().astype(int).tolist())


def key(seed, x=240, y=180, angle=0, stain=False, tip=90):
    rng, pixels = np.random.default_rng(seed), np.full((HEIGHT, WIDTH, 3), 200, np.uint8)
    blade = [(-40, -12), (tip, -12), (tip, 12), (tip - 15, 12), (tip - 20, 24), (tip - 30, 12)]
    corners = np.array([at(place, x, y, angle) for place in [*blade, (-40, 12)]])
    cv2.fillPoly(pixels, [corners], (90, 80, 60), cv2.LINE_AA)
    cv2.circle(pixels, at(BOW, x, y, angle), 32, (90, 80, 60), -1, cv2.LINE_AA)
    if stain:
        cv2.circle(pixels, at(STAIN, x, y, angle), 9, (230, 20, 20), -1)
    return (pixels * rng.normal(1, 0.02) + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype("u1")


def loose(seed):
    rng = np.random.default_rng(seed)
    return key(seed, rng.uniform(170, 310), rng.uniform(140, 220), rng.uniform(0, 360))


def held(seed):
    x, y, angle = np.random.default_rng(seed).normal((240, 180, 0), (3, 3, 1))
    return key(seed, x, y, angle)


def small(pixels):
    return foreground.small_copy(Image.fromarray(pixels), *pixels.shape[1::-1])


def fitted(draw, factory, backbone, **options):
    files = write_images(factory.mktemp("keys"), map(draw, range(24)), ".bmp")
    return fit_tiny(files, backbone, Rules(1e-4), **options).model


@pytest.fixture(scope="module")
def any_angle_model(tmp_path_factory, tiny_backbone):
    return fitted(loose, tmp_path_factory, tiny_backbone)


@pytest.fixture(scope="module")
def any_angle(any_angle_model):
    return Inspector(any_angle_model, "cpu")


@pytest.fixture(scope="module")
def fixed_model(tmp_path_factory, tiny_backbone):
    return fitted(held, tmp_path_factory, tiny_backbone)


@pytest.fixture(scope="module")
def fixed(fixed_model):
    return Inspector(fixed_model, "cpu")


@given(x=st.floats(180, 300), y=st.floats(145, 215), angle=st.floats(-180, 180))
def test_the_pose_follows_the_part(any_angle, x, y, angle):
    locator = any_angle.spec.tiling.locator
    usual = locator.find(small(key(0)), WIDTH, HEIGHT).pose
    found = locator.find(small(key(1, x, y, angle)), WIDTH, HEIGHT)
    centre = (x, y) + rotation(angle) @ (usual.x - 240, usual.y - 180)
    assert (found.pose.x, found.pose.y) == pytest.approx(centre, abs=3)
    assert abs((found.pose.angle - usual.angle - angle + 180) % 360 - 180) < 2.5
    outline = found.pose.outline.astype(np.float32)
    inside = [cv2.pointPolygonTest(outline, at(p, x, y, angle), False) for p in (BOW, (0, 40))]
    assert inside == [1, -1] and not found.surroundings.any()


@pytest.mark.parametrize("angle", [0, 50, 140, 250])
def test_a_defect_is_marked_in_the_sent_pixels_at_any_angle(any_angle, angle):
    assert any_angle.inspect(encode(key(50, 220, 170, angle))).verdict == "pass"
    result = any_angle.inspect(encode(key(50, 220, 170, angle, stain=True)))
    x, y = at(STAIN, 220, 170, angle)
    assert result.verdict == "reject" and result.mask.pixels()[y, x]
    assert result.mask.pixels().shape == (HEIGHT, WIDTH) and result.mask.regions[0].area < 1500


def test_the_view_is_far_smaller_than_the_frame(any_angle):
    view = any_angle.spec.tiling.view(WIDTH, HEIGHT)
    short, long = sorted((view.width, view.height))
    assert 64 < short < 100 and 177 < long < 215


def test_a_frame_at_another_resolution_gives_the_same_pose(fixed):
    pixels = key(3, 250, 175, 4)
    one, two = (
        fixed.inspect(encode(cv2.resize(pixels, None, fx=n, fy=n))).output.pose for n in (1, 3)
    )
    assert (two.x / 3, two.y / 3, two.angle) == pytest.approx((one.x, one.y, one.angle), abs=1)


@pytest.mark.parametrize("pose", [{"x": 264}, {"y": 162}, {"angle": 5}], ids=str)
def test_a_small_move_passes(fixed, pose):
    assert fixed.inspect(encode(key(9, **pose))).verdict == "pass"


def test_light_changes_neither_the_pose_nor_the_surroundings(fixed):
    plain, *changed = (
        fixed.inspect(encode(pixels)).output
        for pixels in (key(9), lit(key(9), 0.7), lit(key(9), 1.25), shaded(key(9), 0.3))
    )
    for output in changed:
        assert output.arrays["pose"] == pytest.approx(plain.arrays["pose"], abs=1)
        assert output.surroundings_peak == 0


@pytest.mark.parametrize(
    "pose", [{"x": 330}, {"y": 90}, {"angle": 30}, {"angle": 90}, {"angle": 180}], ids=str
)
def test_a_misplaced_part_is_not_aligned_into_a_pass(fixed, pose):
    result = fixed.inspect(encode(key(9, **pose)))
    x, y = at(BOW, **pose)
    assert result.verdict == "reject" and result.mask.pixels()[y, x]


def test_a_part_that_the_edge_of_the_frame_cuts_off_is_misplaced(any_angle):
    anywhere = replace(any_angle.spec.tiling.locator, places=((0, 0), (1, 1)))
    whole, cut = (anywhere.find(small(key(9, x=x)), WIDTH, HEIGHT) for x in (380, 410))
    assert not whole.surroundings.any() and cut.pose and cut.surroundings.any()


@pytest.mark.parametrize("tip", [20, 130], ids=["broken off", "too long"])
def test_a_part_of_the_wrong_length_is_rejected(any_angle, tip):
    assert any_angle.inspect(encode(key(9, angle=70, tip=tip))).verdict == "reject"


def test_a_frame_without_the_part_never_passes(fixed_model):
    lenient = Inspector(fixed_model.with_rules(Rules(threshold=1e9)), "cpu")
    fragment = cv2.circle(key(0, x=5000), (240, 180), 10, (90, 80, 60), -1)
    result = lenient.inspect(encode(fragment))
    assert result.verdict == "uninspectable" and "no part found" in result.reason
    assert result.output.pose is None
    assert lenient.inspect(encode(key(0, x=5000))).verdict == "uninspectable"


def with_chip(seed, **options):
    return encode(cv2.circle(key(seed, **options), (420, 50), 8, (90, 80, 60), -1))


def test_an_object_far_from_the_part_is_found_unless_a_zone_hides_it(fixed, fixed_model):
    result = fixed.inspect(with_chip(9))
    assert result.verdict == "reject" and result.mask.pixels()[50, 420]
    assert not result.mask.pixels()[:, :380].any()
    zone = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (420, 50), 30, 255, -1)
    rules = Rules(1e-4, ignore=zones_from(Photo(encode(zone)), (WIDTH, HEIGHT)))
    ruled = Inspector(fixed_model.with_rules(rules), "cpu")
    assert ruled.inspect(with_chip(9)).verdict == "pass"
    assert ruled.inspect(with_chip(9, stain=True)).verdict == "reject"


def test_a_zone_on_the_part_follows_it_and_one_beside_it_never_hides_it(any_angle_model):
    mask = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), at(STAIN, 200, 160, 40), 18, 255, -1)
    rules = Rules(1e-4, ignore=zones_from(Photo(encode(mask)), (WIDTH, HEIGHT)))
    photograph = anchor_from(Photo(encode(key(0, 200, 160, 40))), any_angle_model.spec)
    following = with_rules(any_angle_model, replace(rules, painted_on=photograph))
    poses = [(200, 160, 40), (280, 200, 170), (240, 150, -100)]
    images = [encode(key(9, *pose, stain=True)) for pose in poses]
    assert verdicts(following, images) == ["pass"] * 3
    assert verdicts(with_rules(any_angle_model, rules), images) == ["reject"] * 3
    elsewhere = cv2.circle(key(9, *poses[1]), at(BOW, *poses[1]), 9, (230, 20, 20), -1)
    assert verdicts(following, [encode(elsewhere)]) == ["reject"]


def test_a_zone_around_the_part_hides_even_a_larger_object(fixed_model):
    mask = np.full((HEIGHT, WIDTH), 255, np.uint8)
    mask[120:240, 130:355] = 0
    ruled = with_rules(
        fixed_model, Rules(1e-4, ignore=zones_from(Photo(encode(mask)), mask.shape[::-1]))
    )
    frames = [key(9, x=245), key(9, x=245, stain=True), key(0, x=5000)]
    for pixels in frames:
        pixels[:100] = 0
    assert verdicts(ruled, map(encode, frames)) == ["pass", "reject", "uninspectable"]


def test_harmless_clutter_can_be_taught_but_a_misplaced_part_cannot(fixed_model):
    taught = Inspector(teach(fixed_model, [Lesson("chip", with_chip(8), bad=False)])[0], "cpu")
    assert taught.inspect(with_chip(9)).verdict == "pass"
    assert taught.inspect(encode(key(9, x=330))).verdict == "reject"
    with pytest.raises(GyroscanError, match="nothing was taught"):
        teach(fixed_model, [Lesson("aside", encode(key(9, x=330)), bad=False)])


def test_the_locator_and_the_pose_survive_storing(fixed, fixed_model, tmp_path):
    fixed_model.save(tmp_path)
    stored = Inspector(Model.load(tmp_path, "it"), "cpu")
    stored.self_test()
    result = fixed.inspect(with_chip(9, stain=True))
    cached = stored.judge(NetworkOutput.from_bytes(result.output.to_bytes()))
    assert stored.inspect(with_chip(9, stain=True)).score == cached.score == result.score
    assert cached.mask.regions == result.mask.regions
    assert (cached.output.pose.outline == result.output.pose.outline).all()


def band(seed, width):
    pixels = key(seed, x=5000)
    pixels[140 + seed : 140 + width + seed] = 70
    return pixels


def disc(seed):
    return cv2.circle(key(seed, x=5000)[:, :HEIGHT].copy(), (180, 180), 170, (70, 70, 70), -1)


@pytest.mark.parametrize(
    ("draw", "reason"),
    [
        (lambda seed: tissue(seed, (HEIGHT, WIDTH), 4), "no plain background"),
        (partial(band, width=80), "no plain background"),
        (partial(band, width=45), "past the frame's edge"),
        (lambda seed: np.minimum(key(seed, y=100), key(seed, y=260)), "several parts"),
        (disc, "fills the frame"),
    ],
    ids=["texture", "wide strip", "thin strip", "two parts", "a large part"],
)
def test_frames_without_one_small_part_are_recognised(draw, reason):
    with pytest.raises(NoSinglePart, match=reason):
        learn([small(draw(seed)) for seed in range(10)])


def test_a_pale_piece_of_the_part_is_inside_the_view():
    def tagged(seed):
        pixels = key(seed)
        pixels[205:290, 170:260] -= 14
        return small(pixels)

    view = learn([tagged(seed) for seed in range(10)]).find(tagged(11), WIDTH, HEIGHT).view
    assert view.y + view.height / 2 > 290


def test_a_region_by_hand_is_all_that_is_inspected(tmp_path_factory, tiny_backbone):
    model = fitted(held, tmp_path_factory, tiny_backbone, region=(220, 140, 130, 80))
    inspector = Inspector(model, "cpu")
    result = inspector.inspect(with_chip(9))
    assert result.verdict == "pass" and result.output.pose is None
    assert vars(result.output.view) == pytest.approx(vars(View(285, 180, 130, 80)))
    x, y = at(STAIN)
    assert inspector.inspect(encode(key(9, stain=True))).mask.pixels()[y, x]
    with pytest.raises(GyroscanError, match="inside the frame of 480 x 360"):
        fitted(held, tmp_path_factory, tiny_backbone, region=(400, 0, 100, 100))
