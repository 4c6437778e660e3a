"""A detector on an NVIDIA GPU: half precision, pinned memory, and CUDA graphs on two streams."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor

from models import host
from models.detectors.base import Detector, Tensors
from models.images.tiling import Tile
from models.runners.base import Runner, Shape, TileOutput, inputs

BUCKETS = (1, 2, 4, 8, 16, 32, 64)  # A batch is padded to the next of these sizes.
LANES = 2  # While one lane computes, the other copies.


class Lanes:
    """The streams of one GPU. All models share them, and a stream has one user at a time.

    Models cannot have streams of their own: torch has 32, and gives them out again in turn.
    """

    def __init__(self, device: torch.device) -> None:
        self.streams = [torch.cuda.Stream(device) for _ in range(LANES)]
        self._free: SimpleQueue[torch.cuda.Stream] = SimpleQueue()
        for stream in self.streams:
            self._free.put(stream)

    @contextmanager
    def take(self) -> Iterator[torch.cuda.Stream]:
        """Waits for a free stream, and makes it this thread's current one."""
        stream = self._free.get()
        try:
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                yield stream
        finally:
            self._free.put(stream)


lanes_of = cache(Lanes)


class Graph:
    """One recorded pass for a fixed shape and batch size, with its copies to and from the GPU."""

    def __init__(
        self,
        forward: Callable[[Sequence[Tensor]], Sequence[Tensors]],
        example: Sequence[Tensor],
        pool: Any,
    ) -> None:
        self.stream = torch.cuda.current_stream()
        self.staged = [tensor.pin_memory() for tensor in example]
        self.arguments = [tensor.to(self.stream.device) for tensor in example]
        # This ordinary pass also lets the libraries allocate, which is forbidden while recording.
        self.results = [
            {name: torch.empty(t.shape, dtype=t.dtype, pin_memory=True) for name, t in part.items()}
            for part in forward(self.arguments)
        ]
        self.stream.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        # "thread_local", because other threads may be serving meanwhile.
        self.graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            for argument, staged in zip(self.arguments, self.staged, strict=True):
                argument.copy_(staged, non_blocking=True)
            for results, part in zip(self.results, forward(self.arguments), strict=True):
                for name, tensor in part.items():
                    results[name].copy_(tensor, non_blocking=True)
        finally:
            self.graph.capture_end()

    def replay(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        """The padding rows keep old pixels. That is safe, since no row affects another."""
        inputs(tiles, out=self.staged)
        self.graph.replay()
        self.stream.synchronize()
        return self.results


def _lacks_kernels(index: int) -> str | None:
    """A card runs kernels built for its own generation, or portable ones for an earlier card."""
    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, *version in built:
        first, second = map(int, version)
        if (first, second) <= (major, minor) and (kind == "compute" or first == major):
            return None
    return (
        f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and this "
        f"torch is built for {', '.join(dict.fromkeys(f'{a}.{b}' for _, a, b in built))}"
    )


class CudaRunner(Runner):
    name = "cuda"
    priority = 10
    max_batch = BUCKETS[-1]
    lanes = LANES

    def __init__(self, detector: Detector, device: torch.device, exact: bool = False) -> None:
        super().__init__(detector, device, exact)
        torch.cuda.current_stream(device).synchronize()  # The lanes will read these weights.
        self._lanes = lanes_of(device)
        self._graphs: dict[tuple[torch.cuda.Stream, Shape, int], Graph] = {}
        self._constants: list[Tensor] = []

    @classmethod
    def is_installed(cls) -> bool:
        return host.has_nvidia_driver()

    @classmethod
    def faults(cls) -> list[str | None]:
        try:
            with warnings.catch_warnings(action="ignore"):  # They say what `_lacks_kernels` says.
                torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # The second is from a build for CPUs.
            return [str(error).partition(". ")[0]]
        return [_lacks_kernels(index) for index in range(torch.cuda.device_count())]

    @classmethod
    def fast_type(cls) -> torch.dtype:
        return torch.float16

    @torch.inference_mode()
    def warm_up(self, tile: Tile) -> None:
        """Records graphs for tiles like this one. Tiles of other shapes run without a graph."""
        self._constants += self.detector.constants(*tile.pixels.shape[:2])
        missing = {stream: list(BUCKETS) for stream in self._lanes.streams}
        # Graphs on one stream never run at the same time, so they can share their memory.
        pools = {stream: torch.cuda.graph_pool_handle() for stream in missing}
        while any(missing.values()):
            with self._lanes.take() as stream:  # One graph at a time, so that serving goes on.
                if missing[stream]:
                    size = missing[stream].pop()
                    graph = Graph(self._forward, inputs([tile] * size), pools[stream])
                    self._graphs[stream, tile.pixels.shape, size] = graph

    def run(self, tiles: Sequence[Tile]) -> list[TileOutput]:
        with self._lanes.take():
            return super().run(tiles)

    def _execute(self, tiles: Sequence[Tile]) -> Sequence[Tensors]:
        bucket = next((size for size in BUCKETS if size >= len(tiles)), 0)
        graph = self._graphs.get((torch.cuda.current_stream(), tiles[0].pixels.shape, bucket))
        return graph.replay(tiles) if graph else super()._execute(tiles)
