"""What every head must do. A new file in models/heads is tested here without any change."""

import re
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import models.heads
from models.errors import BadModel
from models.heads.base import HEADS, PatchHead
from models.images.synthetic import flange
from models.inspector import Inspector
from models.runners.base import inputs
from models.scoring.rules import Rules
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.fit import fit
from models.training.teaching import teach
from tests.support import ROOT, TINY, encode, fit_tiny, good, stained, zone_rules


@pytest.fixture(scope="module")
def model(good_files, tiny_backbone):
    """Has every head."""
    preset = replace(
        TINY,
        tiling=replace(TINY.tiling, patch_size=28),
        heads=replace(TINY.heads, detail_centres=200),
    )
    fitted = fit(good_files, preset, Rules(0.0005), backbone_weights=tiny_backbone, device="cpu")
    return teach(fitted.model, [Lesson("stain", stained(9), bad=True)], "cpu")[0]


@pytest.fixture(scope="module")
def inspector(model):
    return Inspector(model, "cpu")


@pytest.fixture(params=list(HEADS))
def head(request):
    return HEADS[request.param]


def map_of(head, inspector, image):
    return inspector.inspect(image).output.arrays[head.name]


def test_its_score_is_higher_for_a_defect_than_for_any_good_part(head, inspector):
    def score(image):
        return head.image_score(map_of(head, inspector, image))

    assert score(stained(0)) > max(score(good(seed)) for seed in range(8))


def test_a_map_that_adds_heat_peaks_on_the_defect(head, inspector):
    values = map_of(head, inspector, stained(0))
    assert values.ndim == 2 and values.dtype == np.float32
    if head.heat(inspector.spec.network.heads):
        y, x = (np.array(np.unravel_index(values.argmax(), values.shape)) + 0.5) * 384 / len(values)
        assert abs(y - 125) < 50 and abs(x - 265) < 50
    if issubclass(head, PatchHead):
        assert len(values) in (8, 16)


def test_it_can_reject_a_part_by_itself(head, model):
    fusion = model.spec.fusion
    usual = {name: mean for name, (mean, _) in fusion.scales.items()}
    raised = usual | {head.name: usual[head.name] + 1000 * fusion.scales[head.name][1]}
    assert fusion.fuse(usual) < model.spec.threshold < fusion.fuse(raised)
    assert sum(fusion.recipe.heat.values()) == pytest.approx(1)


def test_it_keeps_its_vote_under_a_zone_and_sees_nothing_in_it(head, model):
    ruled = Inspector(model.with_rules(zone_rules(np.s_[80:170, 220:310])), "cpu")
    assert head.name in ruled.spec.fusion.recipe.voters
    plain, marked = (ruled.inspect(image).maps for image in (good(0), stained(0)))
    scores = [ruled.spec.network.raw_scores(maps)[head.name] for maps in (plain, marked)]
    assert abs(scores[0] - scores[1]) < ruled.spec.fusion.scales[head.name][1]


def test_hiding_a_speck_raises_nothing_and_changes_nothing_far_from_it(head, model, inspector):
    values, zones = map_of(head, inspector, stained(0)), np.zeros((384, 384), np.float32)
    zones[48:192, 192:336] = 1
    hidden = head.hide(values, zones, model.spec.fusion.floors[head.name])
    assert (hidden <= values).all()
    assert (hidden[len(values) // 2 :] == values[len(values) // 2 :]).all()
    assert not head.local or head.image_score(hidden) < head.image_score(values)


@pytest.fixture(scope="module")
def odd_but_good(model):
    """An image, and a model that was taught that it is good."""
    pixels = flange(77)
    pixels[300:330, 40:70] = (30, 30, 200)
    lesson = Lesson("mark", encode(pixels), bad=False)
    lenient = model.with_rules(Rules(threshold=Inspector(model).inspect(stained(9)).score / 2))
    return lesson.image, teach(lenient, [lesson], "cpu")[0]


def test_a_good_lesson_raises_no_map_and_is_stored(head, inspector, odd_but_good, tmp_path):
    image, taught = odd_but_good
    taught.save(tmp_path)
    stored = Inspector(Model.load(tmp_path, "it"), "cpu")
    assert (map_of(head, stored, image) == map_of(head, Inspector(taught, "cpu"), image)).all()
    for frame in (image, good(0), stained(0)):
        before = map_of(head, inspector, frame)
        assert (map_of(head, stored, frame) <= before + 1e-3 * before.max()).all()


def test_the_self_test_notices_when_only_this_head_is_wrong(head, model):
    fusion = model.spec.fusion
    mean, deviation = fusion.scales[head.name]
    for deviations in (-3.5, 3.5):
        scales = fusion.scales | {head.name: (mean + deviations * deviation, deviation)}
        spec = replace(model.spec, fusion=replace(fusion, scales=scales))
        with pytest.raises(BadModel, match=f"its own sample image .*{head.name}"):
            Inspector(replace(model, spec=spec), "cpu").self_test()


def test_no_head_reads_a_value_so_a_cuda_graph_can_record_them_all(model):
    """Tensors without data fail on any branch or copy that would make the CPU wait for the GPU."""
    detector = model.detector().to("meta")
    detector.backbone.compute_in(torch.float16)
    tile = model.spec.tiling.plan(384, 384).blank_tile()
    maps, sums = detector(*(tensor.to("meta") for tensor in inputs([tile] * 2)))
    outputs = maps | detector.summarise(sums)
    assert set(HEADS) <= outputs.keys()
    # These two only name a defect's kind. No score depends on them.
    assert (outputs.pop("odd_patches").dtype, outputs.pop("odd_places").dtype) == (
        torch.half,
        torch.long,
    )
    assert {tensor.dtype for tensor in outputs.values()} == {torch.float32}


def test_the_one_file_in_contributing_adds_a_head(good_files, tiny_backbone, tiny_model, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (tmp_path / "distance.py").write_text(code)
    (old := tmp_path / "old").mkdir(), (new := tmp_path / "new").mkdir()
    tiny_model.save(old)
    models.heads.__path__.append(str(tmp_path))
    try:
        fit_tiny(good_files[:12], tiny_backbone).model.save(new)
        inspector = Inspector(Model.load(new, "new"), "cpu")
        inspector.self_test()
        assert {"distance": 1} in [vote.weights for vote in inspector.spec.fusion.recipe.votes]
        assert inspector.inspect(stained(0)).output.arrays["distance"].shape == (8, 8)
        assert "distance" not in Inspector(Model.load(old, "old"), "cpu").self_test_scores()
    finally:
        models.heads.__path__.pop()
        sys.modules.pop("models.heads.distance", None)
    with pytest.raises(BadModel, match="new needs the head 'distance'"):
        Model.load(new, "new")
