"""Bytes in, one result out: the only path to a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from models.detectors.paper import CUT
from models.errors import BadModel, GyroscanError
from models.images.levels import Levels
from models.images.photo import Photo
from models.runners.cuda import runner_for
from models.scoring.frames import Frame, NetworkOutput, open_frames
from models.scoring.fusion import Maps, raw_scores
from models.scoring.masks import Mask
from models.scoring.pictures import bmp
from models.scoring.rules import specks, without
from models.storage.model import Model

Verdict = Literal["pass", "reject", "uninspectable"]

# Scores of one frame agree to within this, times 1 + |score|, on any device and in any batch.
TOLERANCE = 0.5
FROZEN = "frozen camera: this same frame was sent before, for another part"


@dataclass(frozen=True)
class Inspection:
    verdict: Verdict
    reason: str | None  # Why the frame is uninspectable.
    score: float
    threshold: float
    p_value: float
    scores: dict[str, float]
    mask: Mask
    output: NetworkOutput
    mm_per_pixel: float | None  # Of this frame.


class Inspector:
    def __init__(
        self, model: Model, device: str = "auto", exact: bool = False, with_features: bool = False
    ) -> None:
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.threshold = model.spec.threshold
        self.runner = runner_for(model.detector(with_features), device, exact)
        self._proof = model.evidence["image_0"].tobytes(), float(model.evidence["proof"][0])

    def frame(self, photo: Photo) -> Frame:
        return Frame(photo, self.spec.tiling, self.spec.levels)

    def judge(self, output: NetworkOutput, repeated: bool = False) -> Inspection:
        """A `repeated` frame has already been sent for another part."""
        spec, rules, maps = self.spec, self.spec.rules, output.arrays
        reason = spec.limits.fault(output) or (FROZEN if repeated else None)
        if rules.zones is not None:
            maps = without(maps, rules.zones, spec.fusion)
        result = self._judged(output, maps, reason)
        if rules.least_area:
            patch = output.width / maps["sp_vae"].shape[1]
            least = rules.least_area / spec.pixel_size(output.width, output.height) ** 2
            zones = specks(result.mask.regions, least, output.width, output.height, patch)
            # Scored again without them, since a speck may have hidden a real defect.
            if zones is not None:
                result = self._judged(output, without(maps, zones, spec.fusion), reason)
        return result

    def _judged(self, output: NetworkOutput, maps: Maps, reason: str | None) -> Inspection:
        spec, raw = self.spec, raw_scores(maps)
        score, scale = spec.fusion.fuse(raw), spec.rules.mm_per_pixel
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
            self._mask(output, maps, rejected=verdict == "reject"),
            output,
            scale and scale * spec.pixel_size(output.width, output.height),
        )

    def _mask(self, output: NetworkOutput, maps: Maps, rejected: bool) -> Mask:
        spec, size = self.spec, (output.width, output.height)
        if not spec.pixel_levels:
            return Mask(spec.fusion.heat(maps), *size, rejected)
        mean, deviation = spec.pixel_levels[spec.rules.localisation]
        heat = (maps[spec.rules.localisation] - mean) / (CUT * deviation)
        return Mask(heat, *size, rejected, cut=1.0)

    def inspect(self, data: bytes) -> Inspection:
        return self.judge(self.frame(Photo(data)).read(self.runner))

    def inspect_pixels(self, pixels: np.ndarray) -> Inspection:
        """For RGB pixels that are already in the model's own 8 bits."""
        return self.judge(self._read_8_bits(bmp(pixels)))

    def _read_8_bits(self, data: bytes) -> NetworkOutput:
        return Frame(Photo(data), self.spec.tiling, Levels()).read(self.runner)

    def inspect_files(self, files: Sequence[Path]) -> Iterator[Inspection | GyroscanError]:
        """A result for each file, or what is wrong with it."""
        for frame in open_frames(files, self.spec.tiling, self.spec.levels):
            yield frame if isinstance(frame, GyroscanError) else self.judge(frame.read(self.runner))

    def warm_up(self) -> None:
        plan = self.spec.tiling.plan(*self.spec.frame_size)
        self.runner.warm_up(plan.blank_tile())

    def self_test_score(self) -> float:
        """Of the stored sample image, whatever the rules."""
        return self.spec.fusion.proof(self._read_8_bits(self._proof[0]).arrays)

    def check(self) -> None:
        """Sees that a stored image still gets the score that it got when the model was fitted."""
        try:
            score, expected = self.self_test_score(), self._proof[1]
        except FloatingPointError as error:
            raise BadModel(str(error)) from None
        if not np.isclose(score, expected, rtol=TOLERANCE, atol=TOLERANCE):
            raise BadModel(f"its own sample image scores {score:.2f} here, not {expected:.2f}")
