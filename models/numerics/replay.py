"""Repeats one step of a loop quickly. On a GPU, starting small kernels takes most of the time."""

from collections.abc import Callable
from functools import cache

import torch

_recording_stream = cache(torch.cuda.Stream)


class Replayed:
    """Calls `step`. A GPU records it at the second call, and from then on replays the recording.

    So `step` must keep its state in tensors, and must not branch on their values.
    """

    def __init__(self, step: Callable[[], object], device: torch.device) -> None:
        self._step, self._device, self._calls = step, device, 0

    def __call__(self) -> None:
        # The first, ordinary step lets the libraries allocate, which they may not while recording.
        if self._calls == 1 and self._device.type == "cuda":
            self._step = self._recorded()
        self._calls += 1
        self._step()

    def _recorded(self) -> Callable[[], object]:
        # Not `torch.cuda.graph`, which first collects garbage and empties the memory cache.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_recording_stream(self._device)):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._step()
            finally:
                graph.capture_end()
        return graph.replay
