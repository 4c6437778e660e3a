"""The default network: a backbone, and on its patch features the SP-VAE and the SVDDs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from models.backbones.dinov2 import PATCH, Backbone, BackboneConfig, halved
from models.detectors.base import GRID, Detector, Tensors, barycentre_sums, frame_shares, pool
from models.geometry.layers import NearestCentre
from models.networks.sp_vae import SPVAE, SPVAEConfig
from models.networks.svdd import SVDD, GridSVDD, SVDDConfig
from models.numerics import dense
from models.numerics.dense import LinearGELU
from models.scoring.fusion import Recipe, Vote

# Tangent length of a typical good patch. Further out, the ball magnifies the noise of whichever
# good patches lie nearest its edge, and accuracy falls.
REACH = 0.05


@dataclass(frozen=True)
class HeadsConfig:
    curvature: float = -1.0
    features: int = 384
    hidden: int = 256
    latent: int = 48
    directions: int = 128
    centres: int = 1536
    layouts: int = 256
    positions: int = 1
    wholes: int = 0  # Only for aligned parts: the variety of others would drown it.
    detail_centres: int = 0  # With any, tiles come at twice the resolution, for that head alone.
    taught_good_patches: int = 0
    defects: int = 0
    fine_head_offset: float = 2  # Of the finest trained head, where it votes by itself.

    @property
    def detail(self) -> bool:
        return self.detail_centres > 0


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class Likeness(nn.Module):
    """The cosine to the nearest example, among whitened features."""

    def __init__(self, features: int, examples: int) -> None:
        super().__init__()
        self.whiten = nn.Linear(features, features, bias=False)
        self.examples = nn.Linear(features, examples, bias=False)

    @classmethod
    def of(cls, whiten: Tensor, examples: Tensor, earlier: "Likeness | None") -> "Likeness":
        rows = nn.functional.normalize(examples @ whiten.T)
        rows = torch.cat([earlier.examples.weight, rows]) if earlier else rows
        likeness = cls(len(whiten), len(rows))
        likeness.load_state_dict({"whiten.weight": whiten, "examples.weight": rows})
        return likeness

    def forward(self, x: Tensor) -> Tensor:
        return self.examples(nn.functional.normalize(self.whiten(x), dim=-1)).amax(-1)


class Heads(nn.Module):
    """Everything that is fitted to a product. Each head gives one map:

    sp_vae      a patch's reconstruction error
    novelty     its distance to the nearest good patch
    flaw        the same, in a metric trained to stretch what synthetic defects change
    layout      each of 3 x 3 overlapping quarters against that quarter of the good frames
    positions   each of 8 x 8 positions against its mean
    whole       the backbone's class token against its mean
    detail      like flaw, on patches of half the size
    taught      a patch's likeness to defects that were taught
    """

    def __init__(self, config: HeadsConfig, backbone: BackboneConfig) -> None:
        super().__init__()
        k, width, hidden = config.curvature, config.features, config.hidden
        self.project = nn.Linear(backbone.features, width)
        self.sp_vae = SPVAE(
            SPVAEConfig(k, hidden, config.latent),
            LinearGELU(width, hidden),
            nn.Sequential(nn.GELU(), nn.Linear(hidden, width)),
        )
        self.novelty = SVDD(SVDDConfig((width,), config.centres, k), Scale(REACH / width**0.5))
        trained = SVDDConfig(
            (config.directions,) * 2, config.centres + config.taught_good_patches, k
        )
        self.flaw = SVDD(trained, nn.Linear(width, config.directions, bias=False))
        self.detail: SVDD | None = None
        if config.detail:
            self.project_detail = nn.Linear(backbone.features, width)
            self.detail = SVDD(
                replace(trained, centres=config.detail_centres),
                nn.Linear(width, config.directions, bias=False),
            )
        self.layout = GridSVDD(3, GRID // 2, width, config.layouts, k)
        self.positions = GridSVDD(GRID, 1, width, config.positions, k)
        self.whole = GridSVDD(1, 1, backbone.width, config.wholes, k) if config.wholes else None
        self.excused = (
            NearestCentre(self.novelty.space, width, config.taught_good_patches)
            if config.taught_good_patches
            else None
        )
        self.taught = Likeness(width, config.defects) if config.defects else None


class FeatureDetector(Detector):
    def __init__(self, backbone: Backbone, heads: Heads) -> None:
        super().__init__()
        self.backbone, self.heads = backbone, heads

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        heads = self.heads
        patches, token = self.backbone(halved(pixels) if heads.detail else pixels)
        features = heads.project(patches)
        error, latent = heads.sp_vae(features)
        flaw, point = heads.flaw(features)
        novelty, place = heads.novelty(features)
        maps = {"sp_vae": error.norm(dim=-1), "novelty": novelty, "flaw": flaw}
        if heads.excused:  # Near a good lesson, the SP-VAE's error shrinks as the novelty does.
            maps["novelty"] = novelty.minimum(heads.excused(place))
            maps["sp_vae"] *= maps["novelty"] / novelty
        if heads.detail:
            fine = heads.project_detail(self.backbone(pixels)[0])
            maps["detail"] = heads.detail(fine)[0]
        if heads.taught:
            maps["taught"] = heads.taught(features)
        if self.with_features:
            maps |= {"features": features} | ({"detail_features": fine} if heads.detail else {})
        shares = frame_shares(rows, columns)
        return maps, {
            "grid": pool(features, rows, columns),
            "token": token * shares.sum(-1)[..., None, None],
            "sp_vae": barycentre_sums(heads.sp_vae.space, latent, shares),
            "svdd": barycentre_sums(heads.flaw.space, point, shares),
        }

    def summarise(self, sums: Tensors) -> Tensors:
        heads = self.heads
        return {
            **({"grid": sums["grid"], "token": sums["token"]} if self.with_features else {}),
            **({"whole": heads.whole(sums["token"])} if heads.whole else {}),
            "layout": heads.layout(sums["grid"]),
            "positions": heads.positions(sums["grid"]),
            "sp_vae_embedding": heads.sp_vae.space.from_moments(sums["sp_vae"]),
            "svdd_embedding": heads.flaw.space.from_moments(sums["svdd"]),
        }

    def compute_in(self, dtype: torch.dtype) -> None:
        self.backbone.compute_in(dtype)
        self.heads.sp_vae.gyroplane.freeze()
        if self.backbone.position.is_cpu:
            dense.pack(self)

    def constants(self, height: int, width: int) -> list[Tensor]:
        steps = (PATCH, 2 * PATCH) if self.heads.detail else (PATCH,)
        return [self.backbone.positions(height // step, width // step) for step in steps]


@dataclass(frozen=True)
class FeatureConfig:
    backbone: BackboneConfig
    heads: HeadsConfig

    @property
    def curvature(self) -> float:
        return self.heads.curvature

    @property
    def recipe(self) -> Recipe:
        local = {"sp_vae": 0.15, "novelty": 0.55, "flaw": 0.3}
        finest = Vote({"detail" if self.heads.detail else "flaw": 1}, self.heads.fine_head_offset)
        votes = [Vote(local), Vote({"layout": 0.85, "positions": 0.15}, 1), finest]
        # Where a piece is missing, only the positions know the place.
        heat = {"positions": 0.2} | {name: 0.8 * weight for name, weight in local.items()}
        if self.heads.wholes:
            votes.append(Vote({"whole": 1}))
        if self.heads.defects:
            votes.append(Vote({"taught": 1}, 2))
            heat = {name: 0.5 * share for name, share in heat.items()} | {"taught": 0.5}
        if self.heads.detail:
            heat = {name: 0.6 * share for name, share in heat.items()} | {"detail": 0.4}
        return Recipe(tuple(votes), heat)

    def detector(self) -> FeatureDetector:
        return FeatureDetector(Backbone(self.backbone), Heads(self.heads, self.backbone))
