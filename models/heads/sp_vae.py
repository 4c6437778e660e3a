"""The SP-VAE head: how badly an autoencoder of good patches reconstructs each patch."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.geometry.descent import descend, random_rows
from models.heads.base import (
    PATCH_VOTE,
    GoodLesson,
    HeadsConfig,
    PatchHead,
    PatchMap,
    TileFeatures,
    VoteGroup,
)
from models.heads.training_set import TrainingSet
from models.networks.sp_vae import SPVAE, SPVAEConfig
from models.numerics.dense import LinearGELU, fast_products


class SPVAEHead(PatchHead):
    name = "sp_vae"
    order = 30
    broad = True
    embedding = "sp_vae"

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self._relative = config.relative_error / config.features**0.5
        self.vae = SPVAE(
            SPVAEConfig(config.curvature, config.hidden, config.latent, config.vae_blocks),
            LinearGELU(config.features, config.hidden),
            nn.Sequential(nn.GELU(), nn.Linear(config.hidden, config.features)),
        )

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {PATCH_VOTE: config.vae_weight}

    @classmethod
    def heat(cls, config: HeadsConfig) -> float:
        return 0.8 * config.vae_weight

    def forward(self, features: TileFeatures) -> PatchMap:
        error, latent = self.vae(features.patches)
        # A rare good patch is rebuilt roughly, but far from the mean. A defect is rebuilt near it.
        size = (features.patches - error).norm(dim=-1)
        values = error.norm(dim=-1) / (1 + self._relative * size)
        return PatchMap(self.after_lessons(values, features, ()), latent)

    def after_lessons(
        self, values: Tensor, features: TileFeatures, lessons: Sequence[GoodLesson]
    ) -> Tensor:
        """Lessons do not train the autoencoder, so its error shrinks as the novelty does."""
        return values if features.lesson_discount is None else values * features.lesson_discount

    def fit(self, data: TrainingSet) -> None:
        vae, settings = self.vae, data.settings
        # Half of the patches are exemplars, so that rare good patches are learnt as well.
        varied = data.patches.varied
        patches = torch.cat([varied, data.patches.good[: len(varied)]])

        def loss() -> Tensor:
            batch = random_rows(patches, settings.vae_batch)
            with fast_products(batch.device, wanted=batch.is_cpu):
                return -vae.elbo(batch, settings.beta, settings.noise).mean()

        vae.gyroplane.point = vae.space.attach(vae.gyroplane.point)
        descend(vae.parameters(), loss, settings.vae_steps, 2e-3)

    def prepare(self) -> None:
        self.vae.gyroplane.freeze()
