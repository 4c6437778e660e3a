"""Learns heads on a frozen backbone."""

from dataclasses import replace

import numpy as np
import torch

from models.backbones import dinov2
from models.detectors.features import FeatureConfig, HeadsConfig
from models.heads.training_set import Training, train_heads
from models.runners.cuda import device_for
from models.scoring.frames import aligned
from models.training.job import Job, Trained
from models.training.sampling import Sample, sample


class FeatureLearner:
    def __init__(
        self, job: Job, layers: tuple[int, ...], heads: HeadsConfig, training: Training
    ) -> None:
        backbone = dinov2.pretrained(job.backbone_weights or dinov2.SMALL.fetch(), layers)
        self._weights = backbone.state_dict(prefix="backbone.")
        backbone.ready_on(device_for(job.device))

        def read(label: str, halve: bool) -> Sample:
            return sample(job.all_frames(label), job.plans(), backbone, job.seed, halve)

        self._sample = read("Reading images", halve=heads.detail)
        self._detail = read("Reading their detail", halve=False) if heads.detail else None
        self.thumbnails, self.oddness = self._sample.thumbnails, self._sample.oddness
        self._heads = replace(heads, wholes=int(aligned(self.thumbnails)))
        self._training = training

    def train(self, images: np.ndarray) -> Trained:
        chosen = torch.from_numpy(images)
        heads, config = train_heads(self._sample, chosen, self._heads, self._training, self._detail)
        weights = self._weights | heads.state_dict(prefix="heads.")
        return Trained(FeatureConfig(self._sample.backbone, config), weights)
