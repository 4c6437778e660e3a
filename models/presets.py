"""The trades between accuracy and time that `fit` offers."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from models.detector import HeadsConfig
from models.fitting.feature_learner import FeatureLearner
from models.fitting.job import Job, Learner
from models.fitting.training import Training
from models.paper.detector import CELL, SIDE, PaperNetwork
from models.paper.learner import PaperLearner, Schedule
from models.tiling import Tiling


@dataclass(frozen=True)
class FeaturePreset:
    name: str
    tiling: Tiling
    taps: tuple[int, ...]
    heads: HeadsConfig = field(default_factory=HeadsConfig)
    training: Training = field(default_factory=Training)
    cross_fitted: ClassVar = True
    false_reject_rate: ClassVar = 0.01

    def adapted(self, smallest_defect: float | None, curvature: float = -1.0) -> Self:
        tiling = replace(self.tiling, smallest_defect=smallest_defect)
        return replace(self, tiling=tiling, heads=replace(self.heads, curvature=curvature))

    def learner(self, job: Job) -> Learner:
        return FeatureLearner(job, self.taps, self.heads, self.training)


@dataclass(frozen=True)
class PaperPreset:
    name: str = "paper"
    tiling: Tiling = Tiling(
        cells=(SIDE // CELL) ** 2, cell=CELL, tile_side=SIDE // CELL, overlap=2, fixed=True
    )
    network: PaperNetwork = field(default_factory=PaperNetwork)
    schedule: Schedule = field(default_factory=Schedule)
    cross_fitted: ClassVar = False  # One training takes hours, so a quarter is held out instead.
    false_reject_rate: ClassVar = 0.1

    def adapted(self, smallest_defect: float | None, curvature: float = -1.0) -> Self:
        tiling = replace(self.tiling, smallest_defect=smallest_defect)
        return replace(self, tiling=tiling, network=replace(self.network, curvature=curvature))

    def learner(self, job: Job) -> Learner:
        return PaperLearner(job, self.network, self.schedule)


Preset = FeaturePreset | PaperPreset

PRESETS = {
    preset.name: preset
    for preset in (
        FeaturePreset(
            "fast",
            Tiling(cells=49, min_side=4),
            taps=(3, 5),
            heads=HeadsConfig(
                features=256,
                hidden=128,
                latent=32,
                directions=64,
                centres=768,
                layouts=96,
                finest_handicap=-1,  # On shallow features the untrained heads are weak.
            ),
        ),
        FeaturePreset("balanced", Tiling(cells=169), taps=(3, 7, 11)),
        FeaturePreset(
            "accurate",
            Tiling(cells=196, cell=28, tile_side=16, max_zoom=4),
            taps=(3, 7, 11),
            heads=HeadsConfig(
                features=512, hidden=400, centres=3000, detail_centres=3000, finest_handicap=0.5
            ),
            training=Training(vae_steps=600),
        ),
    )
}
PAPER = PaperPreset()
