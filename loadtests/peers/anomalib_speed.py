"""Times the bare forward pass of anomalib's models and prints JSON.

Runs in the peers' own environment: python anomalib_speed.py cpu|cuda
Time does not depend on the values of weights. So all weights are random and nothing is downloaded.
Memory banks have the size that 209 images give.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from unittest import mock

import timm
import torch
from anomalib.models import AnomalyDINO, Dinomaly, EfficientAd, Padim, Patchcore

IMAGES = 209


class ScoreAndMap(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.model(image)
        return result.pred_score, result.anomaly_map


def with_bank(model: torch.nn.Module, rows: float, width: int) -> torch.nn.Module:
    model.memory_bank = torch.randn(int(rows), width)
    return model


def padim() -> torch.nn.Module:
    model = Padim().model.train()
    model(torch.randn(4, 3, 256, 256))
    model.fit()
    return model


PEERS = {
    "PatchCore": (lambda: with_bank(Patchcore().model, IMAGES * 1024 * 0.1, 1536), 256),
    "PatchCore 1%": (lambda: with_bank(Patchcore().model, IMAGES * 1024 * 0.01, 1536), 256),
    "PaDiM": (padim, 256),
    "AnomalyDINO": (lambda: with_bank(AnomalyDINO().model, IMAGES * 324, 384), 252),
    "EfficientAD-S": (lambda: EfficientAd().model, 256),
    "Dinomaly": (lambda: Dinomaly().model, 392),
}
TIMED = {
    "cpu": ["PatchCore", "PatchCore 1%", "PaDiM", "AnomalyDINO", "EfficientAD-S", "Dinomaly"],
    "cuda": ["PatchCore", "PatchCore 1%", "EfficientAD-S", "Dinomaly"],
}


def with_random_weights(name: str) -> tuple[torch.nn.Module, int]:
    """The peer's model, and the side of the image that it takes."""
    (build, side), create = PEERS[name], timm.create_model
    with mock.patch("timm.create_model", lambda *a, **k: create(*a, **k | {"pretrained": False})):
        return ScoreAndMap(build()).eval(), side


def median_ms(call: Callable[[], object], seconds: float = 2.0) -> float:
    times: list[float] = []
    while sum(times[3:]) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times[3:]), 2)


def on_cpu(model: torch.nn.Module, side: int) -> dict[str, object]:
    import openvino

    image = torch.randn(1, 3, side, side)
    if type(model.model).__name__ == "DinomalyModel":  # OpenVINO cannot convert it.
        narrow = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            latency = median_ms(lambda: model(image))
        return {"latency_ms": latency, "precision": f"{'bf16' if narrow else 'f32'}, in torch"}
    graph = openvino.convert_model(torch.export.export(model, (image,)), input=list(image.shape))
    compiled = openvino.compile_model(graph, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    request, pixels = compiled.create_infer_request(), image.numpy()
    return {
        "latency_ms": median_ms(lambda: request.infer(pixels)),
        "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
    }


def on_cuda(model: torch.nn.Module, side: int) -> dict[str, object]:
    model.cuda()

    def timed(batch: int) -> float:
        images = torch.randn(batch, 3, side, side, device="cuda")
        with torch.autocast("cuda", torch.float16):
            return median_ms(lambda: model(images)[0].cpu())

    return {"latency_ms": timed(1), "per_second": max(1000 * n / timed(n) for n in (16, 64))}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    measure = {"cpu": on_cpu, "cuda": on_cuda}[sys.argv[1]]
    print(json.dumps({name: measure(*with_random_weights(name)) for name in TIMED[sys.argv[1]]}))
