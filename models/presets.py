"""The trades between accuracy and time that `fit` offers."""

from dataclasses import dataclass, field, replace

from models.detector import HeadsConfig
from models.fitting.training import Training
from models.tiling import Tiling
from models.trunks import Weights

SMALL = Weights(
    "timm/vit_small_patch14_reg4_dinov2.lvd142m", "c04b5193082a8d5b0c4856c7937384a48136c5de"
)


@dataclass(frozen=True)
class Preset:
    name: str
    tiling: Tiling
    taps: tuple[int, ...]
    weights: Weights = SMALL
    heads: HeadsConfig = field(default_factory=HeadsConfig)
    training: Training = field(default_factory=Training)

    def adapted(self, smallest_defect: float | None, curvature: float = -1.0) -> "Preset":
        return replace(
            self,
            tiling=replace(self.tiling, smallest_defect=smallest_defect),
            heads=replace(self.heads, curvature=curvature),
        )


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            "fast",
            Tiling(cells=81, min_side=4),
            taps=(3, 5, 7),
            heads=HeadsConfig(
                features=256, hidden=200, latent=32, directions=64, centres=1000, layouts=128
            ),
        ),
        Preset("balanced", Tiling(cells=196), taps=(3, 7, 11)),
        Preset(
            "accurate",
            Tiling(cells=196, cell=28, tile_side=16, max_zoom=4),
            taps=(3, 7, 11),
            heads=HeadsConfig(centres=3000, detail=True),
            training=Training(vae_steps=600),
        ),
    )
}
