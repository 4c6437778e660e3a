import timm
import torch
from torch import nn

from models.backbones import dinov2
from models.numerics import dense


def test_it_matches_timm_on_the_pretrained_weights():
    file = dinov2.SMALL.fetch()
    theirs = timm.create_model(
        "vit_small_patch14_reg4_dinov2", checkpoint_path=str(file), dynamic_img_size=True
    ).eval()
    ours = dinov2.DinoV2.pretrained((3, 11), file)
    ours.compute_in(torch.float32)
    dense.pack(ours)
    pixels = torch.randint(256, (2, 70, 112, 3), dtype=torch.uint8)
    normalised = (pixels / 255 - torch.tensor(dinov2.MEAN)) / torch.tensor(dinov2.STD)
    patches, token = ours(pixels)
    with torch.no_grad():
        blocks = theirs.forward_intermediates(normalised.permute(0, 3, 1, 2), indices=[3, 11])[1]
        expected = [
            nn.functional.layer_norm(b.permute(0, 2, 3, 1), (384,), eps=1e-6) for b in blocks
        ]
        assert torch.cosine_similarity(patches, torch.cat(expected, -1), -1).min() > 0.999
        whole = theirs.forward_features(normalised.permute(0, 3, 1, 2))[:, 0]
        normed = token[:, 0, 0] * theirs.norm.weight + theirs.norm.bias
        assert torch.cosine_similarity(normed, whole, -1).min() > 0.999
