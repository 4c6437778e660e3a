"""What every runner must do. A runner whose device is absent is skipped."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from models.errors import GyroscanError
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import DEVICE_TOLERANCE, Inspector
from models.runners.base import RUNNERS, device_for
from models.runners.cpu import CpuRunner
from models.scoring.frames import run_batch
from models.training.rounding import RoundingRunner
from tests.support import encode, fit_tiny, good, stained, tiled_tiny

IMAGES = [*map(good, range(20)), *map(stained, range(20))]
# On one device, batches of different sizes may add numbers in another order.
SAME_DEVICE = {"cpu": 1e-3, "cuda": 2e-2}


@pytest.fixture(scope="module", params=list(RUNNERS))
def device(request):
    if not RUNNERS[request.param].device_count():
        pytest.skip(f"needs a device of the kind {request.param}")
    return request.param


@pytest.fixture(scope="module")
def warm(real_model, device):
    inspector = Inspector(real_model, device)
    inspector.warm_up()
    return inspector


def scores(inspector, images):
    """Of the images, run together in batches that are as large as possible."""
    frames, runner = [inspector.frame(Photo(image)) for image in images], inspector.runner
    tiles = [tile for frame in frames for tile in frame.take(len(frame))]
    for start in range(0, len(tiles), runner.max_batch):
        run_batch(tiles[start : start + runner.max_batch], runner)
    return np.array([inspector.judge(frame.output(runner)).score for frame in frames])


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def test_scores_and_verdicts_are_those_of_float32_on_the_cpu(real_model, warm):
    exact = scores(Inspector(real_model, "cpu", exact=True), IMAGES)
    warm.self_test()
    assert_close(found := scores(warm, IMAGES), exact, DEVICE_TOLERANCE)
    assert ((found > warm.threshold) == (exact > warm.threshold)).all()


def test_very_uniform_parts_are_not_scored_in_bfloat16(real_model, monkeypatch):
    exact = Inspector(real_model, "cpu", exact=True)
    rounding = Inspector(real_model, "cpu", exact=True)
    rounding.runner = RoundingRunner(real_model)
    wanted, rounded = scores(exact, IMAGES[:8]), scores(rounding, IMAGES[:8])
    assert DEVICE_TOLERANCE / 3 < np.abs(rounded - wanted).max() < 4 * DEVICE_TOLERANCE

    monkeypatch.setattr(CpuRunner, "fast_type", lambda *_: torch.bfloat16)
    ordinary = replace(real_model, spec=replace(real_model.spec, needs_float32=False))
    types = [Inspector(m, "cpu").runner.detector.backbone.dtype for m in (real_model, ordinary)]
    assert types == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 33])
def test_a_warm_batch_gives_the_scores_of_lone_cold_frames(real_model, warm, device, size):
    if size > 2 * warm.runner.max_batch:
        pytest.skip("a smaller size fills this runner's batches already")
    cold = Inspector(real_model, device)
    scores(warm, IMAGES[::-1][: warm.runner.max_batch])  # Leaves other pixels in any padding.
    alone = [cold.inspect(image).score for image in IMAGES[:size]]
    assert_close(scores(warm, IMAGES[:size]), alone, SAME_DEVICE[device])


def test_lanes_and_other_shapes_do_not_mix_results(warm):
    batches = [
        [*IMAGES[n : n + 3], encode(flange(n)[:330])] for n in range(0, 16 * warm.runner.lanes, 4)
    ]
    expected = [scores(warm, batch) for batch in batches]
    with ThreadPoolExecutor(2 * warm.runner.lanes) as pool:
        found = list(pool.map(lambda batch: scores(warm, batch), batches * 2))
    np.testing.assert_allclose(found, expected * 2, atol=1e-3)


def test_other_models_load_and_go_while_one_is_serving(tiny_model, warm, device):
    """More loads than torch has streams."""
    expected, loading = scores(warm, IMAGES[:2]), True

    def serve():
        found = [scores(warm, IMAGES[:2])]
        while loading:
            found.append(scores(warm, IMAGES[:2]))
        return found

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            for _ in range(18):
                other = Inspector(tiny_model, device)
                other.warm_up()
                other.self_test()
        finally:
            loading = False
    np.testing.assert_allclose(np.array(serving.result()) - expected, 0, atol=1e-3)


def test_a_model_that_is_fitted_here_finds_a_stain_in_a_frame_of_many_tiles(
    good_files, tiny_backbone, device
):
    model = fit_tiny(good_files[:16], tiny_backbone, tiling=tiled_tiny(), device=device).model
    inspector = Inspector(model, device)
    inspector.warm_up()
    assert len(inspector.frame(Photo(stained(0)))) > 1
    result, on_cpu = inspector.inspect(stained(0)), Inspector(model, "cpu").inspect(stained(0))
    assert result.verdict == "reject" and result.mask.pixels()[125, 265]
    assert_close(result.score, on_cpu.score, DEVICE_TOLERANCE)


def test_a_device_that_is_not_there_is_named(device):
    assert device_for(device).type == device
    with pytest.raises(GyroscanError, match=f"no device {device}:99"):
        device_for(f"{device}:99")
