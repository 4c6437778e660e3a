"""The DINOv2 vision transformer with registers.

When the published weights are read, the norm gains, layer scales and attention scale are folded
into the linear layers. A block is then four matrix products, attention and two plain norms.
"""

import weakref
from functools import lru_cache
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from models.backbones.base import Backbone, BackboneConfig
from models.backbones.downloads import Download
from models.errors import BadModel
from models.numerics.dense import LinearGELU

PATCH = 14
PREFIX = 5  # Tokens before the patches: the class token and four registers.
HEAD = 64  # Width of one attention head.
TRAINED_GRID = 37
EARLY_BLOCKS = 2  # Later blocks magnify the rounding errors of these.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SMALL = Download(
    "timm/vit_small_patch14_reg4_dinov2.lvd142m", "c04b5193082a8d5b0c4856c7937384a48136c5de"
)


def _norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.up = LinearGELU(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, dtype: torch.dtype, out_type: torch.dtype, early: bool) -> Tensor:
        """Adds to x [batch, tokens, width], which is float32 whatever the products are."""
        qkv = self.qkv(_norm(x).to(dtype)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if x.is_cpu and dtype == torch.bfloat16:  # Twice as fast as the fused kernel there.
            q, k, v = qkv.contiguous().flatten(1, 2)  # One copy, not one for each product.
            if not early:
                logits = torch.bmm(q, k.mT)
            else:  # Subtract each token's own logit before rounding, so large logits stay exact.
                logits = torch.baddbmm((q * k).sum(-1, keepdim=True), q, k.mT, beta=-1)
            mixed = torch.bmm(logits.softmax(-1), v).unflatten(0, (-1, self.heads))
        else:
            mixed = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], scale=1.0)
        x += self.out(mixed.transpose(1, 2).flatten(2).to(out_type))
        x += self.down(self.up(_norm(x).to(dtype)))
        return x


class DinoV2(Backbone):
    name = "dinov2"
    patch_size = PATCH

    prefix: Tensor
    position: Tensor

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__(config)
        self.dtype = self.first_type = torch.bfloat16  # As the weights are stored.
        self.embed = nn.Linear(PATCH * PATCH * 3, config.width)
        self.blocks = nn.ModuleList(Block(config.width) for _ in range(max(config.layers) + 1))
        self.register_buffer("prefix", torch.zeros(1, PREFIX, config.width))
        self.register_buffer("position", torch.zeros(1, config.width, TRAINED_GRID, TRAINED_GRID))
        # A weak reference: a cycle would keep a replaced model in the service's memory.
        own = weakref.proxy(self)
        self.positions = lru_cache(maxsize=64)(lambda *grid: own._positions(*grid))
        self.requires_grad_(False).embed.to(self.dtype)
        self.blocks.to(self.dtype)

    @classmethod
    def pretrained(cls, layers: tuple[int, ...], file: Path | None = None) -> Self:
        """The file has timm's names for the weights."""
        file = file or SMALL.fetch()
        try:
            weights = {name: tensor.float() for name, tensor in load_file(file).items()}
            with torch.device("meta"):
                backbone = cls(BackboneConfig(weights["cls_token"].shape[-1], layers, cls.name))
            backbone.load_state_dict(_folded(weights, len(backbone.blocks)), assign=True)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise BadModel(
                f"{file} is not a safetensors file of a DINOv2 ViT with registers: {error}"
            ) from None
        return backbone

    def compute_in(self, dtype: torch.dtype) -> None:
        # In bfloat16, two small layers at the start would cause half of the rounding error.
        self.dtype, self.first_type = dtype, torch.float32 if dtype == torch.bfloat16 else dtype
        self.blocks.to(dtype)
        for layer in (self.embed, self.get_submodule("blocks.0.out")):
            layer.to(self.first_type)
        for index in range(len(self.blocks)):
            # The keys' bias does not change the attention. But it is large, so it costs digits.
            bias = self.get_parameter(f"blocks.{index}.qkv.bias")
            bias.data = bias * bias.new_tensor([1, 0, 1]).repeat_interleave(self.config.width)

    def constants(self, rows: int, columns: int) -> list[Tensor]:
        return [self.positions(rows, columns)]

    def _positions(self, rows: int, columns: int) -> Tensor:
        grid = F.interpolate(self.position, (rows, columns), mode="bicubic", antialias=True)
        tokens = grid.flatten(2).mT.contiguous()
        if tokens.is_cuda:  # It is cached, and other streams will read it.
            torch.cuda.current_stream(tokens.device).synchronize()
        return tokens

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        batch, rows, columns = len(pixels), pixels.shape[1] // PATCH, pixels.shape[2] // PATCH
        patches = pixels.view(batch, rows, PATCH, columns, PATCH * 3).transpose(2, 3)
        # Whole numbers this small are exact in 16-bit floats.
        centred = patches.reshape(batch, rows * columns, -1).float() - 128
        x = self.embed(centred.to(self.first_type))
        x = torch.cat([self.prefix.expand(batch, -1, -1), x + self.positions(rows, columns)], 1)
        outputs = []
        for index, block in enumerate(self.blocks):
            x = block(x, self.dtype, self.dtype if index else self.first_type, index < EARLY_BLOCKS)
            if index in self.config.layers:
                outputs.append(_norm(x))
        features = torch.cat([output[:, PREFIX:] for output in outputs], -1)
        return features.unflatten(1, (rows, columns)), outputs[-1][:, None, :1]


def _folded(timm: dict[str, Tensor], depth: int) -> dict[str, Tensor]:
    width = timm["cls_token"].shape[-1]
    state = {
        "prefix": torch.cat([timm["cls_token"], timm["reg_token"]], 1),
        "position": timm["pos_embed"].mT.reshape(1, width, TRAINED_GRID, TRAINED_GRID).contiguous(),
    }

    def fold(
        name: str, source: str, gain: Tensor | None, shift: Tensor | None, scale: Tensor
    ) -> None:
        """scale * (W (gain * x + shift) + b) as one linear layer."""
        weight, bias = timm[f"{source}.weight"], timm[f"{source}.bias"]
        if weight.ndim == 4:
            weight = weight.permute(0, 2, 3, 1).flatten(1)
        if gain is not None and shift is not None:
            weight, bias = weight * gain, bias + weight @ shift
        # Rounded once, here, so that every device and precision computes with the same weights.
        state[f"{name}.weight"] = (weight * scale[:, None]).bfloat16()
        state[f"{name}.bias"] = (bias * scale).bfloat16()

    one = torch.ones(1)
    mean, std = torch.tensor(MEAN).repeat(PATCH**2), torch.tensor(STD).repeat(PATCH**2)
    fold("embed", "patch_embed.proj", 1 / (255 * std), (128 / 255 - mean) / std, one)
    queries = torch.cat([torch.full((width,), min(width, HEAD) ** -0.5), torch.ones(2 * width)])
    for block in (f"blocks.{index}" for index in range(depth)):
        first, second = ([timm[f"{block}.norm{n}.{p}"] for p in ("weight", "bias")] for n in (1, 2))
        fold(f"{block}.qkv", f"{block}.attn.qkv", first[0], first[1], queries)
        fold(f"{block}.out", f"{block}.attn.proj", None, None, timm[f"{block}.ls1.gamma"])
        fold(f"{block}.up", f"{block}.mlp.fc1", second[0], second[1], one)
        fold(f"{block}.down", f"{block}.mlp.fc2", None, None, timm[f"{block}.ls2.gamma"])
    return state
