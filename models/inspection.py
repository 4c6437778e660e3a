"""Bytes in, one result out: the only path to a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from models.calibration import raw_scores
from models.cuda_runner import runner_for
from models.errors import BadModel, GyroscanError
from models.frames import Frame, Reading, open_frames
from models.images import Photo
from models.limits import Look
from models.masks import Mask
from models.model import Model

Verdict = Literal["pass", "reject", "uninspectable"]

# Scores of one frame agree to within this, times 1 + |score|, on any device and in any batch.
TOLERANCE = 0.25


@dataclass(frozen=True)
class Inspection:
    verdict: Verdict
    reason: str | None  # Why the frame is uninspectable.
    score: float
    threshold: float
    p_value: float
    scores: dict[str, float]
    mask: Mask
    reading: Reading


class Inspector:
    def __init__(self, model: Model, device: str = "auto", exact: bool = False) -> None:
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.threshold = model.spec.threshold
        self.runner = runner_for(model.detector(), device, exact)
        self._proof = model.evidence["image_0"].tobytes(), float(model.evidence["proof"][0])

    def frame(self, photo: Photo) -> Frame:
        return Frame(photo, self.spec.tiling, self.spec.bit_depth)

    def judge(self, reading: Reading) -> Inspection:
        spec, raw = self.spec, raw_scores(reading.arrays)
        score, reason = spec.fusion.fuse(raw), spec.limits.fault(Look.of(reading))
        verdict: Verdict = (
            "uninspectable" if reason else "pass" if score <= self.threshold else "reject"
        )
        heat = spec.fusion.heat(reading.arrays)
        return Inspection(
            verdict,
            reason,
            score,
            self.threshold,
            spec.calibration.p_value(score),
            spec.fusion.by_model(raw),
            Mask(heat, reading.width, reading.height, rejected=verdict == "reject"),
            reading,
        )

    def inspect(self, data: bytes) -> Inspection:
        return self.judge(self.frame(Photo(data)).read(self.runner))

    def inspect_files(self, files: Sequence[Path]) -> Iterator[Inspection | GyroscanError]:
        """A result for each file, or what is wrong with it."""
        for frame in open_frames(files, self.spec.tiling, self.spec.bit_depth):
            yield frame if isinstance(frame, GyroscanError) else self.judge(frame.read(self.runner))

    def warm_up(self) -> None:
        plan = self.spec.tiling.plan(*self.spec.frame_size)
        self.runner.warm_up(plan.blank_tile())

    def check(self) -> None:
        """Sees that a stored image still gets the score that it got when the model was fitted."""
        image, expected = self._proof
        score = self.inspect(image).score
        if not np.isclose(score, expected, rtol=2 * TOLERANCE, atol=2 * TOLERANCE):
            raise BadModel(f"its own sample image scores {score:.2f} here, not {expected:.2f}")
