"""Good and bad lessons. Most of these need the pretrained backbone."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from models.errors import GyroscanError
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.teaching import teach
from tests.support import encode, fit_tiny, good, jpeg, stained, stamped, verdicts, zone_rules

pytestmark = pytest.mark.usefixtures("remembering")

PIT = cv2.circle(np.zeros((384, 384), np.uint8), (192, 275), 3, 1, -1)


def pitted(seed):
    """So faint that the model usually misses it."""
    return jpeg(flange(seed) - 4 * PIT[..., None])


def good_lessons(images):
    return [Lesson(f"{n}.jpg", image, bad=False) for n, image in enumerate(images)]


def test_good_lessons_clear_their_like_and_defects_are_still_found(real_model, tmp_path):
    unseen = [stamped(seed) for seed in range(520, 526)]
    assert set(verdicts(real_model, unseen)) == {"reject"}
    teach(real_model, good_lessons(map(stamped, range(500, 505))))[0].save(tmp_path)
    stored = Model.load(tmp_path, "it")
    Inspector(stored, "cpu").self_test()
    assert verdicts(stored, unseen).count("pass") >= 5
    scratched = [stamped(seed, scratched=True) for seed in range(530, 534)]
    assert set(verdicts(stored, scratched)) == {"reject"}


def test_a_batch_of_good_parts_calibrates_again_and_the_rate_holds(good_files, tiny_backbone):
    model = fit_tiny(good_files[:12], tiny_backbone, Rules(0.1)).model
    taught, _ = teach(model, good_lessons(map(good, range(100, 160))))
    before, after = (m.evidence["score_novelty"][:12] for m in (model, taught))
    assert after.mean() < 0.95 * before.mean()
    assert len(taught.spec.calibration.scores) > 60
    assert 3 <= verdicts(taught, map(good, range(200, 300))).count("reject") <= 20


def test_picked_false_rejects_do_not_raise_the_threshold(tiny_model):
    taught, _ = teach(tiny_model, good_lessons([stained(0), *map(good, range(1, 21))]))
    stain, *others = (record.counts for record in taught.records[40:])
    assert not stain and sum(others) >= 18
    assert taught.spec.threshold < tiny_model.spec.threshold + 1


def test_copies_of_an_image_neither_count_twice_nor_judge_it(tiny_model, good_files):
    again = good_lessons([*(file.read_bytes() for file in good_files), *[good(0)] * 5])
    taught, _ = teach(tiny_model, again)
    scores, inspector = taught.spec.calibration.scores, Inspector(taught, "cpu")
    unseen = [inspector.inspect(good(seed)).score for seed in range(1, 41)]
    assert len(scores) == 41 and np.mean(scores) > np.mean(unseen) - 0.3


def test_one_missed_defect_teaches_its_like(real_model):
    pits = [pitted(seed) for seed in range(600, 616)]
    found = zip(pits, verdicts(real_model, pits), strict=True)
    first, *missed = (pit for pit, verdict in found if verdict == "pass")
    taught, (learnt,) = teach(real_model, [Lesson("pit.jpg", first, bad=True, mask=PIT > 0)])
    assert learnt.result.verdict == "reject" and learnt.result.mask.pixels()[PIT > 0].any()
    assert learnt.area[275, 192] and learnt.area.mean() < 0.01
    assert len(missed) >= 5 and verdicts(taught, missed).count("reject") >= len(missed) / 3
    assert verdicts(taught, map(good, range(20))).count("pass") >= 18
    assert taught.spec.calibration != real_model.spec.calibration


def test_a_defect_that_still_passes_is_learnt_by_heart(tiny_model, monkeypatch):
    monkeypatch.setattr("models.training.teaching._require_right", lambda *_: None)
    lesson, matches = Lesson("faint", good(0), True, flange(0)[..., 0] > 100), []
    for threshold in (1, 1000):
        _, (learnt,) = teach(tiny_model.with_rules(Rules(threshold=threshold)), [lesson])
        matches.append((learnt.result.maps["taught"] > 0.999).sum())
    assert matches[0] == 0 and matches[1] >= 3


def test_bad_lessons_keep_the_false_rejects_of_a_fixed_threshold(tiny_model):
    fixed = tiny_model.with_rules(Rules(threshold=tiny_model.spec.calibration.threshold(0.05)))
    taught, _ = teach(fixed, [Lesson(f"{n}", stained(n), bad=True) for n in range(10)])
    assert taught.spec.network.heads.taught_offset < -1
    assert taught.spec.threshold == fixed.spec.threshold
    assert 0.02 < taught.spec.calibration.p_value(taught.spec.threshold) < 0.1


def test_without_a_mask_the_defect_is_sought_on_the_part_and_outside_zones(tiny_model):
    pixels = flange(3)
    pixels[30:62, 30:62] = (250, 30, 250)  # On the belt, and far more glaring than the stains.
    pixels[100:140, 240:280], pixels[250:290, 110:150] = (200, 60, 60), (190, 90, 90)
    lesson = [Lesson("stains", jpeg(pixels), bad=True)]
    taught, (learnt,) = teach(tiny_model, lesson)
    assert learnt.area[100:140, 240:280].any() and not learnt.area[30:62, 30:62].any()
    assert (taught.lessons[0].mask == learnt.area).all()

    zoned = tiny_model.with_rules(zone_rules(np.s_[70:170, 210:310], false_reject_rate=0.0005))
    assert teach(zoned, lesson)[1][0].area[250:290, 110:150].any()
    inside = np.zeros((384, 384), bool)
    inside[115:125, 255:265] = True
    with pytest.raises(GyroscanError, match="not inspected"):
        teach(zoned, [replace(lesson[0], mask=inside)])


def test_a_training_image_that_is_taught_as_bad_stops_setting_the_threshold(
    good_files, tiny_backbone, tmp_path
):
    (tmp_path / "stain.jpg").write_bytes(stained(0))
    files = [*good_files[:20], tmp_path / "stain.jpg"]
    model = fit_tiny(files, tiny_backbone, keep_outliers=True).model
    taught, _ = teach(model, [Lesson("stain.jpg", stained(0), bad=True)])
    assert len(taught.spec.calibration.scores) == 20
    assert verdicts(model, [stained(1)]) + verdicts(taught, [stained(1)]) == ["pass", "reject"]


def test_a_lesson_that_would_let_a_known_defect_pass_is_refused(tiny_model):
    taught, _ = teach(tiny_model, [Lesson("stain.jpg", stained(0), bad=True)])
    with pytest.raises(GyroscanError, match="nothing was taught"):
        teach(taught, [Lesson("again.jpg", stained(0), bad=False)])
    with pytest.raises(GyroscanError, match=r"the known defect stain\.jpg would pass"):
        teach(taught.with_rules(Rules(threshold=1e9)), [Lesson("fine.jpg", good(0), bad=False)])
    with pytest.raises(GyroscanError, match=r"dark\.png: an uninspectable"):
        teach(taught, [Lesson("dark.png", encode(flange(0) // 20), bad=False)])
