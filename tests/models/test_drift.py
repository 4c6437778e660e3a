import numpy as np
import pytest

from models.disturbances import blurred, lit, moved
from models.drift import WINDOW, Drift, cause_of
from models.inspection import Inspector
from models.pictures import bmp
from models.synthetic import flange
from tests.support import stained, tissue


@pytest.fixture(scope="module")
def inspector(real_model):
    return Inspector(real_model, "cpu")


def causes(model, readings):
    drift, found = Drift(model.evidence), []
    for reading in readings:
        drift.add(reading)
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
    readings = [inspector.inspect(bmp(change(flange(seed)))).reading for seed in range(200, 210)]
    assert causes(real_model, readings * (WINDOW // 10))[-1] == cause


def test_good_parts_and_some_rejects_raise_nothing(real_model, inspector):
    images = [*(bmp(flange(seed)) for seed in range(200, 236)), *map(stained, range(4))]
    readings = [inspector.inspect(image).reading for image in images]
    stream = (readings[index] for index in np.random.default_rng(0).integers(0, 40, 300))
    assert set(causes(real_model, stream)) == {None}
