"""The whole network: a trunk, and on its patch features the SP-VAE and the SVDDs."""

from dataclasses import dataclass

from torch import Tensor, nn

from models.dense import LinearGELU
from models.sp_vae import SPVAE, SPVAEConfig
from models.svdd import SVDD, GridSVDD, SVDDConfig
from models.trunks import Trunk, halved

GRID = 8  # Bands along each side of a frame, over which features are averaged.
# Tangent length of a typical good patch. Further out, the ball magnifies the noise of whichever
# good patches lie nearest its edge, and accuracy falls.
REACH = 0.05

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class HeadsConfig:
    curvature: float = -1.0
    features: int = 512
    hidden: int = 400
    latent: int = 48
    directions: int = 128
    centres: int = 2000
    layouts: int = 256
    detail: bool = False  # Tiles come at twice the resolution, which only that head uses.


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Heads(nn.Module):
    """Everything that is fitted to a product. Each head gives one map:

    sp_vae      a patch's reconstruction error
    novelty     its distance to the nearest good patch
    flaw        the same, in a metric trained to stretch what synthetic defects change
    layout      each of 3 x 3 overlapping quarters against that quarter of the good frames
    positions   each of 8 x 8 positions against its mean
    detail      like flaw, on patches of half the size
    """

    def __init__(self, config: HeadsConfig, inputs: int) -> None:
        super().__init__()
        k, width, hidden = config.curvature, config.features, config.hidden
        self.project = nn.Linear(inputs, width)
        self.sp_vae = SPVAE(
            SPVAEConfig(k, hidden, config.latent),
            LinearGELU(width, hidden),
            nn.Sequential(nn.GELU(), nn.Linear(hidden, width)),
        )
        self.novelty = SVDD(SVDDConfig((width,), config.centres, k), Scale(REACH / width**0.5))
        trained = SVDDConfig((config.directions, config.directions), config.centres, k)
        self.flaw = SVDD(trained, nn.Linear(width, config.directions, bias=False))
        self.detail: SVDD | None = None
        if config.detail:
            self.project_detail = nn.Linear(inputs, width)
            self.detail = SVDD(trained, nn.Linear(width, config.directions, bias=False))
        self.layout = GridSVDD(3, GRID // 2, width, config.layouts, k)
        self.positions = GridSVDD(GRID, 1, width, 1, k)


def pool(cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[batch, rows, columns, d] to [batch, bands, bands, d], by the shares of `tiling.shares`."""
    return columns[:, None] @ (rows @ cells.flatten(2)).unflatten(2, cells.shape[2:])


class Detector(nn.Module):
    def __init__(self, trunk: Trunk, heads: Heads) -> None:
        super().__init__()
        self.trunk, self.heads = trunk, heads

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        """For each tile, its maps, and its part of the sums that `summarise` takes."""
        heads = self.heads
        features = heads.project(self.trunk(halved(pixels) if heads.detail else pixels))
        error, latent = heads.sp_vae(features)
        flaw, point = heads.flaw(features)
        maps = {"sp_vae": error.norm(dim=-1), "novelty": heads.novelty(features)[0], "flaw": flaw}
        if heads.detail:
            maps["detail"] = heads.detail(heads.project_detail(self.trunk(pixels)))[0]
        whole = rows.mean(1, keepdim=True), columns.mean(1, keepdim=True)
        return maps, {
            "grid": pool(features, rows, columns),
            "sp_vae": pool(heads.sp_vae.space.moments(latent), *whole).flatten(1),
            "svdd": pool(heads.flaw.space.moments(point), *whole).flatten(1),
        }

    def summarise(self, sums: Tensors) -> Tensors:
        """For each frame, its coarse maps and its embeddings."""
        heads = self.heads
        return {
            "layout": heads.layout(sums["grid"]),
            "positions": heads.positions(sums["grid"]),
            "sp_vae_embedding": heads.sp_vae.space.from_moments(sums["sp_vae"]),
            "svdd_embedding": heads.flaw.space.from_moments(sums["svdd"]),
        }
