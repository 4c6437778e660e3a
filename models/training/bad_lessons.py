"""Learns the taught heads from all known defects, and calibrates with those heads voting.

They are not fitted to good images. So the stored features of good images can calibrate them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from models.detectors.features import FeatureConfig
from models.heads.base import FrameFeatures, Head, HeadsConfig, TileFeatures
from models.heads.novelty import NoveltyHead
from models.heads.taught import TaughtHead
from models.heads.taught_layout import TaughtLayoutHead
from models.numerics.linear import whitening
from models.runners.base import Arrays
from models.scoring.calibration import location_and_spread
from models.storage.held_out import Features, Record, record_arrays
from models.storage.model import Model
from models.training.defects import Defect

FEWEST_CANDIDATES = 32  # See `TaughtHead.score`.
# The shared vote leads the others by up to this much, once there are so many lessons.
MOST_LEAD, FULL_LESSONS = 1.5, 10
USEFUL_Z = 1.5  # It leads only if the lessons find each other better than this.


def with_defects(model: Model, defects: Sequence[Defect]) -> Model:
    spec, config = model.spec, model.spec.network
    assert isinstance(config, FeatureConfig)
    grids = torch.tensor(model.evidence["cell_grids"]).float()
    aligned = config.heads.wholes and grids[0].any()  # Format 3 and earlier stored no grids.
    sizes = replace(
        config.heads,
        defects=len(defects) + 1,
        taught_candidates=max(FEWEST_CANDIDATES, *(2 * defect.rank for defect in defects)),
        layout_defects=len(defects) if aligned else 0,
    )
    good = torch.tensor(model.evidence["cells"]).float()  # [frames, patches, features]
    taught, white = TaughtHead(sizes, config.backbone), whitening(good.flatten(0, 1), 0.1)
    left_out = []
    for n, defect in enumerate(defects if len(defects) > 1 else ()):
        taught.learn_defects([other.patches for other in (*defects[:n], *defects[n + 1 :])], white)
        left_out.append(_score(taught, defect.features, {}, sizes)[0])
    taught.learn_defects([defect.patches for defect in defects], white)
    heads: list[Head] = [taught]
    if sizes.layout_defects:
        heads.append(layout := TaughtLayoutHead(sizes, config.backbone))
        pairs = [(torch.tensor(d.features.grid), torch.tensor(d.grid_weights)) for d in defects]
        layout.learn_defects(pairs, grids)

    records, fusion, weights = model.records, spec.fusion, dict(model.weights)
    held_out = np.array(model.held_out_scores())
    for head in heads:
        records = _with_scores(records, held_out, head, sizes)
        scale = location_and_spread([row.scores[head.name] for row in records if row.counts])
        floor = taught(TileFeatures(good)).values.median().item() if head.local else scale[0]
        scales, floors = fusion.scales | {head.name: scale}, fusion.floors | {head.name: floor}
        fusion = replace(fusion, scales=scales, floors=floors)
        weights |= head.state_dict(prefix=f"heads.{head.name}.")

    sizes = replace(sizes, taught_offset=-_lead(left_out, *fusion.scales[taught.name]))
    names = tuple(dict.fromkeys([*config.head_names, *(head.name for head in heads)]))
    config = replace(config, heads=sizes, head_names=names)
    recipe = config.recipe
    for silent in set(spec.network.scorers) - spec.fusion.recipe.voters:  # Under rules of format 3.
        recipe = recipe.without(silent)
    spec = replace(spec, network=config, fusion=replace(fusion, recipe=recipe))
    return _on_the_scale_of(model, Model(spec, weights, model.evidence | record_arrays(records)))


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
    records: Sequence[Record], held_out: np.ndarray, head: Head, sizes: HeadsConfig
) -> list[Record]:
    """A record without features takes the head's score of one that scores alike."""
    found = {
        n: _score(head, row.features, row.maps, sizes)
        for n, row in enumerate(records)
        if row.features
    }
    known = np.array(list(found))
    nearest = known[np.abs(held_out[:, None] - held_out[known]).argmin(1)]
    results = (found.get(n, (found[nearest[n]][0], row.maps)) for n, row in enumerate(records))
    return [
        replace(row, scores=row.scores | {head.name: score}, maps=maps)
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
