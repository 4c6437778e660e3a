"""Bytes in, one result out: the only path to a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from models.cuda_runner import runner_for
from models.errors import BadModel, GyroscanError
from models.frames import Frame, Reading, open_frames
from models.fusion import Maps, raw_scores
from models.images import Photo
from models.limits import Look
from models.masks import Mask
from models.model import Model
from models.paper.detector import CUT
from models.rules import specks, without

Verdict = Literal["pass", "reject", "uninspectable"]

# Scores of one frame agree to within this, times 1 + |score|, on any device and in any batch.
TOLERANCE = 0.5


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
    mm_per_pixel: float | None


class Inspector:
    def __init__(
        self, model: Model, device: str = "auto", exact: bool = False, with_features: bool = False
    ) -> None:
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.threshold = model.spec.threshold
        self.runner = runner_for(model.detector(with_features), device, exact)
        self._proof = model.evidence["image_0"].tobytes(), float(model.evidence["proof"][0])

    def frame(self, photo: Photo) -> Frame:
        return Frame(photo, self.spec.tiling, self.spec.bit_depth)

    def judge(self, reading: Reading) -> Inspection:
        spec, rules, maps = self.spec, self.spec.rules, reading.arrays
        if rules.zones is not None:
            maps = without(maps, rules.zones, spec.fusion)
        result = self._judged(reading, maps)
        if rules.least_area:
            cell = reading.width / maps["sp_vae"].shape[1]
            zones = specks(
                result.mask.regions, rules.least_area, reading.width, reading.height, cell
            )
            # Scored again without them, since a speck may have hidden a real defect.
            if zones is not None:
                result = self._judged(reading, without(maps, zones, spec.fusion))
        return result

    def _judged(self, reading: Reading, maps: Maps) -> Inspection:
        spec, raw = self.spec, raw_scores(maps)
        score, reason = spec.fusion.fuse(raw), spec.limits.fault(Look.of(reading))
        verdict: Verdict = (
            "uninspectable" if reason else "pass" if score <= self.threshold else "reject"
        )
        return Inspection(
            verdict,
            reason,
            score,
            self.threshold,
            spec.calibration.p_value(score),
            spec.fusion.by_model(raw),
            self._mask(reading, maps, rejected=verdict == "reject"),
            reading,
            spec.rules.mm_per_pixel,
        )

    def _mask(self, reading: Reading, maps: Maps, rejected: bool) -> Mask:
        spec, size = self.spec, (reading.width, reading.height)
        if not spec.pixel_levels:
            return Mask(spec.fusion.heat(maps), *size, rejected)
        mean, deviation = spec.pixel_levels[spec.rules.localisation]
        heat = (maps[spec.rules.localisation] - mean) / (CUT * deviation)
        return Mask(heat, *size, rejected, cut=1.0)

    def inspect(self, data: bytes) -> Inspection:
        return self.judge(self.frame(Photo(data)).read(self.runner))

    def inspect_files(self, files: Sequence[Path]) -> Iterator[Inspection | GyroscanError]:
        """A result for each file, or what is wrong with it."""
        for frame in open_frames(files, self.spec.tiling, self.spec.bit_depth):
            yield frame if isinstance(frame, GyroscanError) else self.judge(frame.read(self.runner))

    def warm_up(self) -> None:
        plan = self.spec.tiling.plan(*self.spec.frame_size)
        self.runner.warm_up(plan.blank_tile())

    def proof_score(self) -> float:
        """Of the stored sample image, whatever the rules."""
        reading = self.frame(Photo(self._proof[0])).read(self.runner)
        return self.spec.fusion.proof(reading.arrays)

    def check(self) -> None:
        """Sees that a stored image still gets the score that it got when the model was fitted."""
        score, expected = self.proof_score(), self._proof[1]
        if not np.isclose(score, expected, rtol=TOLERANCE, atol=TOLERANCE):
            raise BadModel(f"its own sample image scores {score:.2f} here, not {expected:.2f}")
