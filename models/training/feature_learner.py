"""Fits the heads on a frozen backbone."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from models.backbones.base import BACKBONES, BackboneConfig
from models.detectors.features import FeatureConfig, FeatureDetector
from models.heads.base import HEADS, HeadsConfig
from models.heads.scorer import PEAK_PATCHES
from models.heads.training_set import Patches, Training, TrainingSet, project
from models.runners.base import prepare_backbone
from models.scoring.frames import aligned
from models.training.job import Job, Trained
from models.training.oddness import Oddness
from models.training.sampling import sample

PEAK_SHARE, MOST_PEAK = 0.018, 8  # Of a view's patches, and as a count.


class FeatureLearner:
    def __init__(
        self,
        job: Job,
        backbone_name: str,
        layers: tuple[int, ...],
        heads: HeadsConfig,
        training: Training,
    ) -> None:
        backbone = BACKBONES[backbone_name].pretrained(layers, job.backbone_weights)
        self._backbone, self._weights = backbone.config, backbone.state_dict(prefix="backbone.")
        prepare_backbone(backbone, job.device)
        self.oddness = Oddness(len(job.found.files))
        self._sample, self.thumbnails = sample(
            job, "Reading images", backbone, heads.detail, self.oddness
        )
        self._device = backbone.device
        self._fine = sample(job, "Reading their detail", backbone)[0] if heads.detail else None
        parts_are_aligned = job.tiling.locator is not None or aligned(self.thumbnails)
        peak_patches = max(PEAK_PATCHES, min(round(PEAK_SHARE * job.tiling.patches), MOST_PEAK))
        if job.tiling.smallest_defect:  # Such a defect covers only a few patches.
            peak_patches = PEAK_PATCHES
        self._heads = replace(heads, wholes=int(parts_are_aligned), peak_patches=peak_patches)
        self._training = training

    def train(self, images: np.ndarray) -> Trained:
        # New tensors and layers go to that device. On a CPU, this would only slow each call.
        with torch.no_grad(), nullcontext() if self._device.type == "cpu" else self._device:
            detector = self._fitted(torch.as_tensor(images))
        weights = detector.state_dict() | self._weights
        return Trained(detector.config, {name: tensor.cpu() for name, tensor in weights.items()})

    def _fitted(self, chosen: Tensor) -> FeatureDetector:
        found = self._sample
        good, grids = found.patches.of(chosen), found.grids.of(chosen, self._heads.layouts)
        config = feature_config(self._backbone, self._heads, len(good), len(grids))
        detector = config.build()
        patches = Patches.fit(
            detector.projection, good, found.flaws.of(chosen), config.heads.centres
        )
        data = TrainingSet(
            patches, project(detector.projection, grids), self._training, chosen, found, self._fine
        )
        for head in detector.each_head():
            head.fit(data)
        return detector


def feature_config(
    backbone: BackboneConfig, asked: HeadsConfig, patches: int, frames: int
) -> FeatureConfig:
    """The preset's sizes, made smaller where there are too few patches or frames for them."""
    most_centres, width = max(1, patches // 4), min(asked.features, backbone.features)
    heads = replace(
        asked,
        features=width,
        directions=min(asked.directions, width),
        centres=min(asked.centres, most_centres),
        detail_centres=min(asked.detail_centres, most_centres),
        layouts=frames,
    )
    # The SP-VAE starts from random weights. Built first, it starts alike beside any heads.
    names = sorted(HEADS, key=lambda name: name != "sp_vae")
    return FeatureConfig(backbone, heads, tuple(n for n in names if HEADS[n].wanted(heads)))
