"""The layout head: compares 3 x 3 overlapping quarters with the same quarters of good frames."""

import numpy as np

from models.backbones.base import BackboneConfig
from models.heads.base import GRID, LAYOUT_VOTE, HeadsConfig, VoteGroup
from models.heads.grid import GridHead
from models.heads.training_set import TrainingSet
from models.networks.svdd import GridSVDD


class LayoutHead(GridHead):
    name = "layout"
    order = 40

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.svdd = GridSVDD(3, GRID // 2, config.features, config.layouts, config.curvature)

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {LAYOUT_VOTE: 0.85}

    @classmethod
    def image_score(cls, anomaly_map: np.ndarray, peak_patches: int = 1) -> float:
        return float(anomaly_map.mean())

    @classmethod
    def hide(cls, anomaly_map: np.ndarray, zones: np.ndarray, usual: float) -> np.ndarray:
        return anomaly_map  # A quarter is too large for a zone to be cut out of it.

    def fit(self, data: TrainingSet) -> None:
        self.place_centres(data.grids, one_for_each_frame=True)

    def sizes(self) -> dict[str, int]:
        return {"layouts": self.svdd.centres.count}
