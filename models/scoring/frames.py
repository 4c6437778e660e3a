"""One frame on its way through the network: decoded, cut into tiles, and put together again."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from safetensors.numpy import load, save

from models.errors import GyroscanError
from models.images.datasets import opened
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.tiling import Tile, Tiling
from models.runners.base import Arrays, Runner, TileOutput

STATISTICS = ("brightness", "contrast", "sharpness", "glare")
THUMBNAIL = 32
ALIGNED = 0.8  # Correlation of two thumbnails, above which they show the same scene.
READ_AHEAD = 3


@dataclass(frozen=True)
class NetworkOutput:
    """All that the network says of a frame, before any threshold. This is what a cache holds."""

    width: int
    height: int
    arrays: Arrays  # The detector's maps and embeddings, "statistics", "thumbnail" and "checksum".

    @property
    def identity(self) -> bytes:
        """The same for one picture, whatever metadata or padding its file has."""
        return self.arrays["checksum"].tobytes() + self.arrays["thumbnail"].tobytes()

    def to_bytes(self) -> bytes:
        return save({**self.arrays, "size": np.array([self.width, self.height])})

    @classmethod
    def from_bytes(cls, data: bytes) -> "NetworkOutput":
        arrays = load(data)
        width, height = arrays.pop("size").tolist()
        return cls(width, height, arrays)


def _statistics(pixels: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    mean, deviation = cv2.meanStdDev(grey)
    edges = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1]
    glare = np.count_nonzero(grey >= 250) / grey.size
    return np.array([mean.item(), deviation.item(), edges.item(), glare], np.float32)


class Frame:
    """Tiles are cut when asked for and outputs folded in as they come, so memory stays bounded."""

    def __init__(self, photo: Photo, tiling: Tiling, levels: Levels) -> None:
        self.plan = tiling.plan(photo.width, photo.height)
        self.image = photo.decode(levels, self.plan.shrink)
        self._checksum = np.array([photo.checksum], np.int64)
        small = self.image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX, reducing_gap=2)
        self.thumbnail = np.asarray(small.convert("L"))
        self._missing = set(range(len(self)))
        self._statistics = np.zeros((len(self), len(STATISTICS)), np.float32)
        self._arrays: Arrays = {}
        self._sums: Arrays = {}

    def __len__(self) -> int:
        return len(self.plan.places)

    def tile(self, index: int) -> Tile:
        tile = self.plan.cut(self.image, index)
        self._statistics[index] = _statistics(tile.pixels)
        return tile

    def add(self, index: int, output: TileOutput) -> None:
        self._missing.remove(index)
        if len(self) == 1:
            self._arrays = output.maps | output.summary
            return
        rows, columns = self.plan.places[index]
        for name, patches in output.maps.items():
            n = len(patches) // (rows.stop - rows.start)  # Points to a patch.
            if name not in self._arrays:
                self._arrays[name] = np.empty(
                    (n * rows.frame, n * columns.frame, *patches.shape[2:]), np.float32
                )
            own = patches[rows.in_tile(n), columns.in_tile(n)]
            self._arrays[name][rows.in_frame(n), columns.in_frame(n)] = own
        for name, part in output.sums.items():
            self._sums[name] = self._sums.get(name, 0) + part

    def output(self, runner: Runner) -> NetworkOutput:
        if self._missing:
            raise RuntimeError(f"{len(self._missing)} tiles of the frame were not inspected")
        arrays = self._arrays | (runner.summarise(self._sums) if self._sums else {})
        # NaN is not above any threshold, so it would pass.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FloatingPointError("the network gave numbers that are not finite")
        arrays |= {"statistics": self._statistics.mean(0), "thumbnail": self.thumbnail}
        arrays["checksum"] = self._checksum
        return NetworkOutput(self.plan.width, self.plan.height, arrays)

    def read(self, runner: Runner) -> NetworkOutput:
        """Every tile through the runner, here and now."""
        for start in range(0, len(self), runner.max_batch):
            indices = range(start, min(start + runner.max_batch, len(self)))
            for index, output in zip(
                indices, runner.run([self.tile(i) for i in indices]), strict=True
            ):
                self.add(index, output)
        return self.output(runner)


def aligned(thumbnails: np.ndarray) -> bool:
    """Whether these frames show a like part in the same place."""
    pictures = thumbnails.astype(np.float32)
    scene = pictures.mean(0)
    likeness = [cv2.matchTemplate(p, scene, cv2.TM_CCOEFF_NORMED).item() for p in pictures]
    return bool(np.median(likeness) > ALIGNED)


def open_frames(
    files: Sequence[Path], tiling: Tiling, levels: Levels
) -> Iterator[Frame | GyroscanError]:
    """Each file's frame or fault, in order, decoded a few files ahead of their use."""

    def decode(file: Path) -> Frame | GyroscanError:
        try:
            with opened(file) as data:
                return Frame(Photo(data), tiling, levels)
        except GyroscanError as error:
            return error

    with ThreadPoolExecutor(READ_AHEAD) as pool:
        pending: deque[Future[Frame | GyroscanError]] = deque()
        for file in files:
            pending.append(pool.submit(decode, file))
            if len(pending) > READ_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
