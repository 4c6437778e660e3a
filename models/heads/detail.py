"""The detail head: like the flaw head, on patches of half the size."""

from torch import nn

from models.backbones.base import BackboneConfig
from models.heads.base import GoodLesson, HeadsConfig, PatchHead, PatchMap, TileFeatures, VoteGroup
from models.heads.flaw import flaw_svdd, train_flaw_svdd
from models.heads.training_set import Patches, TrainingSet


class DetailHead(PatchHead):
    name = "detail"
    order = 200  # Last, since the heat map is built from the coarsest map to the finest.
    heat_share = 0.4

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.projection = nn.Linear(backbone.features, config.features)
        self.svdd = flaw_svdd(config, config.detail_centres)

    @classmethod
    def wanted(cls, config: HeadsConfig) -> bool:
        return config.detail

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {VoteGroup(cls.name, config.fine_head_offset): 1}

    def forward(self, features: TileFeatures) -> PatchMap:
        patches = self.projection(features.fine)
        return PatchMap(self.svdd(patches)[0], features=patches)

    def fit(self, data: TrainingSet) -> None:
        assert data.fine_sample
        good, flawed = (
            r.of(data.chosen) for r in (data.fine_sample.patches, data.fine_sample.flaws)
        )
        patches = Patches.fit(self.projection, good, flawed, self.svdd.centres.count)
        train_flaw_svdd(self.svdd, patches, data.settings)

    def learn_good(self, lesson: GoodLesson) -> None:
        self.svdd.centres.add(self.svdd.embed(lesson.own_patches[self.name]))

    def sizes(self) -> dict[str, int]:
        return {"detail_centres": self.svdd.centres.count}
