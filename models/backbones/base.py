"""What every backbone offers, and how loaded models share one."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from models.errors import BadModel
from models.members import Members
from models.numerics.dense import pack

DEFAULT = "dinov2"


@dataclass(frozen=True)
class BackboneConfig:
    width: int  # Features that one layer gives for a patch.
    layers: tuple[int, ...]  # The layers, from 0, whose outputs are joined. Later ones are dropped.
    kind: str = DEFAULT

    @property
    def features(self) -> int:
        return self.width * len(self.layers)

    def build(self) -> Backbone:
        if self.kind not in BACKBONES:
            raise BadModel(f"the model needs the backbone {self.kind!r}: upgrade gyroscan")
        return BACKBONES[self.kind](self)


class Backbone(nn.Module, ABC):
    """A frozen, pretrained network. It gives one feature vector for each square patch."""

    name: ClassVar[str]
    patch_size: ClassVar[int]

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.config, self.device = config, torch.device("cpu")

    @classmethod
    @abstractmethod
    def pretrained(cls, layers: tuple[int, ...], file: Path | None = None) -> Self:
        """Reads the published weights from `file`, or downloads them."""

    @abstractmethod
    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Takes RGB pixels from 0 to 255, as [batch, height, width, 3].

        Returns two float32 tensors: the patch features [batch, rows, columns, features], and one
        vector for the whole tile, such as the class token, [batch, 1, 1, width].
        """

    @abstractmethod
    def compute_in(self, dtype: torch.dtype) -> None:
        """Sets the number type of the matrix products."""

    def constants(self, rows: int, columns: int) -> list[Tensor]:
        """Cached tensors that a pass over this many patches reads. A CUDA graph keeps them."""
        return []

    def prepare(self, device: torch.device, dtype: torch.dtype) -> None:
        """Makes it fast on this device. Afterwards it cannot be saved."""
        self.device = device
        self.to(device).compute_in(dtype)
        if device.type == "cpu":
            pack(self)


BACKBONES: Members[type[Backbone]] = Members(__package__)
_in_use: WeakValueDictionary[Any, Backbone] = WeakValueDictionary()


def shared(backbone: Backbone, device: torch.device, dtype: torch.dtype) -> Backbone:
    """A prepared backbone with the same weights. It is freed with the last model that uses it."""
    digest = hashlib.sha256()
    for tensor in backbone.state_dict().values():
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    key = backbone.config, digest.digest(), device, dtype
    if (found := _in_use.get(key)) is None:
        backbone.prepare(device, dtype)
        found = _in_use[key] = backbone
    return found
