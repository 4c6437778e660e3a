import numpy as np
import pytest

from models.images.disturbances import blurred, lit, moved
from models.images.encoding import bmp
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.drift import WINDOW, Drift, cause_of
from tests.support import stained, tissue


@pytest.fixture(scope="module")
def inspector(real_model):
    return Inspector(real_model, "cpu")


def causes(model, outputs):
    drift, found = Drift(model.evidence), []
    for output in outputs:
        drift.add(output)
        found.append(cause_of(drift.strengths()))
    return found


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pixels: lit(pixels, 0.75), "light"),
        (lambda pixels: blurred(pixels, 0.008), "focus"),
        (lambda pixels: moved(pixels, 0.03, -0.02), "shift"),
        (lambda pixels: tissue(0, (384, 384), 2), "product"),
        (lambda pixels: (pixels * [1.2, 0.95, 0.6]).clip(0, 255).astype(np.uint8), "product"),
    ],
    ids=["light", "focus", "shift", "cloth", "brass"],
)
def test_each_cause_is_named(real_model, inspector, change, cause):
    outputs = [inspector.inspect(bmp(change(flange(seed)))).output for seed in range(200, 210)]
    assert causes(real_model, outputs * (WINDOW // 10))[-1] == cause


def test_good_parts_and_some_rejects_raise_nothing(real_model, inspector):
    images = [*(bmp(flange(seed)) for seed in range(200, 236)), *map(stained, range(4))]
    outputs = [inspector.inspect(image).output for image in images]
    stream = (outputs[index] for index in np.random.default_rng(0).integers(0, 40, 300))
    assert set(causes(real_model, stream)) == {None}
