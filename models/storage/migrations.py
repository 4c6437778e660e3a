"""Brings the description of a model that an earlier release stored up to today's format."""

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
    if "heads" in spec.get("network", {}):  # Up to release 0.2, only the scales name the heads.
        spec["network"].setdefault("head_names", list(spec["fusion"]["scales"]))
    return spec
