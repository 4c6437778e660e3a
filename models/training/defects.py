"""Finds the defect in a bad lesson, and takes what the taught heads learn from it."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from models.errors import GyroscanError
from models.heads.base import GRID
from models.heads.novelty import NoveltyHead
from models.images import foreground
from models.scoring import kinds
from models.scoring.masks import EDGE_SHARE
from models.scoring.result import Inspection
from models.storage.held_out import Features
from models.storage.model import Model

MOST_PATCHES = 4  # That are learnt of one defect.
ON_PART = 0.4  # A patch is on the part if the part covers this much of it.


@dataclass(frozen=True)
class Defect:
    patches: Tensor  # [n, features]
    rank: int  # So many of the frame's patches are more unusual than any of these.
    area: np.ndarray  # Their pixels in the frame.
    features: Features  # Of the whole frame.
    grid_weights: np.ndarray  # [GRID, GRID]: where the defect lies.
    embedding: np.ndarray  # Tells its kind.
    by_heart: bool = False  # Each patch is an example too, since their mean was not enough.

    @classmethod
    def of(
        cls, model: Model, result: Inspection, image: Image.Image, mask: np.ndarray | None
    ) -> Defect:
        """The most unusual patches in the mask, or else around the most unusual place."""
        output, spec = result.output, model.spec

        def cover(of_frame: np.ndarray) -> np.ndarray:
            of_view = output.view.cut(of_frame.astype(np.float32), output.size)
            return cv2.resize(of_view, (output.columns, output.rows), interpolation=cv2.INTER_AREA)

        heat = spec.patch_heat(result.maps)
        free = np.ones(heat.shape, bool)
        if spec.seam and "zones" in output.arrays:
            free = ~spec.seam.ignored(output.arrays["zones"], heat.shape)
        elif spec.rules.zones is not None:
            free = cover(spec.rules.zones) < 0.5
        if mask is None:
            small = foreground.small_copy(image, *output.size)
            part = foreground.part_in(small, output.size, output.arrays.get("outline"))
            on_part = free & (cover(part) >= ON_PART)
            allowed = _around_peak(heat, on_part if on_part.any() else free)
        else:
            if mask.shape != output.size[::-1] or not mask.any():
                raise GyroscanError("its mask must be of the same size, and white on the defect")
            if not (marked := cover(mask) * free).any():
                raise GyroscanError(
                    "the place that it marks is not inspected: see --ignore, --region"
                )
            allowed = marked >= min(0.5, marked.max()) / 2

        chosen = np.flatnonzero(allowed)[np.argsort(-heat[allowed])[:MOST_PATCHES]]
        novelty, learnt = result.maps[NoveltyHead.name], np.zeros(heat.shape, np.uint8)
        learnt.flat[chosen] = 255
        view_size = round(output.view.width), round(output.view.height)
        area = cv2.resize(learnt, view_size, interpolation=cv2.INTER_NEAREST_EXACT)
        whole = _warm_around(heat, free, chosen[0], kinds.WARM_SHARE)
        return cls(
            torch.from_numpy(output.arrays["features"]).flatten(0, 1)[chosen],
            int((novelty > novelty.flat[chosen].max()).sum()),
            output.view.paste(area, output.size, output.size) > 127,
            Features.of(output, {}, model.evidence["cells"].shape[1]),
            cv2.resize(allowed.astype(np.float32), (GRID, GRID), interpolation=cv2.INTER_AREA),
            kinds.embedding(output.arrays["features"][whole], heat[whole]),
        )


def _around_peak(heat: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    peak = int(np.where(allowed, heat, -np.inf).argmax())
    (rows, columns), (row, column) = np.indices(heat.shape), divmod(peak, heat.shape[1])
    near = np.hypot(rows - row, columns - column) <= 2
    return near & _warm_around(heat, allowed, peak, EDGE_SHARE)


def _warm_around(heat: np.ndarray, allowed: np.ndarray, peak: int, share: float) -> np.ndarray:
    """The connected patches around a flat index that have this share of its heat."""
    warm = allowed & (heat >= min(heat.flat[peak], share * heat.flat[peak]))
    labels = cv2.connectedComponents(warm.view(np.uint8))[1]
    return np.asarray(labels == labels.flat[peak])
