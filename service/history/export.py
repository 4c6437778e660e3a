"""Records as CSV."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

from service.history.records import Record
from service.replies import spreadsheet_text

COLUMNS = (
    *("id", "time", "part_id", "lot", "model", "version", "verdict", "reason", "score"),
    *("threshold", "p_value", "regions", "area", "kind", "mark", "hash", "has_image"),
)


def csv_text(records: Iterable[Record]) -> Iterator[str]:
    """The file, piece by piece."""
    yield _lines([COLUMNS])
    for batch in batched(records, 1000, strict=False):
        yield _lines(map(_cells, batch))


def _lines(rows: Iterable[Iterable[Any]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _cells(record: Record) -> list[Any]:
    values = vars(record) | {
        "time": record.time.isoformat(timespec="milliseconds"),
        "model": record.model and record.model.name,
        "version": record.model and record.model.version,
        "regions": len(record.regions),
        "area": sum(region.area for region in record.regions),
        "mark": record.review and record.review.mark,
    }
    cells = (values[name] for name in COLUMNS)
    return [spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in cells]
