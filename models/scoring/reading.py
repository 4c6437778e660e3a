"""Takes many files through the network, in order and with little memory."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from models.errors import GyroscanError
from models.images.blanking import Blanking
from models.images.datasets import opened
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.tiling import Tiling
from models.runners.base import Runner
from models.scoring.frames import Frame, run_batch
from models.scoring.output import NetworkOutput

READ_AHEAD = 3
MOST_WAITING_BYTES = 32 * 2**20  # Of the decoded frames that wait for a batch to fill.


def open_frames(
    files: Sequence[Path], tiling: Tiling, levels: Levels, blanking: Blanking | None = None
) -> Iterator[Frame | GyroscanError]:
    """Each file's frame or fault, in order, decoded a few files ahead of their use."""

    def decode(file: Path) -> Frame | GyroscanError:
        try:
            with opened(file) as data:
                return Frame.of(Photo(data), tiling, levels, blanking)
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


def read_frames(
    frames: Iterable[Frame | GyroscanError], runner: Runner
) -> Iterator[NetworkOutput | GyroscanError]:
    """Small frames share a batch. A fault keeps its place in the order."""
    waiting: list[Frame] = []

    def outputs() -> Iterator[NetworkOutput]:
        tiles = [tile for frame in waiting for tile in frame.take(len(frame))]
        for start in range(0, len(tiles), runner.max_batch):
            run_batch(tiles[start : start + runner.max_batch], runner)
        while waiting:
            yield waiting.pop(0).output(runner)

    for frame in frames:
        if isinstance(frame, GyroscanError):
            yield from outputs()
            yield frame
            continue
        waiting.append(frame)
        full = sum(map(len, waiting)) >= runner.max_batch
        if full or sum(one.pixels.nbytes for one in waiting) > MOST_WAITING_BYTES:
            yield from outputs()
    yield from outputs()
