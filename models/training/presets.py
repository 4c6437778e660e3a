"""The presets of `fit`. Each is a trade-off between accuracy and time."""

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from models.backbones.base import DEFAULT
from models.detectors.paper import PATCH_SIZE, SIDE, PaperConfig
from models.heads.base import HeadsConfig
from models.heads.training_set import Training
from models.images.tiling import Tiling
from models.training.feature_learner import FeatureLearner
from models.training.job import Job, Learner
from models.training.paper_learner import PaperLearner, Schedule


@dataclass(frozen=True)
class Budget:
    """What one frame may cost: a number of patches, or else a time that `fit` measures."""

    ms: float = math.inf
    patches: int | None = None
    exact: bool = False  # Time the backbone in float32.


@dataclass(frozen=True)
class FeaturePreset:
    name: str
    tiling: Tiling  # A small frame is enlarged to this many patches. The budget may add more.
    layers: tuple[int, ...]
    heads: HeadsConfig = field(default_factory=HeadsConfig)
    training: Training = field(default_factory=Training)
    backbone: str = DEFAULT
    budget: Budget | None = None
    cross_fitted: ClassVar = True
    false_reject_rate: ClassVar = 0.01

    def adapted(self, smallest_defect: float | None, curvature: float = -1.0) -> Self:
        tiling = replace(self.tiling, smallest_defect=smallest_defect)
        return replace(self, tiling=tiling, heads=replace(self.heads, curvature=curvature))

    def learner(self, job: Job) -> Learner:
        return FeatureLearner(job, self.backbone, self.layers, self.heads, self.training)


@dataclass(frozen=True)
class PaperPreset:
    name: str = "paper"
    tiling: Tiling = Tiling(
        patches=(SIDE // PATCH_SIZE) ** 2,
        patch_size=PATCH_SIZE,
        tile_side=SIDE // PATCH_SIZE,
        overlap=2,
        fixed=True,
    )
    network: PaperConfig = field(default=PaperConfig(above_grain=True))
    schedule: Schedule = field(default_factory=Schedule)
    cross_fitted: ClassVar = False  # One training takes hours, so a quarter is held out instead.
    false_reject_rate: ClassVar = 0.1

    def adapted(self, smallest_defect: float | None, curvature: float = -1.0) -> Self:
        tiling = replace(self.tiling, smallest_defect=smallest_defect)
        return replace(self, tiling=tiling, network=replace(self.network, curvature=curvature))

    def learner(self, job: Job) -> Learner:
        return PaperLearner(job, self.network, self.schedule)


Preset = FeaturePreset | PaperPreset

BALANCED_HEADS = HeadsConfig(
    latent=64, vae_blocks=1, vae_weight=0.6, relative_error=0.5, whole_offset=1
)
PRESETS = {
    preset.name: preset
    for preset in (
        FeaturePreset(
            "fast",
            Tiling(patches=49, min_side=4, guided=True),
            layers=(3, 5),
            heads=HeadsConfig(
                features=256,
                hidden=128,
                latent=32,
                relative_error=0.5,
                directions=64,
                centres=768,
                layouts=96,
                fine_head_offset=-1,  # On shallow features the untrained heads are weak.
            ),
            training=Training(vae_batch=256),
            budget=Budget(patches=49),
        ),
        FeaturePreset(
            "balanced",
            Tiling(patches=169, min_side=4, tile_side=23, guided=True),
            layers=(3, 7, 11),
            heads=BALANCED_HEADS,
            budget=Budget(patches=441),
        ),
        FeaturePreset(
            "accurate",
            Tiling(patches=256, tile_side=32, guided=True),
            layers=(3, 7, 11),
            heads=replace(BALANCED_HEADS, features=512, hidden=384, centres=3000),
            training=Training(vae_steps=500),
            budget=Budget(patches=900),
        ),
    )
}
PAPER = PaperPreset()
