"""The stereographic projection VAE, around any encoder and decoder."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from models.geometry.layers import Gyroplane
from models.geometry.space import Space
from models.geometry.wrapped_normal import WrappedNormal
from models.numerics.dense import LinearGELU


@dataclass(frozen=True)
class SPVAEConfig:
    curvature: float = -1.0
    hidden: int = 400
    latent: int = 48
    blocks: int = 0  # Residual blocks on each side of the latent space.


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = LinearGELU(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(nn.functional.layer_norm(x, x.shape[-1:])))


def _blocks(config: SPVAEConfig) -> nn.Sequential:
    return nn.Sequential(*(Residual(config.hidden) for _ in range(config.blocks)))


class SPVAE(nn.Module):
    """`encoder` maps an input to `hidden` features. `decoder` maps `hidden` features back."""

    def __init__(self, config: SPVAEConfig, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.space = Space(config.curvature)
        # With a unit prior, most samples would be too near the ball's boundary for float32.
        self.prior_scale = config.latent**-0.5
        self.encoder = encoder
        self.head = nn.Linear(config.hidden, 2 * config.latent)
        self.gyroplane = Gyroplane(self.space, config.latent, config.hidden)
        self.decoder = decoder
        self.encoder_blocks = _blocks(config)
        self.decoder_blocks = _blocks(config)

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The tangent vector of the posterior's mean, and its spread."""
        tangent, spread = self.head(self.encoder_blocks(self.encoder(x))).to(x.dtype).chunk(2, -1)
        return tangent * (self.prior_scale / 2), spread

    def wrapped(self, tangent: Tensor, spread: Tensor) -> WrappedNormal:
        scale = self.prior_scale * (spread - 2).sigmoid() + 1e-4
        return WrappedNormal(self.space, self.space.exp0(tangent), scale)

    def posterior(self, x: Tensor) -> WrappedNormal:
        return self.wrapped(*self.encode(x))

    def decode(self, z: Tensor) -> Tensor:
        return self.decoder(self.decoder_blocks(self.gyroplane(z) / self.prior_scale))

    def elbo(self, x: Tensor, beta: float, noise: float = 0.0) -> Tensor:
        """log p(x|z) - β (log q(z|x) - log p(z)) for each input, from one sample of z.

        With `noise` on the encoder's input, the model learns to restore good parts rather than
        to copy what it is shown.
        """
        posterior = self.posterior(x + noise * torch.randn_like(x) if noise else x)
        z = posterior.rsample()
        return self.bound(x - self.decode(z), z, posterior, beta)

    def bound(
        self, error: Tensor, z: Tensor, posterior: WrappedNormal, beta: float | Tensor
    ) -> Tensor:
        """The ELBO at z. The likelihood is a unit Gaussian, without its constant term."""
        origin = z.new_zeros(z.shape[-1])
        prior = WrappedNormal(self.space, origin, origin + self.prior_scale)
        divergence = posterior.log_prob(z) - prior.log_prob(z)
        return -error.square().flatten(1).sum(1) / 2 - beta * divergence

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The error of the reconstruction from the posterior mean, and that mean."""
        mean = self.space.exp0(self.encode(x)[0])
        return x - self.decode(mean), mean
