"""What a model keeps of its good images, so that it can be audited without their folder."""

import io
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from PIL import Image

from models.calibration import raw_scores
from models.fitting.sampling import Sample
from models.frames import Frame, Reading
from models.limits import Look

TYPICAL_IMAGES, WORST_IMAGES = 16, 8
IMAGE_PIXELS = 400_000
PATCHES = 4096


@dataclass(frozen=True)
class HeldOut:
    """One good image, as seen by heads that were fitted without it."""

    image: int
    scores: dict[str, float]
    medians: dict[str, float]
    look: Look

    @classmethod
    def of(cls, image: int, reading: Reading) -> "HeldOut":
        scores = raw_scores(reading.arrays)
        medians = {name: float(np.median(reading.arrays[name])) for name in scores}
        return cls(image, scores, medians, Look.of(reading))


def images_to_keep(scores: Sequence[float]) -> list[int]:
    """Rows spread over the range of scores, the median first, and then the worst."""
    order = np.argsort(scores)
    spread = order[np.linspace(0, len(order) - 1, TYPICAL_IMAGES).astype(int)]
    return list(dict.fromkeys(map(int, [order[len(order) // 2], *spread, *order[-WORST_IMAGES:]])))


def small_copy(frame: Frame) -> np.ndarray:
    """The bytes of a JPEG of the frame, of bounded size."""
    image, file = frame.image, io.BytesIO()
    scale = min(1.0, math.sqrt(IMAGE_PIXELS / (image.width * image.height)))
    size = max(8, round(image.width * scale)), max(8, round(image.height * scale))
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=95, subsampling=0)
    return np.frombuffer(file.getvalue(), np.uint8)


def tables(held_out: Sequence[HeldOut], names: Sequence[str]) -> dict[str, np.ndarray]:
    """A row for each calibration image."""
    text = "\0".join(names[row.image] for row in held_out).encode(errors="backslashreplace")
    return {
        "names": np.frombuffer(text, np.uint8),
        "looks": np.array([astuple(row.look) for row in held_out], np.float32),
        **{
            f"score_{head}": np.array([row.scores[head] for row in held_out], np.float32)
            for head in held_out[0].scores
        },
    }


def features(sample: Sample, images: Sequence[int]) -> dict[str, np.ndarray]:
    """Trunk features of patches from the calibration images, with the row that each belongs to."""
    rows = np.full(len(sample.thumbnails), -1)
    rows[list(images)] = np.arange(len(images))
    owners = rows[sample.patches.images.numpy()]
    usable = np.flatnonzero(owners >= 0)
    chosen = usable[:: math.ceil(len(usable) / PATCHES)]
    return {"patches": sample.patches.values.numpy()[chosen], "patch_rows": owners[chosen]}
