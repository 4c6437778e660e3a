"""A detector on a CPU."""

import torch

from models.images.tiling import Tile
from models.numerics.dense import has_fast_bfloat16
from models.runners.base import Runner


class CpuRunner(Runner):
    name = "cpu"
    priority = 0
    max_batch = 4  # A larger batch does not fit the CPU's cache, and is no faster.

    @classmethod
    def fast_type(cls) -> torch.dtype:
        return torch.bfloat16 if has_fast_bfloat16() else torch.float32

    def warm_up(self, tile: Tile) -> None:
        """oneDNN builds its kernels for each batch size on first use."""
        for size in range(1, self.max_batch + 1):
            self.run([tile] * size)
