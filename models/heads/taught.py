"""The taught head: how similar each patch is to the defects that `gyroscan teach` was shown."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.backbones.base import BackboneConfig
from models.heads.base import HeadsConfig, PatchHead, PatchMap, TileFeatures, VoteGroup
from models.heads.novelty import NoveltyHead
from models.heads.scorer import Maps
from models.heads.training_set import TrainingSet


class TaughtHead(PatchHead):
    name = "taught"
    order = 150
    heat_share = 0.5
    background = 0

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.whiten = nn.Linear(config.features, config.features, bias=False)
        self.examples = nn.Linear(config.features, config.defects, bias=False)

    @classmethod
    def wanted(cls, config: HeadsConfig) -> bool:
        return False  # The first taught defect adds it.

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        """A close match rejects by itself. A fair match does, if the patch is unusual too."""
        alone = {VoteGroup(cls.name, offset=2): 1.0}
        if not config.taught_candidates:
            return alone
        return alone | {VoteGroup("lessons", config.taught_offset, with_patch_vote=True): 1.0}

    @classmethod
    def score(cls, maps: Maps, config: HeadsConfig) -> float:
        """Only the most unusual patches count: others may resemble a defect by chance."""
        if not config.taught_candidates:  # Models that were taught before format 4.
            return float(maps[cls.name].max())
        candidates = np.argsort(-maps[NoveltyHead.name], None)[: config.taught_candidates]
        return cls.image_score(maps[cls.name].ravel()[candidates], config.taught_peak)

    def forward(self, features: TileFeatures) -> PatchMap:
        """The cosine to the nearest example, among whitened features."""
        directions = F.normalize(self.whiten(features.patches), dim=-1)
        return PatchMap(self.examples(directions).amax(-1))

    def fit(self, data: TrainingSet) -> None:
        raise NotImplementedError("it learns from defects: see learn_defects")

    def learn_defects(self, defects: Sequence[Tensor], white: Tensor) -> None:
        """Takes each defect's patches [n, features], and the whitening of good patches.

        A defect's mean is an example. So is the mean of those: it holds what they have in common.
        """
        rows = F.normalize(torch.stack([patches.mean(0) for patches in defects]) @ white.T)
        self.whiten.weight = nn.Parameter(white)
        self.examples.weight = nn.Parameter(torch.cat([rows, F.normalize(rows.mean(0)[None])]))
