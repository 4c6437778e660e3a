"""Shows what would change with another version: on files, or on the images of the history."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

import typer

from models.errors import GyroscanError, or_raise
from service.cli.shared import AsJson, HistoryOption, inspector_for, open_history, progress
from service.store import Store
lazy from models.images.datasets import image_files
lazy from models.inspector import Inspector
lazy from models.scoring.result import Inspection
lazy from service.history.errors import NotKept
lazy from service.history.history import History
lazy from service.history.pictures import as_file
lazy from service.history.records import Record, Search


@dataclass(frozen=True)
class _Pair:
    label: str
    source: dict[str, Any]  # Names the image in JSON.
    verdicts: list[str]
    scores: list[float]
    mark: str | None

    @classmethod
    def of(
        cls, label: str, source: dict[str, Any], results: list[Inspection], mark: str | None = None
    ) -> _Pair:
        return cls(label, source, [r.verdict for r in results], [r.score for r in results], mark)

    @property
    def change(self) -> str:
        return " -> ".join(self.verdicts)


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="NAME or NAME:VERSION.")],
    second: Annotated[
        str | None, typer.Argument(metavar="[B]", help="Another one. [default: NAME:latest]")
    ] = None,
    paths: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[PATH]...", help="Images or folders. [default: A's history]"),
    ] = None,
    as_json: AsJson = False,
    limit: Annotated[
        int, typer.Option(min=0, help="Of the history: every marked image, and so many others.")
    ] = 500,
    where: HistoryOption = None,
) -> None:
    """List the images to which two models give different verdicts."""
    versions = [Store().find(one) for one in (first, second or f"{first.partition(':')[0]}:latest")]
    if not second and versions[0] == versions[1]:
        raise GyroscanError(f"{versions[0]} is the newest version: name another to compare it with")
    if paths:
        files = [file for path in paths for file in image_files(path)]
        pairs = list(_of_files(files, list(map(inspector_for, versions))))
    else:
        records = _kept(history := open_history(where), versions[0].name, limit)
        pairs = list(_of_records(history, records, list(map(inspector_for, versions))))

    images, marked = len(pairs), [pair for pair in pairs if pair.mark]
    wrong = [sum((p.verdicts[n] == "pass") != (p.mark == "good") for p in marked) for n in (0, 1)]
    differences = [pair for pair in pairs if len(set(pair.verdicts)) > 1]
    if as_json:
        found = {"models": list(map(str, versions)), "images": images}
        marks = {} if paths else {"marked": len(marked), "wrong": wrong}
        typer.echo(json.dumps(found | marks | {"differences": list(map(_json, differences))}))
        return
    typer.echo("A is {}, and B is {}.".format(*versions))
    for pair in differences:
        scores = "score {:6.2f} -> {:6.2f}".format(*pair.scores)
        typer.echo(f"{pair.change:<24} {scores}  {pair.label}")
    counts = Counter(pair.change for pair in differences)
    detail = "".join(f" {change}: {count}." for change, count in counts.items())
    typer.echo(f"{len(differences)} of {images} verdicts differ.{detail}")
    if marked:
        typer.echo(f"Of {len(marked)} marked parts, A gets {wrong[0]} wrong and B {wrong[1]}.")


def _json(pair: _Pair) -> dict[str, Any]:
    return pair.source | {"verdicts": pair.verdicts, "scores": pair.scores}


def _of_files(files: list[Path], inspectors: list[Inspector]) -> Iterator[_Pair]:
    rows = zip(files, *(map(or_raise, one.inspect_files(files)) for one in inspectors), strict=True)
    for file, *results in progress(rows, "Scoring", len(files)):
        yield _Pair.of(typer.format_filename(file), {"file": str(file)}, results)


def _kept(history: History, model: str, limit: int) -> list[Record]:
    marked, others = (
        (one for one in history.all(Search(model=model, mark=mark, with_image=True)) if one.frame)
        for mark in ("any", "none")
    )
    if not (records := list(chain(marked, islice(others, limit)))):
        raise GyroscanError(f"the history keeps no image of {model}")
    return records


def _of_records(
    history: History, records: list[Record], inspectors: list[Inspector]
) -> Iterator[_Pair]:
    for record in progress(records, "Scoring", len(records)):
        try:
            image = as_file(history.image(record), record)
        except NotKept as error:  # The size limit may have dropped it just now.
            typer.echo(f"Left out: {error}.", err=True)
            continue
        mark = record.review and record.review.mark
        label = f"inspection {record.id}{f', marked {mark}' if mark else ''}"
        source = {"inspection": record.id, "part_id": record.part_id, "mark": mark}
        yield _Pair.of(label, source, [one.inspect(image) for one in inspectors], mark)
