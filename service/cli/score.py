"""The commands that inspect files without a server: score and compare."""

import csv
import json
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from models.errors import GyroscanError, or_raise
from service.cli.shared import AsJson, Reference, inspector_for, progress
from service.store import Store, Version
lazy from models.images.datasets import image_files
lazy from models.images.encoding import png
lazy from models.images.photo import Photo
lazy from models.inspector import Inspector
lazy from models.scoring import pictures
lazy from models.scoring.result import Inspection
lazy from service.replies import ModelName, ScoreReply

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
    version, files = Store().find(name), _files(paths)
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


def _files(paths: list[Path]) -> list[Path]:
    return [file for path in paths for file in image_files(path)]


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
        note = f"  ({result.reason})" if result.reason else ""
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
    """A spreadsheet would run a cell that begins with one of these signs as a formula."""
    return "'" * cell.lstrip().startswith(tuple("=+-@")) + typer.format_filename(cell)


def _write_overlay(file: Path, result: Inspection, inspector: Inspector, target: Path) -> None:

    frame = Photo(file.read_bytes()).pixels(inspector.spec.levels)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(png(pictures.overlay(result.mask, frame)))


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="NAME or NAME:VERSION.")],
    second: Annotated[str, typer.Argument(metavar="B", help="Another model or version.")],
    paths: Paths,
    as_json: AsJson = False,
) -> None:
    """List the images to which two models give different verdicts."""
    versions, files = [Store().find(name) for name in (first, second)], _files(paths)
    inspectors = [inspector_for(version) for version in versions]
    results = zip(
        files, *(map(or_raise, one.inspect_files(files)) for one in inspectors), strict=True
    )
    differences = [
        {"file": str(file), "verdicts": [a.verdict, b.verdict], "scores": [a.score, b.score]}
        for file, a, b in progress(results, "Scoring", len(files))
        if a.verdict != b.verdict
    ]
    if as_json:
        found = {"models": list(map(str, versions)), "images": len(files)}
        typer.echo(json.dumps(found | {"differences": differences}))
        return
    typer.echo("A is {}, and B is {}.".format(*versions))
    for row in differences:
        change = "{} -> {}".format(*row["verdicts"])
        scores = "score {:6.2f} -> {:6.2f}".format(*row["scores"])
        typer.echo(f"{change:<24} {scores}  {typer.format_filename(str(row['file']))}")
    counts = Counter("{} -> {}".format(*row["verdicts"]) for row in differences)
    detail = "".join(f" {change}: {count}." for change, count in counts.items())
    typer.echo(f"{len(differences)} of {len(files)} verdicts differ.{detail}")
