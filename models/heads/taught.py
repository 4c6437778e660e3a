"""The taught head: how similar each patch is to the defects that `gyroscan teach` was shown."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.backbones.base import BackboneConfig
from models.heads.base import HeadsConfig, PatchHead, PatchMap, TileFeatures, VoteGroup
from models.heads.training_set import TrainingSet
from models.numerics.linear import whitening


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
        return {VoteGroup(cls.name, offset=2): 1}

    @classmethod
    def image_score(cls, anomaly_map: np.ndarray, peak_patches: int = 1) -> float:
        return float(anomaly_map.max())

    def forward(self, features: TileFeatures) -> PatchMap:
        """The cosine to the nearest example, among whitened features."""
        directions = F.normalize(self.whiten(features.patches), dim=-1)
        return PatchMap(self.examples(directions).amax(-1))

    def fit(self, data: TrainingSet) -> None:
        raise NotImplementedError("it learns from defects: see learn_defects")

    def learn_defects(self, defects: Tensor, good: Tensor, earlier: "TaughtHead | None") -> None:
        """Takes patch features [n, features], and keeps the examples of the `earlier` head."""
        white = whitening(good, 0.1)
        rows = F.normalize(defects @ white.T)
        rows = torch.cat([earlier.examples.weight, rows]) if earlier else rows
        self.load_state_dict({"whiten.weight": white, "examples.weight": rows})

    def sizes(self) -> dict[str, int]:
        return {"defects": self.examples.out_features}
