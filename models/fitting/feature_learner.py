"""Learns heads on a frozen trunk."""

from dataclasses import replace

import numpy as np
import torch

from models import trunks
from models.cuda_runner import device_for
from models.detector import FeatureNetwork, HeadsConfig
from models.fitting.job import Job, Trained
from models.fitting.sampling import Sample, sample
from models.fitting.training import Training, train_heads
from models.frames import aligned


class FeatureLearner:
    def __init__(
        self, job: Job, taps: tuple[int, ...], heads: HeadsConfig, training: Training
    ) -> None:
        trunk = trunks.pretrained(job.trunk_weights or trunks.SMALL.fetch(), taps)
        self._weights = trunk.state_dict(prefix="trunk.")
        trunk.ready_on(device_for(job.device))

        def read(label: str, halve: bool) -> Sample:
            return sample(job.all_frames(label), job.plans(), trunk, job.seed, halve)

        self._sample = read("Reading images", halve=heads.detail)
        self._detail = read("Reading their detail", halve=False) if heads.detail else None
        self.thumbnails, self.oddness = self._sample.thumbnails, self._sample.oddness
        self._heads = replace(heads, wholes=int(aligned(self.thumbnails)))
        self._training = training

    def train(self, images: np.ndarray) -> Trained:
        chosen = torch.from_numpy(images)
        heads, config = train_heads(self._sample, chosen, self._heads, self._training, self._detail)
        weights = self._weights | heads.state_dict(prefix="heads.")
        return Trained(FeatureNetwork(self._sample.trunk, config), weights)
