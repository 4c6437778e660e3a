"""Says what kind of defect a region shows, from a few named examples of each kind."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
lazy from scipy.cluster import hierarchy

from models.geometry.space import Space
from models.scoring.masks import Region
from models.scoring.output import NetworkOutput
from models.scoring.result import UNKNOWN

WARM_SHARE = 0.4  # A patch belongs to a defect if it has this share of the defect's peak heat.
RADIUS = 0.3  # The tangent length of an embedding in the ball.
# Examples of one kind have about this cosine with their mean. It is measured once there are more.
USUAL_LIKENESS = 0.55
KNOWN_SHARE = 0.65  # A region is of a kind if it has this share of the likeness of its examples.


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.linalg.norm(x, axis=-1, keepdims=True).clip(1e-9)


def embedding(patches: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """A unit vector for one defect, from its patches [n, features]. The hottest count most."""
    shares = heat.clip(1e-6) / max(heat.max(), 1e-6)
    return _unit((shares**3 * (shares >= WARM_SHARE)) @ _unit(patches.astype(np.float32)))


def region_embeddings(
    output: NetworkOutput, heat: np.ndarray, regions: Sequence[Region]
) -> list[np.ndarray | None]:
    """`heat` has a value for each patch. A region with no unusual patch has no embedding."""
    places, patches = output.arrays["odd_places"], output.arrays["odd_patches"]
    to_frame = output.view.matrix((output.columns, output.rows), output.size, output.size)
    centres, warmth = places[:, ::-1] @ to_frame[:, :2].T + to_frame[:, 2], heat[*places.T]

    def of(region: Region) -> np.ndarray | None:
        corner, size = np.array(region.box[:2]), np.array(region.box[2:])
        inside = (abs(centres - corner - size / 2) <= size / 2 + output.patch_side).all(1)
        return embedding(patches[inside], warmth[inside]) if inside.any() else None

    return [of(region) for region in regions]


class Kinds:
    """The nearest prototype names a region. A prototype is the gyrobarycentre of its examples."""

    def __init__(self, examples: Mapping[str, np.ndarray], curvature: float) -> None:
        """`examples` has the embeddings [n, features] of each kind."""
        self.names, self._space = list(examples), Space(curvature)
        self._means = _unit(np.stack([own.mean(0) for own in examples.values()]))
        self._least = KNOWN_SHARE * np.array([_likeness(own) for own in examples.values()])
        # Directions in which the examples of one kind differ say little about the kind.
        spread = np.concatenate([own - own.mean(0) for own in examples.values()])
        _, sizes, self._axes = np.linalg.svd(spread, full_matrices=False)
        floor = (sizes**2).mean() + 1e-9
        self._damping = 1 - np.sqrt(floor / (sizes**2 + floor))
        self._centre = np.mean([own.mean(0) for own in examples.values()], 0)
        self._prototypes = torch.stack(
            [self._space.barycentre(self._points(own)) for own in examples.values()]
        )

    def _points(self, embeddings: np.ndarray) -> Tensor:
        x = embeddings - self._centre
        tangents = RADIUS * _unit(x - (x @ self._axes.T * self._damping) @ self._axes)
        return self._space.exp0(torch.from_numpy(tangents).float())

    def nearest(self, embedding: np.ndarray) -> int:
        return int(self._space.distance(self._points(embedding), self._prototypes).argmin())

    def name(self, embedding: np.ndarray | None) -> str:
        if embedding is None or (self._means @ embedding < self._least).all():
            return UNKNOWN
        return self.names[self.nearest(embedding)]


def _likeness(examples: np.ndarray) -> float:
    """The usual cosine of an example with the mean of the others."""
    others = _unit(examples.sum(0) - examples)
    cosines = (examples * others).sum(1).tolist() if len(examples) > 1 else []
    return float(np.mean([*cosines, USUAL_LIKENESS]))


def groups(embeddings: np.ndarray) -> list[list[int]]:
    """Groups defects by likeness. The largest group comes first, and its most typical member."""
    if len(embeddings) < 2:
        return [[0]] * len(embeddings)
    # Rather too many groups than too few: a name is soon given twice, but a mixed group has none.
    count = math.isqrt(len(embeddings)) + 1
    labels = hierarchy.fcluster(hierarchy.linkage(embeddings, "ward"), count, "maxclust")

    def members(label: int) -> list[int]:
        rows = np.flatnonzero(labels == label)
        return rows[np.argsort(-embeddings[rows] @ embeddings[rows].mean(0))].tolist()

    return sorted(map(members, np.unique(labels)), key=len, reverse=True)
