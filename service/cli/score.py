"""The command that inspects files without a server."""

import csv
import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from models.errors import GyroscanError
from service.cli.shared import AsJson, Reference, inspector_for
from service.store import Store, Version
lazy from models.images.datasets import image_files
lazy from models.images.encoding import png
lazy from models.images.photo import Photo
lazy from models.inspector import Inspector
lazy from models.scoring import pictures
lazy from models.scoring.result import Inspection
lazy from service.replies import ModelName, ScoreReply, spreadsheet_text

Paths = Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or folders.")]
COLUMNS = ("file", "verdict", "reason", "score", "threshold", "p_value", "regions", "area", "model")


def score(
    name: Reference,
    paths: Paths,
    as_json: AsJson = False,
    table: Annotated[
        Path | None,
        typer.Option(
            "--csv", dir_okay=False, help="Also write one row for each image to this file."
        ),
    ] = None,
    overlays: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Also write each image, with its defects marked, here."),
    ] = None,
) -> None:
    """Inspect images without a server. Exits with 1 if a file could not be read."""
    version, files = Store().find(name), [file for path in paths for file in image_files(path)]
    if overlays and any(overlays.resolve().is_relative_to(path.resolve()) for path in paths):
        raise GyroscanError("put --overlays outside the images' folder, or they count as images")
    if table and table.resolve() in map(Path.resolve, files):
        raise GyroscanError(f"--csv would overwrite the image {table}")
    inspector, unread = inspector_for(version), 0
    root = os.path.commonpath([os.path.normpath(file.absolute().parent) for file in files])

    with ExitStack() as stack:
        if table:
            table.parent.mkdir(parents=True, exist_ok=True)
            stream = stack.enter_context(table.open("w", encoding="utf-8", newline=""))
            rows = csv.DictWriter(stream, COLUMNS)
            rows.writeheader()
        for file, result in zip(files, inspector.inspect_files(files), strict=True):
            _print(file, result, version, as_json)
            if table:
                rows.writerow(_row(file, result, version))
            if isinstance(result, GyroscanError):
                unread += 1
            elif overlays:
                target = overlays / f"{os.path.relpath(file, root)}_overlay.png"
                _write_overlay(file, result, inspector, target)
    if unread:
        raise GyroscanError(f"{unread} of {len(files)} files were not inspected")


def _print(file: Path, result: Inspection | GyroscanError, of: Version, as_json: bool) -> None:
    if isinstance(result, GyroscanError):
        typer.echo(f"Error: {result}", err=True)
        if as_json:
            error = {"code": result.code, "message": str(result)}
            typer.echo(json.dumps({"file": str(file), "error": error}))
    elif as_json:
        reply = ScoreReply.of(result, ModelName(name=of.name, version=of.version), cached=False)
        typer.echo(json.dumps({"file": str(file), **reply.model_dump()}))
    else:
        why = result.reason or ", ".join(dict.fromkeys(result.kinds))
        note = f"  ({why})" if why else ""
        typer.echo(
            f"{result.verdict:<13} score {result.score:6.2f}  p {result.p_value:<8.2g} "
            f"{typer.format_filename(file)}{note}"
        )


def _row(file: Path, result: Inspection | GyroscanError, version: Version) -> dict[str, Any]:
    row = {"file": _text(str(file)), "model": str(version)}
    if isinstance(result, GyroscanError):
        return row | {"verdict": "error", "reason": _text(str(result))}
    return row | {
        "verdict": result.verdict,
        "reason": result.reason,
        "score": round(result.score, 4),
        "threshold": round(result.threshold, 4),
        "p_value": f"{result.p_value:.4g}",
        "regions": len(result.mask.regions),
        "area": sum(region.area for region in result.mask.regions),
    }


def _text(cell: str) -> str:
    return spreadsheet_text(typer.format_filename(cell))


def _write_overlay(file: Path, result: Inspection, inspector: Inspector, target: Path) -> None:

    frame = Photo(file.read_bytes()).pixels(inspector.spec.levels)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(png(pictures.overlay(result.mask, frame)))
