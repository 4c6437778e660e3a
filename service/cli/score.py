import json
from pathlib import Path
from typing import Annotated

import typer

from models.errors import GyroscanError, or_raise
from service.cli.shared import AsJson, Reference, inspector_for, progress
from service.store import Store


def score(
    name: Reference,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or folders.")],
    as_json: AsJson = False,
) -> None:
    """Inspect images without a server. Exits with 1 if a file could not be read."""
    from models.images.datasets import image_files

    version = Store().find(name)
    files = [file for path in paths for file in image_files(path)]
    inspector, unread = inspector_for(version), 0

    from service.replies import ModelName, ScoreReply

    model = ModelName(name=version.name, version=version.version)
    for file, result in zip(files, inspector.inspect_files(files), strict=True):
        if isinstance(result, GyroscanError):
            unread += 1
            typer.echo(f"Error: {result}", err=True)
            reply = {"error": {"code": result.code, "message": str(result)}}
        else:
            reply = ScoreReply.of(result, model, cached=False).model_dump()
        if as_json:
            typer.echo(json.dumps({"file": str(file), **reply}))
        elif not isinstance(result, GyroscanError):
            note = f"  ({result.reason})" if result.reason else ""
            typer.echo(
                f"{result.verdict:<13} score {result.score:6.2f}  p {result.p_value:<8.2g} "
                f"{typer.format_filename(file)}{note}"
            )
    if unread:
        raise GyroscanError(f"{unread} of {len(files)} files were not inspected")


def evaluate(
    name: Reference,
    set_dir: Annotated[
        Path, typer.Argument(help="Has test/good, test/KIND, perhaps ground_truth.")
    ],
    as_json: AsJson = False,
) -> None:
    """Measure a model on a labelled set in the MVTec layout."""
    from models.analysis import evaluation
    from models.images.datasets import labelled_set

    version, items = Store().find(name), labelled_set(set_dir)
    if not all(item.masks for item in items if item.defective):
        bare = sum(item.defective and not item.masks for item in items)
        note = "so the pixel metrics leave them out: expected ground_truth/KIND/STEM_mask.png"
        typer.echo(f"{bare} defective images have no mask, {note}", err=True)
    if all(item.defective for item in items):
        typer.echo("Every image counts as a defect: good ones belong in test/good.", err=True)
    results = inspector_for(version).inspect_files([item.file for item in items])
    outcomes = (evaluation.Outcome.of(or_raise(result)) for result in results)
    metrics = evaluation.evaluate(items, progress(outcomes, "Scoring", len(items)))
    if as_json:
        typer.echo(json.dumps(metrics))
        return
    for metric, value in metrics.items():
        shown = "undefined" if value is None else value if metric == "images" else f"{value:.4f}"
        typer.echo(f"{metric:<18} {shown}")
