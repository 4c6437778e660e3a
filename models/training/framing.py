"""Chooses what of a frame is inspected, and at what resolution."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Literal

import numpy as np

from models.backbones.base import BACKBONES
from models.errors import GyroscanError
from models.images import foreground
from models.images.datasets import opened
from models.images.locator import Locator
from models.images.photo import Photo
from models.images.tiling import Region
from models.runners.base import Runner, runner_for
from models.scoring.frames import Frame
from models.training.feature_learner import feature_config
from models.training.job import Job
from models.training.locating import NoSinglePart, learn
from models.training.presets import FeaturePreset, Preset
from models.training.sampling import PATCHES

LOCATING_IMAGES = 200
LEAST_REGION = 16
FEWEST_PATCHES, MOST_PATCHES = 25, 4096  # That a time limit can give.
SERVICE_MS = 3.0  # What a request costs apart from decoding and the model.
SPARE = 1.05  # Times vary a little between runs.
TIMINGS = 7

# The located part if there is one, the whole frame, or x, y, width and height in pixels.
RegionChoice = Literal["part", "all"] | tuple[int, int, int, int]


def choose(job: Job, preset: Preset, region: RegionChoice) -> tuple[Job, str | None]:
    """The job with its final tiling. If no part could be located, also the reason."""
    tiling, not_located = job.tiling, None
    if isinstance(region, tuple):
        tiling = replace(tiling, region=_shares(region, job.found.sizes))
    if isinstance(preset, FeaturePreset):
        try:
            tiling = replace(tiling, locator=_locator(job) if region == "part" else None)
        except NoSinglePart as reason:
            not_located = str(reason)
        tiling = replace(tiling, patches=_patches(replace(job, tiling=tiling), preset))
    return replace(job, tiling=tiling), not_located


def _shares(box: tuple[int, int, int, int], sizes: Sequence[tuple[int, int]]) -> Region:
    if len(set(sizes)) > 1:
        raise GyroscanError("--region needs images that all have one size")
    (x, y, width, height), (frame_width, frame_height) = box, sizes[0]
    right, bottom = (x + width) / frame_width, (y + height) / frame_height
    if max(right, bottom) > 1 or min(width, height) < LEAST_REGION:
        raise GyroscanError(
            f"the region must lie inside the frame of {frame_width} x {frame_height} px, "
            f"and be at least {LEAST_REGION} px wide and high"
        )
    return x / frame_width, y / frame_height, right, bottom


def _locator(job: Job) -> Locator:
    aspects = [width / height for width, height in job.found.sizes]
    if max(aspects) > 1.02 * min(aspects):
        raise NoSinglePart("the frames have different shapes")
    width, height = job.found.sizes[0]
    if min(width, height) < foreground.LEAST_SIDE * max(1, foreground.scale_for(width, height)):
        raise NoSinglePart("the frames are too small or too narrow to look for a part in them")
    smalls, files = [], sorted(job.found.files)
    files = files[:: math.ceil(len(files) / LOCATING_IMAGES)]
    for file in job.progress(files, "Locating the part", len(files)):
        with opened(file) as data:
            photo = Photo(data)
            scale = foreground.scale_for(photo.width, photo.height)
            shrink = next((n for n in (8, 4, 2) if 2 * n < scale), 1)
            smalls.append(foreground.small_copy(photo.decode(job.levels, shrink), width, height))
    return learn(smalls)


def _patches(job: Job, preset: FeaturePreset) -> int:
    """As many patches as the budget buys, but no more than the view has pixels for."""
    tiling, budget = job.tiling, preset.budget
    if budget is None:
        return tiling.patches
    views = [tiling.view(*size) for size in job.found.sizes]
    native = np.median([view.width * view.height for view in views]) / tiling.patch_size**2
    useful = max(tiling.patches, round(float(native)))
    if budget.patches:
        return min(useful, budget.patches)

    runner = _untrained_runner(job, preset)
    largest = max(range(len(views)), key=lambda image: math.prod(job.found.sizes[image]))
    data = job.found.files[largest].read_bytes()

    def milliseconds(patches: int) -> float:
        times = []
        for _ in range(TIMINGS):
            start = perf_counter()
            Frame.of(Photo(data), replace(tiling, patches=patches), job.levels).read(runner)
            times.append(1000 * (perf_counter() - start))
        return SPARE * float(np.median(times)) + SERVICE_MS

    most = min(useful, MOST_PATCHES)
    choices = np.unique(np.geomspace(min(FEWEST_PATCHES, most), most, 48).round()).astype(int)
    affordable = bisect_right(choices.tolist(), budget.ms, key=milliseconds)
    if not affordable:
        raise GyroscanError(
            f"a frame takes at least {milliseconds(int(choices[0])):.0f} ms here with --preset "
            f"{preset.name}: give a higher --max-ms, or a faster preset"
        )
    return int(choices[affordable - 1])


def _untrained_runner(job: Job, preset: FeaturePreset) -> Runner:
    """Its heads have random weights. It takes as long as the fitted model will."""
    backbone = BACKBONES[preset.backbone].pretrained(preset.layers, job.backbone_weights)
    heads = replace(preset.heads, wholes=1)
    config = feature_config(backbone.config, heads, PATCHES, heads.layouts)
    weights = config.build().state_dict() | backbone.state_dict(prefix="backbone.")
    return runner_for(
        config.restore(weights), job.device, bool(preset.budget and preset.budget.exact)
    )
