"""The flaw head: like the novelty head, in a metric trained to magnify what defects change."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.geometry.descent import descend, random_rows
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
from models.heads.training_set import CANDIDATES, Patches, Training, TrainingSet
from models.networks.svdd import SVDD, SVDDConfig
from models.numerics.dense import product
from models.numerics.linear import CHUNK, nearest, scale_to, spectrum, whitening


class FlawHead(PatchHead):
    name = "flaw"
    order = 20
    heat_share = 0.24
    embedding = "svdd"

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.svdd = flaw_svdd(config, config.centres + config.taught_good_patches)

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        if config.detail:  # The detail head then has the separate vote.
            return {PATCH_VOTE: 0.3}
        return {PATCH_VOTE: 0.3, VoteGroup(cls.name, config.fine_head_offset): 1}

    def forward(self, features: TileFeatures) -> PatchMap:
        return PatchMap(*self.svdd(features.patches))

    def fit(self, data: TrainingSet) -> None:
        train_flaw_svdd(self.svdd, data.patches, data.settings)

    def learn_good(self, lesson: GoodLesson) -> None:
        self.svdd.centres.add(self.svdd.embed(lesson.patches))

    def after_lessons(
        self, values: Tensor, features: TileFeatures, lessons: Sequence[GoodLesson]
    ) -> Tensor:
        taught = torch.cat([lesson.patches for lesson in lessons])
        return values.minimum(self.svdd.distance_to(taught, features.patches))


def flaw_svdd(config: HeadsConfig, centres: int) -> SVDD:
    return SVDD(
        SVDDConfig((config.directions,) * 2, centres, config.curvature),
        nn.Linear(config.features, config.directions, bias=False),
    )


def train_flaw_svdd(svdd: SVDD, patches: Patches, settings: Training) -> None:
    """A residual is the step from the nearest centre to a patch.

    The encoder starts as the linear map that best separates the residuals of flawed patches from
    those of good ones. Training then pulls good patches to the frozen centres, and pushes flawed
    patches away.
    """
    good, flawed, centres = patches.good, patches.flawed, patches.centres
    white = whitening(_residuals(good[-CANDIDATES // 2 :], centres), 1e-2)
    encoder, layer = cast(nn.Linear, svdd.encoder), cast(nn.Linear, svdd.layers[0].linear)
    residuals = product(_residuals(flawed, centres), white)
    gains, axes = (part[-encoder.out_features :] for part in spectrum(residuals, 1e-2))
    metric = axes * gains[:, None] ** 0.5 @ white
    encoder.weight.copy_(metric * scale_to(TYPICAL_LENGTH, product(good[:CHUNK], metric)))
    layer.weight.copy_(torch.eye(encoder.out_features))
    svdd.centres.place(svdd.embed(centres))
    unit = svdd.loss(good[-CHUNK:]) + 1e-9

    def loss() -> Tensor:
        away = svdd(random_rows(flawed, settings.batch // 2))[0].square() / unit
        return svdd.loss(random_rows(good, settings.batch)) / unit + (4 / (1 + away)).mean()

    descend([layer.weight], loss, settings.svdd_steps, 1e-3, decay=5e-7)


def _residuals(x: Tensor, centres: Tensor) -> Tensor:
    return x - centres[nearest(x, centres)]
