"""Finds out whether bfloat16 is exact enough for a model. Any device can do this."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from models.detectors.base import Tensors
from models.detectors.features import FeatureDetector
from models.images.disturbances import moved, noisy
from models.inspector import DEVICE_TOLERANCE
from models.runners.cpu import CpuRunner
from models.scoring.frames import Frame
from models.storage.model import Model

IMAGES, MOST_TILES, RECORDS = 8, 16, 50
DEVIATIONS = 3  # The tolerance must be this many times the usual error.


class _ProductsInFloat32(TorchFunctionMode):
    """Hardware for bfloat16 also adds in float32, and rounds only the result."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (F.linear, torch.bmm, torch.baddbmm) and args[0].dtype == torch.bfloat16:
            wide = (None if tensor is None else tensor.float() for tensor in args)
            return func(*wide, **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


class RoundingRunner(CpuRunner):
    """Rounds as a CPU with bfloat16 does, on any CPU."""

    def __init__(self, model: Model) -> None:
        detector = model.detector().eval().requires_grad_(False)
        assert isinstance(detector, FeatureDetector)
        detector.backbone.compute_in(torch.bfloat16)
        self.detector, self.device = detector, torch.device("cpu")

    def _forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensors]:
        with _ProductsInFloat32():
            return super()._forward(arguments)


def needs_float32(model: Model) -> bool:
    """True for very uniform parts. Their scores vary so little that rounding matters."""
    spec, records, errors = model.spec, model.records[:RECORDS], []
    runners = CpuRunner(model.detector(), torch.device("cpu"), exact=True), RoundingRunner(model)
    tiles = len(spec.tiling.plan(*spec.frame_size).places)
    for image, plan in islice(model.good_images(), min(IMAGES, max(1, MOST_TILES // tiles))):
        # Changed a little, since the heads know the stored image by heart.
        pixels = noisy(moved(np.asarray(image), 0.01, 0.01, 1), 2, 0)
        exact, rounded = (
            spec.network.raw_scores(Frame(pixels, plan).read(r).arrays) for r in runners
        )
        own = spec.fusion.fuse(exact)  # A higher score has a larger error, and may have one.
        for record in records:  # How much a head's error counts depends on the other heads.
            changed = {n: value + rounded[n] - exact[n] for n, value in record.scores.items()}
            score = spec.fusion.fuse(record.scores)
            errors.append((spec.fusion.fuse(changed) - score) / (1 + max(abs(score), own)))
    return bool(DEVIATIONS * np.sqrt(np.mean(np.square(errors))) > DEVICE_TOLERANCE)
