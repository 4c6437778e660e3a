"""The whole head: compares the backbone's class token with its mean over good frames.

Only models of aligned parts get it. The class token of other parts varies too much.
"""

import numpy as np
from torch import Tensor

from models.backbones.base import BackboneConfig
from models.heads.base import FrameFeatures, HeadsConfig, VoteGroup
from models.heads.grid import GridHead
from models.heads.training_set import TrainingSet
from models.networks.svdd import GridSVDD


class WholeHead(GridHead):
    name = "whole"
    order = 60
    learns_usual = False

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.svdd = GridSVDD(1, 1, backbone.width, config.wholes, config.curvature)

    @classmethod
    def wanted(cls, config: HeadsConfig) -> bool:
        return config.wholes > 0

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {VoteGroup(cls.name, config.whole_offset): 1}

    @classmethod
    def hide(cls, anomaly_map: np.ndarray, zones: np.ndarray, usual: float) -> np.ndarray:
        return anomaly_map  # It cannot tell where a change is.

    def select(self, features: FrameFeatures) -> Tensor:
        return features.token

    def fit(self, data: TrainingSet) -> None:
        self.place_centres(data.sample.tokens.of(data.chosen), one_for_each_frame=False)

    def sizes(self) -> dict[str, int]:
        return {"wholes": self.svdd.centres.count}
