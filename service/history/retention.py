"""Keeps the history within its limits of age and size. A reviewed record is never dropped."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from service.history.database import add_to, upsert
from service.history.images import file_of
from service.history.records import OUTCOMES
from service.history.tables import column, inspections, latest, tallies, trash, usage

# In the order in which they give way. Each keeps a share of the size limit. Otherwise, the images
# of old rejects would in time leave no room for today's passes, and no escape could be traced.
POOLS = "pass_images", "pass_records", "other_images", "other_records"
KEPT_SHARE = 0.2
STEP = 500  # Records for one transaction, so that other writers do not wait long.

_SIZES = column.verdict, column.record_bytes, column.image_bytes, column.mark
_Rows = Sequence[sa.RowMapping]


def _pool_bytes(rows: Iterable[Any]) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for row in rows:
        if not row["mark"]:
            group = "pass" if row["verdict"] == "pass" else "other"
            sizes[f"{group}_records"] += row["record_bytes"]
            sizes[f"{group}_images"] += row["image_bytes"] or 0
    return sizes


def count(connection: sa.Connection, added: Iterable[Any], removed: Iterable[Any] = ()) -> None:
    """Updates the usage for these rows."""
    sizes = _pool_bytes(added)
    sizes.subtract(_pool_bytes(removed))
    add_to(connection, usage.c.bytes, [{"pool": p, "bytes": n} for p, n in sizes.items() if n])


@contextmanager
def changing(connection: sa.Connection, ids: Sequence[int]) -> Iterator[set[int]]:
    """Keeps the usage right, whatever the block does to these records. Yields those that exist."""
    query = sa.select(column.id, *_SIZES).where(column.id.in_(ids))
    before = connection.execute(query).mappings().all()
    yield {row["id"] for row in before}
    count(connection, connection.execute(query).mappings(), before)


def used(connection: sa.Connection) -> Counter[str]:
    return Counter(dict(connection.execute(sa.select(usage)).all()))


def drop_some(connection: sa.Connection, most_bytes: int, oldest: datetime) -> bool:
    """Takes one step towards the limits. Returns whether it dropped anything."""
    if expired := _oldest(connection, OUTCOMES, column.time < oldest):
        _drop(connection, expired, whole=True)
        return True
    connection.execute(tallies.delete().where(tallies.c.minute < oldest.timestamp() // 60))
    connection.execute(latest.delete().where(latest.c.time < oldest))

    sizes = used(connection)
    if (excess := sizes.total() - most_bytes) <= 0:
        return False
    kept = int(KEPT_SHARE * most_bytes)
    pool = next(pool for pool in POOLS if sizes[pool] > kept)
    excess, whole = min(excess, sizes[pool] - kept), pool.endswith("records")
    verdicts = OUTCOMES[:1] if pool.startswith("pass") else OUTCOMES[1:]
    has_image = column.image_bytes.is_not(None) & (column.image_bytes > 0)
    chosen = []
    for row in _oldest(connection, verdicts, sa.true() if whole else has_image):
        if excess > 0:
            chosen.append(row)
            excess -= (row["image_bytes"] or 0) + row["record_bytes"] * whole
    _drop(connection, chosen, whole)
    return bool(chosen)


def _oldest(connection: sa.Connection, verdicts: Sequence[str], condition: Any) -> _Rows:
    query = sa.select(column.id, column.time, column.hash, *_SIZES).order_by(column.time)
    query = query.where(condition, column.mark.is_(None)).limit(STEP)
    runs = (connection.execute(query.where(column.verdict == one)).mappings() for one in verdicts)
    return sorted((row for run in runs for row in run), key=lambda row: row["time"])[:STEP]


def _drop(connection: sa.Connection, rows: _Rows, whole: bool) -> None:
    """Drops the images of these records and, with `whole`, the records too."""
    ids = [row["id"] for row in rows]
    change = inspections.delete() if whole else inspections.update().values(image_bytes=None)
    with changing(connection, ids):
        connection.execute(change.where(column.id.in_(ids)))
    with_files = (row for row in rows if row["image_bytes"] is not None)
    discard(connection, list(map(file_of, with_files)))


def discard(connection: sa.Connection, files: Sequence[str]) -> None:
    if files:
        insert = upsert(connection, trash).on_conflict_do_nothing()
        connection.execute(insert, [{"file": file} for file in files])
