"""The positions head: compares each of 8 x 8 areas with the mean of that area in good frames."""

from models.backbones.base import BackboneConfig
from models.heads.base import GRID, LAYOUT_VOTE, HeadsConfig, VoteGroup
from models.heads.grid import GridHead
from models.heads.training_set import TrainingSet
from models.networks.svdd import GridSVDD


class PositionsHead(GridHead):
    name = "positions"
    order = 50
    learns_usual = False
    heat_share = 0.2  # Where a piece is missing, only this head can show the place.
    zone_cover = 0.1  # An area is one mean, so even a small part of a zone changes it.

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.svdd = GridSVDD(GRID, 1, config.features, config.positions, config.curvature)

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {LAYOUT_VOTE: 0.15}

    def fit(self, data: TrainingSet) -> None:
        self.place_centres(data.grids, one_for_each_frame=False)

    def sizes(self) -> dict[str, int]:
        return {"positions": self.svdd.centres.count}
