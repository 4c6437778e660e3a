"""Repeats one step of a loop quickly. On a GPU, starting small kernels takes most of the time."""

from collections.abc import Callable
from functools import cache

import torch

_recording_stream = cache(torch.cuda.Stream)


def repeat(
    step: Callable[[], object],
    times: int,
    device: torch.device,
    after: Callable[[int], object] = lambda index: None,
) -> None:
    """Calls `step` and then `after`, so many times. A GPU records `step` once and replays it.

    So `step` must keep its state in tensors, and must not branch on their values.
    """
    for index in range(times):
        # The first, ordinary step lets the libraries allocate, which they may not while recording.
        if index == 1 and device.type == "cuda":
            step = _recorded(step, device)
        step()
        after(index)


def _recorded(step: Callable[[], object], device: torch.device) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=_recording_stream(device)):
        step()
    return graph.replay
