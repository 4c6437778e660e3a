"""The default detector: a frozen backbone, a projection of its patch features, and the heads."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.backbones.base import BackboneConfig, shared
from models.detectors.base import (
    Detector,
    DetectorConfig,
    Tensors,
    barycentre_sums,
    frame_shares,
    pool,
)
from models.geometry.space import Space
from models.heads.base import (
    HEADS,
    PATCH_VOTE,
    FrameFeatures,
    FrameHead,
    Head,
    HeadsConfig,
    PatchHead,
    TileFeatures,
    VoteGroup,
    in_order,
)
from models.heads.novelty import NoveltyHead
from models.heads.scorer import Maps, Recipe, Vote
from models.numerics.dense import pack

ODD_PATCHES = 32  # So many patches of a tile keep their features, which tell the kind of a defect.


@dataclass(frozen=True)
class FeatureConfig(DetectorConfig):
    name = "features"

    backbone: BackboneConfig
    heads: HeadsConfig
    head_names: tuple[str, ...]

    @property
    def curvature(self) -> float:
        return self.heads.curvature

    @cached_property
    def scorers(self) -> dict[str, type[Head]]:
        return {head.name: head for head in in_order(self.head_names)}

    @property
    def recipe(self) -> Recipe:
        votes: dict[VoteGroup, dict[str, float]] = defaultdict(dict)
        heat: dict[str, float] = {}
        # Frame heads come first, since their maps are the coarsest.
        for head in sorted(self.scorers.values(), key=lambda head: issubclass(head, PatchHead)):
            for group, weight in head.votes(self.heads).items():
                votes[group][head.name] = weight
            if own := head.heat(self.heads):
                # If the shares would add up to more than 1, the earlier ones shrink.
                room = min(1.0, (1 - own) / (sum(heat.values()) or 1))
                heat = {name: room * share for name, share in heat.items()}
                heat[head.name] = own
        for group, weights in votes.items():
            if group.with_patch_vote:
                total = sum(votes[PATCH_VOTE].values())
                weights |= {name: weight / total for name, weight in votes[PATCH_VOTE].items()}
        return Recipe(tuple(Vote(weights, group.offset) for group, weights in votes.items()), heat)

    def _score(self, name: str, maps: Maps) -> float:
        return self.scorers[name].score(maps, self.heads)

    def build(self) -> FeatureDetector:
        return FeatureDetector(self)


class FeatureDetector(Detector):
    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.config, self.space = config, Space(config.curvature)
        with torch.device("meta"):  # Its weights are always loaded afterwards.
            self.backbone = config.backbone.build()
        self.projection = nn.Linear(config.backbone.features, config.heads.features)
        built = {name: HEADS[name](config.heads, config.backbone) for name in config.head_names}
        self.heads = nn.ModuleDict({name: built[name] for name in config.scorers})

    def each_head(self) -> list[Head]:
        return [head for head in self.heads.values() if isinstance(head, Head)]

    def patch_maps(self) -> list[str]:
        return [head.name for head in self.each_head() if isinstance(head, PatchHead)]

    def forward(self, pixels: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensors, Tensors]:
        detail = self.config.heads.detail
        patches, token = self.backbone(halved(pixels) if detail else pixels)
        features = TileFeatures(self.projection(patches))
        if detail:
            features.fine = self.backbone(pixels)[0]
        shares = frame_shares(rows, columns)
        maps = {"features": features.patches} if self.with_features else {}
        sums = {
            "grid": pool(features.patches, rows, columns),
            "token": token * shares.sum(-1)[..., None, None],
        }
        for head in self.each_head():
            if isinstance(head, PatchHead):
                found = head(features)
                maps[head.name] = found.values
                if head.embedding:
                    sums[head.embedding] = barycentre_sums(self.space, found.points, shares)
                if self.with_features and found.features is not None:
                    maps[f"{head.name}_features"] = found.features
        return maps | _odd(features.patches, maps[NoveltyHead.name]), sums

    def summarise(self, sums: Tensors) -> Tensors:
        features = FrameFeatures(sums["grid"], sums["token"])
        summary = {"token": features.token} | (
            {"grid": features.grid} if self.with_features else {}
        )
        for head in self.each_head():
            if isinstance(head, FrameHead):
                summary[head.name] = head(features)
            elif isinstance(head, PatchHead) and head.embedding:
                summary[f"{head.embedding}_embedding"] = self.space.from_moments(
                    sums[head.embedding]
                )
        return summary

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone = shared(self.backbone, device, dtype)
        self.projection.to(device)
        for head in self.each_head():
            head.to(device).prepare()
        if device.type == "cpu":
            pack(self)

    def constants(self, height: int, width: int) -> list[Tensor]:
        size = self.backbone.patch_size
        steps = (size, 2 * size) if self.config.heads.detail else (size,)
        return [t for step in steps for t in self.backbone.constants(height // step, width // step)]


def _odd(patches: Tensor, novelty: Tensor) -> Tensors:
    """The features of the most unusual patches, and the row and column of each."""
    _, rows, columns = novelty.shape
    indices = novelty.flatten(1).topk(min(ODD_PATCHES, rows * columns)).indices
    chosen = patches.flatten(1, 2).take_along_dim(indices[..., None], 1)
    places = torch.stack([indices // columns, indices % columns], -1)
    return {"odd_patches": chosen.half(), "odd_places": places}


def halved(pixels: Tensor) -> Tensor:
    """[batch, height, width, 3] at half the resolution."""
    return F.avg_pool2d(pixels.permute(0, 3, 1, 2).float(), 2).permute(0, 2, 3, 1).contiguous()
