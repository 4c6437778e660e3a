"""How `fit` chooses the resolution."""

from dataclasses import replace

import cv2
import pytest

from models.errors import GyroscanError
from models.images.levels import Levels
from models.images.synthetic import flange
from models.scoring.frames import Frame
from models.training import framing
from models.training.job import Job
from models.training.presets import PRESETS, Budget
from models.training.survey import survey
from tests.support import write_images


@pytest.fixture
def patches(tmp_path, tiny_backbone):
    def choose(side, preset):
        images = (cv2.resize(flange(seed), (side, side)) for seed in range(4))
        found = survey(write_images(tmp_path / str(side), images, ".jpg"))
        job = Job(
            found, preset.tiling, Levels(), "cpu", 0, lambda items, *_: items, tiny_backbone, None
        )
        plan = framing.choose(job, preset, "all")[0].tiling.plan(side, side)
        return plan.rows * plan.columns

    return choose


@pytest.fixture
def slow_device(monkeypatch):
    """A clock on which a patch takes 0.1 ms."""
    now, read = [0.0], Frame.read

    def timed(frame, runner):
        now[0] += 1e-4 * frame.plan.rows * frame.plan.columns
        return read(frame, runner)

    monkeypatch.setattr(Frame, "read", timed)
    monkeypatch.setattr(framing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(framing, "TIMINGS", 1)


def test_small_frames_stay_cheap_and_large_ones_get_the_whole_budget(patches):
    assert [patches(side, PRESETS["balanced"]) for side in (128, 252, 1000)] == [169, 324, 441]


def test_a_time_limit_buys_as_many_patches_as_fit_in_it(patches, slow_device):
    def within(ms, side=1000):
        return patches(side, replace(PRESETS["balanced"], budget=Budget(ms)))

    assert [within(ms) for ms in (14, 46)] == [100, 400]
    assert within(1000, side=252) == 324  # The frame has no more detail than that.
    with pytest.raises(GyroscanError, match="at least 6 ms here"):
        within(4)
