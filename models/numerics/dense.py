"""Fast matrix products on the CPU, through oneDNN.

On AMD CPUs, torch's default float32 product runs at under half of oneDNN's speed. Its bfloat16
product reorders the weights on every call.
"""

from functools import cache

import torch
from torch import Tensor, nn


def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in (
        "AVX2",
        "AVX512",
    )


@cache
def has_fast_bfloat16() -> bool:
    """Intel's CPUs need AMX for that. With AVX-512 alone, their bfloat16 is slower than float32."""
    cpu = torch.cpu.get_capabilities()
    vectors = cpu.get("avx512_bf16") and "Intel" not in cpu["cpu_name"]
    return _has_onednn() and bool(vectors or cpu.get("amx_bf16"))


def fast_products(device: torch.device, wanted: bool = True) -> torch.autocast:
    """For training: matrix products in bfloat16, if this device is faster in that."""
    fast = has_fast_bfloat16() if device.type == "cpu" else torch.cuda.is_bf16_supported(False)
    # A recorded step must cast the weights again each time, so the casts are not cached.
    return torch.autocast(device.type, torch.bfloat16, wanted and fast, cache_enabled=False)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, without gradients."""
    if not (a.is_cpu and _has_onednn()):
        return a @ b.T
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.contiguous(), None, "none", [], "")


class LinearGELU(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.gelu(super().forward(input))


class _Packed(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 256)
        self.bias = None if layer.bias is None else layer.bias.detach()
        self.after, self.approximation = (
            ("gelu", "none") if isinstance(layer, LinearGELU) else ("none", "")
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            x, self.weight, self.bias, self.after, [], self.approximation
        )


def pack(network: nn.Module) -> None:
    """Replaces every linear layer with a faster one that cannot be trained or saved."""
    if not _has_onednn():
        return
    types = [torch.float32, *[torch.bfloat16] * has_fast_bfloat16()]
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear) and layer.weight.dtype in types:
                setattr(parent, name, _Packed(layer))
