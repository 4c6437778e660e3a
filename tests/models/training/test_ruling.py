"""Zones, the least area and the scale. Most of these need the pretrained backbone."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from models.errors import GyroscanError
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules, zones_from
from models.scoring.specks import own_area
from models.training.ruling import with_rules
from tests.support import (
    decode,
    encode,
    fit_tiny,
    good,
    jpeg,
    stained,
    stamped,
    verdicts,
    write_images,
    zone_rules,
)

pytestmark = pytest.mark.usefixtures("remembering")

CORNER = np.s_[:85, :110]


def speckled(seed, scratched=False, at=(40, 340), radius=4, grey=230):
    return jpeg(cv2.circle(flange(seed, scratched), at, radius, (grey,) * 3, -1))


@pytest.fixture(scope="module")
def zoned(real_model):
    return Inspector(with_rules(real_model, zone_rules(CORNER), "cpu"), "cpu")


def test_an_ignored_zone_hides_only_what_is_in_it(real_model, zoned):
    marked = [stamped(seed) for seed in range(520, 524)]
    assert verdicts(real_model, marked[:1]) == ["reject"]
    assert [zoned.inspect(image).verdict for image in marked] == ["pass"] * 4
    result = zoned.inspect(stamped(530, scratched=True))
    assert result.verdict == "reject" and not result.mask.pixels()[:60, :80].any()
    assert zoned.spec.fusion == real_model.spec.fusion


@pytest.mark.parametrize("paint", ["white", "black", "noise"])
def test_nothing_in_a_zone_moves_the_score(zoned, paint):
    pixels, noise = flange(540), np.random.default_rng(0).integers(0, 256, (78, 100, 3))
    plain = zoned.inspect_pixels(pixels).score
    pixels[:78, :100] = {"white": 255, "black": 0, "noise": noise}[paint]
    result = zoned.inspect_pixels(pixels)
    assert result.verdict == "pass" and result.score == pytest.approx(plain, abs=0.5)


def test_a_mask_that_cannot_be_meant_is_refused(tiny_model):
    zone = np.zeros((384, 384), np.uint8)
    zone[CORNER] = 255
    for wrong, message in ((zone[:200], "shape"), (zone * 0 + 255, "whole frame")):
        with pytest.raises(GyroscanError, match=message):
            zones_from(Photo(encode(wrong)), (384, 384))
    with pytest.raises(GyroscanError, match="the whole part"):
        with_rules(tiny_model, zone_rules(np.s_[20:364, 20:364]))


def test_a_paper_model_takes_zones_too(paper_model):
    ruled = Inspector(with_rules(paper_model, zone_rules(np.s_[80:170, 220:310])), "cpu")
    plain, marked = (ruled.inspect(image).score for image in (good(0), stained(0)))
    assert marked == pytest.approx(plain, abs=0.1)


def labelled(seed):
    """Some parts have a sticker of a random colour, which the engineer does not care about."""
    pixels, rng = flange(seed), np.random.default_rng(seed)
    if seed % 5 == 0:
        pixels[250:290, 120:160] = rng.integers(0, 256, 3)
    return pixels


def test_the_calibration_leaves_the_zones_out_and_the_rate_holds(tiny_backbone, tmp_path):
    files = write_images(tmp_path, map(labelled, range(60)))
    model = fit_tiny(files, tiny_backbone, Rules(0.1), keep_outliers=True).model
    ruled = with_rules(model, zone_rules(np.s_[235:305, 105:175], false_reject_rate=0.1))
    assert ruled.spec.threshold < model.spec.threshold - 0.1
    assert verdicts(ruled, (encode(labelled(n)) for n in range(100, 200))).count("reject") <= 20

    undone = with_rules(ruled, Rules(0.1))
    assert undone.spec.seam is None
    assert undone.spec.calibration.scores == pytest.approx(model.spec.calibration.scores, abs=1e-3)


@pytest.mark.parametrize(
    "change",
    [{"mm_per_pixel": 0.1}, {"least_area": 30}, {"allow_repeats": True}, {"threshold": 5.0}],
    ids=lambda change: next(iter(change)),
)
def test_changing_one_rule_changes_nothing_else(tiny_model, change):
    model = with_rules(tiny_model, zone_rules(CORNER))
    ruled = with_rules(model, replace(model.spec.rules, **change))
    assert replace(ruled.spec, rules=model.spec.rules) == model.spec
    assert Inspector(ruled).inspect(good(0)).score == Inspector(model).inspect(good(0)).score


def test_a_least_area_forgives_a_speck_but_not_a_defect_beside_it(real_model):
    assert verdicts(real_model, [speckled(540)]) == ["reject"]
    inspector = Inspector(real_model.with_rules(Rules(least_area=80)), "cpu")
    forgiven, both = inspector.inspect(speckled(540)), inspector.inspect(speckled(541, True))
    assert forgiven.verdict == "pass" and forgiven.score <= forgiven.threshold
    assert both.verdict == "reject" and not both.mask.pixels()[340, 40]


@pytest.mark.parametrize(("radius", "grey"), [(4, 20), (7, 230), (12, 100)])
def test_the_least_area_is_the_defects_own(real_model, radius, grey):
    area = np.pi * radius**2
    result = Inspector(real_model, "cpu").inspect(speckled(542, False, (192, 280), radius, grey))
    assert own_area(result.mask.regions[0], result.output) == pytest.approx(area, rel=0.2)
    for factor, verdict in ((1.3, "pass"), (0.7, "reject")):
        ruled = real_model.with_rules(Rules(least_area=round(factor * area)))
        assert Inspector(ruled, "cpu").judge(result.output).verdict == verdict


def test_a_speck_does_not_excuse_a_wide_faint_stain_or_another_colour(real_model):
    stain = cv2.GaussianBlur(cv2.circle(np.zeros((384, 384)), (192, 280), 25, 30, -1), (0, 0), 4)
    cores = (flange(543) - stain[..., None]).astype(np.uint8), flange(543)[..., ::-1].copy()
    images = [jpeg(cv2.circle(pixels, (192, 280), 2, (20,) * 3, -1)) for pixels in cores]
    assert verdicts(real_model.with_rules(Rules(least_area=80)), images) == ["reject"] * 2


def test_millimetres_and_the_least_area_do_not_depend_on_the_resolution(real_model):
    def at(side, image):
        return encode(cv2.resize(decode(image), (side, side), interpolation=cv2.INTER_AREA))

    inspector = Inspector(real_model.with_rules(Rules(mm_per_pixel=0.1)), "cpu")
    results = [inspector.inspect(at(side, stained(0))) for side in (336, 384, 1536)]
    areas = [result.mask.regions[0].area * result.mm_per_pixel**2 for result in results]
    assert areas == pytest.approx([areas[1]] * 3, rel=0.1)
    assert inspector.inspect(encode(decode(stained(0))[:350])).mm_per_pixel == 0.1  # A crop.
    lenient = real_model.with_rules(Rules(least_area=results[1].mask.regions[0].area // 2))
    assert verdicts(lenient, [at(336, stained(0))]) == ["reject"]


def test_a_huge_least_area_does_not_forgive_much_of_the_frame(tiny_model):
    pixels = flange(0)
    pixels[60:320, 100:290] = (200, 30, 30)
    assert verdicts(tiny_model.with_rules(Rules(least_area=10**9)), [jpeg(pixels)]) == ["reject"]
