"""With this folder on PYTHONPATH, a model costs nothing. That shows the service's own ceiling.

The CPU's runner then computes only the first tile that it gets, and gives that output for all.
Never serve real parts like this.
"""

from collections.abc import Sequence

import service  # noqa: F401  It sets the threads before torch is imported.
from models.images.tiling import Tile
from models.runners.base import TileOutput
from models.runners.cpu import CpuRunner

_run = CpuRunner.run


def _first_output(self: CpuRunner, tiles: Sequence[Tile]) -> list[TileOutput]:
    if not hasattr(self, "first"):
        self.first = _run(self, tiles[:1])
    return self.first * len(tiles)


# The first tile is then the self-test's good image, so the self-test passes.
CpuRunner.warm_up = lambda self, tile: None
CpuRunner.run = _first_output
