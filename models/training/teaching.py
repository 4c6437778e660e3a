"""Corrects a model from a few images, without its training folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from models.detectors.features import FeatureDetector
from models.errors import GyroscanError, naming
from models.heads.base import FrameFeatures, GoodLesson, TileFeatures
from models.heads.taught import TaughtHead
from models.images.encoding import png
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.calibration import location_and_spread
from models.scoring.result import Inspection
from models.storage.model import Model

UNUSUAL_HEAT = 0.3  # In a good lesson, the patches with more heat than this become centres.
MOST_PATCHES = 64  # The most patches that one good lesson adds.
MOST_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Lesson:
    name: str
    image: bytes
    bad: bool
    mask: np.ndarray | None = None  # Marks the defect, for when the model cannot locate it.


def _stored_mask(file: np.ndarray | None) -> np.ndarray | None:
    return None if file is None else np.asarray(Photo(file.tobytes()).decode()) > 0


def passing_defects(model: Model, device: str) -> list[str]:
    """The names of the taught defects that this model lets pass."""
    defects = [lesson for lesson in lessons_of(model) if lesson.bad]
    if not defects:
        return []
    inspector = Inspector(model, device)
    return [one.name for one in defects if inspector.inspect(one.image).verdict == "pass"]


def lessons_of(model: Model) -> list[Lesson]:
    return [
        Lesson(
            model.evidence[f"lesson_name_{n}"].tobytes().decode(),
            model.evidence[f"lesson_{n}"].tobytes(),
            bool(bad),
            _stored_mask(model.evidence.get(f"lesson_mask_{n}")),
        )
        for n, bad in enumerate(model.evidence.get("lessons_bad", ()))
    ]


@torch.no_grad()
def teach(
    model: Model, new: Sequence[Lesson], device: str = "auto"
) -> tuple[Model, list[Inspection]]:
    """Returns the corrected model, and its results on the new lessons.

    Raises an error if the corrected model gets any lesson wrong, old or new.
    """
    detector, lessons = model.detector(), [*lessons_of(model), *new]
    if not isinstance(detector, FeatureDetector):
        raise GyroscanError("a model of --preset paper cannot be taught: fit it again")
    if sum(len(lesson.image) for lesson in lessons) > MOST_BYTES:
        raise GyroscanError(
            f"a model keeps at most {MOST_BYTES >> 20} MiB of lessons: fit it again"
        )
    reader, defects, objects = Inspector(model, device, with_features=True), [], 0.0
    for lesson in new:
        with naming(lesson.name):
            result = reader.inspect(lesson.image)
            if result.reason:
                raise GyroscanError(f"an uninspectable frame teaches nothing ({result.reason})")
            heat = model.spec.fusion.heat(result.output.arrays, model.spec.network.scorers)
            if lesson.bad:
                defects.append(_defect(result, heat, lesson.mask))
            else:
                _learn_good(detector, result, heat)
                objects = max(objects, result.output.surroundings_peak)

    taught = _with_weights(model, detector)
    if objects and (locator := model.spec.tiling.locator):
        tiling = replace(model.spec.tiling, locator=locator.allowing(objects))
        taught = replace(taught, spec=replace(taught.spec, tiling=tiling))
    if defects:
        taught = _with_defects(taught, torch.stack(defects))
    inspector = Inspector(taught, device)
    results = [inspector.inspect(lesson.image) for lesson in lessons]
    for lesson, result in zip(lessons, results, strict=True):
        if lesson.bad != (result.verdict != "pass"):
            wrong = (
                "the known defect {} would pass"
                if lesson.bad
                else "the good part {} would be rejected"
            )
            raise GyroscanError(f"nothing was taught, since {wrong.format(lesson.name)}")

    evidence = taught.evidence | {"proof": np.array(list(inspector.self_test_scores().values()))}
    evidence["lessons_bad"] = np.array([lesson.bad for lesson in lessons])
    for n, lesson in enumerate(lessons):
        evidence[f"lesson_{n}"] = np.frombuffer(lesson.image, np.uint8)
        evidence[f"lesson_name_{n}"] = np.frombuffer(lesson.name.encode(errors="replace"), np.uint8)
        if lesson.mask is not None:
            evidence[f"lesson_mask_{n}"] = np.frombuffer(png(lesson.mask.view(np.uint8)), np.uint8)
    return replace(taught, evidence=evidence), results[-len(new) :]


def _per_patch(heat: np.ndarray, features: np.ndarray) -> np.ndarray:
    return cv2.resize(heat, features.shape[1::-1], interpolation=cv2.INTER_AREA).ravel()


def _learn_good(detector: FeatureDetector, result: Inspection, heat: np.ndarray) -> None:
    """A good lesson only lowers scores, so the calibration still limits the false rejects."""
    arrays = result.output.arrays

    def unusual_patches(head: str | None) -> Tensor:
        features = arrays[f"{head}_features" if head else "features"]
        patch_heat = _per_patch(heat, features)
        chosen = np.argsort(-patch_heat)[
            : np.clip((patch_heat > UNUSUAL_HEAT).sum(), 4, MOST_PATCHES)
        ]
        return torch.from_numpy(features).flatten(0, 1)[chosen]

    frame = FrameFeatures(*(torch.from_numpy(arrays[name])[None] for name in ("grid", "token")))
    for head in detector.each_head():
        head.learn_good(GoodLesson(frame, unusual_patches))


def _defect(result: Inspection, heat: np.ndarray, mask: np.ndarray | None) -> Tensor:
    """The features of the most unusual patch, within the mask if there is one."""
    output = result.output
    features = output.arrays["features"]
    patch_heat = _per_patch(heat, features)
    if mask is not None:
        if mask.shape != (result.mask.height, result.mask.width) or not mask.any():
            raise GyroscanError("its mask must be of the same size, and white on the defect")
        cover = _per_patch(output.view.cut(mask.astype(np.float32), output.size), features)
        if not cover.any():
            raise GyroscanError("its mask marks nothing on the part")
        patch_heat = np.where(cover >= cover.max() / 2, patch_heat, -np.inf)
    return torch.from_numpy(features).flatten(0, 1)[patch_heat.argmax()]


def _with_weights(model: Model, detector: FeatureDetector) -> Model:
    config = detector.config
    sizes: dict[str, int] = {}
    for head in detector.each_head():
        sizes |= head.sizes()
    added = [name for name in detector.heads if name not in config.head_names]
    network = replace(
        config, heads=replace(config.heads, **sizes), head_names=(*config.head_names, *added)
    )
    return replace(model, spec=replace(model.spec, network=network), weights=detector.state_dict())


def _with_defects(model: Model, defects: Tensor) -> Model:
    """Adds examples to the taught head, and calibrates again with that head voting.

    That head is not fitted to good images. So the stored patches of good frames can calibrate it.
    """
    detector, spec, name = model.detector(), model.spec, TaughtHead.name
    assert isinstance(detector, FeatureDetector)
    config = detector.config
    good = torch.from_numpy(model.evidence["cells"]).float()  # [frames, patches, features]
    earlier = next((h for h in detector.each_head() if isinstance(h, TaughtHead)), None)
    sizes = replace(config.heads, defects=config.heads.defects + len(defects))
    detector.heads[name] = head = TaughtHead(sizes, config.backbone)
    head.learn_defects(defects, good.flatten(0, 1), earlier)
    model = _with_weights(model, detector)

    maps = head(TileFeatures(good)).values
    peaks = np.array([head.image_score(row) for row in maps.numpy()], np.float32)
    fusion = replace(
        spec.fusion,
        scales=spec.fusion.scales | {name: location_and_spread(peaks)},
        floors=spec.fusion.floors | {name: maps.median().item()},
    )
    # Not every calibration image has stored patches. The others reuse these scores in rotation.
    column = np.resize(peaks, len(spec.calibration.scores))
    column[model.evidence["cell_rows"]] = peaks
    spec, evidence = replace(model.spec, fusion=fusion), model.evidence | {f"score_{name}": column}
    return replace(model, spec=spec, evidence=evidence).with_rules(spec.rules)
