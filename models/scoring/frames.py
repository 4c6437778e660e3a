"""One frame on its way through the network: decoded, cut into tiles, and put together again."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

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
ALIGNED = 0.8  # Two thumbnails with a higher correlation show the same scene.
READ_AHEAD = 3

TileJob = tuple["Frame", int]  # A frame, and the index of one of its tiles.


@dataclass(frozen=True)
class NetworkOutput:
    """All that the network says about a frame, before any rule. This is what the cache holds."""

    width: int
    height: int
    rows: int  # Of patches.
    columns: int
    arrays: Arrays  # The detector's maps and embeddings, "statistics", "thumbnail" and "checksum".

    def embedding(self, of: str = "sp_vae") -> np.ndarray:
        return self.arrays[f"{of}_embedding"]

    @property
    def identity(self) -> bytes:
        """Is the same for the same picture, whatever metadata or padding its file has."""
        return self.arrays["checksum"].tobytes() + self.arrays["thumbnail"].tobytes()

    def to_bytes(self) -> bytes:
        size = np.array([self.width, self.height, self.rows, self.columns])
        return save({**self.arrays, "size": size})

    @classmethod
    def from_bytes(cls, data: bytes) -> "NetworkOutput":
        arrays = load(data)
        width, height, rows, columns = arrays.pop("size").tolist()
        return cls(width, height, rows, columns, arrays)


class Frame:
    """Cuts a tile only when it is needed and keeps only its maps, so memory stays small."""

    def __init__(self, photo: Photo, tiling: Tiling, levels: Levels) -> None:
        self.plan = tiling.plan(photo.width, photo.height)
        self.image = photo.decode(levels, self.plan.shrink)
        self._checksum = np.array([photo.checksum], np.int64)
        small = self.image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX, reducing_gap=2)
        self.thumbnail = np.asarray(small.convert("L"))
        self.untaken = deque(range(len(self)))  # Tiles that no batch has taken yet.
        self.unfinished = set(self.untaken)  # Tiles whose output has not been added yet.
        self._statistics = np.zeros((len(self), len(STATISTICS)), np.float32)
        self._maps: Arrays = {}
        self._sums: Arrays = {}
        self._adding = Lock()  # On a GPU, two batches may hold tiles of this frame.
        self._first_tile = self._cut(0)  # Most frames have only this one. Cut it while decoding.

    def __len__(self) -> int:
        return len(self.plan.places)

    def tile(self, index: int) -> Tile:
        return self._cut(index) if index else self._first_tile

    def _cut(self, index: int) -> Tile:
        tile = self.plan.cut(self.image, index)
        self._statistics[index] = _statistics(tile.pixels)
        return tile

    def take(self, most: int) -> list[TileJob]:
        """The next tiles for a batch."""
        return [(self, self.untaken.popleft()) for _ in range(min(most, len(self.untaken)))]

    def add(self, index: int, output: TileOutput) -> None:
        with self._adding:
            if len(self) == 1:
                self._maps = output.maps
            else:
                self._paste(index, output)
            self.unfinished.remove(index)

    def _paste(self, index: int, output: TileOutput) -> None:
        rows, columns = self.plan.places[index]
        for name, values in output.maps.items():
            n = len(values) // (rows.stop - rows.start)  # Map values along one side of a patch.
            if name not in self._maps:
                shape = n * rows.frame, n * columns.frame, *values.shape[2:]
                self._maps[name] = np.empty(shape, np.float32)
            own = values[rows.in_tile(n), columns.in_tile(n)]
            self._maps[name][rows.in_frame(n), columns.in_frame(n)] = own
        for name, part in output.sums.items():
            self._sums[name] = self._sums.get(name, 0) + part

    def output(self, runner: Runner) -> NetworkOutput:
        if self.unfinished:
            raise RuntimeError(f"{len(self.unfinished)} tiles of the frame were not inspected")
        arrays = self._maps | (runner.summarise(self._sums) if self._sums else {})
        # NaN is not above any threshold, so it would pass.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise FloatingPointError("the network gave numbers that are not finite")
        arrays |= {"statistics": self._statistics.mean(0), "thumbnail": self.thumbnail}
        arrays["checksum"] = self._checksum
        plan = self.plan
        return NetworkOutput(plan.width, plan.height, plan.rows, plan.columns, arrays)

    def read(self, runner: Runner) -> NetworkOutput:
        """Runs this frame alone. The service mixes the tiles of many frames instead."""
        while batch := self.take(runner.max_batch):
            run_batch(batch, runner)
        return self.output(runner)


def run_batch(batch: Sequence[TileJob], runner: Runner) -> None:
    """Cuts the tiles, runs them together, and gives each frame its outputs."""
    outputs = runner.run([frame.tile(index) for frame, index in batch])
    for (frame, index), output in zip(batch, outputs, strict=True):
        frame.add(index, output)


def read_8_bits(data: bytes, tiling: Tiling, runner: Runner) -> NetworkOutput:
    """For an image that gyroscan made itself, whose levels are already scaled for the model."""
    return Frame(Photo(data), tiling, Levels()).read(runner)


def _statistics(pixels: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    mean, deviation = cv2.meanStdDev(grey)
    edges = cv2.meanStdDev(cv2.Laplacian(grey, cv2.CV_16S))[1]
    glare = np.count_nonzero(grey >= 250) / grey.size
    return np.array([mean.item(), deviation.item(), edges.item(), glare], np.float32)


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
