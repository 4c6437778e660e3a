"""The novelty head: an SVDD that gives each patch its distance to the nearest good patch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.geometry.layers import NearestCentre
from models.heads.base import (
    PATCH_VOTE,
    TYPICAL_LENGTH,
    GoodLesson,
    HeadsConfig,
    PatchHead,
    PatchMap,
    TileFeatures,
    VoteGroup,
)
from models.heads.training_set import TrainingSet
from models.networks.svdd import SVDD, SVDDConfig


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class NoveltyHead(PatchHead):
    name = "novelty"
    order = 10
    broad = True
    heat_share = 0.44

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        width, taught = config.features, config.taught_good_patches
        self.svdd = SVDD(
            SVDDConfig((width,), config.centres, config.curvature),
            Scale(TYPICAL_LENGTH / width**0.5),
        )
        # Apart from the other centres, so that we can tell how much the lessons changed.
        self.taught_good = NearestCentre(self.svdd.space, width, taught) if taught else None

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {PATCH_VOTE: 0.55}

    def forward(self, features: TileFeatures) -> PatchMap:
        distances, points = self.svdd(features.patches)
        if self.taught_good is None:
            return PatchMap(distances)
        shorter = distances.minimum(self.taught_good(points))
        features.lesson_discount = shorter / distances
        return PatchMap(shorter)

    def fit(self, data: TrainingSet) -> None:
        self.svdd.centres.place(self.svdd.embed(data.patches.centres))

    def learn_good(self, lesson: GoodLesson) -> None:
        points = self.svdd.embed(lesson.patches)
        if self.taught_good is None:
            self.taught_good = NearestCentre(self.svdd.space, points.shape[1], len(points))
            self.taught_good.place(points)
        else:
            self.taught_good.add(points)

    def after_lessons(
        self, values: Tensor, features: TileFeatures, lessons: Sequence[GoodLesson]
    ) -> Tensor:
        taught = torch.cat([lesson.patches for lesson in lessons])
        shorter = values.minimum(self.svdd.distance_to(taught, features.patches))
        features.lesson_discount = shorter / values
        return shorter

    def sizes(self) -> dict[str, int]:
        return {"taught_good_patches": self.taught_good.count if self.taught_good else 0}
