"""A fitted model as plain data: its spec, its weights and its calibration evidence."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator, TypeAdapter
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from models.detectors.base import DETECTORS, Detector, DetectorConfig, Tensors
from models.errors import BadModel
from models.images.levels import Levels
from models.images.tiling import Tiling
from models.scoring.calibration import Calibration
from models.scoring.disc import DiscProjection
from models.scoring.fusion import Fusion
from models.scoring.limits import Limits
from models.scoring.rules import Rules
from models.storage import checkpoint
from models.storage.migrations import current_spec
from models.storage.stored_names import spec_to_stored, weights_from_stored, weights_to_stored

# Increase this when the same weights and image give a different `NetworkOutput`. That invalidates
# the cached outputs.
OUTPUT_VERSION = 4


def _detector_config(fields: dict[str, Any]) -> DetectorConfig:
    """Imports only the kind of detector that this model has."""
    kind = DETECTORS["features" if "backbone" in fields else "paper"]
    return TypeAdapter(kind).validate_python(fields)


@dataclass(frozen=True)
class Spec:
    preset: str
    images: int
    frame_size: tuple[int, int]  # The most common width and height in training.
    levels: Levels
    tiling: Tiling
    network: Annotated[DetectorConfig, PlainValidator(_detector_config), PlainSerializer(asdict)]
    fusion: Fusion
    calibration: Calibration
    limits: Limits
    rules: Rules
    projection: DiscProjection
    pixel_levels: dict[str, tuple[float, float]]  # Mean and deviation of the paper's pixel maps.
    microns_per_pixel: float | None = None  # Set if the model was fitted on tiles from slides.

    @property
    def threshold(self) -> float:
        if self.rules.threshold is not None:
            return self.rules.threshold
        return self.calibration.threshold(self.rules.false_reject_rate)

    def pixel_size(self, width: int, height: int) -> float:
        """The side of one pixel of a frame of this size, in pixels of the training images.

        If all training images had one shape, a frame of another size is taken to show the same
        scene at another resolution. If they had many shapes, it is taken to be another crop from
        the same camera.
        """
        if not self.limits.one_shape:
            return 1.0
        ratios = self.frame_size[0] / width, self.frame_size[1] / height
        # Use the ratio nearest to 1, and assume that the other side was cropped.
        return min(ratios, key=lambda ratio: abs(math.log(ratio)))


_SPEC = TypeAdapter(Spec)


@dataclass(frozen=True)
class Model:
    spec: Spec
    weights: Tensors
    # Arrays about the calibration images. docs/models.md lists them.
    evidence: dict[str, np.ndarray]
    fingerprint: str = ""  # A hash of the weights and the preprocessing. Set by `load`.

    def detector(self, with_features: bool = False) -> Detector:
        return self.spec.network.restore(self.weights, with_features)

    def with_rules(self, rules: Rules) -> "Model":
        """A copy with these rules, recalibrated from the stored held-out scores.

        Rules can change which heads vote, and so they can change the scores.
        """
        recipe = self.spec.network.recipe
        for name, scorer in self.spec.network.scorers.items():
            if not scorer.votes_under(zones=bool(rules.ignore), least_area=bool(rules.least_area)):
                recipe = recipe.without(name)
        fusion = self.spec.fusion
        if recipe.voters != fusion.recipe.voters:  # Otherwise an older model keeps its own weights.
            fusion = replace(fusion, recipe=recipe)
        columns = zip(
            *(self.evidence[f"score_{name}"].tolist() for name in fusion.scales), strict=True
        )
        scores = [fusion.fuse(dict(zip(fusion.scales, row, strict=True))) for row in columns]
        return replace(
            self,
            spec=replace(self.spec, fusion=fusion, calibration=Calibration(scores), rules=rules),
        )

    def save(self, folder: Path) -> None:
        write_folder(folder, _SPEC.dump_python(self.spec, mode="json"), self.weights, self.evidence)

    @classmethod
    def load(cls, folder: Path, label: str) -> "Model":
        manifest = checkpoint.manifest(folder, label)
        evidence = numpy_files.load_file(folder / checkpoint.EVIDENCE)
        spec = _SPEC.validate_python(current_spec(manifest, evidence))
        try:
            spec.network.scorers  # noqa: B018  This looks up every head.
        except KeyError as error:
            raise BadModel(f"{label} needs the head {error}: upgrade gyroscan") from None
        inputs = _SPEC.dump_python(spec, mode="json", include={"levels", "tiling", "network"})
        parts = [OUTPUT_VERSION, manifest["checksums"][checkpoint.WEIGHTS], inputs]
        return cls(spec, read_weights(folder), evidence, checkpoint.digest(parts))


def write_folder(
    folder: Path, spec: Any, weights: Tensors, evidence: dict[str, np.ndarray]
) -> None:
    # Not save_file, which makes files that only their owner can read.
    weights = {name: tensor.contiguous() for name, tensor in weights_to_stored(weights).items()}
    (folder / checkpoint.WEIGHTS).write_bytes(torch_files.save(weights))
    (folder / checkpoint.EVIDENCE).write_bytes(numpy_files.save(evidence))
    checkpoint.seal(folder, spec_to_stored(spec))


def read_weights(folder: Path) -> Tensors:
    # Not load_file: weights mapped from a file would change if the file did.
    return weights_from_stored(torch_files.load((folder / checkpoint.WEIGHTS).read_bytes()))
