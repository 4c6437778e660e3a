"""The taught layout head: how much an aligned frame differs in the way that a known defect did.

A misplaced or missing piece consists of good patches, so the taught head cannot learn it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.heads.base import GRID, FrameFeatures, FrameHead, HeadsConfig, VoteGroup
from models.heads.training_set import TrainingSet
from models.numerics.linear import whitening


class TaughtLayoutHead(FrameHead):
    name = "taught_layout"
    order = 160

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.examples = nn.Linear(GRID * GRID * config.features, config.layout_defects)

    @classmethod
    def wanted(cls, config: HeadsConfig) -> bool:
        return False  # The first taught defect adds it.

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {VoteGroup(cls.name, offset=2): 1}

    @classmethod
    def hide(cls, anomaly_map: np.ndarray, zones: np.ndarray, usual: float) -> np.ndarray:
        return anomaly_map  # It cannot tell where a change is.

    def forward(self, features: FrameFeatures) -> Tensor:
        """In standard deviations of good frames, for the example that fits best."""
        return self.examples(features.grid.flatten(1)).amax(1)[:, None, None]

    def fit(self, data: TrainingSet) -> None:
        raise NotImplementedError("it learns from defects: see learn_defects")

    def learn_defects(self, defects: Sequence[tuple[Tensor, Tensor]], good: Tensor) -> None:
        """A defect is a grid and a weight for each of its areas. `good` is [frames, *grid]."""
        mean = good.mean(0)
        white = whitening((good - mean).flatten(0, 2), 0.1)
        changes = torch.stack([(grid - mean) * weights[..., None] for grid, weights in defects])
        rows = (changes @ white.T @ white).flatten(1)
        rows /= ((good - mean).flatten(1) @ rows.T).std(0).clamp_min(1e-6)[:, None]
        self.load_state_dict({"examples.weight": rows, "examples.bias": -rows @ mean.flatten()})
