"""The commands that measure a model: evaluate and report."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from service.cli.shared import AsJson, Reference, output_file, progress
from service.store import Store
lazy from models.analysis import evaluation, labelled
lazy from models.analysis.labelled import Scored, by_kind, mistakes, untaught
lazy from models.analysis.report.page import render
lazy from models.images.datasets import Labelled, labelled_set
lazy from models.inspector import Inspector
lazy from models.storage.model import Model
lazy from service.settings import load_settings


def evaluate(
    name: Reference,
    set_dir: Annotated[
        Path, typer.Argument(help="Has test/good, test/KIND, perhaps ground_truth.")
    ],
    as_json: AsJson = False,
) -> None:
    """Measure a model on a labelled set in the MVTec layout."""
    version, items = Store().find(name), labelled_set(set_dir)

    model = version.load()
    items, rows = without_lessons(model, items), []
    if bare := sum(item.defective and not item.masks for item in items):
        note = "so the pixel metrics leave them out: expected ground_truth/KIND/STEM_mask.png"
        typer.echo(f"{bare} defective images have no mask, {note}", err=True)
    if all(item.defective for item in items):
        typer.echo("Every image counts as a defect: good ones belong in test/good.", err=True)

    def outcomes() -> Iterator[evaluation.Outcome]:
        for item, result in labelled.results(Inspector(model, load_settings().device), items):
            rows.append(labelled.Scored.of(item, result))
            yield evaluation.Outcome.of(result)

    metrics = evaluation.evaluate(items, progress(outcomes(), "Scoring", len(items)))
    if as_json:
        typer.echo(json.dumps(metrics | _details(rows)))
        return
    for metric, value in metrics.items():
        shown = "undefined" if value is None else value if metric == "images" else f"{value:.4f}"
        typer.echo(f"{metric:<18} {shown}")
    _print_details(rows)


def without_lessons(model: Model, items: Sequence[Labelled]) -> list[Labelled]:
    fresh = untaught(model, items)
    if taught := len(items) - len(fresh):
        typer.echo(f"{taught} images are left out, since the model was taught them.", err=True)
    return fresh


def _details(rows: Sequence[Scored]) -> dict[str, Any]:
    kinds = {
        name: {
            "defective": kind.defective,
            "images": kind.stopped.of,
            "not_passed": kind.stopped.count,
            "interval": kind.stopped.interval,
            "image_auroc": kind.auroc,
        }
        for name, kind in by_kind(rows).items()
    }
    wrong = [
        {
            "file": str(row.item.file),
            "verdict": row.verdict,
            "reason": row.reason,
            "score": row.score,
        }
        for sort in mistakes(rows)
        for row in sort
    ]
    return {"kinds": kinds, "mistakes": wrong}


def _print_details(rows: Sequence[Scored]) -> None:
    kinds = {typer.format_filename(name): kind for name, kind in by_kind(rows).items()}
    width = max(map(len, [*kinds, "Kind"]))
    typer.echo(f"\n{'Kind':<{width}}  {'Did not pass (95% interval)':<40}AUROC")
    for name, kind in kinds.items():
        auroc = "" if kind.auroc is None else f"{kind.auroc:.4f}"
        typer.echo(f"{name:<{width}}  {kind.stopped!s:<40}{auroc}".rstrip())
    titles = "Defects that passed", "Good parts that did not pass"
    for title, wrong in zip(titles, mistakes(rows), strict=True):
        if wrong:
            typer.echo(f"\n{title}: {len(wrong)}")
        for row in wrong:
            note = f"  ({row.reason})" if row.reason else ""
            typer.echo(f"  score {row.score:6.2f}  {typer.format_filename(row.item.file)}{note}")


def report(
    name: Reference,
    set_dir: Annotated[
        Path | None, typer.Argument(help="A labelled set, as for `evaluate`.")
    ] = None,
    out: Annotated[str | None, typer.Option(help="[default: NAME-report.html]")] = None,
) -> None:
    """Write a commissioning report as one HTML page."""
    version, items = Store().find(name), labelled_set(set_dir) if set_dir else []
    file = output_file(out, f"{version.name}-report.html")

    set_name = set_dir.resolve().name if set_dir else None
    page = render(str(version), version.load(), set_name, items, load_settings().device, progress)
    file.write_text(page, "utf-8", errors="replace")
    typer.echo(f"Wrote {file}")
