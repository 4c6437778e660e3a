"""Learns what tells this product from other pictures, and from its own mirror image."""

from collections.abc import Sequence

import cv2
import numpy as np

from models.images.tiling import Tile
from models.runners.base import Runner
from models.scoring.frames import Frame
from models.scoring.output import NetworkOutput
from models.scoring.product import Handedness, Likeness
from models.training.job import Job

MIRRORED_IMAGES = 32


def likeness(good: Sequence[NetworkOutput], runner: Runner, tile: Tile, novelty: float) -> Likeness:
    """Drawn patterns show how alike unrelated pictures are to this backbone."""
    rng, size = np.random.default_rng(0), tile.pixels.shape[1::-1]
    patterns = [
        cv2.resize(rng.integers(0, 256, (side, side, 3), np.uint8), size, interpolation=how)
        for side, how in ((3, cv2.INTER_CUBIC), (12, cv2.INTER_NEAREST), (100, cv2.INTER_CUBIC))
    ]
    outputs = runner.run([Tile(pixels, tile.rows, tile.columns) for pixels in patterns])
    tokens = [(output.sums or output.maps)["token"] for output in outputs]
    return Likeness.of(good, tokens, novelty)


def handedness(job: Job, images: Sequence[int]) -> Handedness | None:
    good, mirrored = [], []
    for frame in job.frames(sorted(images)[:MIRRORED_IMAGES]):
        if frame.guide is None:
            return None
        good.append(frame.guide)
        mirrored.append(Frame(cv2.flip(frame.pixels, 1), frame.plan).guide)
    return Handedness.of(good, [guide for guide in mirrored if guide is not None])
