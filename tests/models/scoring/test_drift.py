import numpy as np
import pytest

from models.images.disturbances import blurred, lit, moved
from models.images.encoding import bmp
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.drift import WINDOW, cause_of
from tests.support import fit_tiny, good, stained, tissue

pytestmark = pytest.mark.usefixtures("remembering")


@pytest.fixture(scope="module")
def inspector(real_model):
    return Inspector(real_model, "cpu")


def causes(model, outputs):
    drift, inspector, found = model.drift(), Inspector(model, "cpu"), []
    for output in outputs:
        drift.add(output, inspector.score_of(output))
        found.append(cause_of(drift.strengths()))
    return found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pixels: lit(pixels, 0.75), "light"),
        (lambda pixels: blurred(pixels, 0.008), "focus"),
        (lambda pixels: moved(pixels, 0.03, -0.02), "shift"),
        (lambda pixels: moved(pixels, 0, 0, 4), "turn"),
        (lambda pixels: tissue(0, (384, 384), 2), "product"),
        (lambda pixels: (pixels * [1.2, 0.95, 0.6]).clip(0, 255).astype(np.uint8), "product"),
    ],
    ids=["light", "focus", "shift", "turn", "cloth", "brass"],
)
def test_each_cause_is_named(real_model, inspector, change, cause):
    outputs = [inspector.inspect(bmp(change(flange(seed)))).output for seed in range(200, 210)]
    assert causes(real_model, outputs * (WINDOW // 10))[-1] == cause


def test_scores_that_creep_up_are_named_before_many_parts_are_rejected(real_model, inspector):
    outputs, drift = (
        [inspector.inspect(good(seed)).output for seed in range(10)],
        real_model.drift(),
    )
    for output in outputs * (WINDOW // 10):
        drift.add(output, inspector.score_of(output) + 2)
    assert cause_of(drift.strengths()) == "scores"


def test_a_turn_is_named_for_a_part_that_is_not_located(good_files, tiny_backbone):
    model = fit_tiny(good_files[:20], tiny_backbone, region="all").model
    inspector = Inspector(model, "cpu")
    for degrees, cause in ((0, None), (5, "turn")):
        frames = (moved(flange(seed), 0, 0, degrees) for seed in range(200, 220))
        assert causes(model, [inspector.inspect_pixels(f).output for f in frames] * 5)[-1] == cause


def test_good_parts_and_some_rejects_raise_nothing(real_model, inspector):
    images = [*(bmp(flange(seed)) for seed in range(200, 236)), *map(stained, range(4))]
    outputs = [inspector.inspect(image).output for image in images]
    stream = (outputs[index] for index in np.random.default_rng(0).integers(0, 40, 300))
    assert set(causes(real_model, stream)) == {None}
