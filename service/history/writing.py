"""Turns requests into records. Requests with the same frame share one."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from service.history import retention
from service.history.database import add_to
from service.history.tables import column, inspections, tallies

SAME_VISIT = timedelta(minutes=10)  # A frame that comes again after this long gets a new record.
# A frozen camera makes many records of one frame. A request is compared only with the newest.
MOST_READ, MOST_COMPARED = 2000, 20
Row = dict[str, Any]
_JOINED = "part_id", "lot", "scored", "image_bytes"  # What a later request can add to a record.
_COMPARED = "id", "time", "hash", "model", "version", "verdict", *_JOINED


@dataclass
class Entry:
    """One request, on its way into the history."""

    row: Row
    image: bytes | None  # None if it is not to be kept.


def add(connection: sa.Connection, entries: Sequence[Entry]) -> list[Row]:
    """The record of each entry. Its `image_bytes` is 0 if the image is still to be written."""
    known = _recent(connection, entries)
    new, changed, records = [], {}, []
    for entry in entries:
        row: Row = entry.row | {"image_bytes": None if entry.image is None else 0}
        same_frame = known[row["hash"]] if row["hash"] else []
        newest = reversed(same_frame[-MOST_COMPARED:])
        record = next((one for one in newest if _belongs(row, one)), row)
        if record is row:
            new.append(row)
            same_frame.append(row)
        else:
            more = {key: row[key] for key in _JOINED if record[key] is None}
            record |= more | {"scored": record["scored"] or row["scored"]}
            if "id" in record:
                changed[record["id"]] = record
        records.append(record)

    for id, record in changed.items():
        values = {key: record[key] for key in _JOINED}
        connection.execute(inspections.update().where(column.id == id), values)
    if new:
        insert = inspections.insert().returning(column.id, sort_by_parameter_order=True)
        for row, id in zip(new, connection.scalars(insert, new), strict=True):
            row["id"] = id
        retention.count(connection, new)
        _tally(connection, new)
    return records


def _recent(connection: sa.Connection, entries: Sequence[Entry]) -> dict[str, list[Row]]:
    """The records of these frames, oldest first."""
    times = [entry.row["time"] for entry in entries]
    query = sa.select(*column[_COMPARED]).where(
        column.hash.in_({entry.row["hash"] for entry in entries} - {None}),
        column.time.between(min(times) - SAME_VISIT, max(times) + SAME_VISIT),
    )
    query, known = query.order_by(column.time.desc()).limit(MOST_READ), defaultdict(list)
    for row in reversed(connection.execute(query).mappings().all()):
        known[row["hash"]].append(dict(row))
    return known


def _belongs(row: Row, record: Row) -> bool:
    """Whether a request with this record's frame is about the same part."""
    ids, apart = {row["part_id"], record["part_id"]}, abs(row["time"] - record["time"])
    if apart > SAME_VISIT or row["model"] != record["model"] or len(ids - {None}) > 1:
        return False
    if row["verdict"] == "error" and not row["scored"]:
        return True  # A picture that could not be drawn does not change what became of the part.
    if (row["verdict"], row["version"]) != (record["verdict"], record["version"]):
        return False
    # Two calls of /score are two parts, unless they name the same one. The same time means a
    # write that is tried again, after a commit whose answer was lost.
    return not (row["scored"] and record["scored"] and None in ids and apart)


def _tally(connection: sa.Connection, rows: Sequence[Row]) -> None:
    keys = (
        (row["model"] or "", int(row["time"].timestamp() // 60), row["verdict"]) for row in rows
    )
    sums = [
        {"model": model, "minute": minute, "verdict": verdict, "parts": parts}
        for (model, minute, verdict), parts in Counter(keys).items()
    ]
    add_to(connection, tallies.c.parts, sums)
