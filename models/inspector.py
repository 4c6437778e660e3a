"""Bytes in, one result out. Every interface gets its verdict here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from models.errors import BadModel, GyroscanError
from models.heads.scorer import Maps, Scores
from models.images.header import reduced
from models.images.photo import Photo
from models.images.view import Size
from models.runners.base import Runner, runner_for, uses_bfloat16
from models.scoring.frames import Frame, read_8_bits
from models.scoring.fusion import ALL_HEADS
from models.scoring.heat import in_frame
from models.scoring.kinds import region_embeddings
from models.scoring.masks import Mask
from models.scoring.output import NetworkOutput
from models.scoring.reading import open_frames, read_frames
from models.scoring.result import Inspection, Verdict
from models.scoring.rules import hide_zones
from models.scoring.specks import speck_zones, without_spill
from models.storage.model import Model

# On two devices, the scores of one frame differ by at most this, times 1 + |score|.
DEVICE_TOLERANCE = 0.05
# The self-test looks for a broken model. It is more lenient, since a model may hold the scores of
# a release that rounded more. The second limit is for one head, in deviations.
MEAN_TOLERANCE, HEAD_TOLERANCE = 0.5, 3.0
PIXEL_MAP_CUT = 1.5  # A mask from a pixel map starts this many deviations above the mean pixel.
# The score rises by this much for an object that stands out twice as far as the usual clutter.
SURROUNDINGS_WEIGHT = 50
SPECK_ROUNDS = 3  # A weak speck is marked only once the stronger ones are gone.
OTHER_PRODUCT = "wrong product or empty fixture: the frame shows nothing like the training images"
MIRRORED = "mirrored: the frame shows the part's mirror image"
FROZEN = "frozen camera: this same frame was sent before, for another part"


class Inspector:
    def __init__(
        self,
        model: Model,
        device: str | Runner = "auto",
        exact: bool = False,
        with_features: bool = False,
    ) -> None:
        """`device` is a device's name, or a runner that already has this model."""
        self.spec, self.fingerprint = model.spec, model.fingerprint
        self.threshold = model.spec.threshold
        if isinstance(device, str):
            exact = exact or (model.spec.needs_float32 and uses_bfloat16(device))
            device = runner_for(model.detector(with_features), device, exact)
        self.runner = device
        self.blanking, self.kinds = model.blanking(), model.kinds()
        self._self_test_image = model.evidence["image_0"].tobytes()
        self._self_test_expected = model.evidence["proof"].tolist()

    def inspect(self, data: bytes) -> Inspection:
        return self.judge(self.frame(Photo(data)).read(self.runner))

    def inspect_pixels(self, pixels: np.ndarray, frame: Size | None = None) -> Inspection:
        """For 8-bit pixels whose levels are already scaled. They may show a larger `frame`."""
        plan = self.spec.tiling.plan(*frame or pixels.shape[1::-1])
        pixels = pixels if frame else reduced(pixels, plan.shrink)
        return self.judge(Frame(pixels, plan, blanking=self.blanking).read(self.runner))

    def inspect_files(self, files: Sequence[Path]) -> Iterator[Inspection | GyroscanError]:
        """A result for each file, or what is wrong with the file."""
        frames = open_frames(files, self.spec.tiling, self.spec.levels, self.blanking)
        for output in read_frames(frames, self.runner):
            yield output if isinstance(output, GyroscanError) else self.judge(output)

    def frame(self, photo: Photo) -> Frame:
        return Frame.of(photo, self.spec.tiling, self.spec.levels, self.blanking)

    def judge(self, output: NetworkOutput, repeated: bool = False) -> Inspection:
        """Applies the rules. A `repeated` frame has already been sent for another part."""
        reason = self.spec.limits.fault(output) or (FROZEN if repeated else None)
        result = self._decide(output, self._outside_zones(output), reason)
        if self.spec.rules.least_area:
            result = self._without_specks(result)
        if self.kinds:
            return replace(result, kinds=tuple(map(self.kinds.name, self.embeddings(result))))
        return result

    def embeddings(self, result: Inspection) -> list[np.ndarray | None]:
        """One for each region. Those of like defects have a high cosine."""
        regions = result.mask.regions
        if not (regions and "odd_patches" in result.maps):  # A paper model has no features.
            return [None] * len(regions)
        return region_embeddings(result.output, self.spec.patch_heat(result.maps), regions)

    def score_of(self, output: NetworkOutput) -> float:
        """As the calibration scores a frame: with its specks, and without its surroundings."""
        return self.spec.fusion.fuse(self.spec.network.raw_scores(self._outside_zones(output)))

    def _outside_zones(self, output: NetworkOutput) -> Maps:
        spec, maps = self.spec, output.arrays
        if spec.seam and "zones" in maps:
            return spec.outside_zones(maps, maps["zones"], spec.seam)
        if spec.rules.zones is not None:
            return hide_zones(maps, spec.rules.zones, output, spec.network, spec.fusion)
        return maps

    def _without_specks(self, result: Inspection) -> Inspection:
        """Decides again without the specks, since one may have hidden a real defect."""
        spec, output = self.spec, result.output
        least = spec.rules.least_area / spec.pixel_size(output.width, output.height) ** 2
        for _ in range(SPECK_ROUNDS if spec.own_areas else 1):
            if (zones := speck_zones(result.mask, output, least, spec.own_areas)) is None:
                break
            maps: Maps = hide_zones(result.maps, zones, output, spec.network, spec.fusion)
            if spec.own_areas:
                maps = without_spill(result.maps, maps, spec.network, spec.fusion)
            result = self._decide(output, maps, result.reason)
        return result

    def _decide(self, output: NetworkOutput, maps: Maps, reason: str | None) -> Inspection:
        spec, raw = self.spec, self.spec.network.raw_scores(maps)
        score, scale = spec.fusion.fuse(raw), spec.rules.mm_per_pixel
        if "surroundings" in maps:
            score += SURROUNDINGS_WEIGHT * float(maps["surroundings"].max())
        reason = reason or self._wrong_product(output, rejected=score > self.threshold)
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
            maps,
            scale and scale * spec.pixel_size(output.width, output.height),
        )

    def _wrong_product(self, output: NetworkOutput, rejected: bool) -> str | None:
        likeness, handedness = self.spec.likeness, self.spec.handedness
        # Only a part that is not good can be another product. So a lesson can add a variant.
        if rejected and likeness and likeness.is_another_product(output):
            locator, pose = self.spec.tiling.locator, output.pose
            # With the right outline, it is this product with a very large defect.
            if not (locator and pose and locator.has_usual_outline(pose, *output.size)):
                return OTHER_PRODUCT
        has_guide = "guide" in output.arrays
        return MIRRORED if handedness and has_guide and handedness.is_mirrored(output) else None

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
            limit = MEAN_TOLERANCE * (1 + abs(expected)) if name == ALL_HEADS else HEAD_TOLERANCE
            if not abs(score - expected) <= limit:  # Also true for NaN.
                raise BadModel(
                    f"its own sample image scores {score:.2f} here, not {expected:.2f} ({name})"
                )
