"""The data that a model stores about its good images, so that it can be audited without them."""

import io
import math
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np
from PIL import Image

from models.detectors.base import DetectorConfig
from models.heads.scorer import Recipe
from models.images.encoding import bmp
from models.images.photo import Photo
from models.runners.base import Arrays, Runner
from models.scoring import drift
from models.scoring.frames import Frame, read_8_bits
from models.scoring.fusion import Fusion
from models.scoring.limits import ImageStats
from models.scoring.output import NetworkOutput
from models.storage.held_out import Features, Record, record_arrays
from models.training.job import Job

TYPICAL_IMAGES, WORST_IMAGES = 16, 8
IMAGE_PIXELS = 400_000, 1_500_000  # The least and the most that a stored image is reduced to.
# Features are stored for FRAMES frames, and for those with the highest scores. From each frame,
# the PATCHES most unusual patches are stored.
FRAMES, HIGHEST_FRAMES, PATCHES = 100, 32, 96
MAP_PATCHES = 2_000_000  # The most patches in the stored maps of one head, over all images.


@dataclass(frozen=True)
class HeldOut:
    """The scores of one good image, from heads that were fitted without it."""

    image: int
    scores: dict[str, float]
    medians: dict[str, float]
    stats: ImageStats
    near_glare: float
    pixel_moments: dict[str, tuple[float, float]]
    record: Record

    @classmethod
    def of(cls, image: int, output: NetworkOutput, network: DetectorConfig, room: int) -> HeldOut:
        """Keeps the maps, unless they have more than `room` patches."""
        scores = network.raw_scores(output.arrays)
        kept = {
            name: output.arrays[name] for name in scores if output.rows * output.columns <= room
        }
        record = Record(scores, kept, output.view, output.size)
        medians = {name: float(np.median(output.arrays[name])) for name in scores}
        maps = {name: output.arrays[name] for name in network.pixel_maps}
        moments = {name: (float(m.mean()), float((m * m).mean())) for name, m in maps.items()}
        near_glare = output.statistic("near_glare")
        return cls(image, scores, medians, ImageStats.of(output), near_glare, moments, record)

    @staticmethod
    def fusion(recipe: Recipe, rows: Sequence[HeldOut]) -> Fusion:
        return Fusion.measure(recipe, [row.scores for row in rows], [row.medians for row in rows])


def pixel_levels(held_out: Sequence[HeldOut]) -> dict[str, tuple[float, float]]:
    """Each pixel map's mean and deviation over all pixels of all the images."""
    levels = {}
    for name in held_out[0].pixel_moments:
        mean, square = np.mean([row.pixel_moments[name] for row in held_out], 0).tolist()
        levels[name] = mean, math.sqrt(max(square - mean**2, 1e-12))
    return levels


def gather(
    job: Job,
    runner: Runner,
    held_out: Sequence[HeldOut],
    scores: Sequence[float],
    left_out: Sequence[int],
) -> tuple[Arrays, list[NetworkOutput]]:
    """The evidence arrays, and the outputs of some good images.

    The arrays' rows are the calibration images, then the left-out images.
    """
    images = [*(row.image for row in held_out), *left_out]
    folder = os.path.commonpath([file.absolute().parent for file in job.found.files])
    names = "\0".join(os.path.relpath(job.found.files[image], folder) for image in images)
    kept: Arrays = {
        "names": np.frombuffer(names.encode(errors="backslashreplace"), np.uint8),
        "digests": np.array([job.found.digests[image] for image in images]),
        "looks": np.array([astuple(row.stats) for row in held_out], np.float32),
    }

    rows = [*_typical_and_worst(scores), *range(len(held_out), len(images))[:WORST_IMAGES]]
    kept["image_rows"] = np.array(rows)
    kept["image_sizes"] = np.array([job.found.sizes[images[row]] for row in rows])
    for index, frame in enumerate(job.frames(images[row] for row in rows)):
        kept[f"image_{index}"] = _small_copy(frame)

    def read(pixels: np.ndarray) -> NetworkOutput:
        return read_8_bits(bmp(pixels), job.tiling, runner)

    drift_rows = np.unique(np.linspace(0, len(held_out) - 1, FRAMES).astype(int))
    # The threshold depends on the highest scores, so those images keep their features too.
    rows = np.union1d(drift_rows, np.argsort(scores)[-HIGHEST_FRAMES:]).tolist()
    records, outputs = [row.record for row in held_out], []
    for row, output in zip(rows, job.outputs((images[row] for row in rows), runner), strict=True):
        if "features" in output.arrays:
            features = Features.of(output, records[row].maps, min(PATCHES, job.tiling.patches))
            records[row] = replace(records[row], features=features)
        if row in drift_rows:  # Without the features, which are large.
            arrays = {name: a for name, a in output.arrays.items() if "features" not in name}
            outputs.append(replace(output, arrays=arrays))
    samples = [
        np.asarray(Photo(kept[f"image_{n}"].tobytes()).decode().convert("RGB")) for n in range(3)
    ]
    kept |= record_arrays(records) | {"drift_rows": drift_rows}
    return kept | drift.baseline(outputs, samples, read), outputs


def _typical_and_worst(scores: Sequence[float]) -> list[int]:
    """Indices of the images to store: the median, others evenly spaced by rank, then the worst."""
    order = np.argsort(scores)
    spread = np.linspace(0, len(order) - 1, TYPICAL_IMAGES).astype(int)
    central = sorted([len(order) // 2, *spread], key=lambda rank: abs(rank - len(order) // 2))
    return list(dict.fromkeys(map(int, [*order[central], *order[-WORST_IMAGES:]])))


def _small_copy(frame: Frame) -> np.ndarray:
    """The frame as JPEG bytes. A large frame is reduced, as far as the network's input allows."""
    image, file = Image.fromarray(frame.pixels), io.BytesIO()
    pixels = np.clip(2 * frame.plan.pixels_needed, *IMAGE_PIXELS)
    scale = min(1.0, math.sqrt(pixels / (image.width * image.height)))
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    image.resize(size, Image.Resampling.BICUBIC).save(file, "JPEG", quality=95, subsampling=0)
    return np.frombuffer(file.getvalue(), np.uint8)
