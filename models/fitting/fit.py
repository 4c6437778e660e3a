"""The whole fit: sample the good images, score each with heads that never saw it, calibrate."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models import trunks
from models.calibration import Calibration, Fusion, raw_scores
from models.cuda_runner import runner_for
from models.detector import Detector, Heads, HeadsConfig
from models.errors import BadFolder, or_raise
from models.fitting import evidence
from models.fitting.sampling import Sample, sample
from models.fitting.survey import duplicate_groups, survey
from models.fitting.training import train_heads
from models.frames import Frame, open_frames
from models.images import Photo
from models.limits import Limits
from models.model import Model, Rules, Spec
from models.presets import Preset
from models.runner import Runner

FOLDS = 4
CALIBRATION_IMAGES = 1000  # At most, unless the chosen rate needs more.
OUTLIER = 8.0  # Deviations above the other good images.

Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


@dataclass(frozen=True)
class Fitted:
    model: Model
    copies: int  # Images that repeat another, exactly or nearly.
    suspects: list[Path]  # Left out because they look defective, worst first.


def fit(
    files: Sequence[Path],
    preset: Preset,
    rules: Rules,
    *,
    trunk_weights: Path | None = None,
    bit_depth: int | None = None,
    device: str = "auto",
    seed: int = 0,
    keep_outliers: bool = False,
    progress: Progress = lambda items, label, total: items,
) -> Fitted:
    found = survey(progress(files, "Checking files", len(files)))
    _require_enough(len(found.files))
    tiling, bit_depth = preset.tiling, bit_depth or found.bit_depth
    trunk = trunks.pretrained(trunk_weights or preset.weights.fetch(), preset.taps)
    weights = trunk.state_dict(prefix="trunk.")  # Before a runner narrows and packs it.

    def frames(images: Iterable[int]) -> Iterator[Frame]:
        return map(or_raise, open_frames([found.files[i] for i in images], tiling, bit_depth))

    def runner(heads: Heads) -> Runner:
        return runner_for(Detector(trunk, heads), device)

    torch.manual_seed(seed)
    count, plans = len(found.files), [tiling.plan(*size) for size in found.sizes]
    reader = runner(Heads(preset.heads, trunk.config.features))

    def read(label: str, halve: bool) -> Sample:
        return sample(progress(frames(range(count)), label, count), plans, reader, seed, halve)

    features = read("Reading images", halve=preset.heads.detail)
    detail = read("Reading their detail", halve=False) if preset.heads.detail else None

    def train(images: np.ndarray) -> tuple[Heads, HeadsConfig]:
        chosen = torch.from_numpy(images)
        return train_heads(features, chosen, preset.heads, preset.training, detail)

    groups = duplicate_groups(features.thumbnails)
    distinct = int(groups.max()) + 1
    _require_enough(distinct)
    rank = np.random.default_rng(seed).permutation(distinct)[groups]
    # One image speaks for each group of near-copies, and a group stays in one fold.
    most = max(CALIBRATION_IMAGES, round(5 / rules.false_reject_rate))
    speakers = np.unique(rank, return_index=True)[1][:most]
    held_out: list[evidence.HeldOut] = []
    for fold in progress(range(FOLDS), "Training and calibrating", FOLDS):
        seen = rank % FOLDS != fold
        reader = runner(train(seen)[0])
        unseen = [int(image) for image in speakers if not seen[image]]
        for image, frame in zip(unseen, frames(unseen), strict=True):
            held_out.append(evidence.HeldOut.of(image, frame.read(reader)))

    suspects = [] if keep_outliers else _outliers(held_out)
    held_out = [row for row in held_out if row.image not in suspects]
    fusion, scores = _fused(held_out)
    heads, config = train(~np.isin(groups, groups[suspects]))
    weights |= heads.state_dict(prefix="heads.")
    spec = Spec(
        preset=preset.name,
        images=count,
        frame_size=Counter(found.sizes).most_common(1)[0][0],
        bit_depth=bit_depth,
        tiling=tiling,
        trunk=trunk.config,
        heads=config,
        fusion=fusion,
        calibration=Calibration(scores),
        limits=Limits.around([row.look for row in held_out]),
        rules=rules,
    )

    folder = os.path.commonpath([file.absolute().parent for file in found.files])
    kept = evidence.tables(held_out, [os.path.relpath(file, folder) for file in found.files])
    kept |= evidence.features(features, [row.image for row in held_out])
    kept["image_rows"] = np.array(rows := evidence.images_to_keep(scores))
    for index, frame in enumerate(frames(held_out[row].image for row in rows)):
        kept[f"image_{index}"] = evidence.small_copy(frame)
    proof = Frame(Photo(kept["image_0"].tobytes()), tiling, bit_depth).read(runner(heads))
    kept["proof"] = np.array([fusion.fuse(raw_scores(proof.arrays))])

    left_out = [found.files[image] for image in suspects]
    return Fitted(Model(spec, weights, kept), len(files) - distinct, left_out)


def _fused(held_out: Sequence[evidence.HeldOut]) -> tuple[Fusion, list[float]]:
    fusion = Fusion.measure([row.scores for row in held_out], [row.medians for row in held_out])
    return fusion, [fusion.fuse(row.scores) for row in held_out]


def _outliers(held_out: Sequence[evidence.HeldOut]) -> list[int]:
    """Images that stand far above a gap in the scores, worst first.

    One defect among the good images would otherwise set the threshold, and let its like pass.
    A long tail without a gap is the product's own variety, and stays.
    """
    scores = np.array(_fused(held_out)[1])
    order = np.argsort(-scores)
    low, median, high = np.quantile(scores, [0.16, 0.5, 0.84])
    heights = (scores[order] - median) / max((high - low) / 2, 1e-6)
    for count in range(len(scores) // 10, 0, -1):
        if heights[count - 1] > max(OUTLIER, 2 * heights[count]):
            return [held_out[row].image for row in order[:count]]
    return []


def _require_enough(images: int) -> None:
    if images < FOLDS:
        raise BadFolder(
            f"fitting needs at least {FOLDS} different good images and found {images}; "
            "copies of one image count once"
        )
