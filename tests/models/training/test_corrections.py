"""Teaching and rules, on the pretrained backbone."""

import cv2
import numpy as np
import pytest

from models.errors import GyroscanError
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules, zones_from
from models.storage.model import Model
from models.training.teaching import Lesson, teach
from tests.support import decode, encode, good, stained


def jpeg(pixels):
    return encode(pixels, "JPEG", quality=92)


def stamped(seed, scratched=False, ink=230):
    """A harmless mark that the training images lacked."""
    pixels = flange(seed, scratched)
    return jpeg(
        cv2.putText(pixels, "B7", (20 + seed % 3, 45), cv2.FONT_HERSHEY_SIMPLEX, 1, (ink,) * 3, 2)
    )


def speckled(seed, scratched=False):
    return jpeg(cv2.circle(flange(seed, scratched), (40, 340), 4, (120, 120, 120), -1))


PIT = cv2.circle(np.zeros((384, 384), np.uint8), (192, 275), 3, 1, -1)


def pitted(seed):
    """So faint that the model usually misses it."""
    return jpeg(flange(seed) - 4 * PIT[..., None])


def ruled(model, **rules):
    return model.with_rules(Rules(**rules))


def verdicts(model, images):
    inspector = Inspector(model, "cpu")
    return [inspector.inspect(image).verdict for image in images]


def test_good_lessons_clear_their_like_and_defects_are_still_found(real_model, tmp_path):
    unseen = [stamped(seed) for seed in range(520, 526)]
    assert set(verdicts(real_model, unseen)) == {"reject"}
    taught, _ = teach(
        real_model, [Lesson(f"{n}.jpg", stamped(500 + n), bad=False) for n in range(5)]
    )
    taught.save(tmp_path)
    stored = Model.load(tmp_path, "it")
    Inspector(stored, "cpu").self_test()
    assert verdicts(stored, unseen).count("pass") >= 5
    assert set(verdicts(stored, [stamped(seed, scratched=True) for seed in range(530, 534)])) == {
        "reject"
    }
    assert stored.spec.threshold == real_model.spec.threshold


def test_one_missed_defect_teaches_its_like(real_model):
    pits = [pitted(seed) for seed in range(600, 624)]
    first, *missed = (
        pit
        for pit, verdict in zip(pits, verdicts(real_model, pits), strict=True)
        if verdict == "pass"
    )
    taught, (result,) = teach(real_model, [Lesson("pit.jpg", first, bad=True, mask=PIT > 0)])
    assert result.verdict == "reject" and result.mask.pixels()[PIT > 0].any()
    assert len(missed) >= 5 and verdicts(taught, missed).count("reject") >= len(missed) / 3
    assert verdicts(taught, map(good, range(20))).count("pass") >= 18
    assert taught.spec.calibration != real_model.spec.calibration


def test_a_lesson_that_would_let_a_known_defect_pass_is_refused(tiny_model):
    taught, _ = teach(tiny_model, [Lesson("stain.jpg", stained(0), bad=True)])
    with pytest.raises(GyroscanError, match="nothing was taught"):
        teach(taught, [Lesson("again.jpg", stained(0), bad=False)])
    with pytest.raises(GyroscanError, match=r"the known defect stain\.jpg would pass"):
        teach(ruled(taught, threshold=1e9), [Lesson("fine.jpg", good(0), bad=False)])
    with pytest.raises(GyroscanError, match=r"dark\.png: an uninspectable"):
        teach(taught, [Lesson("dark.png", encode(flange(0) // 20), bad=False)])


def test_an_ignored_zone_hides_only_what_is_in_it(real_model):
    zone = np.zeros((384, 384), np.uint8)
    zone[:85, :110] = 255
    inspector = Inspector(
        ruled(real_model, ignore=zones_from(Photo(encode(zone)), (384, 384))), "cpu"
    )
    marked = [stamped(seed, ink=60) for seed in range(521, 525)]
    assert verdicts(real_model, marked) == ["reject"] * 4
    assert [inspector.inspect(image).verdict for image in marked] == ["pass"] * 4
    # A little of a glaring mark spills past any zone, on a background as even as this one.
    unruled = Inspector(real_model, "cpu").inspect(stamped(520)).score
    assert inspector.inspect(stamped(520)).score < unruled / 8
    result = inspector.inspect(stamped(530, scratched=True))
    assert result.verdict == "reject" and not result.mask.pixels()[:60, :80].any()
    for wrong, message in ((zone[:200], "shape"), (zone * 0 + 255, "whole frame")):
        with pytest.raises(GyroscanError, match=message):
            zones_from(Photo(encode(wrong)), (384, 384))


def test_a_least_area_forgives_a_speck_but_not_a_defect_beside_it(real_model):
    speck = Inspector(real_model, "cpu").inspect(speckled(540))
    assert speck.verdict == "reject"
    inspector = Inspector(ruled(real_model, least_area=speck.mask.regions[0].area + 200), "cpu")
    forgiven, both = (
        inspector.inspect(speckled(540)),
        inspector.inspect(speckled(541, scratched=True)),
    )
    assert forgiven.verdict == "pass" and forgiven.score <= forgiven.threshold
    assert both.verdict == "reject" and not both.mask.pixels()[340, 40]


def test_millimetres_and_the_least_area_do_not_depend_on_the_resolution(real_model):
    def at(side, image):
        return encode(cv2.resize(decode(image), (side, side), interpolation=cv2.INTER_AREA))

    inspector = Inspector(ruled(real_model, mm_per_pixel=0.1), "cpu")
    results = [inspector.inspect(at(side, stained(0))) for side in (336, 384, 1536)]
    areas = [result.mask.regions[0].area * result.mm_per_pixel**2 for result in results]
    assert areas == pytest.approx([areas[1]] * 3, rel=0.1)
    assert inspector.inspect(encode(decode(stained(0))[:350])).mm_per_pixel == 0.1  # A crop.
    lenient = ruled(real_model, least_area=results[1].mask.regions[0].area // 2)
    assert verdicts(lenient, [at(336, stained(0))]) == ["reject"]


def test_a_huge_least_area_does_not_forgive_much_of_the_frame(tiny_model):
    pixels = flange(0)
    pixels[60:320, 100:290] = (200, 30, 30)
    assert verdicts(ruled(tiny_model, least_area=10**9), [jpeg(pixels)]) == ["reject"]
