"""A fitted model as plain data: everything that inspecting needs, and what it was judged on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from models import checkpoint
from models.calibration import Calibration, Fusion
from models.detector import Detector, Heads, HeadsConfig, Tensors
from models.errors import GyroscanError
from models.limits import Limits
from models.tiling import Tiling
from models.trunks import Trunk, TrunkConfig

# Raise this when the same weights and bytes start to give another reading: it empties caches.
READING_VERSION = 1


@dataclass(frozen=True)
class Rules:
    """What the engineer decides. Changing it needs no refit and no new pass over a frame."""

    false_reject_rate: float = 0.01
    threshold: float | None = None  # Overrides the rate.

    def __post_init__(self) -> None:
        if not 0 < self.false_reject_rate <= 0.5:
            raise GyroscanError("the false-reject rate is a fraction above 0 and at most 0.5")
        if self.threshold is not None and not np.isfinite(self.threshold):
            raise GyroscanError("the threshold must be a finite number")


@dataclass(frozen=True)
class Spec:
    preset: str
    images: int
    frame_size: tuple[int, int]  # The commonest width and height in training.
    bit_depth: int | None
    tiling: Tiling
    trunk: TrunkConfig
    heads: HeadsConfig
    fusion: Fusion
    calibration: Calibration
    limits: Limits
    rules: Rules

    @property
    def threshold(self) -> float:
        if self.rules.threshold is not None:
            return self.rules.threshold
        return self.calibration.threshold(self.rules.false_reject_rate)


_SPEC = TypeAdapter(Spec)


@dataclass(frozen=True)
class Model:
    spec: Spec
    weights: Tensors
    evidence: dict[str, np.ndarray]  # Of the calibration images; docs/models.md lists the arrays.
    fingerprint: str = ""  # Of the weights and preprocessing, once stored.

    def detector(self) -> Detector:
        spec = self.spec
        with torch.device("meta"):
            detector = Detector(Trunk(spec.trunk), Heads(spec.heads, spec.trunk.features))
        detector.load_state_dict(self.weights, assign=True)
        return detector

    def save(self, folder: Path) -> None:
        # Not save_file, which makes files that only their owner can read.
        weights = {name: tensor.contiguous() for name, tensor in self.weights.items()}
        (folder / checkpoint.WEIGHTS).write_bytes(torch_files.save(weights))
        (folder / checkpoint.EVIDENCE).write_bytes(numpy_files.save(self.evidence))
        checkpoint.seal(folder, _SPEC.dump_python(self.spec, mode="json"))

    @classmethod
    def load(cls, folder: Path, label: str) -> "Model":
        manifest = checkpoint.manifest(folder, label)
        reads = [manifest["spec"][part] for part in ("bit_depth", "tiling", "trunk", "heads")]
        return cls(
            _SPEC.validate_python(manifest["spec"]),
            # Not load_file: weights mapped from a file would change if the file did.
            torch_files.load((folder / checkpoint.WEIGHTS).read_bytes()),
            numpy_files.load_file(folder / checkpoint.EVIDENCE),
            checkpoint.digest([READING_VERSION, manifest["checksums"][checkpoint.WEIGHTS], reads]),
        )
