"""Converts the spec of a model from an earlier release to the current format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from models.images.tiling import Tiling
from models.scoring.limits import fewest_pixels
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
