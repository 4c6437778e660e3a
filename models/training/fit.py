"""Fits a model: samples the good images, scores them as held-out images, and calibrates."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from models.errors import BadFolder
from models.heads.novelty import NoveltyHead
from models.heads.whole import WholeHead
from models.images.levels import Levels
from models.progress import Progress
from models.runners.base import runner_for
from models.scoring.calibration import ALIGNED_CAUTION, OTHER_CAUTION, Calibration
from models.scoring.disc import DiscProjection
from models.scoring.frames import read_8_bits
from models.scoring.limits import Limits
from models.scoring.rules import Rules
from models.storage.model import Model, Spec
from models.training import evidence, framing, product, rounding
from models.training.feature_learner import FeatureLearner
from models.training.job import Job
from models.training.presets import Preset
from models.training.screening import FOLDS, Screening
from models.training.survey import duplicate_groups, survey

CALIBRATION_IMAGES = 1000  # At most, unless the chosen rate needs more.
MOST_LISTED = 5  # The longest that `Fitted.most_unusual` can be.


@dataclass(frozen=True)
class Fitted:
    model: Model
    copies: int  # Images that repeat another, exactly or nearly.
    suspects: list[Path]  # Left out because they look defective, worst first.
    most_unusual: list[Path]  # The highest-scoring images that were kept. They set the threshold.
    not_located: str | None  # Why the whole frame is inspected, if `fit` looked for a part.


def fit(
    files: Sequence[Path],
    preset: Preset,
    rules: Rules,
    *,
    region: framing.RegionChoice = "part",
    backbone_weights: Path | None = None,
    bit_depth: int | None = None,
    mosaic: str | None = None,
    device: str = "auto",
    seed: int = 0,
    keep_outliers: bool = False,
    run_folder: Path | None = None,
    progress: Progress = lambda items, label, total: items,
) -> Fitted:
    """A long training keeps its state in `run_folder`, and resumes from what it finds there."""
    # Shuffle, because `Oddness` compares images in groups and defects may be next to each other.
    if preset.cross_fitted:
        files = [files[index] for index in np.random.default_rng(seed).permutation(len(files))]
    found = survey(progress(files, "Checking files", len(files)), mosaic)
    _require_enough(len(found.files), preset)
    job = Job(
        found,
        preset.tiling,
        replace(Levels(bit_depth) if bit_depth else found.levels, mosaic=mosaic),
        device,
        seed,
        progress,
        backbone_weights,
        run_folder,
    )
    job, not_located = framing.choose(job, preset, region)
    torch.manual_seed(seed)
    learner = preset.learner(job)
    groups = duplicate_groups(learner.thumbnails)
    distinct = int(groups.max()) + 1
    _require_enough(distinct, preset)

    most = max(CALIBRATION_IMAGES, round(5 / rules.false_reject_rate))
    screening = Screening(job, learner, groups, most)
    if isinstance(learner, FeatureLearner):
        screened = screening.every_fold(keep_outliers, np.array(learner.oddness.scores))
    else:
        screened = screening.one_fold(keep_outliers)
    held_out, suspects, trained = screened.good, screened.suspects, screened.trained
    left_out = [found.files[image] for image in suspects]
    _require_enough(distinct - len(set(groups[suspects])), preset, left_out)
    fusion = evidence.HeldOut.fusion(trained.network.recipe, held_out)
    scores = [fusion.fuse(row.scores) for row in held_out]
    if preset.cross_fitted:
        trained = learner.train(~np.isin(groups, groups[suspects]))

    runner = runner_for(trained.network.restore(trained.weights, with_features=True), device)
    kept, outputs = evidence.gather(job, runner, held_out, scores, suspects)
    aligned = WholeHead.name in fusion.scales
    limits = Limits.around(
        [row.stats for row in held_out],
        max(row.near_glare for row in held_out),
        [found.sizes[row.image] for row in held_out],
        job.tiling,
    )
    spec = Spec(
        preset=preset.name,
        images=len(found.files),
        frame_size=Counter(found.sizes).most_common(1)[0][0],
        levels=job.levels,
        tiling=replace(job.tiling, aspects=limits.aspects),
        network=trained.network,
        fusion=fusion,
        calibration=Calibration(scores, ALIGNED_CAUTION if aligned else OTHER_CAUTION),
        limits=limits,
        rules=rules,
        projection=DiscProjection.of(kept["embeddings"], trained.network.curvature),
        pixel_levels=evidence.pixel_levels(held_out),
        own_areas=True,
    )
    if isinstance(learner, FeatureLearner):
        tile = job.tiling.plan(*spec.frame_size).blank_tile()
        novelty = fusion.floors[NoveltyHead.name]
        spec = replace(
            spec,
            likeness=product.likeness(outputs, runner, tile, 0 if aligned else novelty),
            handedness=product.handedness(job, [row.image for row in held_out]),
        )

    output = read_8_bits(kept["image_0"].tobytes(), job.tiling, runner)
    self_test = fusion.self_test_scores(trained.network.raw_scores(output.arrays))
    kept["proof"] = np.array(list(self_test.values()))

    highest = np.argsort(scores)[::-1][: min(MOST_LISTED, max(1, len(scores) // 5))]
    most_unusual = [found.files[held_out[row].image] for row in highest]
    model = Model(spec, trained.weights, kept)
    if isinstance(learner, FeatureLearner) and rounding.needs_float32(model):
        model = replace(model, spec=replace(spec, needs_float32=True))
    return Fitted(model, len(files) - distinct, left_out, most_unusual, not_located)


def _require_enough(images: int, preset: Preset, suspects: Sequence[Path] = ()) -> None:
    least = FOLDS if preset.cross_fitted else FOLDS**2
    if images < least:
        named = f"; these look defective: {', '.join(map(str, suspects))}" if suspects else ""
        raise BadFolder(
            f"fitting needs at least {least} different good images and found {images}; "
            f"copies of one image count once{named}"
        )
