"""Saves frames as image files, which a model reads as it would read the frames."""

from datetime import datetime
from pathlib import Path

from models.images.raw import as_file
from service.line.cameras.base import Frame


def save(frame: Frame, stem: Path) -> Path:
    data, suffix = frame.data, Path(frame.name or "").suffix
    if frame.raw:
        data, suffix = as_file(frame.data, frame.raw)
    stem.parent.mkdir(parents=True, exist_ok=True)
    (file := stem.with_name(stem.name + suffix)).write_bytes(data)
    return file


def collect(frame: Frame, folder: Path, model: str, camera: str) -> Path:
    """Each model gets a folder, for `gyroscan fit`."""
    name = f"{datetime.now():%Y%m%d-%H%M%S-%f}-{camera}"
    return save(frame, folder / model.partition(":")[0] / name)
