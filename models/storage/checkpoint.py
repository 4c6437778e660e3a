"""A model's folder: JSON and safetensors, with a format version and checksums. Needs no torch."""

import hashlib
import json
from pathlib import Path
from typing import Any, Final

from models.errors import BadModel

FORMAT = 6  # models/storage/migrations.py reads the earlier ones.
# The `kind` in a segmenter's spec. An inspection model has no `kind`.
SEGMENTER: Final = "segmenter"
MANIFEST = "model.json"
WEIGHTS, EVIDENCE = "weights.safetensors", "evidence.safetensors"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def seal(folder: Path, spec: dict[str, Any]) -> None:
    """Writes the manifest, with the checksums of the tensor files that are already there."""
    checksums = {name: _file_digest(folder / name) for name in (WEIGHTS, EVIDENCE)}
    manifest = {"format": FORMAT, "checksums": checksums | {"spec": digest(spec)}, "spec": spec}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1))


def manifest(folder: Path, label: str, verify: bool = True) -> dict[str, Any]:
    """Reads and checks the manifest. With `verify`, also checks the tensor files' checksums."""
    try:
        found: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if found["format"] not in range(1, FORMAT + 1):
            raise BadModel(
                f"{label} has format {found['format']} and this gyroscan reads up to {FORMAT}: "
                "upgrade gyroscan"
            )
        actual = {"spec": digest(found["spec"])}
        actual |= {name: _file_digest(folder / name) for name in (WEIGHTS, EVIDENCE) if verify}
        changed = [name for name, value in actual.items() if found["checksums"][name] != value]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadModel(f"{label} is damaged or is not a gyroscan model: {error!r}") from None
    if changed:
        raise BadModel(f"{label} is damaged: the checksum of {changed[0]} does not match")
    return found
