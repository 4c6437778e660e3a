from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import TOLERANCE, Inspector
from models.runners.base import inputs
from tests.support import encode, good, stained

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
IMAGES = [*map(good, range(20)), *map(stained, range(20))]


def test_the_pass_never_reads_a_value_so_a_graph_can_capture_it(tiny_model):
    """Tensors without data fail on any branch or copy that would make the CPU wait for the GPU."""
    detector = tiny_model.detector().to("meta")
    detector.backbone.compute_in(torch.float16)
    tile = tiny_model.spec.tiling.plan(384, 384).blank_tile()
    maps, sums = detector(*(tensor.to("meta") for tensor in inputs([tile] * 2)))
    assert {t.dtype for t in (maps | detector.summarise(sums)).values()} == {torch.float32}


def test_half_precision_does_not_overflow_the_backbone(real_model):
    exact, half = real_model.detector().backbone, real_model.detector().backbone
    exact.compute_in(torch.float32)
    half.compute_in(torch.float16)
    pixels = torch.from_numpy(flange(0, scratched=True)[None, 100:212, 200:312].copy())
    assert torch.cosine_similarity(half(pixels)[0], exact(pixels)[0], -1).min() > 0.999


@pytest.fixture(scope="module")
def gpu(real_model):
    inspector = Inspector(real_model, "cuda")
    inspector.warm_up()
    return inspector


def scores(inspector, images):
    frames = [inspector.frame(Photo(image)) for image in images]
    for frame, output in zip(
        frames, inspector.runner.run([f.tile(0) for f in frames]), strict=True
    ):
        frame.add(0, output)
    return np.array([inspector.judge(frame.output(inspector.runner)).score for frame in frames])


def assert_agree(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE, rtol=TOLERANCE)


@on_gpu
def test_verdicts_match_the_cpu(real_model, gpu):
    cpu = Inspector(real_model, "cpu")
    gpu.check()
    assert_agree(scores(gpu, IMAGES), scores(cpu, IMAGES))
    assert [gpu.inspect(i).verdict for i in IMAGES] == [cpu.inspect(i).verdict for i in IMAGES]


@on_gpu
@pytest.mark.parametrize("size", [1, 2, 3, 7, 16, 33])
def test_graphs_match_eager_passes_in_every_bucket(real_model, gpu, size):
    scores(gpu, IMAGES[::-1])  # Leaves other pixels in the padding.
    assert_agree(scores(gpu, IMAGES[:size]), scores(Inspector(real_model, "cuda"), IMAGES[:size]))


@on_gpu
def test_lanes_and_other_shapes_do_not_mix_results(gpu):
    batches = [[*IMAGES[n : n + 5], encode(flange(n)[:330])] for n in range(32)]
    expected = [scores(gpu, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(
            list(pool.map(lambda b: scores(gpu, b), batches)), expected, atol=1e-3
        )
