"""Converts 16-bit values to 8 bits. The scale is fixed per model, so a dark frame stays dark."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from models.errors import UnsupportedImage

BIT_DEPTHS = (10, 12, 14, 16)
STUCK_VALUES = [0, *(2**bits - 1 for bits in BIT_DEPTHS)]
# Pixels at these values count as stuck only if they cover at most this share of the frame.
MOST_STUCK = 0.02
NARROW_RANGE = 0.25  # Images that use a smaller share of the camera's range get a window.
# The window is wider than the images' range by this share on each side, so that a darker or
# brighter defect is not clipped.
MARGIN = 0.25
# Images whose range is far beyond this quantile may be defects. They do not widen the window.
USUAL_QUANTILE = 0.75


def value_range(samples: np.ndarray) -> tuple[int, int]:
    """The lowest and highest value of a 16-bit frame, without stuck pixels, rows and columns."""
    smooth = cv2.medianBlur(samples, 3)[1:-1, 1:-1] if min(samples.shape[:2]) > 2 else samples
    counts = cv2.calcHist([smooth.reshape(len(smooth), -1)], [0], None, [2**16], [0, 2**16]).ravel()
    counts[STUCK_VALUES] *= counts[STUCK_VALUES] > MOST_STUCK * smooth.size
    values = counts.nonzero()[0]
    return int(values[0]), int(values[-1])


@dataclass(frozen=True)
class Levels:
    bit_depth: int | None = None  # Bits that the camera uses. None if only 8-bit files were seen.
    window: tuple[int, int] | None = None  # Black and white, if they are not the camera's limits.
    mosaic: str | None = None  # The Bayer pattern that grey files hold, such as BayerRG.

    @classmethod
    def learn(cls, ranges: Sequence[tuple[int, int]], stated: int | None, plain: bool) -> Levels:
        """Chooses the bit depth and the window for a set of 16-bit images.

        `ranges` holds each image's `value_range`. `stated` is the value of white that the files
        state, if any. `plain` forbids a window, for example when 8-bit files must match the 16-bit
        ones.
        """
        if not ranges:
            return cls()
        lows, highs = np.array(ranges).T
        low = np.quantile(lows, 1 - USUAL_QUANTILE, method="lower")
        high = np.quantile(highs, USUAL_QUANTILE, method="higher")
        usual_range = high - low
        low, high = (
            int(lows[lows >= low - usual_range].min()),
            int(highs[highs <= high + usual_range].max()),
        )
        bits = next(bits for bits in BIT_DEPTHS if max(highs.max(), stated or 0) < 2**bits)
        if plain or high - low >= NARROW_RANGE * (stated or 2**bits):
            return cls(bits)
        margin = max(round(MARGIN * (high - low)), (256 - (high - low)) // 2)
        return cls(bits, (max(low - margin, 0), high + margin))

    def to_8_bits(self, samples: np.ndarray, stated_white: int | None) -> np.ndarray:
        black, white = self.window or (0, stated_white or self._white(samples))
        if black:
            samples = np.maximum(samples, black) - black
        return cv2.convertScaleAbs(samples, alpha=255 / (white - black))

    def require_8_bit_files(self) -> None:
        if self.window:
            raise UnsupportedImage(
                "this image has 8 bits, and the model reads 16-bit values from {} to {}: "
                "send the camera's own 16-bit file".format(*self.window)
            )

    def _white(self, samples: np.ndarray) -> int:
        white: int = 2 ** (self.bit_depth or 16) - 1
        if self.bit_depth:
            if samples.max() > white and (peak := value_range(samples)[1]) > white:
                raise UnsupportedImage(
                    f"the image has values up to {peak}, but the model is for a "
                    f"{self.bit_depth}-bit camera: fit with the right --bit-depth"
                )
        elif np.count_nonzero(samples >= 2**12) <= MOST_STUCK * samples.size and (
            0 < (peak := value_range(samples)[1]) < 2**12
        ):
            raise UnsupportedImage(
                f"this 16-bit image peaks at {peak}, so it is either very dark or from a 10- or "
                "12-bit camera, and the model has seen only 8-bit files: fit with --bit-depth"
            )
        return white
