"""What every backbone must do, with its pretrained weights."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from models.backbones.base import BACKBONES, shared
from models.errors import BadModel
from models.images.synthetic import flange
from models.inspector import Inspector

CPU, LAYERS = torch.device("cpu"), (0, 2)


@pytest.fixture(params=list(BACKBONES))
def kind(request):
    return BACKBONES[request.param]


def pixels(kind):
    """Two different tiles of 6 x 8 patches."""
    height, width = 6 * kind.patch_size, 8 * kind.patch_size
    tiles = [flange(seed, scratched=True)[100 : 100 + height, 200 : 200 + width] for seed in (0, 1)]
    return torch.stack([torch.from_numpy(tile.copy()) for tile in tiles])


def loaded(kind, dtype=torch.float32):
    backbone = kind.pretrained(LAYERS)
    backbone.compute_in(dtype)
    return backbone


def test_it_gives_float32_features_for_each_patch_and_one_vector_for_the_tile(kind):
    backbone = loaded(kind, torch.bfloat16)
    patches, token = backbone(pixels(kind))
    assert patches.shape == (2, 6, 8, backbone.config.features)
    assert token.shape == (2, 1, 1, backbone.config.width)
    assert patches.dtype == token.dtype == torch.float32 and not patches.requires_grad


def test_a_mark_changes_its_own_patch_most_and_no_other_tile(kind):
    backbone, marked, size = loaded(kind), pixels(kind), kind.patch_size
    marked[0, 2 * size : 3 * size, 5 * size : 6 * size] = torch.tensor([200, 30, 30])
    change = (backbone(marked)[0] - backbone(pixels(kind))[0]).norm(dim=-1)
    assert divmod(change[0].argmax().item(), 8) == (2, 5) and change[1].max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_near_float32(kind, dtype):
    half, exact = (loaded(kind, each)(pixels(kind))[0] for each in (dtype, torch.float32))
    assert torch.cosine_similarity(half, exact, -1).min() > 0.999


def test_its_config_and_weights_give_the_same_backbone_again(kind):
    backbone = kind.pretrained(LAYERS)
    again = backbone.config.build()
    again.load_state_dict(backbone.state_dict(), assign=True)
    assert torch.equal(again(pixels(kind))[0], backbone(pixels(kind))[0])


def test_a_wrong_weights_file_is_named(kind, tmp_path):
    (tmp_path / "notes.safetensors").write_text("not weights")
    with pytest.raises(BadModel, match=r"notes\.safetensors"):
        kind.pretrained(LAYERS, tmp_path / "notes.safetensors")


def test_only_equal_backbones_are_shared_and_the_last_user_frees_one(kind):
    first, other = shared(kind.pretrained(LAYERS), CPU, torch.float32), kind.pretrained(LAYERS)
    assert shared(kind.pretrained(LAYERS), CPU, torch.float32) is first
    assert shared(kind.pretrained(LAYERS), CPU, torch.bfloat16) is not first
    assert shared(kind.pretrained((1, 2)), CPU, torch.float32) is not first
    list(other.parameters())[-1].data += 1
    assert shared(other, CPU, torch.float32) is other
    gc.disable()  # The service never collects cycles among the objects that it loads at its start.
    try:
        gone, first = weakref.ref(first), None
        assert gone() is None
    finally:
        gc.enable()


def test_two_models_share_their_backbone_and_keep_their_own_heads(tiny_model):
    weights = tiny_model.weights | {"projection.bias": tiny_model.weights["projection.bias"] + 1}
    one, two = (Inspector(m, "cpu") for m in (tiny_model, replace(tiny_model, weights=weights)))
    assert one.runner.detector.backbone is two.runner.detector.backbone
    assert one.self_test_scores() != two.self_test_scores()
