"""The whole fit: sample the good images, score each with heads that never saw it, calibrate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from models.calibration import Calibration
from models.cuda_runner import runner_for
from models.errors import BadFolder
from models.fitting import evidence
from models.fitting.job import Job, Learner, Progress, Trained
from models.fitting.survey import duplicate_groups, survey
from models.frames import Frame
from models.fusion import Fusion, Recipe
from models.images import Photo
from models.limits import Limits
from models.model import Model, Spec
from models.network import restore
from models.presets import Preset
from models.projection import Projection
from models.rules import Rules

FOLDS = 4
CALIBRATION_IMAGES = 1000  # At most, unless the chosen rate needs more.
OUTLIER = 8.0  # Deviations above the other good images.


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
    run_folder: Path | None = None,
    progress: Progress = lambda items, label, total: items,
) -> Fitted:
    """A long training keeps its state in `run_folder`, and resumes from what it finds there."""
    found = survey(progress(files, "Checking files", len(files)))
    _require_enough(len(found.files), preset)
    job = Job(
        found,
        preset.tiling,
        bit_depth or found.bit_depth,
        device,
        seed,
        progress,
        trunk_weights,
        run_folder,
    )
    torch.manual_seed(seed)
    learner = preset.learner(job)
    groups = duplicate_groups(learner.thumbnails)
    distinct = int(groups.max()) + 1
    _require_enough(distinct, preset)

    rank = np.random.default_rng(seed).permutation(distinct)[groups]
    most = max(CALIBRATION_IMAGES, round(5 / rules.false_reject_rate))
    held_out, trained = _hold_out(job, learner, rank, most, preset.cross_fitted)
    suspects = [] if keep_outliers else _outliers(trained.network.recipe, held_out)
    held_out = [row for row in held_out if row.image not in suspects]
    fusion, scores = _fused(trained.network.recipe, held_out)
    if preset.cross_fitted:
        trained = learner.train(~np.isin(groups, groups[suspects]))

    runner = runner_for(restore(trained.network, trained.weights, with_features=True), device)
    kept = evidence.gather(job, runner, held_out, scores, suspects)
    limits = Limits.around([row.look for row in held_out])
    spec = Spec(
        preset=preset.name,
        images=len(found.files),
        frame_size=Counter(found.sizes).most_common(1)[0][0],
        bit_depth=job.bit_depth,
        tiling=replace(job.tiling, aspects=limits.aspects),
        network=trained.network,
        fusion=fusion,
        calibration=Calibration(scores),
        limits=limits,
        rules=rules,
        projection=Projection.of(kept["embeddings"], trained.network.curvature),
        pixel_levels=evidence.pixel_levels(held_out),
    )

    proof = Frame(Photo(kept["image_0"].tobytes()), job.tiling, job.bit_depth).read(runner)
    kept["proof"] = np.array([fusion.proof(proof.arrays)])

    left_out = [found.files[image] for image in suspects]
    return Fitted(Model(spec, trained.weights, kept), len(files) - distinct, left_out)


def _hold_out(
    job: Job, learner: Learner, rank: np.ndarray, most: int, every_fold: bool
) -> tuple[list[evidence.HeldOut], Trained]:
    """One image speaks for each group of near-copies, and a group stays in one fold."""
    speakers, held_out = np.unique(rank, return_index=True)[1][:most], []
    folds = job.progress(range(FOLDS), "Training and calibrating", FOLDS) if every_fold else [0]
    for fold in folds:
        seen = rank % FOLDS != fold
        trained, unseen = learner.train(seen), [int(image) for image in speakers if not seen[image]]
        runner = runner_for(restore(trained.network, trained.weights), job.device)
        for image, frame in zip(unseen, job.frames(unseen), strict=True):
            held_out.append(evidence.HeldOut.of(image, frame.read(runner)))
    return held_out, trained


def _fused(recipe: Recipe, held_out: Sequence[evidence.HeldOut]) -> tuple[Fusion, list[float]]:
    raw = [row.scores for row in held_out]
    fusion = Fusion.measure(recipe, raw, [row.medians for row in held_out])
    return fusion, [fusion.fuse(scores) for scores in raw]


def _outliers(recipe: Recipe, held_out: Sequence[evidence.HeldOut]) -> list[int]:
    """Images that stand far above a gap in the scores, worst first.

    One defect among the good images would otherwise set the threshold, and let its like pass.
    A long tail without a gap is the product's own variety, and stays.
    """
    scores = np.array(_fused(recipe, held_out)[1])
    order = np.argsort(-scores)
    low, median, high = np.quantile(scores, [0.16, 0.5, 0.84])
    heights = (scores[order] - median) / max((high - low) / 2, 1e-6)
    for count in range(len(scores) // 10, 0, -1):
        if heights[count - 1] > max(OUTLIER, 2 * heights[count]):
            return [held_out[row].image for row in order[:count]]
    return []


def _require_enough(images: int, preset: Preset) -> None:
    least = FOLDS if preset.cross_fitted else FOLDS**2
    if images < least:
        raise BadFolder(
            f"fitting needs at least {least} different good images and found {images}; "
            "copies of one image count once"
        )
