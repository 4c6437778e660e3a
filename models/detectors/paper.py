"""The paper's two models, each of which sees a whole 128 px tile."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from models.detectors.base import Detector, DetectorConfig, Tensors, barycentre_sums, frame_shares
from models.heads.scorer import Recipe, Scorer, Scorers, Vote
from models.networks.convolutions import conv_decoder, conv_encoder, resnet_encoder
from models.networks.sp_vae import SPVAE, SPVAEConfig
from models.networks.svdd import SVDD, SVDDConfig

SIDE, PATCH_SIZE = 128, 16


class AboveGrain(Scorer):
    """No decoder can rebuild an image's grain, and some good images have far more than others."""

    background = 1.0


@dataclass(frozen=True)
class PaperConfig(DetectorConfig):
    name = "paper"
    pixel_maps = ("reconstruction", "gradient")

    curvature: float = -1.0
    hidden: int = 400
    latent: int = 6
    vae_channels: int = 16
    resnet_channels: int = 64
    svdd_widths: tuple[int, int] = (128, 2)
    above_grain: bool = False  # Models before format 5 lack it.

    @property
    def scorers(self) -> Scorers:
        return {"sp_vae": AboveGrain if self.above_grain else Scorer, "svdd": Scorer}

    @property
    def recipe(self) -> Recipe:
        return Recipe((Vote({"sp_vae": 1}), Vote({"svdd": 1})), heat={})

    def build(self) -> PaperDetector:
        return PaperDetector(self)


def as_input(pixels: Tensor) -> Tensor:
    """uint8 [batch, height, width, 3] to [batch, 3, height, width] from 0 to 1."""
    return pixels.permute(0, 3, 1, 2) / 255


class PaperDetector(Detector):
    def __init__(self, config: PaperConfig) -> None:
        super().__init__()
        self.sp_vae = SPVAE(
            SPVAEConfig(config.curvature, config.hidden, config.latent),
            conv_encoder(config.vae_channels, config.hidden),
            conv_decoder(config.vae_channels, config.hidden),
        )
        widths = 8 * config.resnet_channels, *config.svdd_widths
        self.svdd = SVDD(
            SVDDConfig(widths, 1, config.curvature), resnet_encoder(config.resnet_channels)
        )

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        with torch.inference_mode(False), torch.enable_grad():
            x = as_input(pixels.clone()).requires_grad_()
            posterior = self.sp_vae.posterior(x)
            error = x - self.sp_vae.decode(posterior.mean)
            elbo = self.sp_vae.bound(error, posterior.mean, posterior, beta=1)
            (gradient,) = torch.autograd.grad(elbo.sum(), x)
        squared, latent = error.detach().square().mean(1), posterior.mean.detach()
        distance, point = self.svdd(x.detach())

        def on_every_patch(value: Tensor) -> Tensor:
            return value[:, None, None].expand(
                -1, SIDE // PATCH_SIZE, SIDE // PATCH_SIZE, *value.shape[1:]
            )

        maps = {
            "sp_vae": F.avg_pool2d(squared, PATCH_SIZE),
            "svdd": on_every_patch(distance),
            "reconstruction": squared,
            "gradient": gradient.abs().mean(1),
        }
        shares = frame_shares(rows, columns)
        return maps, {
            "sp_vae": barycentre_sums(self.sp_vae.space, on_every_patch(latent), shares),
            "svdd": barycentre_sums(self.svdd.space, on_every_patch(point), shares),
        }

    def summarise(self, sums: Tensors) -> Tensors:
        return {f"{name}_embedding": self.svdd.space.from_moments(sums[name]) for name in sums}
