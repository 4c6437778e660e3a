"""A detector on a CPU: tiles in, arrays out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from models.backbones.dinov2 import narrow_type
from models.detectors.base import GRID, Detector, Tensors
from models.images.tiling import Tile, shares

Arrays = dict[str, np.ndarray]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class TileOutput:
    maps: Arrays
    sums: Arrays
    summary: Arrays  # The frame's, if this tile is all of it.


def inputs(tiles: Sequence[Tile], out: Sequence[Tensor] = ()) -> list[Tensor]:
    """The detector's arguments for tiles of one shape, written into the first rows of any `out`."""
    arrays = (
        [tile.pixels for tile in tiles],
        [shares(tile.rows, GRID) for tile in tiles],
        [shares(tile.columns, GRID) for tile in tiles],
    )
    targets: list[Any] = [tensor.numpy()[: len(tiles)] for tensor in out] or [None] * len(arrays)
    return [torch.from_numpy(np.stack(a, out=t)) for a, t in zip(arrays, targets, strict=True)]


def _row(tensors: Tensors, index: int) -> Arrays:
    return {name: tensor.cpu().numpy()[index].copy() for name, tensor in tensors.items()}


class Runner:
    """Takes the detector over: afterwards it can be neither trained nor saved."""

    device = torch.device("cpu")
    max_batch = 4  # Past this, a CPU's cache overflows and nothing is gained.
    lanes = 1  # Batches that may run at once.

    def __init__(self, detector: Detector, exact: bool = False) -> None:
        """`exact` keeps the backbone in float32 even where 16 bits are faster."""
        self.detector = detector.eval().requires_grad_(False).to(self.device)
        self.detector.compute_in(torch.float32 if exact else narrow_type(self.device))

    def warm_up(self, tile: Tile) -> None:
        """Builds the kernels for every batch of tiles like this one."""
        for size in range(1, self.max_batch + 1):
            self.run([tile] * size)

    @torch.inference_mode()
    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        by_shape: dict[Shape, list[int]] = defaultdict(list)
        for index, tile in enumerate(tiles):
            by_shape[tile.pixels.shape].append(index)
        outputs = {}
        for indices in by_shape.values():
            batch = self._execute([tiles[index] for index in indices])
            for row, index in enumerate(indices):
                outputs[index] = TileOutput(*(_row(tensors, row) for tensors in batch))
        return [outputs[index] for index in range(len(tiles))]

    @torch.inference_mode()
    def summarise(self, sums: Arrays) -> Arrays:
        """The summary of a frame of several tiles."""
        batch = {name: torch.from_numpy(s)[None].to(self.device) for name, s in sums.items()}
        return _row(self.detector.summarise(batch), 0)

    def _execute(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        return self._forward([tensor.to(self.device) for tensor in inputs(tiles)])

    def _forward(self, arguments: Sequence[Tensor]) -> Sequence[Tensors]:
        maps, sums = self.detector(*arguments)
        return maps, sums, self.detector.summarise(sums)
