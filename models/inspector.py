"""Bytes in, one result out. Every interface gets its verdict here."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from models.errors import BadModel, GyroscanError
from models.heads.scorer import Maps, Scores
from models.images.encoding import bmp
from models.images.photo import Photo
from models.runners.base import runner_for
from models.scoring.frames import Frame, open_frames, read_8_bits
from models.scoring.fusion import ALL_HEADS
from models.scoring.heat import in_frame
from models.scoring.masks import Mask
from models.scoring.output import NetworkOutput
from models.scoring.result import Inspection, Verdict
from models.scoring.rules import hide_zones, speck_zones
from models.storage.model import Model

# On two devices, the scores of one frame differ by at most this, times 1 + |score|.
DEVICE_TOLERANCE = 0.5
# In the self-test, one head may differ by this many deviations. On very uniform parts, rounding
# alone has moved a head by 2.5.
HEAD_TOLERANCE = 3.0
PIXEL_MAP_CUT = 1.5  # A mask from a pixel map starts this many deviations above the mean pixel.
# The score rises by this much for an object that stands out twice as far as the usual clutter.
SURROUNDINGS_WEIGHT = 50
FROZEN = "frozen camera: this same frame was sent before, for another part"


class Inspector:
    def __init__(
        self, model: Model, device: str = "auto", exact: bool = False, with_features: bool = False
    ) -> None:
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.threshold = model.spec.threshold
        self.runner = runner_for(model.detector(with_features), device, exact)
        self._self_test_image = model.evidence["image_0"].tobytes()
        self._self_test_expected = model.evidence["proof"].tolist()

    def inspect(self, data: bytes) -> Inspection:
        return self.judge(self.frame(Photo(data)).read(self.runner))

    def inspect_pixels(self, pixels: np.ndarray) -> Inspection:
        """For 8-bit RGB pixels whose levels are already scaled for the model."""
        return self.judge(read_8_bits(bmp(pixels), self.spec.tiling, self.runner))

    def inspect_files(self, files: Sequence[Path]) -> Iterator[Inspection | GyroscanError]:
        """A result for each file, or what is wrong with the file."""
        for frame in open_frames(files, self.spec.tiling, self.spec.levels):
            yield frame if isinstance(frame, GyroscanError) else self.judge(frame.read(self.runner))

    def frame(self, photo: Photo) -> Frame:
        return Frame.of(photo, self.spec.tiling, self.spec.levels)

    def judge(self, output: NetworkOutput, repeated: bool = False) -> Inspection:
        """Applies the rules. A `repeated` frame has already been sent for another part."""
        spec, rules, maps = self.spec, self.spec.rules, output.arrays
        reason = spec.limits.fault(output) or (FROZEN if repeated else None)
        if rules.zones is not None:
            maps = hide_zones(maps, rules.zones, output, spec.network, spec.fusion)
        result = self._decide(output, maps, reason)
        if rules.least_area:
            least = rules.least_area / spec.pixel_size(output.width, output.height) ** 2
            zones = speck_zones(result.mask, least, margin=output.patch_side)
            # Decide again without the specks, since one may have hidden a real defect.
            if zones is not None:
                maps = hide_zones(maps, zones, output, spec.network, spec.fusion)
                result = self._decide(output, maps, reason)
        return result

    def _decide(self, output: NetworkOutput, maps: Maps, reason: str | None) -> Inspection:
        spec, raw = self.spec, self.spec.network.raw_scores(maps)
        score, scale = spec.fusion.fuse(raw), spec.rules.mm_per_pixel
        if "surroundings" in maps:
            score += SURROUNDINGS_WEIGHT * float(maps["surroundings"].max())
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
        spec = self.spec

        def heat() -> np.ndarray:
            if spec.pixel_levels:
                mean, deviation = spec.pixel_levels[spec.rules.localisation]
                values = (maps[spec.rules.localisation] - mean) / (PIXEL_MAP_CUT * deviation)
            else:
                values = spec.fusion.heat(maps, spec.network.scorers)
            return in_frame(values, output, maps.get("surroundings"))

        cut = 1.0 if spec.pixel_levels else None
        grain = output.patch_side if "guide" in maps else 0
        return Mask(heat, *output.size, rejected, cut, grain)

    def warm_up(self) -> None:
        plan = self.spec.tiling.plan(*self.spec.frame_size)
        self.runner.warm_up(plan.blank_tile())

    def self_test_scores(self) -> Scores:
        """The scores of the sample image that the model stores. Rules do not change them."""
        output = read_8_bits(self._self_test_image, self.spec.tiling, self.runner)
        return self.spec.fusion.self_test_scores(self.spec.network.raw_scores(output.arrays))

    def self_test(self) -> None:
        """Fails unless the sample image still gets the scores that were stored with it."""
        try:
            scores = self.self_test_scores()
        except FloatingPointError as error:
            raise BadModel(str(error)) from None
        for (name, score), expected in zip(scores.items(), self._self_test_expected, strict=False):
            limit = DEVICE_TOLERANCE * (1 + abs(expected)) if name == ALL_HEADS else HEAD_TOLERANCE
            if not abs(score - expected) <= limit:  # Also true for NaN.
                raise BadModel(
                    f"its own sample image scores {score:.2f} here, not {expected:.2f} ({name})"
                )
