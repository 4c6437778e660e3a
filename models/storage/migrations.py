"""Converts a model from an earlier release to the current format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from models.heads.base import GRID
from models.images.tiling import Tiling
from models.runners.base import Arrays
from models.scoring.limits import fewest_pixels
from models.storage.held_out import Features, Record, record_arrays
from models.storage.stored_names import spec_from_stored


def current_spec(manifest: dict[str, Any], evidence: Mapping[str, np.ndarray]) -> dict[str, Any]:
    spec = spec_from_stored(manifest["spec"])
    if manifest["format"] == 1:
        spec["levels"] = {"bit_depth": spec.pop("bit_depth"), "window": None}
        if "limits" in spec:  # A segmenter has none.
            sizes = [*evidence["image_sizes"].tolist(), spec["frame_size"]]
            fewest = fewest_pixels(sizes, Tiling(**spec["tiling"]))
            spec["limits"] = spec["limits"] | {"fewest_pixels": fewest}
    # Releases up to 0.2 stored no `head_names`. The keys of the scales give them.
    if "heads" in spec.get("network", {}):
        spec["network"].setdefault("head_names", list(spec["fusion"]["scales"]))
    return spec


def current_evidence(manifest: dict[str, Any], evidence: Arrays) -> Arrays:
    """Before format 4, a model kept no held-out maps, and only the features of patches."""
    if manifest["format"] >= 4:
        return evidence
    spec = manifest["spec"]
    scores = {head: evidence[f"score_{head}"].tolist() for head in spec["fusion"]["scales"]}
    rows, features = evidence["cell_rows"], {}
    # A paper model has no features.
    for row, patches, picture in zip(rows, evidence["cells"], evidence["thumbnails"], strict=False):
        grid = np.zeros((GRID, GRID, patches.shape[1]), np.float16)
        token = np.zeros((1, 1, spec["network"]["trunk"]["width"]), np.float32)
        places, weights = np.arange(len(patches)), np.ones(len(patches), np.float32)
        features[int(row)] = Features(patches, places, weights, grid, token, picture)
    records = [
        Record({head: column[n] for head, column in scores.items()}, features=features.get(n))
        for n in range(len(evidence["looks"]))
    ]
    return evidence | record_arrays(records) | {"drift_rows": rows}
