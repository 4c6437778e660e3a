"""What a model keeps of its held-out good images. Zones and lessons calibrate again from this."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field

import numpy as np

from models.heads.novelty import NoveltyHead
from models.heads.scorer import Scores
from models.images.view import Size, View
from models.runners.base import Arrays
from models.scoring.output import NetworkOutput


@dataclass(frozen=True)
class Features:
    """Enough of an image's features to tell what a lesson does to its score."""

    patches: np.ndarray  # [n, features] of its most unusual patches, the worst first.
    places: np.ndarray  # [n]: their indices in the flat maps.
    weights: np.ndarray  # [n]: less than 1 beside a located part.
    grid: np.ndarray
    token: np.ndarray
    thumbnail: np.ndarray

    @classmethod
    def of(cls, output: NetworkOutput, held_out: Arrays, count: int) -> Features:
        """`output` has features. The `held_out` maps, if any, say which patches are unusual."""
        arrays = output.arrays
        places = np.resize(np.argsort(-(held_out or arrays)[NoveltyHead.name], None), count)
        patches = arrays["features"].reshape(-1, arrays["features"].shape[2])[places]
        weights = arrays["weights"].ravel()[places]
        small = patches.astype(np.float16), places, weights, arrays["grid"].astype(np.float16)
        return cls(*small, arrays["token"], arrays["thumbnail"])


FEATURE_KEYS = "cells", "cell_places", "cell_weights", "cell_grids", "cell_tokens", "cell_pictures"


@dataclass(frozen=True)
class Record:
    """One good image, as heads that had not learnt it saw it."""

    scores: Scores
    # Empty in models of format 3 and earlier, and where the maps of all images would be too large.
    maps: Arrays = field(default_factory=dict)
    view: View = field(default_factory=lambda: View.whole(1, 1))
    frame: Size = (1, 1)
    counts: bool = True  # False for an image that is no fair sample of the line's good parts.
    features: Features | None = None


def short_digest(file: bytes) -> np.int64:
    return np.int64(np.frombuffer(hashlib.sha256(file).digest(), np.int64)[0])


def read_records(evidence: Mapping[str, np.ndarray], heads: Sequence[str]) -> list[Record]:
    columns = zip(*(evidence[f"score_{head}"].tolist() for head in heads), strict=True)
    scores = [dict(zip(heads, row, strict=True)) for row in columns]
    maps: list[Arrays] = [{} for _ in scores]
    for head in heads:
        shapes = evidence[f"shapes_{head}"]
        parts = np.split(evidence[f"maps_{head}"], shapes.prod(1).cumsum()[:-1])
        for own, values, shape in zip(maps, parts, shapes, strict=True):
            if values.size:
                own[head] = values.reshape(shape)
    features = {
        row: Features(*(evidence[key][n] for key in FEATURE_KEYS))
        for n, row in enumerate(evidence["cell_rows"].tolist())
    }
    views, frames, counts = (evidence[key].tolist() for key in ("views", "frames", "counts"))
    return [
        Record(scores[n], maps[n], View(*views[n]), tuple(frames[n]), counts[n], features.get(n))
        for n in range(len(scores))
    ]


def record_arrays(records: Sequence[Record]) -> Arrays:
    """The evidence that `read_records` reads."""
    featured = {n: row.features for n, row in enumerate(records) if row.features}
    arrays = {
        "views": np.array([astuple(row.view) for row in records]),
        "frames": np.array([row.frame for row in records]),
        "counts": np.array([row.counts for row in records]),
        "cell_rows": np.array(list(featured), int),
    }
    for key, name in zip(FEATURE_KEYS, Features.__dataclass_fields__, strict=True):
        arrays[key] = np.array([getattr(own, name) for own in featured.values()])
    for head in records[0].scores:
        maps = [row.maps.get(head, np.zeros((0, 0))) for row in records]
        arrays[f"score_{head}"] = np.array([row.scores[head] for row in records], np.float32)
        arrays[f"shapes_{head}"] = np.array([values.shape for values in maps])
        arrays[f"maps_{head}"] = np.concatenate(maps, axis=None, dtype=np.float32)
    return arrays
