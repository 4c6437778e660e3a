"""Decides if a frame is uninspectable. The limits are far outside the range seen in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from models.images.tiling import Tiling
from models.scoring.output import NetworkOutput

ASPECT_SLACK = 1.2


@dataclass(frozen=True)
class ImageStats:
    """Measures of a frame's image quality and shape."""

    brightness: float
    glare: float
    focus: float  # Sharpness divided by contrast, so that light does not change it.
    aspect: float
    patches: int

    @classmethod
    def of(cls, output: NetworkOutput) -> ImageStats:
        s = output.statistic
        focus = s("sharpness") / max(s("contrast"), 1)
        aspect = output.width / output.height
        return cls(s("brightness"), s("glare"), focus, aspect, output.rows * output.columns)


def fewest_pixels(sizes: Sequence[Sequence[int]], tiling: Tiling) -> int:
    """The minimum pixel count. A smaller frame gives the network less detail than in training."""
    (width, height), largest = min(sizes, key=math.prod), max(map(math.prod, sizes))
    smallest, plan = width * height, tiling.plan(width, height)
    # If sizes vary and there are few training images, expect smaller frames later.
    slack = 1.3 * (largest / smallest) ** min(0.5, 8 / len(sizes))
    # The network's input may be smaller still. But below a third of the side (a ninth of the
    # pixels), the camera itself loses detail.
    return round(min(smallest / slack, max(plan.pixels_needed, smallest / 9)))


@dataclass(frozen=True)
class Limits:
    darkest: float
    most_glare: float
    least_focus: float
    aspects: tuple[float, float]
    fewest_patches: int
    fewest_pixels: int

    @classmethod
    def around(
        cls,
        all_stats: Sequence[ImageStats],
        near_glare: float,
        sizes: Sequence[tuple[int, int]],
        tiling: Tiling,
    ) -> Limits:
        """`near_glare` is the most of a good frame that a little more light would turn white."""
        glare = max(stats.glare for stats in all_stats)
        narrowest, widest = (
            min(stats.aspect for stats in all_stats),
            max(stats.aspect for stats in all_stats),
        )
        # If shapes vary in training, expect more extreme ones later.
        slack = ASPECT_SLACK * (widest / narrowest) ** 0.5
        return cls(
            darkest=0.35 * min(stats.brightness for stats in all_stats),
            most_glare=max(glare + 0.3, near_glare + 0.05),
            least_focus=0.3 * min(stats.focus for stats in all_stats),
            aspects=(narrowest / slack, widest * slack),
            fewest_patches=min(stats.patches for stats in all_stats) // 2,
            fewest_pixels=fewest_pixels(sizes, tiling),
        )

    @property
    def one_shape(self) -> bool:
        """Whether the training images all had the same aspect ratio."""
        return self.aspects[1] / self.aspects[0] < 1.05 * ASPECT_SLACK**2

    def fault(self, output: NetworkOutput) -> str | None:
        """The reason why the frame is uninspectable, or None."""
        stats, (narrowest, widest) = ImageStats.of(output), self.aspects
        if not narrowest <= stats.aspect <= widest:
            return (
                f"wrong shape: the frame's width is {stats.aspect:.2f} times its height, "
                f"and the model takes {narrowest:.2f} to {widest:.2f}"
            )
        if stats.patches < self.fewest_patches or output.width * output.height < self.fewest_pixels:
            return "too small: the frame has far fewer pixels than the model was fitted on"
        if stats.brightness < self.darkest:
            return f"too dark: brightness is {stats.brightness:.0f}, the limit {self.darkest:.0f}"
        if stats.glare > self.most_glare:
            return (
                f"glare: {stats.glare:.0%} of the frame is white, the limit {self.most_glare:.0%}"
            )
        if stats.focus < self.least_focus:
            return f"blurred or blank: focus is {stats.focus:.3f}, the limit {self.least_focus:.3f}"
        if output.part_is_lost:
            return "no part found: nothing of the part's size stands out from the background"
        return None
