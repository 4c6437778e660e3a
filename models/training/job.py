"""The inputs of a fit, and the interface that trains each kind of network."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from models.detectors.base import DetectorConfig, Tensors
from models.errors import or_raise
from models.images.levels import Levels
from models.images.tiling import Plan, Tiling
from models.progress import Progress
from models.runners.base import Runner
from models.scoring.frames import Frame
from models.scoring.output import NetworkOutput
from models.scoring.reading import open_frames, read_frames
from models.training.survey import Survey


@dataclass(frozen=True)
class Job:
    found: Survey
    tiling: Tiling
    levels: Levels
    device: str
    seed: int
    progress: Progress
    backbone_weights: Path | None
    run_folder: Path | None

    def plans(self) -> list[Plan]:
        return [self.tiling.plan(*size) for size in self.found.sizes]

    def frames(self, images: Iterable[int]) -> Iterator[Frame]:
        files = [self.found.files[image] for image in images]
        return map(or_raise, open_frames(files, self.tiling, self.levels))

    def outputs(self, images: Iterable[int], runner: Runner) -> Iterator[NetworkOutput]:
        return map(or_raise, read_frames(self.frames(images), runner))

    def all_frames(self, label: str) -> Iterable[Frame]:
        count = len(self.found.files)
        return self.progress(self.frames(range(count)), label, count)


@dataclass(frozen=True)
class Trained:
    network: DetectorConfig
    weights: Tensors


class Learner(Protocol):
    """Reads every image once when it is created. It can then train on any subset of them."""

    thumbnails: np.ndarray

    def train(self, images: np.ndarray) -> Trained:
        """Trains a network on the images for which the boolean mask `images` is true."""
