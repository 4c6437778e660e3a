"""Fits the heads to a sample of backbone features."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor, nn

from models.detectors.features import REACH, Heads, HeadsConfig
from models.geometry.space import geoopt, square
from models.networks.sp_vae import SPVAE
from models.networks.svdd import SVDD, GridSVDD
from models.numerics.dense import product
from models.numerics.linear import CHUNK, farthest_points, spectrum
from models.training.sampling import Sample

CANDIDATES = 30_000


@dataclass(frozen=True)
class Training:
    vae_steps: int = 300
    svdd_steps: int = 60
    batch: int = 256
    beta: float = 0.1
    noise: float = 0.5


@torch.no_grad()
def train_heads(
    sample: Sample, chosen: Tensor, config: HeadsConfig, training: Training, detail: Sample | None
) -> tuple[Heads, HeadsConfig]:
    """Heads that have seen only the chosen images, and the sizes that the sample allowed."""
    patches, grids = (
        sample.patches.of(chosen),
        sample.grids.of(chosen, config.layouts),
    )
    width = min(config.features, patches.shape[1])
    config = replace(
        config,
        features=width,
        directions=min(config.directions, width),
        centres=min(config.centres, max(1, len(patches) // 4)),
        detail_centres=min(config.detail_centres, max(1, len(patches) // 4)),
        layouts=len(grids),
    )
    heads = Heads(config, sample.backbone)

    good, flawed, exemplars = _cover(
        heads.project, patches, sample.flaws.of(chosen), config.centres
    )
    heads.novelty.centres.place(heads.novelty.embed(exemplars))
    _train_flaw(heads.flaw, good, flawed, exemplars, training)
    _train_vae(heads.sp_vae, good, training)
    grids = _apply(heads.project, grids)
    _place_grid(heads.layout, grids, each=True)
    _place_grid(heads.positions, grids, each=False)
    if heads.whole:
        _place_grid(heads.whole, sample.tokens.of(chosen), each=False)
    if heads.detail and detail:
        rows = detail.patches.of(chosen), detail.flaws.of(chosen)
        _train_flaw(
            heads.detail, *_cover(heads.project_detail, *rows, config.detail_centres), training
        )
    return heads, config


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    parts = x.flatten(0, -2).split(CHUNK)
    rows = [product(part.float(), layer.weight) + layer.bias for part in parts]
    return torch.cat(rows).unflatten(0, x.shape[:-1])


def _cover(
    projection: nn.Linear, patches: Tensor, flaws: Tensor, centres: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Fits the projection. Returns good and flawed patches in it, and exemplars of the good."""
    flaws = flaws if len(flaws) else patches[:1]
    _fit_projection(projection, patches[:CANDIDATES], flaws)
    good = _apply(projection, patches)
    return good, _apply(projection, flaws), good[farthest_points(good[:CANDIDATES], centres)]


def _fit_projection(layer: nn.Linear, good: Tensor, flawed: Tensor) -> None:
    """PCA halfway to white: rare directions gain a voice without noise drowning the rest.

    Small defects move most where good patches hardly vary, which PCA would throw away. So a
    quarter of the outputs are the directions among the rest that synthetic defects move most.
    """
    mean, rescued = good.mean(0, dtype=torch.float32), layer.out_features // 4
    variances, axes = spectrum(good - mean.to(good.dtype), 1e-3)
    white, cut = axes * variances[:, None] ** -0.5, rescued - layer.out_features
    moved = spectrum(product(flawed - mean, white[:cut]), 0)[1][-rescued:]
    spreads = variances[-layer.out_features :].clamp_min(variances[cut]).sqrt()
    gains = (spreads / spreads.mean()).sqrt()
    layer.weight.copy_(torch.cat([moved @ white[:cut], white[cut:]]) * gains[:, None])
    layer.bias.copy_(-layer.weight @ mean)


def _nearest(x: Tensor, centres: Tensor) -> Tensor:
    half = square(centres).T / 2
    parts = [product(part, centres).sub_(half).numpy().argmax(1) for part in x.split(512)]
    return torch.cat([torch.from_numpy(part) for part in parts])


def _residuals(x: Tensor, centres: Tensor) -> Tensor:
    return x - centres[_nearest(x, centres)]


def _refined(centres: Tensor, x: Tensor) -> Tensor:
    """Each centre moved to the mean of itself and the points nearest to it."""
    nearest = _nearest(x, centres)
    counts = torch.bincount(nearest, minlength=len(centres))[:, None]
    return centres.index_add(0, nearest, x) / (counts + 1)


def _descend(
    parameters: Iterable[Tensor],
    loss: Callable[[], Tensor],
    steps: int,
    rate: float,
    decay: float = 0.0,
) -> None:
    optimiser = geoopt().optim.RiemannianAdam(parameters, rate, weight_decay=decay)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * min(1.0, 2 * (1 - step / steps))
        optimiser.zero_grad()
        with torch.enable_grad():
            loss().backward()
        optimiser.step()


def _draw(x: Tensor, count: int) -> Tensor:
    return x[torch.randint(len(x), (count,))]


def _train_vae(vae: SPVAE, good: Tensor, training: Training) -> None:
    def loss() -> Tensor:
        return -vae.elbo(_draw(good, training.batch), training.beta, training.noise).mean()

    vae.gyroplane.point = vae.space.attach(vae.gyroplane.point)
    _descend(vae.parameters(), loss, training.vae_steps, 3e-3)


def _train_flaw(
    svdd: SVDD, good: Tensor, flawed: Tensor, exemplars: Tensor, training: Training
) -> None:
    """Starts at the linear metric that best tells the two kinds of residual apart.

    Training then draws good patches to the frozen centres and pushes flawed ones away.
    """
    exemplars = _refined(exemplars, good)
    variances, axes = spectrum(_residuals(good[-CANDIDATES // 2 :], exemplars), 1e-2)
    white = axes * variances[:, None] ** -0.5
    encoder, layer = cast(nn.Linear, svdd.encoder), cast(nn.Linear, svdd.layers[0].linear)
    residuals = product(_residuals(flawed, exemplars), white)
    gains, axes = (part[-encoder.out_features :] for part in spectrum(residuals, 1e-2))
    metric = axes * gains[:, None] ** 0.5 @ white
    encoder.weight.copy_(metric * _to_reach(product(good[:CHUNK], metric)))
    layer.weight.copy_(torch.eye(encoder.out_features))
    svdd.centres.place(svdd.embed(exemplars))
    unit = svdd.loss(good[-CHUNK:]) + 1e-9

    def loss() -> Tensor:
        away = svdd(_draw(flawed, training.batch // 2))[0].square() / unit
        return svdd.loss(_draw(good, training.batch)) / unit + (4 / (1 + away)).mean()

    _descend([layer.weight], loss, training.svdd_steps, 1e-3, decay=5e-7)


def _to_reach(x: Tensor) -> Tensor:
    return REACH / square(x).mean().sqrt().clamp_min(1e-3)


def _place_grid(svdd: GridSVDD, grids: Tensor, each: bool) -> None:
    """Centres at each good frame's positions, or one at their mean, in a whitened metric."""
    pooled = svdd.pool(grids)
    svdd.origin.copy_(pooled.mean(0))
    spread = (pooled - svdd.origin).flatten(0, 1)
    variances, axes = spectrum(spread, 0.1)
    white = axes * variances[:, None] ** -0.5
    # Scaled by the features, not by their spread: aligned parts vary so little that any real
    # change would otherwise land on the ball's edge.
    svdd.encoder.weight.copy_(white * _to_reach(product(pooled.flatten(0, 1)[:CHUNK], white)))
    centres = svdd.embed(grids).transpose(0, 1)
    svdd.centres.place(centres if each else svdd.space.barycentre(centres)[:, None])
