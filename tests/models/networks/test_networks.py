"""The SP-VAE and the SVDD, each by itself."""

import pytest
import torch
from torch import nn

from models.geometry.space import geoopt
from models.networks.sp_vae import SPVAE, SPVAEConfig
from models.networks.svdd import SVDD, SVDDConfig

curvatures = pytest.mark.parametrize("k", [-1.0, 0.0, 1.0])


def stripes(count):
    """8 px images on a two-dimensional manifold."""
    phase, gain = torch.rand(2, count, 1, 1, 1)
    return (1 + gain) * torch.sin(torch.arange(8.0) + 3 * phase).expand(-1, 1, 8, 8)


def train(module, loss, steps, rate):
    parameters = [p for p in module.parameters() if p.requires_grad]
    optimiser = geoopt().optim.RiemannianAdam(parameters, rate)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()


def pixel_vae(k):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(1, 2, 4, 2, 1), nn.GELU(), nn.Flatten())
    decoder = nn.Sequential(nn.GELU(), nn.Linear(32, 64), nn.Unflatten(1, (1, 8, 8)))
    return SPVAE(SPVAEConfig(k, hidden=32, latent=3), encoder, decoder)


@curvatures
def test_vae_on_pixel_networks_learns_good_inputs_and_not_defects(k):
    vae = pixel_vae(k)
    vae.gyroplane.point = vae.space.attach(vae.gyroplane.point)
    train(vae, lambda: -vae.elbo(stripes(32), beta=0.1).mean(), 150, 1e-2)
    good = stripes(50)
    bad = good.clone()
    bad[..., 2, 5] += 2
    (good_error, mean), (bad_error, _) = vae(good), vae(bad)
    assert good_error.abs().mean() < 0.2
    assert (bad_error.flatten(1).abs().argmax(1) == 2 * 8 + 5).all()
    assert vae.gyroplane.point.abs().max() > 0
    assert torch.equal(vae(good)[1], mean)


def test_flat_elbo_has_the_gaussian_kl_term_times_beta():
    vae, x = pixel_vae(0.0), stripes(1).expand(20_000, -1, -1, -1)

    def elbo(beta):
        torch.manual_seed(1)
        return vae.elbo(x, beta).mean().item()

    posterior, normal = vae.posterior(x[:1]), torch.distributions.Normal
    exact = torch.distributions.kl_divergence(
        normal(2 * posterior.mean, posterior.scale), normal(0, vae.prior_scale)
    )
    assert (elbo(0) - elbo(2)) / 2 == pytest.approx(exact.sum().item(), rel=0.02)


@curvatures
def test_svdd_with_one_centre_tightens_without_collapse(k):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 16, bias=False), nn.LeakyReLU())
    svdd = SVDD(SVDDConfig((16, 8, 4), centres=1, curvature=k), encoder)
    good = 0.3 * stripes(200)
    svdd.centres.place(svdd.space.barycentre(svdd.embed(good))[None])
    centre, before = svdd.centres.search.weight.clone(), svdd.loss(good)
    train(svdd, lambda: svdd.loss(good), 100, 3e-3)
    assert svdd.loss(good) < before / 3
    assert torch.equal(svdd.centres.search.weight, centre)
    assert svdd(good + 0.3 * torch.randn_like(good))[0].mean() > 2 * svdd(good)[0].mean()
