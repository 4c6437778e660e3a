"""A detector on a GPU: half precision, pinned memory, and CUDA graphs on two streams."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import Queue
from typing import Any

import torch
from torch import Tensor

from models.detectors.base import Detector, Tensors
from models.errors import GyroscanError
from models.images.tiling import Tile
from models.runners.base import Runner, Shape, TileOutput, inputs

BUCKETS = (1, 2, 4, 8, 16, 32, 64)


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)


class Graph:
    """One captured pass for a fixed shape and batch size, with its copies to and from the card."""

    def __init__(
        self,
        forward: Callable[[Sequence[Tensor]], Sequence[Tensors]],
        example: Sequence[Tensor],
        lane: "Lane",
    ) -> None:
        self.staged = [tensor.pin_memory() for tensor in example]
        self.arguments = [tensor.to(lane.stream.device) for tensor in example]
        # This eager pass also lets the libraries allocate what a capture may not.
        self.results = [
            {name: _pinned_like(tensor) for name, tensor in part.items()}
            for part in forward(self.arguments)
        ]
        lane.stream.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        # Other threads may be serving another model meanwhile.
        with torch.cuda.graph(self.graph, lane.pool, lane.stream, "thread_local"):
            for argument, staged in zip(self.arguments, self.staged, strict=True):
                argument.copy_(staged, non_blocking=True)
            for results, part in zip(self.results, forward(self.arguments), strict=True):
                for name, tensor in part.items():
                    results[name].copy_(tensor, non_blocking=True)

    def replay(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        """Rows past the tiles keep old pixels; no row affects another, and theirs go unread."""
        inputs(tiles, out=self.staged)
        self.graph.replay()
        torch.cuda.current_stream().synchronize()
        return self.results


@dataclass
class Lane:
    """While one lane computes, the other copies."""

    stream: torch.cuda.Stream
    pool: Any = field(default_factory=torch.cuda.graph_pool_handle)
    graphs: dict[tuple[Shape, int], Graph] = field(default_factory=dict)


class CudaRunner(Runner):
    max_batch = BUCKETS[-1]
    lanes = 2

    def __init__(self, detector: Detector, device: torch.device, exact: bool = False) -> None:
        self.device = device
        super().__init__(detector, exact)
        self._all = [Lane(torch.cuda.Stream(device)) for _ in range(self.lanes)]
        self._free: Queue[Lane] = Queue()
        for lane in self._all:
            self._free.put(lane)
        self._busy = threading.local()
        self._captured: list[Tensor] = []
        torch.cuda.synchronize(device)

    @torch.inference_mode()
    def warm_up(self, tile: Tile) -> None:
        """Captures graphs for tiles like this one. Other shapes run without a graph."""
        self._captured += self.detector.constants(*tile.pixels.shape[:2])
        torch.cuda.synchronize(self.device)
        for lane in self._all:
            with torch.cuda.device(self.device), torch.cuda.stream(lane.stream):
                for size in reversed(BUCKETS):
                    graph = Graph(self._forward, inputs([tile] * size), lane)
                    lane.graphs[tile.pixels.shape, size] = graph

    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        lane = self._busy.lane = self._free.get()
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(lane.stream):
                return super().run(tiles)
        finally:
            self._free.put(lane)

    def _execute(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        bucket = next((size for size in BUCKETS if size >= len(tiles)), 0)
        if graph := self._busy.lane.graphs.get((tiles[0].pixels.shape, bucket)):
            return graph.replay(tiles)
        return [{name: t.cpu() for name, t in part.items()} for part in super()._execute(tiles)]


def device_for(name: str) -> torch.device:
    """`name` is cpu, cuda, cuda:N, or auto for the first GPU if there is one."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise GyroscanError(f"there is no GPU {index}: torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def runner_for(detector: Detector, device: str = "auto", exact: bool = False) -> Runner:
    chosen = device_for(device)
    return Runner(detector, exact) if chosen.type == "cpu" else CudaRunner(detector, chosen, exact)
