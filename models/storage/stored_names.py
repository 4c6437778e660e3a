"""Keys in stored models never change. These tables list those that the code calls differently."""

from collections.abc import Mapping
from typing import Any

# The name in the code, and the key in model.json.
SPEC_KEYS = {
    "backbone": "trunk",
    "layers": "taps",
    "patches": "cells",
    "patch_size": "cell",
    "fewest_patches": "fewest_cells",
    "offset": "handicap",
    "fine_head_offset": "finest_handicap",
    "taught_good_patches": "excused",
}
# The start of a tensor's name in the code, and in weights.safetensors.
WEIGHT_PREFIXES = {
    "backbone.": "trunk.",
    "projection.": "heads.project.",
    "heads.detail.projection.": "heads.project_detail.",
    "heads.novelty.taught_good.": "heads.excused.",
    "heads.sp_vae.vae.": "heads.sp_vae.",
    "heads.novelty.svdd.": "heads.novelty.",
    "heads.flaw.svdd.": "heads.flaw.",
    "heads.detail.svdd.": "heads.detail.",
    "heads.layout.svdd.": "heads.layout.",
    "heads.positions.svdd.": "heads.positions.",
    "heads.whole.svdd.": "heads.whole.",
}


def spec_to_stored(spec: Any) -> Any:
    return _with_keys(spec, SPEC_KEYS)


def spec_from_stored(spec: Any) -> Any:
    return _with_keys(spec, _reversed(SPEC_KEYS))


def weights_to_stored[T](weights: Mapping[str, T]) -> dict[str, T]:
    return _with_prefixes(weights, WEIGHT_PREFIXES)


def weights_from_stored[T](weights: Mapping[str, T]) -> dict[str, T]:
    return _with_prefixes(weights, _reversed(WEIGHT_PREFIXES))


def _reversed(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _with_keys(value: Any, names: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {names.get(key, key): _with_keys(item, names) for key, item in value.items()}
    return [_with_keys(item, names) for item in value] if isinstance(value, list) else value


def _with_prefixes[T](weights: Mapping[str, T], prefixes: dict[str, str]) -> dict[str, T]:
    def renamed(name: str) -> str:
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    return {renamed(name): tensor for name, tensor in weights.items()}
