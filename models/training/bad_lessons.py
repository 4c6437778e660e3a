"""Learns the taught heads from all known defects, and calibrates with those heads voting.

They need little of the good images. So the stored features of those can calibrate them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from models.detectors.features import FeatureConfig
from models.heads.base import FrameFeatures, Head, HeadsConfig, TileFeatures
from models.heads.novelty import NoveltyHead
from models.heads.scorer import PEAK_PATCHES
from models.heads.taught import TaughtHead
from models.heads.taught_layout import TaughtLayoutHead
from models.numerics.linear import whitening
from models.runners.base import Arrays
from models.scoring.calibration import location_and_spread
from models.storage.held_out import Features, Record
from models.storage.model import Model
from models.training.defects import Defect
from models.training.screening import FOLDS

FEWEST_CANDIDATES = 32  # See `TaughtHead.score`.
# The shared vote leads the others by up to this much, once there are so many lessons.
MOST_LEAD, FULL_LESSONS = 1.5, 10
USEFUL_Z = 1.5  # It leads only if the lessons find each other better than this.


def with_defects(model: Model, defects: Sequence[Defect]) -> Model:
    spec, config, records = model.spec, model.spec.network, model.records
    assert isinstance(config, FeatureConfig)
    backbone = config.backbone
    good = {n: row.features for n, row in enumerate(records) if row.features}
    # Format 3 and earlier stored no grids.
    aligned = config.heads.wholes and all(kept.grid.any() for kept in good.values())
    sizes = replace(
        config.heads,
        defects=len(_examples(defects)) + 1,
        taught_candidates=max(FEWEST_CANDIDATES, *(2 * defect.rank for defect in defects)),
        taught_peak=min(PEAK_PATCHES, max(len(defect.patches) for defect in defects)),
        layout_defects=len(defects) if aligned else 0,
    )

    def patch_head(seen: Sequence[Features]) -> TaughtHead:
        head = TaughtHead(sizes, backbone)
        patches = torch.tensor(np.concatenate([kept.patches for kept in seen]))
        head.learn_defects(_examples(defects), whitening(patches, 0.1))
        return head

    def layout_head(seen: Sequence[Features]) -> TaughtLayoutHead:
        head = TaughtLayoutHead(sizes, backbone)
        pairs = [(torch.tensor(d.features.grid), torch.tensor(d.grid_weights)) for d in defects]
        head.learn_defects(pairs, torch.tensor(np.array([kept.grid for kept in seen])).float())
        return head

    fusion, weights, held_out = spec.fusion, dict(model.weights), np.array(model.held_out_scores())
    fold_of = {n: index % FOLDS for index, n in enumerate(good)}
    cells = TileFeatures(torch.tensor(model.evidence["cells"]).float())
    heads: list[Head] = []
    for learn in (patch_head, layout_head)[: 2 if aligned else 1]:
        heads.append(head := learn(list(good.values())))
        # Whitening flatters the images that it was fitted on, so each is scored without its fold.
        folds = [learn([good[n] for n in good if fold_of[n] != fold]) for fold in range(FOLDS)]
        scorers = {n: folds[fold] for n, fold in fold_of.items()}
        records = _with_scores(records, held_out, scorers, sizes)
        scale = location_and_spread([row.scores[head.name] for row in records if row.counts])
        floor = head(cells).values.median().item() if head.local else scale[0]
        scales, floors = fusion.scales | {head.name: scale}, fusion.floors | {head.name: floor}
        fusion = replace(fusion, scales=scales, floors=floors)
        weights |= head.state_dict(prefix=f"heads.{head.name}.")

    left_out = _left_out(patch_head(list(good.values())), defects, sizes)
    sizes = replace(sizes, taught_offset=-_lead(left_out, *fusion.scales[TaughtHead.name]))
    names = tuple(dict.fromkeys([*config.head_names, *(head.name for head in heads)]))
    config = replace(config, heads=sizes, head_names=names)
    recipe = config.recipe
    for silent in set(spec.network.scorers) - spec.fusion.recipe.voters:  # Under rules of format 3.
        recipe = recipe.without(silent)
    spec = replace(spec, network=config, fusion=replace(fusion, recipe=recipe))
    return _on_the_scale_of(model, Model(spec, weights, model.evidence).with_records(records))


def _examples(defects: Sequence[Defect]) -> list[Tensor]:
    single = [row[None] for defect in defects if defect.by_heart for row in defect.patches]
    return [*(defect.patches for defect in defects), *single]


def _left_out(head: TaughtHead, defects: Sequence[Defect], sizes: HeadsConfig) -> list[float]:
    """The score of each lesson, when the head has learnt only the others."""
    scores = []
    for n, defect in enumerate(defects if len(defects) > 1 else ()):
        head.learn_defects(_examples([*defects[:n], *defects[n + 1 :]]), head.whiten.weight)
        scores.append(_score(head, defect.features, {}, sizes)[0])
    return scores


def _lead(left_out: Sequence[float], mean: float, deviation: float) -> float:
    """Where defects are alike, the lessons say more than the other heads. Elsewhere, less."""
    if not left_out:
        return 0.0
    most = MOST_LEAD * min(1.0, len(left_out) / FULL_LESSONS)
    return float(np.clip((np.mean(left_out) - mean) / deviation - USEFUL_Z, -MOST_LEAD, most))


def _score(head: Head, kept: Features, maps: Arrays, sizes: HeadsConfig) -> tuple[float, Arrays]:
    """The head's score for stored features, and the `maps`, if any, with the head's own."""
    if not head.local:
        values = head(FrameFeatures.of(kept.grid, kept.token))[0].numpy()
        return head.image_score(values), maps and maps | {head.name: values}
    values = head(TileFeatures(torch.tensor(kept.patches).float())).values.numpy() * kept.weights
    if not maps:
        return head.score({head.name: values, NoveltyHead.name: -np.arange(len(values))}, sizes), {}
    maps = maps | {head.name: np.zeros_like(maps[NoveltyHead.name])}
    maps[head.name].flat[kept.places] = values
    return head.score(maps, sizes), maps


def _with_scores(
    records: Sequence[Record], held_out: np.ndarray, heads: Mapping[int, Head], sizes: HeadsConfig
) -> list[Record]:
    """A record without features takes the head's score of one that scores alike."""
    found = {
        n: _score(heads[n], row.features, row.maps, sizes)
        for n, row in enumerate(records)
        if row.features
    }
    known, name = np.array(list(found)), next(iter(heads.values())).name
    nearest = known[np.abs(held_out[:, None] - held_out[known]).argmin(1)]
    results = (found.get(n, (found[nearest[n]][0], row.maps)) for n, row in enumerate(records))
    return [
        replace(row, scores=row.scores | {name: score}, maps=maps)
        for row, (score, maps) in zip(records, results, strict=True)
    ]


def _on_the_scale_of(old: Model, new: Model) -> Model:
    """Good parts score about as high as before, so a fixed threshold keeps its false rejects."""

    def high_scores(model: Model) -> float:
        scores = np.sort(model.calibrated(model.spec.seam).spec.calibration.scores)
        return float(scores[-1 - len(scores) // 20 :].mean())

    fusion = new.spec.fusion
    fusion = replace(fusion, recipe=fusion.recipe.lowered(high_scores(new) - high_scores(old)))
    return replace(new, spec=replace(new.spec, fusion=fusion)).calibrated(new.spec.seam)
