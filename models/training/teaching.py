"""Corrects a model from a few images, without its training folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from models.detectors.features import FeatureConfig, FeatureDetector, Likeness
from models.errors import GyroscanError, naming
from models.geometry.layers import NearestCentre
from models.images.photo import Photo
from models.inspector import Inspection, Inspector
from models.numerics.linear import spectrum
from models.scoring.calibration import location_and_spread
from models.scoring.pictures import png
from models.storage.model import Model

UNUSUAL = 0.3  # Heat from which a good lesson's patch becomes a centre.
MOST_PATCHES = 64  # Of one good lesson.
MOST_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Lesson:
    name: str
    image: bytes
    bad: bool
    mask: np.ndarray | None = None  # Where the defect is, if the model cannot tell.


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
    """The corrected model, and its results on the new lessons. Every lesson so far must hold."""
    detector, lessons = model.detector(), [*lessons_of(model), *new]
    if not isinstance(detector, FeatureDetector):
        raise GyroscanError("a model of --preset paper cannot be taught: fit it again")
    if sum(len(lesson.image) for lesson in lessons) > MOST_BYTES:
        raise GyroscanError(
            f"a model keeps at most {MOST_BYTES >> 20} MiB of lessons: fit it again"
        )
    reader, defects = Inspector(model, device, with_features=True), []
    for lesson in new:
        with naming(lesson.name):
            result = reader.inspect(lesson.image)
            if result.reason:
                raise GyroscanError(f"an uninspectable frame teaches nothing ({result.reason})")
            heat = model.spec.fusion.heat(result.output.arrays)
            if lesson.bad:
                defects.append(_defect(result, heat, lesson.mask))
            else:
                _admit(detector, result, heat)

    taught = _with_weights(model, detector)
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

    evidence = taught.evidence | {"proof": np.array([inspector.self_test_score()])}
    evidence["lessons_bad"] = np.array([lesson.bad for lesson in lessons])
    for n, lesson in enumerate(lessons):
        evidence[f"lesson_{n}"] = np.frombuffer(lesson.image, np.uint8)
        evidence[f"lesson_name_{n}"] = np.frombuffer(lesson.name.encode(errors="replace"), np.uint8)
        if lesson.mask is not None:
            evidence[f"lesson_mask_{n}"] = np.frombuffer(png(lesson.mask.view(np.uint8)), np.uint8)
    return replace(taught, evidence=evidence), results[-len(new) :]


def _on_grid(heat: np.ndarray, features: np.ndarray) -> np.ndarray:
    return cv2.resize(heat, features.shape[1::-1], interpolation=cv2.INTER_AREA).ravel()


def _admit(detector: FeatureDetector, result: Inspection, heat: np.ndarray) -> None:
    """Makes centres of what is unusual in a good part.

    More centres only bring good parts nearer, so the calibration still bounds false rejects.
    """
    heads, arrays = detector.heads, result.output.arrays

    def unusual(name: str) -> Tensor:
        patches = _on_grid(heat, arrays[name])
        chosen = np.argsort(-patches)[: np.clip((patches > UNUSUAL).sum(), 4, MOST_PATCHES)]
        return torch.from_numpy(arrays[name]).flatten(0, 1)[chosen]

    places = heads.novelty.embed(unusual("features"))
    if heads.excused:
        heads.excused.add(places)
    else:
        heads.excused = NearestCentre(heads.novelty.space, places.shape[1], len(places))
        heads.excused.place(places)
    heads.flaw.centres.add(heads.flaw.embed(unusual("features")))
    if heads.detail:
        heads.detail.centres.add(heads.detail.embed(unusual("detail_features")))
    for svdd, name in ((heads.layout, "grid"), (heads.positions, "grid"), (heads.whole, "token")):
        if svdd:
            svdd.centres.add(svdd.embed(torch.from_numpy(arrays[name])[None]).transpose(0, 1))


def _defect(result: Inspection, heat: np.ndarray, mask: np.ndarray | None) -> Tensor:
    """The features of the most unusual patch, within the mask if there is one."""
    features = result.output.arrays["features"]
    patches = _on_grid(heat, features)
    if mask is not None:
        if mask.shape != (result.mask.height, result.mask.width) or not mask.any():
            raise GyroscanError("its mask must be of the same size, and white on the defect")
        cover = _on_grid(mask.astype(np.float32), features)
        patches = np.where(cover >= cover.max() / 2, patches, -np.inf)
    return torch.from_numpy(features).flatten(0, 1)[patches.argmax()]


def _with_weights(model: Model, detector: FeatureDetector) -> Model:
    network, heads = model.spec.network, detector.heads
    assert isinstance(network, FeatureConfig)
    sizes = replace(
        network.heads,
        taught_good_patches=heads.excused.count if heads.excused else 0,
        detail_centres=heads.detail.centres.count if heads.detail else 0,
        layouts=heads.layout.centres.count,
        positions=heads.positions.centres.count,
        wholes=heads.whole.centres.count if heads.whole else 0,
        defects=heads.taught.examples.out_features if heads.taught else 0,
    )
    spec = replace(model.spec, network=replace(network, heads=sizes))
    return replace(model, spec=spec, weights=detector.state_dict())


def _with_defects(model: Model, defects: Tensor) -> Model:
    """Adds examples to the `taught` head, and calibrates again with that head voting.

    The head is fitted to no good image, so the stored patches of good frames are unseen by it.
    """
    detector, spec = model.detector(), model.spec
    assert isinstance(detector, FeatureDetector)
    patches = torch.from_numpy(model.evidence["cells"]).float()  # [frames, patches, features]
    variances, axes = spectrum(patches.flatten(0, 1), 0.1)
    likeness = Likeness.of(axes * variances[:, None] ** -0.5, defects, detector.heads.taught)
    detector.heads.taught = likeness
    model = _with_weights(model, detector)

    maps = likeness(patches)
    peaks = maps.amax(1).numpy()
    fusion = replace(
        spec.fusion,
        scales=spec.fusion.scales | {"taught": location_and_spread(peaks)},
        floors=spec.fusion.floors | {"taught": maps.median().item()},
    )
    # Calibration images whose patches were not kept take the scores of those that were, in turn.
    column = np.resize(peaks, len(spec.calibration.scores))
    column[model.evidence["cell_rows"]] = peaks
    spec, evidence = replace(model.spec, fusion=fusion), model.evidence | {"score_taught": column}
    return replace(model, spec=spec, evidence=evidence).with_rules(spec.rules)
