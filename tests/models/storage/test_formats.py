import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from models.errors import BadModel
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage import checkpoint
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.ruling import with_rules
from models.training.teaching import teach
from tests.support import ROOT, encode, verdicts, zone_rules

FORMATS = [ROOT / "tests" / "data" / f"format-{n}" for n in range(1, checkpoint.FORMAT + 1)]
FORMAT_1, FORMAT_2, FORMAT_3, *_ = FORMATS


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_model_of_a_released_format_opens_and_scores_the_same(folder):
    """The files in tests/data/format-* must never be made again."""
    expected = json.loads((folder / "expected.json").read_text())
    inspector = Inspector(Model.load(folder, folder.name), "cpu", exact=True)
    inspector.self_test()
    assert {wanted["verdict"] for wanted in expected.values()} == {"pass", "reject"}
    for name, wanted in expected.items():
        result = inspector.inspect((folder / name).read_bytes())
        assert (result.verdict, list(result.kinds)) == (wanted["verdict"], wanted.get("kinds", []))
        for field in ("score", "threshold", "p_value"):
            assert getattr(result, field) == pytest.approx(wanted[field], rel=1e-3, abs=1e-3)
        assert inspector.spec.network.raw_scores(result.output.arrays) == pytest.approx(
            wanted["heads"], rel=1e-3
        )
        embedding = result.output.embedding().tolist()
        assert embedding == pytest.approx(wanted["embedding"], abs=1e-3)


def test_a_model_of_format_3_finds_the_same_pose_and_regions():
    wanted = json.loads((FORMAT_3 / "expected.json").read_text())["stained.png"]
    inspector = Inspector(Model.load(FORMAT_3, "format 3"), "cpu", exact=True)
    result = inspector.inspect((FORMAT_3 / "stained.png").read_bytes())
    assert result.output.arrays["pose"] == pytest.approx(wanted["pose"], abs=0.01)
    assert result.mask.regions[0].box == pytest.approx(wanted["box"], abs=1)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_rule_that_does_not_touch_the_score_leaves_the_votes_of_an_old_model(folder):
    model = Model.load(folder, folder.name)
    ruled = model.with_rules(replace(model.spec.rules, mm_per_pixel=2))
    assert replace(ruled.spec, rules=model.spec.rules) == model.spec


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_released_model_takes_zones_and_lessons_and_is_stored_again(folder, tmp_path):
    model, files = (
        Model.load(folder, folder.name),
        json.loads((folder / "expected.json").read_text()),
    )
    good, bad = (
        next((folder / name).read_bytes() for name in files if files[name]["verdict"] == verdict)
        for verdict in ("pass", "reject")
    )
    size = model.spec.frame_size
    zones = zone_rules(np.s_[-size[1] // 5 :, : size[0] // 5], size).ignore
    model = with_rules(model, replace(model.spec.rules, ignore=zones, painted_on=None))
    teach(model, [Lesson("good", good, False), Lesson("bad", bad, True)])[0].save(tmp_path)
    stored = Model.load(tmp_path, "again")
    Inspector(stored, "cpu").self_test()
    assert verdicts(stored, [good, bad]) == ["pass", "reject"]


def test_a_least_area_of_format_3_keeps_its_meaning_until_it_is_set_again():
    model = Model.load(FORMAT_3, "format 3")
    assert not model.spec.own_areas and model.with_rules(Rules(least_area=9)).spec.own_areas


def test_a_model_of_format_2_keeps_its_rules_and_its_lesson():
    model = Model.load(FORMAT_2, "format 2")
    assert model.spec.rules.allow_repeats and model.spec.rules.mm_per_pixel == 0.5
    (lesson,) = model.lessons
    assert lesson.bad and lesson.mask.sum() == 21 * 21


def test_a_model_of_format_1_gains_the_newer_limits_and_can_be_stored_again(tmp_path):
    model = Model.load(FORMAT_1, "format 1")
    picture = Image.open(FORMAT_1 / "good.png")
    quarter = encode(picture.reduce(4))
    assert "too small" in Inspector(model, "cpu").inspect(quarter).reason
    model.save(tmp_path)
    assert Model.load(tmp_path, "again").spec == model.spec


def kept(new, old):
    """`new` without the keys that `old` lacks."""
    return {key: kept(new[key], old[key]) for key in old} if isinstance(old, dict) else new


def test_storing_a_model_again_keeps_every_stored_key(tmp_path):
    model = Model.load(FORMAT_2, "format 2")
    model.save(tmp_path)
    old, new = (checkpoint.manifest(folder, "it")["spec"] for folder in (FORMAT_2, tmp_path))
    assert set(new["network"].pop("head_names")) == set(old["fusion"]["scales"])
    assert new["network"]["trunk"].pop("kind") == "dinov2"
    assert kept(new, old) == old
    old, new = (load_file(folder / checkpoint.WEIGHTS) for folder in (FORMAT_2, tmp_path))
    assert new.keys() == old.keys()
    assert Model.load(tmp_path, "again").fingerprint == model.fingerprint


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_the_self_test_refuses_a_released_model_with_wrong_weights(folder):
    model = Model.load(folder, folder.name)
    weights = model.weights | {"projection.weight": model.weights["projection.weight"].flip(0)}
    with pytest.raises(BadModel, match="its own sample image"):
        Inspector(replace(model, weights=weights), "cpu").self_test()
