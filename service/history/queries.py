"""Finds records, newest first. Each page is read from an index, however old it is."""

import heapq
from collections.abc import Sequence
from itertools import islice
from typing import Any, get_args

import sqlalchemy as sa
from sqlalchemy.sql.operators import custom_op

from service.history.records import OUTCOMES, Mark, Page, Record, Search
from service.history.tables import EPOCH, MICROSECOND, column, inspections

CURSOR = r"^[0-9]{1,17}-[0-9]{1,18}$"


def rows(
    connection: sa.Connection, search: Search, limit: int, after: str | None = None
) -> Sequence[sa.RowMapping]:
    query = sa.select(inspections).order_by(column.time.desc(), column.id.desc()).limit(limit)
    if after:
        microseconds, id = map(int, after.split("-"))
        time = EPOCH + microseconds * MICROSECOND
        query = query.where(column.time <= time, (column.time < time) | (column.id < id))
    runs = [
        connection.execute(query.where(*where)).mappings().all()
        for where in conditions(connection, search)
    ]
    merged = heapq.merge(*runs, key=lambda row: (row["time"], row["id"]), reverse=True)
    return list(islice(merged, limit))


def page(connection: sa.Connection, search: Search, limit: int, after: str | None = None) -> Page:
    found = rows(connection, search, limit + 1, after)
    records, cursor = [Record.of(row) for row in found[:limit]], None
    if len(found) > limit:
        cursor = f"{(records[-1].time - EPOCH) // MICROSECOND}-{records[-1].id}"
    return Page(inspections=records, next=cursor)


def conditions(connection: sa.Connection, search: Search) -> list[list[Any]]:
    """The search as runs of an index: one for each verdict and mark that it allows."""
    marks = get_args(Mark) if search.mark == "any" else [search.mark]
    return [
        _conditions(connection, search, verdict, mark)
        for verdict in ([search.verdict] if search.verdict else OUTCOMES)
        for mark in marks
    ]


def _conditions(
    connection: sa.Connection, search: Search, verdict: str, mark: str | None
) -> list[Any]:
    name, _, version = (search.model or "").partition(":")
    # The column that usually leaves the fewest records comes first. SQLite keeps no statistics
    # that would tell it so. A plus sign hides the others from its planner.
    given = {
        "part_id": search.part_id,
        "mark": None if mark == "none" else mark,
        "kind": search.kind,
        "lot": search.lot,
        "image_bytes": search.with_image or None,
        "version": version or None,
        "model": name or None,
    }
    where: list[Any] = []
    for key, value in given.items():
        if value is not None:
            own: Any = column[key]
            if where and connection.dialect.name == "sqlite":
                own = sa.UnaryExpression(own, operator=custom_op("+"), type_=own.type)
            where.append(own.is_not(None) & (own > 0) if key == "image_bytes" else own == value)
    where.append(column.verdict == verdict)
    if mark == "none":
        where.append(column.mark.is_(None))
    if search.since:
        where.append(column.time >= search.since)
    if search.until:
        where.append(column.time < search.until)
    return where
