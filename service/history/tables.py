"""The history's tables, in the newest format. A change here needs a file in migrations/."""

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

FORMAT = 1
EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


class Time(TypeDecorator[datetime]):
    """SQLite has no type for times. Microseconds since 1970 keep its indexes small."""

    impl = DateTime(timezone=True).with_variant(BigInteger(), "sqlite")
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> Any:
        return (value - EPOCH) // MICROSECOND if value and dialect.name == "sqlite" else value

    def process_result_value(self, value: Any, dialect: Dialect) -> datetime | None:
        if isinstance(value, int):
            return EPOCH + value * MICROSECOND
        return value and value.astimezone(UTC)


metadata = MetaData()

inspections = Table(
    "inspections",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Time, nullable=False),
    Column("part_id", Text),
    Column("lot", Text),
    Column("model", Text),
    Column("version", Text),
    Column("verdict", Text, nullable=False),
    Column("score", Double),
    Column("kind", Text),  # The reviewer's, or else that of the worst region.
    Column("hash", Text),
    Column("scored", Boolean, nullable=False),  # Whether the frame was sent to /score.
    Column("details", JSON, nullable=False),  # See `records.Details`.
    Column("embedding", LargeBinary),  # Of the worst region, in float16.
    Column("embedding_space", BigInteger),  # Embeddings can be compared if this is the same.
    Column("record_bytes", Integer, nullable=False),
    Column("image_bytes", BigInteger),  # 0 until the file is written in full.
    Column("mark", Text),
    Column("review", JSON(none_as_null=True)),
    sqlite_autoincrement=True,  # An id is never used again.
)
column = inspections.c


def _index(name: str, *columns: Column[Any], having: Column[Any] | None = None) -> None:
    where = None if having is None else having.is_not(None)
    Index(f"by_{name}", *columns, sqlite_where=where, postgresql_where=where)


# A search reads each verdict's records in the order of time, so one index serves it with or
# without a verdict.
_index("verdict", column.verdict, column.time)
_index("image", column.verdict, column.time, having=column.image_bytes)
for _name in ("lot", "model", "version", "kind", "mark"):
    _index(_name, column[_name], column.verdict, column.time, having=column[_name])
_index("part_id", column.part_id, column.verdict, column.time, having=column.part_id)
_index("hash", column.hash, column.time, having=column.hash)

# Counts stay right when the size limit removes records.
tallies = Table(
    "tallies",
    metadata,
    Column("model", Text, primary_key=True),  # Empty for a request that named no loaded model.
    Column("minute", BigInteger, primary_key=True),  # Since 1970.
    Column("verdict", Text, primary_key=True),
    Column("parts", BigInteger, nullable=False),
)

# The bytes that the size limit counts. See `retention.POOLS`.
usage = Table(
    "usage",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("bytes", BigInteger, nullable=False),
)

# Image files that no record uses any more. They are listed first, so that a crash forgets none.
trash = Table("trash", metadata, Column("file", Text, primary_key=True))

# The newest part of each model, for the live view.
latest = Table(
    "latest",
    metadata,
    Column("model", Text, primary_key=True),
    Column("time", Time, nullable=False),
    Column("part", JSON, nullable=False),
)
