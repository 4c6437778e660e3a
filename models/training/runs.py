"""Saves the state of a long training to disk, so that it can be stopped and resumed."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.optim import Optimizer

from models.errors import GyroscanError

SAVE_SECONDS = 60


class Run:
    """Saves one phase's module and optimisers. Any other state must be a buffer of the module."""

    def __init__(
        self, file: Path | None, identity: str, module: nn.Module, optimisers: Sequence[Optimizer]
    ) -> None:
        self._file, self._identity = file, identity
        self._module, self._optimisers = module, optimisers
        self._saved = time.monotonic()

    def resume(self) -> int:
        """Loads the saved state, if there is one. Returns the number of finished epochs."""
        if not (self._file and self._file.exists()):
            return 0
        with safe_open(self._file, "pt") as opened:
            metadata = opened.metadata()
        if metadata["identity"] != self._identity:
            raise GyroscanError("the fit to resume had other images or options")
        tensors = load_file(self._file)
        self._module.load_state_dict(
            {name: tensors.pop(name) for name in self._module.state_dict()}
        )
        states = [optimiser.state_dict() for optimiser in self._optimisers]
        for name, tensor in tensors.items():
            which, index, key = name.split("/")
            states[int(which)]["state"].setdefault(int(index), {})[key] = (
                tensor.item() if key == "step" else tensor
            )
        for optimiser, state in zip(self._optimisers, states, strict=True):
            optimiser.load_state_dict(state)
        return int(metadata["epochs"])

    def save(self, epochs: int, now: bool = False) -> None:
        if not self._file or not (now or time.monotonic() > self._saved + SAVE_SECONDS):
            return
        tensors = self._module.state_dict()
        for which, optimiser in enumerate(self._optimisers):
            for index, entries in optimiser.state_dict()["state"].items():
                tensors |= {f"{which}/{index}/{k}": torch.as_tensor(v) for k, v in entries.items()}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        partial, metadata = (
            self._file.with_suffix(".partial"),
            {"identity": self._identity, "epochs": str(epochs)},
        )
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata
        )
        partial.replace(self._file)
        self._saved = time.monotonic()
