"""All that the network says about a frame, before any rule. This is what the cache holds."""

from dataclasses import dataclass

import numpy as np
from safetensors.numpy import load, save

from models.images.locator import Pose
from models.images.view import View
from models.runners.base import Arrays

STATISTICS = ("brightness", "contrast", "sharpness", "glare", "near_glare")


@dataclass(frozen=True)
class NetworkOutput:
    width: int
    height: int
    rows: int  # Of patches in the view.
    columns: int
    # The detector's maps of the view and its embeddings, and what `Frame.output` adds to them.
    arrays: Arrays

    def embedding(self, of: str = "sp_vae") -> np.ndarray:
        return self.arrays[f"{of}_embedding"]

    def statistic(self, name: str) -> float:
        return float(self.arrays["statistics"][STATISTICS.index(name)])

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def view(self) -> View:
        return View(*self.arrays["view"].tolist())

    @property
    def patch_side(self) -> float:
        """In the frame's pixels."""
        return self.view.width / self.columns

    @property
    def pose(self) -> Pose | None:
        if "pose" not in self.arrays:
            return None
        x, y, angle = self.arrays["pose"].tolist()
        return Pose(x, y, angle, self.arrays["outline"])

    @property
    def surroundings_peak(self) -> float:
        return float(np.max(self.arrays.get("surroundings", 0)))

    @property
    def part_is_lost(self) -> bool:
        """Whether the model looked for a part and found none."""
        return "surroundings" in self.arrays and "pose" not in self.arrays

    @property
    def identity(self) -> bytes:
        """Is the same for the same picture, whatever metadata or padding its file has."""
        return self.arrays["checksum"].tobytes() + self.arrays["thumbnail"].tobytes()

    def to_bytes(self) -> bytes:
        size = np.array([self.width, self.height, self.rows, self.columns])
        return save({**self.arrays, "size": size})

    @classmethod
    def from_bytes(cls, data: bytes) -> NetworkOutput:
        arrays = load(data)
        width, height, rows, columns = arrays.pop("size").tolist()
        return cls(width, height, rows, columns, arrays)
