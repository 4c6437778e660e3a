"""What every runner offers, and how the runner for a device is chosen."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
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

log = logging.getLogger("gyroscan")


@dataclass(frozen=True)
class TileOutput:
    maps: Arrays  # If the tile is the whole frame, the frame-wide maps and embeddings too.
    sums: Arrays  # Otherwise, what the tile adds to the argument of `Runner.summarise`.


class Runner(ABC):
    """Takes a detector over. Afterwards the detector can be neither trained nor saved."""

    name: ClassVar[str]  # torch's name for the kind of device.
    priority: ClassVar[int]  # `auto` takes the runner with the highest one that has a device.
    max_batch: int
    lanes: ClassVar[int] = 1  # Batches that may run at the same time, each on its own thread.
    shared: ClassVar[bool] = False  # Another process joins its batches with those of others.

    def __init__(self, detector: Detector, device: torch.device, exact: bool = False) -> None:
        """`exact` keeps the backbone in float32, even where 16 bits are faster."""
        self.detector, self.device = detector.eval().requires_grad_(False), device
        detector.prepare(device, torch.float32 if exact else self.fast_type())

    @classmethod
    def is_installed(cls) -> bool:
        """Whether the user would expect such a device to be used."""
        return True

    @classmethod
    def faults(cls) -> list[str | None]:
        """For each device of this kind, why it cannot be used. The list is never empty."""
        return [None]

    @classmethod
    def device_count(cls) -> int:
        return cls.faults().count(None)

    @classmethod
    def fast_type(cls) -> torch.dtype:
        """The fastest number type for the backbone's matrix products."""
        return torch.float32

    def largest_batch(self, limit: int | None) -> int:
        return min(limit or self.max_batch, self.max_batch)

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


def devices_for(name: str) -> list[torch.device]:
    """`name` is auto, or a kind of device with an optional number: cpu, cuda, cuda:1.

    Gives every device of that name that works, or else says why there is none.
    """
    if name == "auto":
        return _best_devices()
    kind, _, number = name.partition(":")
    faults = RUNNERS[kind].faults()
    asked = [int(number)] if number else range(len(faults))
    if asked[0] >= len(faults):
        raise GyroscanError(f"there is no device {name}: torch sees {len(faults)} of that kind")
    if usable := [index for index in asked if not faults[index]]:
        return [torch.device(kind if kind == "cpu" else f"{kind}:{index}") for index in usable]
    raise GyroscanError(f"the device {name} cannot be used: {faults[asked[0]]}")


@cache
def _best_devices() -> list[torch.device]:
    runners = sorted(RUNNERS.values(), key=lambda runner: -runner.priority)
    best = next(runner for runner in runners if runner.device_count())
    for runner in runners[: runners.index(best) + 1]:
        for fault in filter(None, runner.faults() if runner.is_installed() else ()):
            log.warning("Using %s. A %s device is left out: %s", best.name, runner.name, fault)
    return devices_for(best.name)


def device_for(name: str) -> torch.device:
    return devices_for(name)[0]


def runner_for(detector: Detector, device: str = "auto", exact: bool = False) -> Runner:
    chosen = device_for(device)
    return RUNNERS[chosen.type](detector, chosen, exact)


def uses_bfloat16(device: str) -> bool:
    return RUNNERS[device_for(device).type].fast_type() == torch.bfloat16


def prepare_backbone(backbone: Backbone, device: str) -> None:
    """For using a backbone without a detector."""
    chosen = device_for(device)
    backbone.prepare(chosen, RUNNERS[chosen.type].fast_type())
