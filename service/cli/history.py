"""The commands that search the history and mark its records."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer
lazy from PIL import Image
lazy from pydantic import ValidationError

from models.errors import GyroscanError, describe_invalid
from service.cli.shared import AsJson, HistoryOption, open_history
lazy from service.history import pictures, summary
lazy from service.history.errors import NotKept
lazy from service.history.export import csv_text
lazy from service.history.history import History
lazy from service.history.records import Record, Review, Search
lazy from service.replies import Box

LISTED = 50


def history(
    part_id: Annotated[str | None, typer.Option(help="The part's whole id.")] = None,
    lot: Annotated[str | None, typer.Option(help="The whole name of the lot.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="As 2027-01-07 or 2027-01-07T22:00.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Before this time.")] = None,
    verdict: Annotated[
        Literal["pass", "reject", "uninspectable", "error"] | None,
        typer.Option(help="`error` is a request that got no verdict."),
    ] = None,
    kind: Annotated[str | None, typer.Option(help="The kind of defect.")] = None,
    model: Annotated[str | None, typer.Option(help="NAME or NAME:VERSION.")] = None,
    mark: Annotated[
        Literal["good", "bad", "any", "none"] | None, typer.Option(help="Of the review.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help=f"[default: {LISTED}, or all for --csv and --json]")
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(
            "--csv", dir_okay=False, allow_dash=True, help="Write this file. -: print it."
        ),
    ] = None,
    as_json: AsJson = False,
    images: Annotated[
        Path | None, typer.Option(file_okay=False, help="Also save the kept images here.")
    ] = None,
    groups: Annotated[
        bool, typer.Option("--groups", help="Group the unreviewed rejects by likeness.")
    ] = False,
    where: HistoryOption = None,
) -> None:
    """List inspections, newest first."""
    filters = {"part_id": part_id, "lot": lot, "since": since, "until": until, "mark": mark}
    try:
        search = Search.model_validate(filters | {"verdict": verdict, "kind": kind, "model": model})
    except ValidationError as error:
        raise describe_invalid(error.errors()) from None
    if sum(map(bool, (table, as_json, groups))) > 1:
        raise GyroscanError("give only one of --csv, --json and --groups")
    kept = open_history(where)
    if groups:
        _show_groups(kept, search, images)
        return
    found = kept.all(search)
    records: Iterable[Record] = islice(found, limit or (None if table or as_json else LISTED))
    if images:
        records = _saved(kept, records, images)
    if table and str(table) == "-":
        sys.stdout.writelines(csv_text(records))
    elif table:
        table.parent.mkdir(parents=True, exist_ok=True)
        with table.open("w", encoding="utf-8", newline="") as stream:
            stream.writelines(csv_text(records))
    else:
        shown = 0
        for shown, record in enumerate(records, 1):  # noqa: B007
            typer.echo(record.model_dump_json() if as_json else line(record))
        if not shown or next(found, None):
            note = "There are more: give --limit or --csv." if shown else "No inspection matches."
            typer.echo(note, err=True)


def line(record: Record) -> str:
    score = "" if record.score is None else f"{record.score:.2f}"
    notes = [
        record.part_id,
        record.lot and f"lot {record.lot}",
        record.model.name if record.model else None,
        record.kind,
        record.reason,
        f"marked {record.review.mark}" if record.review else None,
        "image kept" * record.has_image,
    ]
    # A part id comes from the line, and must not move the terminal's cursor.
    text = "".join(c if c.isprintable() else "?" for c in ", ".join(filter(None, notes)))
    time = record.time.astimezone()
    return f"{record.id:>8}  {time:%Y-%m-%d %H:%M:%S}  {record.verdict:<13} {score:>7}  {text}"


def _saved(kept: History, records: Iterable[Record], folder: Path) -> Iterator[Record]:
    folder.mkdir(parents=True, exist_ok=True)
    for record in records:
        if record.has_image:
            try:
                _save(pictures.as_file(kept.image(record), record), folder / str(record.id))
            except NotKept as error:
                typer.echo(f"Error: {error}", err=True)
        yield record


def _save(image: bytes, stem: Path) -> None:
    kind = "bin"  # A refused upload may be anything.
    with suppress(Exception):
        kind = str(Image.open(io.BytesIO(image)).format).lower()
    stem.with_suffix(f".{kind}").write_bytes(image)


def _show_groups(kept: History, search: Search, images: Path | None) -> None:
    with kept.database.reading() as connection:
        groups = summary.groups(connection, search).groups
    for number, group in enumerate(groups, 1):
        records = _saved(kept, group, images / f"group-{number}") if images else group
        typer.echo(f"Group {number}: {' '.join(str(record.id) for record in records)}")
    advice = "Name a group with: gyroscan review ID... --bad --kind KIND"
    typer.echo(advice if groups else "No unreviewed reject matches.", err=True)


def review(
    ids: Annotated[list[int], typer.Argument(metavar="ID...", min=1, max=2**63 - 1)],
    good: Annotated[bool, typer.Option("--good", help="The part is good.")] = False,
    bad: Annotated[bool, typer.Option("--bad", help="The part has a defect.")] = False,
    clear: Annotated[bool, typer.Option("--clear", help="Take the mark away.")] = False,
    kind: Annotated[str | None, typer.Option(help="The kind of defect.")] = None,
    box: Annotated[
        str | None, typer.Option(metavar="X,Y,WIDTH,HEIGHT", help="Where the defect is.")
    ] = None,
    where: HistoryOption = None,
) -> None:
    """Mark inspections of the history, for `teach --reviewed`."""
    if good + bad + clear != 1 or ((kind or box) and not bad):
        raise GyroscanError("give --good, --bad or --clear. --kind and --box belong to --bad")
    place = None
    if box:
        if not (numbers := re.fullmatch(r"(\d+), *(\d+), *([1-9]\d*), *([1-9]\d*)", box)):
            raise GyroscanError("--box takes pixels as X,Y,WIDTH,HEIGHT")
        place = Box(**dict(zip(Box.model_fields, map(int, numbers.groups()), strict=True)))
    given = None if clear else Review(mark="good" if good else "bad", kind=kind, box=place)
    kept = open_history(where)
    for id in ids:
        typer.echo(line(kept.review(id, given)))
