"""Adds good images to a model, and works out the held-out scores that it has afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import torch
from torch import Tensor

from models.detectors.features import FeatureDetector
from models.heads.base import FrameFeatures, GoodLesson, Head, TileFeatures
from models.heads.novelty import NoveltyHead
from models.heads.taught import TaughtHead
from models.scoring.fusion import Fusion
from models.scoring.result import Inspection
from models.storage.held_out import Features, Record
from models.storage.model import Model
from models.training.evidence import MAP_PATCHES
from models.training.survey import duplicate_groups

UNUSUAL_HEAT = 0.3  # A lesson adds as many centres as it has patches with more heat than this.
# The fewest and the most patches that a lesson adds. One that passed holds little that is new.
PATCHES, PATCHES_IF_PASSED = (16, 64), (4, 16)
UNUSUAL_Z = 1.0
# Lessons with more false rejects than this share were picked, and are no fair sample of the line.
FAIR_SHARE = 0.1
RAREST = 0.05  # Nor is one whose p-value is below this share of the false-reject rate.


@dataclass(frozen=True)
class Reading:
    """A good lesson, as the model saw it before it was taught."""

    lesson: GoodLesson
    record: Record
    odd_for: set[str]  # The heads that find it unusual.
    surroundings: float

    @classmethod
    def of(cls, model: Model, result: Inspection, seen_before: bool) -> Reading:
        spec, output = model.spec, result.output
        arrays, heat = output.arrays, spec.fusion.heat(result.maps, spec.network.scorers)
        fewest, most = PATCHES_IF_PASSED if result.verdict == "pass" else PATCHES

        scorers = spec.network.scorers.items()
        local = [result.maps[n] for n, head in scorers if head.local and n != TaughtHead.name]

        def unusual(features: np.ndarray) -> Tensor:
            def per_patch(values: np.ndarray) -> np.ndarray:
                return cv2.resize(values, features.shape[1::-1], interpolation=cv2.INTER_AREA)

            # The worst patches of each head, since any one head can reject the part.
            ranks = np.min([np.argsort(np.argsort(-per_patch(m), None)) for m in local], 0)
            count = np.clip((per_patch(heat) > UNUSUAL_HEAT).sum(), fewest, most)
            return torch.from_numpy(features).flatten(0, 1)[np.argsort(ranks)[:count]]

        features = Features.of(output, {}, model.evidence["cells"].shape[1])
        own = {
            name.removesuffix("_features"): a for name, a in arrays.items() if "_features" in name
        }
        lesson = GoodLesson(
            FrameFeatures.of(arrays["grid"], arrays["token"]),
            unusual(arrays["features"]),
            {head: unusual(values) for head, values in own.items()},
        )
        scores = spec.network.raw_scores(arrays)
        small = output.rows * output.columns <= MAP_PATCHES // model.training_images
        maps = {name: arrays[name] for name in scores if small}
        record = Record(scores, maps, output.view, output.size, not seen_before, features)
        least = UNUSUAL_Z if result.verdict == "pass" else 0
        odd_for = {head for head, z in spec.fusion.standardise(scores).items() if z > least}
        return cls(lesson, record, odd_for, output.surroundings_peak)


def _learnt_by(head: Head, readings: Sequence[Reading]) -> list[GoodLesson]:
    return [r.lesson for r in readings if head.learns_usual or head.name in r.odd_for]


def with_good_lessons(model: Model, readings: Sequence[Reading]) -> Model:
    detector, old = model.detector(), model.records
    assert isinstance(detector, FeatureDetector)
    records = [*old, *(reading.record for reading in readings)]
    # No image may be judged by a lesson that is a copy of it. Copies also count only once.
    pictures = {n: row.features.thumbnail for n, row in enumerate(records) if row.features}
    groups = dict(zip(pictures, duplicate_groups(np.stack([*pictures.values()])), strict=True))
    firsts = {group: n for n, group in reversed(groups.items())}
    for n, group in groups.items():
        others = [r for m, r in enumerate(readings, len(old)) if groups[m] != group]
        records[n] = _lowered(records[n], detector, others)
        if n >= len(old) and firsts[group] != n:
            records[n] = replace(records[n], counts=False)

    scores = np.array(model.with_records(records).held_out_scores())
    for n in _picked(model, scores[len(old) :]) + len(old):
        records[n] = replace(records[n], counts=False)

    for head in detector.each_head():
        for lesson in _learnt_by(head, readings):
            head.learn_good(lesson)
    sizes = {name: size for head in detector.each_head() for name, size in head.sizes().items()}
    spec, config = model.spec, detector.config
    spec = replace(spec, network=replace(config, heads=replace(config.heads, **sizes)))
    # Lessons lower some heads more than others. Each must keep its say.
    spec = replace(spec, fusion=_measured_again(spec.fusion, records))
    objects = max(reading.surroundings for reading in readings)
    if objects and (locator := spec.tiling.locator):
        spec = replace(spec, tiling=replace(spec.tiling, locator=locator.allowing(objects)))
    taught = replace(model, spec=spec, weights=detector.state_dict())
    return taught.with_records(records).calibrated(spec.seam)


def _measured_again(fusion: Fusion, records: Sequence[Record]) -> Fusion:
    counted = [row for row in records if row.counts]
    medians = [
        fusion.floors | {name: float(np.median(values)) for name, values in row.maps.items()}
        for row in counted
    ]
    measured = Fusion.measure(fusion.recipe, [row.scores for row in counted], medians)
    # The stored map of the taught head is 0 apart from its unusual patches.
    kept = {name: floor for name, floor in fusion.floors.items() if name == TaughtHead.name}
    return replace(measured, floors=measured.floors | kept)


def _picked(model: Model, scores: np.ndarray) -> np.ndarray:
    """The lessons that were given because they were rejected. They must not raise the threshold."""
    spec = model.spec
    above = scores > spec.threshold
    rarest = RAREST * spec.calibration.p_value(spec.threshold)
    rare = np.array([spec.calibration.p_value(score) < rarest for score in scores])
    return np.flatnonzero(above if above.mean() > FAIR_SHARE else rare)


def _lowered(record: Record, detector: FeatureDetector, readings: Sequence[Reading]) -> Record:
    """The record, as it would be had its heads learnt these lessons too."""
    if not (record.maps and (kept := record.features)):
        return record
    patches = TileFeatures(torch.tensor(kept.patches).float())
    frame = FrameFeatures.of(kept.grid, kept.token)
    maps, shape = dict(record.maps), record.maps[NoveltyHead.name].shape
    for head in detector.each_head():
        if head.name not in maps or not (lessons := _learnt_by(head, readings)):
            continue
        values = maps[head.name] = maps[head.name].copy()
        if not head.local:
            values[:] = head.after_lessons(torch.from_numpy(values), frame, lessons).numpy()
        elif values.shape == shape:
            before = torch.from_numpy(values.flat[kept.places] / kept.weights)
            after = head.after_lessons(before, patches, lessons).numpy()
            values.flat[kept.places] = after * kept.weights
    return replace(record, maps=maps, scores=record.scores | detector.config.raw_scores(maps))
