"""A fitted model as plain data: its spec, its weights and its calibration evidence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import cv2
import numpy as np
from PIL import Image
from pydantic import PlainSerializer, PlainValidator, TypeAdapter
from safetensors import numpy as numpy_files
from safetensors import torch as torch_files

from models.detectors.base import DETECTORS, Detector, DetectorConfig, Tensors
from models.errors import BadModel
from models.heads.novelty import NoveltyHead
from models.heads.scorer import Maps, Scores
from models.heads.taught import TaughtHead
from models.images import foreground
from models.images.blanking import Blanking, Sample
from models.images.encoding import from_text
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.tiling import Plan, Tiling
from models.images.zones import Zones
from models.scoring.calibration import Calibration
from models.scoring.disc import DiscProjection
from models.scoring.drift import Drift
from models.scoring.fusion import Fusion
from models.scoring.kinds import Kinds
from models.scoring.limits import Limits
from models.scoring.product import Handedness, Likeness
from models.scoring.rules import Rules, Seam
from models.storage import checkpoint
from models.storage.held_out import Record, read_records, record_arrays, short_digest
from models.storage.lessons import Lesson, kind_examples, read_lessons
from models.storage.migrations import current_evidence, current_spec
from models.storage.stored_names import spec_to_stored, weights_from_stored, weights_to_stored

# Increase this when the same weights and image give a different `NetworkOutput`. That invalidates
# the cached outputs.
OUTPUT_VERSION = 7
GOOD_IMAGES = 16  # Of the stored images, this many are used to paint over zones.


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
    needs_float32: bool = False  # bfloat16 would move its scores too much.
    likeness: Likeness | None = None
    handedness: Handedness | None = None
    # The next two are unset in models whose rules were given before format 4. There, zones only
    # lower the maps and stay in the frame, and the least area is that of a region.
    seam: Seam | None = None
    own_areas: bool = False

    @property
    def threshold(self) -> float:
        if self.rules.threshold is not None:
            return self.rules.threshold
        return self.calibration.threshold(self.rules.false_reject_rate)

    def outside_zones(self, maps: Maps, zones: np.ndarray, seam: Seam) -> Maps:
        """The maps, lowered to a usual value in the zones, which are a raster of the view.

        The heads that see the whole frame need no change: they saw it with the zones painted over.
        """
        scorers, hidden = self.network.scorers, dict(maps)
        usual = {name: self.fusion.floors[name] for name in scorers if scorers[name].local}
        usual |= dict.fromkeys(self.network.pixel_maps, 0.0)
        for name in usual.keys() & maps.keys():
            ignored = seam.ignored(zones, maps[name].shape)
            hidden[name] = np.where(ignored, maps[name].clip(max=usual[name]), maps[name])
        return hidden

    def patch_heat(self, maps: Maps) -> np.ndarray:
        """The heat of each patch. Taught defects add none, so new lessons do not change it."""
        recipe = self.fusion.recipe
        shares = {name: share for name, share in recipe.heat.items() if name != TaughtHead.name}
        untaught = replace(self.fusion, recipe=replace(recipe, heat=shares))
        heat, shape = untaught.heat(maps, self.network.scorers), maps[NoveltyHead.name].shape
        return cv2.resize(heat, shape[::-1], interpolation=cv2.INTER_AREA)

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

    @property
    def lessons(self) -> list[Lesson]:
        return read_lessons(self.evidence)

    def kinds(self) -> Kinds | None:
        examples = kind_examples(self.evidence)
        return Kinds(examples, self.spec.network.curvature) if examples else None

    @property
    def records(self) -> list[Record]:
        return read_records(self.evidence, list(self.spec.fusion.scales))

    def with_records(self, records: Sequence[Record]) -> Model:
        return replace(self, evidence=self.evidence | record_arrays(records))

    @property
    def training_images(self) -> int:
        """So many of the `records` are of training images. Those of good lessons follow."""
        return len(self.evidence["looks"])

    def training_row(self, image: bytes) -> int | None:
        """The place of this file in the evidence's `names`, if the model was fitted on it."""
        rows = np.flatnonzero(self.evidence.get("digests", np.array([])) == short_digest(image))
        return int(rows[0]) if len(rows) else None

    def drift(self) -> Drift:
        locator, scores = self.spec.tiling.locator, self.spec.calibration.scores
        return Drift(self.evidence, scores, bool(locator and locator.turns_freely))

    def good_images(self) -> Iterator[tuple[Image.Image, Plan]]:
        """Stored training images, the most typical first, each with the plan of its original."""
        rows, sizes = self.evidence["image_rows"], self.evidence["image_sizes"].tolist()
        for index in np.flatnonzero(rows < self.training_images)[:GOOD_IMAGES]:
            image = Photo(self.evidence[f"image_{index}"].tobytes()).decode()
            yield image, self.spec.tiling.plan(*sizes[index])

    def zones(self) -> Zones | None:
        """The zones that are painted over, if there are any."""
        rules, locator, frame = self.spec.rules, self.spec.tiling.locator, self.spec.frame_size
        if rules.zones is None or not self.spec.seam:
            return None
        anchor = None
        if locator and rules.painted_on:
            anchor = locator.find(foreground.smoothed(from_text(rules.painted_on)), *frame).view
        elif locator and not locator.turns_freely:
            anchor = locator.usual_view(*frame)
        return Zones(rules.zones, frame, locator, anchor)

    def blanking(self) -> Blanking | None:
        if not (zones := self.zones()):
            return None
        return Blanking(zones, [Sample.of(*good) for good in self.good_images()])

    def with_rules(self, rules: Rules) -> Model:
        """A copy with these rules. `training.ruling` also measures the seam of new zones."""
        old, spec = self.spec.rules, replace(self.spec, rules=rules)
        if rules.least_area != old.least_area:
            spec = replace(spec, own_areas=True)
        if rules.same_zones(old):
            return replace(self, spec=spec)
        if spec.fusion.recipe.voters != spec.network.recipe.voters:
            # Before format 4, zones switched some heads off.
            spec = replace(spec, fusion=replace(spec.fusion, recipe=spec.network.recipe))
        return replace(self, spec=spec).calibrated(Seam() if rules.ignore else None)

    def held_out_scores(self) -> list[float]:
        """The score of each of the `records`, outside the zones."""
        spec, zones, seam = self.spec, self.zones(), self.spec.seam

        def scores(record: Record) -> Scores:
            if not (zones and seam):
                return record.scores
            own = record.scores
            if record.maps:
                plan = spec.tiling.plan(*record.frame)
                cover = zones.in_view(record.view, record.frame, (2 * plan.columns, 2 * plan.rows))
                own = own | spec.network.raw_scores(spec.outside_zones(record.maps, cover, seam))
            return seam.added_to(own)

        return [spec.fusion.fuse(scores(record)) for record in self.records]

    def calibrated(self, seam: Seam | None) -> Model:
        """A copy with this seam, calibrated from the records."""
        model = replace(self, spec=replace(self.spec, seam=seam))
        scores = list(compress(model.held_out_scores(), (row.counts for row in self.records)))
        calibration = replace(self.spec.calibration, scores=scores)
        return replace(model, spec=replace(model.spec, calibration=calibration))

    def save(self, folder: Path) -> None:
        write_folder(folder, _SPEC.dump_python(self.spec, mode="json"), self.weights, self.evidence)

    @classmethod
    def load(cls, folder: Path, label: str) -> Model:
        manifest = checkpoint.manifest(folder, label)
        evidence = numpy_files.load_file(folder / checkpoint.EVIDENCE)
        spec = _SPEC.validate_python(current_spec(manifest, evidence))
        try:
            spec.network.scorers  # noqa: B018  This looks up every head.
        except KeyError as error:
            raise BadModel(f"{label} needs the head {error}: upgrade gyroscan") from None
        evidence = current_evidence(manifest, evidence)
        inputs = _SPEC.dump_python(spec, mode="json", include={"levels", "tiling", "network"})
        if spec.seam:  # Zones are painted over before the network.
            inputs |= {"zones": [spec.rules.ignore, spec.rules.painted_on]}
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
