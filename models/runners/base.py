"""What every runner offers, and how the runner for a device is chosen."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from models.backbones.base import Backbone
from models.detectors.base import Detector, Tensors
from models.errors import GyroscanError
from models.heads.base import GRID
from models.images.tiling import Tile, shares
from models.members import Members

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TileOutput:
    maps: Arrays  # If the tile is the whole frame, the frame-wide maps and embeddings too.
    sums: Arrays  # Otherwise, what the tile adds to the argument of `Runner.summarise`.


class Runner(ABC):
    """Takes a detector over. Afterwards the detector can be neither trained nor saved."""

    name: ClassVar[str]  # torch's name for the kind of device.
    priority: ClassVar[int]  # `auto` takes the runner with the highest one that has a device.
    max_batch: ClassVar[int]
    lanes: ClassVar[int] = 1  # Batches that may run at the same time, each on its own thread.

    def __init__(self, detector: Detector, device: torch.device, exact: bool = False) -> None:
        """`exact` keeps the backbone in float32, even where 16 bits are faster."""
        self.detector, self.device = detector.eval().requires_grad_(False), device
        detector.prepare(device, torch.float32 if exact else self.fast_type())

    @classmethod
    @abstractmethod
    def device_count(cls) -> int: ...

    @classmethod
    @abstractmethod
    def fast_type(cls) -> torch.dtype:
        """The fastest number type for the backbone's matrix products."""

    @abstractmethod
    def warm_up(self, tile: Tile) -> None:
        """Does the slow first-time work for every batch of tiles like this one."""

    @torch.inference_mode()
    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        """Takes up to `max_batch` tiles, of any shapes and from any frames."""
        by_shape: dict[Shape, list[int]] = defaultdict(list)
        for index, tile in enumerate(tiles):
            by_shape[tile.pixels.shape].append(index)
        outputs = {}
        for indices in by_shape.values():
            maps, sums, summary = map(_arrays, self._execute([tiles[index] for index in indices]))
            for row, index in enumerate(indices):
                if tiles[index].is_whole_frame:
                    outputs[index] = TileOutput(_row(maps | summary, row), {})
                else:
                    outputs[index] = TileOutput(_row(maps, row), _row(sums, row))
        return [outputs[index] for index in range(len(tiles))]

    @torch.inference_mode()
    def summarise(self, sums: Arrays) -> Arrays:
        """The frame-wide maps and embeddings of a frame of several tiles."""
        batch = {name: torch.from_numpy(s)[None].to(self.device) for name, s in sums.items()}
        return _row(_arrays(self.detector.summarise(batch)), 0)

    def _execute(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        """The maps, sums and summaries of tiles of one shape."""
        return self._forward([tensor.to(self.device) for tensor in inputs(tiles)])

    def _forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensors]:
        maps, sums = self.detector(*arguments)
        return maps, sums, self.detector.summarise(sums)


def inputs(tiles: Sequence[Tile], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """The detector's arguments for tiles of one shape. With `out`, they fill its first rows."""
    arrays = (
        [tile.pixels for tile in tiles],
        [shares(tile.rows, GRID) for tile in tiles],
        [shares(tile.columns, GRID) for tile in tiles],
    )
    targets: list[Any] = [tensor.numpy()[: len(tiles)] for tensor in out] or [None] * len(arrays)
    return [torch.from_numpy(np.stack(a, out=t)) for a, t in zip(arrays, targets, strict=True)]


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _row(arrays: Arrays, index: int) -> Arrays:
    return {name: array[index].copy() for name, array in arrays.items()}


RUNNERS: Members[type[Runner]] = Members(__package__)


def device_for(name: str) -> torch.device:
    """`name` is auto, or a kind of device with an optional number: cpu, cuda, cuda:1."""
    kind, _, number = name.partition(":")
    if kind == "auto":
        usable = (runner for runner in RUNNERS.values() if runner.device_count())
        kind = max(usable, key=lambda runner: runner.priority).name
    index, count = int(number or 0), RUNNERS[kind].device_count()
    if index >= count:
        raise GyroscanError(f"there is no device {kind}:{index}: torch sees {count} of that kind")
    return torch.device("cpu") if kind == "cpu" else torch.device(kind, index)


def runner_for(detector: Detector, device: str = "auto", exact: bool = False) -> Runner:
    chosen = device_for(device)
    return RUNNERS[chosen.type](detector, chosen, exact)


def uses_bfloat16(device: str) -> bool:
    return RUNNERS[device_for(device).type].fast_type() == torch.bfloat16


def prepare_backbone(backbone: Backbone, device: str) -> None:
    """For using a backbone without a detector."""
    chosen = device_for(device)
    backbone.prepare(chosen, RUNNERS[chosen.type].fast_type())
