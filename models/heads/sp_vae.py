"""The SP-VAE head: how badly an autoencoder of good patches reconstructs each patch."""

from torch import Tensor, nn

from models.backbones.base import BackboneConfig
from models.geometry.descent import descend, random_rows
from models.heads.base import PATCH_VOTE, HeadsConfig, PatchHead, PatchMap, TileFeatures, VoteGroup
from models.heads.training_set import TrainingSet
from models.networks.sp_vae import SPVAE, SPVAEConfig
from models.numerics.dense import LinearGELU


class SPVAEHead(PatchHead):
    name = "sp_vae"
    order = 30
    heat_share = 0.12
    embedding = "sp_vae"

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__(config, backbone)
        self.vae = SPVAE(
            SPVAEConfig(config.curvature, config.hidden, config.latent),
            LinearGELU(config.features, config.hidden),
            nn.Sequential(nn.GELU(), nn.Linear(config.hidden, config.features)),
        )

    @classmethod
    def votes(cls, config: HeadsConfig) -> dict[VoteGroup, float]:
        return {PATCH_VOTE: 0.15}

    def forward(self, features: TileFeatures) -> PatchMap:
        error, latent = self.vae(features.patches)
        values = error.norm(dim=-1)
        # Lessons do not train the autoencoder, so its error shrinks as the novelty does.
        if features.lesson_discount is not None:
            values *= features.lesson_discount
        return PatchMap(values, latent)

    def fit(self, data: TrainingSet) -> None:
        vae, settings = self.vae, data.settings

        def loss() -> Tensor:
            batch = random_rows(data.patches.good, settings.batch)
            return -vae.elbo(batch, settings.beta, settings.noise).mean()

        vae.gyroplane.point = vae.space.attach(vae.gyroplane.point)
        descend(vae.parameters(), loss, settings.vae_steps, 3e-3)

    def prepare(self) -> None:
        self.vae.gyroplane.freeze()
