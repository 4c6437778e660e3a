"""Pixels to patch features: a frozen DINOv2 vision transformer with registers.

Norm gains, layer scales and the attention scale are folded into the linear layers when the
published weights are read, so a block is four matrix products, attention and two plain norms.
"""

import weakref
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from models.errors import BadModel
from models.numerics.dense import LinearGELU, has_fast_bfloat16, pack

PATCH = 14
PREFIX = 5  # The class token and four registers.
HEAD = 64
TRAINED_GRID = 37
FLOAT32_BLOCKS = 2  # Later blocks magnify what these round, so they keep more digits.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Weights:
    """A pinned file on huggingface.co."""

    repository: str
    revision: str

    def fetch(self) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(self.repository, "model.safetensors", revision=self.revision)
            )
        except Exception as error:  # The hub's client raises errors of several libraries.
            raise BadModel(
                f"the backbone could not be downloaded ({type(error).__name__}). With no network, "
                f"copy https://huggingface.co/{self.repository}/resolve/{self.revision}/"
                "model.safetensors to this machine and pass it as --trunk-weights"
            ) from None


SMALL = Weights(
    "timm/vit_small_patch14_reg4_dinov2.lvd142m", "c04b5193082a8d5b0c4856c7937384a48136c5de"
)


@dataclass(frozen=True)
class BackboneConfig:
    width: int
    layers: tuple[int, ...]  # Blocks, from 0, whose outputs are joined. Later ones are dropped.

    @property
    def features(self) -> int:
        return self.width * len(self.layers)


def halved(pixels: Tensor) -> Tensor:
    """[batch, height, width, 3] at half the resolution."""
    return F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 2).permute(0, 2, 3, 1).contiguous()


def narrow_type(device: torch.device) -> torch.dtype:
    """The fastest type for the backbone's matrix products."""
    if device.type == "cuda":
        return torch.float16
    return torch.bfloat16 if has_fast_bfloat16() else torch.float32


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

    def forward(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Adds to x [batch, tokens, width], which may be of a wider type than the products."""
        qkv = self.qkv(_norm(x).to(dtype)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if x.is_cpu and dtype == torch.bfloat16:  # Twice as fast as the fused kernel there.
            q, k, v = qkv.contiguous().flatten(1, 2)  # Each product would copy its own.
            if x.dtype == dtype:
                logits = torch.bmm(q, k.mT)
            else:  # Taking each token's own logit off before rounding keeps the large ones exact.
                logits = torch.baddbmm((q * k).sum(-1, keepdim=True), q, k.mT, beta=-1)
            mixed = torch.bmm(logits.softmax(-1), v).unflatten(0, (-1, self.heads))
        else:
            mixed = F.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], scale=1.0)
        x += self.out(mixed.transpose(1, 2).flatten(2))
        x += self.down(self.up(_norm(x).to(dtype)))
        return x


class Backbone(nn.Module):
    prefix: Tensor
    position: Tensor

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.config, self.dtype = config, torch.bfloat16
        self.embed = nn.Linear(PATCH * PATCH * 3, config.width)
        self.blocks = nn.ModuleList(Block(config.width) for _ in range(max(config.layers) + 1))
        self.register_buffer("prefix", torch.zeros(1, PREFIX, config.width))
        self.register_buffer("position", torch.zeros(1, config.width, TRAINED_GRID, TRAINED_GRID))
        # A cycle of references would keep a replaced model in the service's memory.
        own = weakref.proxy(self)
        self.positions = lru_cache(maxsize=64)(lambda *grid: own._positions(*grid))
        self.requires_grad_(False).compute_in(self.dtype)

    def compute_in(self, dtype: torch.dtype) -> None:
        """Sets the type of the matrix products."""
        self.dtype = dtype
        self.embed.to(dtype)
        self.blocks.to(dtype)

    def ready_on(self, device: torch.device) -> None:
        """For use without a runner. Afterwards it cannot be saved."""
        self.to(device).compute_in(narrow_type(device))
        if device.type == "cpu":
            pack(self)

    def _positions(self, rows: int, columns: int) -> Tensor:
        grid = F.interpolate(self.position, (rows, columns), mode="bicubic", antialias=True)
        tokens = grid.flatten(2).mT.contiguous()
        if tokens.is_cuda:  # It is cached, and other streams will read it.
            torch.cuda.current_stream(tokens.device).synchronize()
        return tokens

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, height, width, 3] of 0 to 255, float32 [batch, rows, columns, features] of
        the patches, and the class token, which speaks for them all, as [batch, 1, 1, width]."""
        batch, rows, columns = len(pixels), pixels.shape[1] // PATCH, pixels.shape[2] // PATCH
        patches = pixels.view(batch, rows, PATCH, columns, PATCH * 3).transpose(2, 3)
        # Whole numbers this small are exact in 16-bit floats.
        x = self.embed((patches.reshape(batch, rows * columns, -1).float() - 128).to(self.dtype))
        x = torch.cat([self.prefix.expand(batch, -1, -1), x + self.positions(rows, columns)], 1)
        layers = []
        for index, block in enumerate(self.blocks):
            x = block(x if index < FLOAT32_BLOCKS else x.to(self.dtype), self.dtype)
            if index in self.config.layers:
                layers.append(_norm(x.float()))
        patches = torch.cat([tap[:, PREFIX:] for tap in layers], -1)
        return patches.unflatten(1, (rows, columns)), layers[-1][:, None, :1]


def pretrained(file: Path, layers: tuple[int, ...]) -> Backbone:
    """A backbone from a safetensors file in timm's naming."""
    try:
        weights = {name: tensor.float() for name, tensor in load_file(file).items()}
        with torch.device("meta"):
            backbone = Backbone(BackboneConfig(weights["cls_token"].shape[-1], layers))
        backbone.load_state_dict(_folded(weights, len(backbone.blocks)), assign=True)
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise BadModel(
            f"{file} is not a safetensors file of a DINOv2 ViT with registers: {error}"
        ) from None
    return backbone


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
