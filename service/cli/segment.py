import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np

from models.errors import GyroscanError
from service.cli.shared import BackboneWeights, announce, progress
from service.store import Store, replacing
lazy from models.images.datasets import image_files, opened
lazy from models.images.photo import Photo
lazy from models.pathology.segmenter import Segmenter
lazy from models.scoring import pictures


def segment(
    images: Annotated[
        list[Path],
        typer.Argument(
            metavar="IMAGE...", help="One image, or slices in order, or a folder of them."
        ),
    ],
    out: Annotated[Path, typer.Option(help="LABELS.png for one image, or VOLUME.nrrd.")],
    clusters: Annotated[
        int | None,
        typer.Option(min=2, max=32, help="Learn this many kinds of region, from the middle slice."),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Apply this stored segmenter instead.")] = None,
    name: Annotated[str | None, typer.Option(help="Store what is learnt under this name.")] = None,
    paper: Annotated[
        bool, typer.Option("--paper", help="The paper's exact method and settings.")
    ] = False,
    background: Annotated[
        int, typer.Option(min=0, max=255, help="Wide areas brighter than this are glass, label 0.")
    ] = 220,
    spacing: Annotated[float, typer.Option(min=0.001, help="Pixels from slice to slice.")] = 1,
    backbone_weights: BackboneWeights = None,
) -> None:
    """Divide tissue into regions without labels. For research, not for diagnosis."""
    files = [
        file for path in _in_order(images) for file in sorted(image_files(path), key=_natural_key)
    ]
    if (clusters is None) == (model is None) or (model and (name or paper)):
        raise GyroscanError("give --clusters to learn a segmenter, or --model alone to apply one")
    if out.suffix.lower() not in ((".png", ".nrrd") if len(files) == 1 else (".nrrd",)):
        raise GyroscanError("--out must end in .png for one image, or in .nrrd for a volume")
    if name:
        Store().require_room_for(name, segmenter=True)
    out.parent.mkdir(parents=True, exist_ok=True)

    if clusters:
        with opened(files[len(files) // 2]) as data:
            segmenter = Segmenter.learn(Photo(data), clusters, paper, background, backbone_weights)
    else:
        segmenter = Store().find(str(model)).load_segmenter()

    def slices() -> Iterator[np.ndarray]:
        shape = None
        for file in files:
            with opened(file) as data:
                labels = segmenter.segment(Photo(data))
                if labels.shape != (shape := shape or labels.shape):
                    raise GyroscanError("the slices of a volume must be of one size")
            yield labels

    if out.suffix.lower() == ".png":
        out.write_bytes(pictures.label_png(next(slices())))
    else:
        _write_volume(out, progress(slices(), "Segmenting", len(files)), len(files), spacing)
    typer.echo(f"Wrote labels 1 to {segmenter.spec.clusters}, and 0 for background, to {out}")
    if name:
        announce(Store().add(name, segmenter))


def _natural_key(path: Path) -> list[str | int]:
    """A sort key that puts slice2 before slice10."""
    return [int(x) if n % 2 else x for n, x in enumerate(re.split(r"([0-9]+)", str(path).lower()))]


def _in_order(paths: list[Path]) -> list[Path]:
    """Keeps the given order, unless a shell sorted the names as text: slice1, slice10, slice2."""
    by_number = sorted(paths, key=_natural_key)
    one_pattern = len({tuple(_natural_key(path)[::2]) for path in paths}) == 1
    # Some locales compare letters and digits only.
    as_text = sorted(paths), sorted(paths, key=lambda path: re.sub(r"[\W_]", "", str(path)))
    return by_number if one_pattern and paths in as_text else paths


def _write_volume(file: Path, slices: Iterable[np.ndarray], count: int, spacing: float) -> None:
    """Writes an NRRD file, one slice at a time. 3D Slicer, ITK-SNAP and Fiji can open it."""
    with replacing(file) as partial, partial.open("wb") as stream:
        for labels in slices:
            if not stream.tell():
                stream.write(
                    f"NRRD0004\ntype: uint8\ndimension: 3\nencoding: raw\n"
                    f"sizes: {labels.shape[1]} {labels.shape[0]} {count}\n"
                    f"spacings: 1 1 {spacing}\n\n".encode()
                )
            stream.write(labels.tobytes())
