"""The history's database, SQLite or PostgreSQL: connections, transactions and its format."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import ArgumentError, DataError, DBAPIError, IntegrityError
lazy from alembic import command
lazy from alembic.config import Config

from models.errors import GyroscanError, needs_extra
from service.history.errors import HistoryUnavailable
from service.history.tables import FORMAT

FILE = "history.sqlite"
WAIT_SECONDS = 10
WRITERS_LOCK = int.from_bytes(b"gyroscan")

_migrating = (
    Lock()
)  # Alembic keeps its state in a module, and SQLite cannot start WAL twice at once.


class Database:
    """Connects on first use. So a service starts without its database, and finds it later."""

    def __init__(self, where: str) -> None:
        """`where` is a folder or a URL."""
        self.folder = None if "://" in where else Path(where)
        self._engine = _sqlite(self.folder) if self.folder else _postgresql(where)
        self._migrated = False

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._faults():
            self._migrate()
            with self._engine.connect() as connection:
                yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction. Writers take turns, across workers and replicas."""
        with self.reading() as connection:
            self._wait_for_turn(connection)
            yield connection
            connection.commit()

    def close(self) -> None:
        self._engine.dispose()

    def _wait_for_turn(self, connection: sa.Connection) -> None:
        lock = "BEGIN IMMEDIATE" if self.folder else f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})"
        connection.exec_driver_sql(lock)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except DataError, IntegrityError:  # Trying again would not help.
            raise
        except (DBAPIError, sa.exc.TimeoutError, OSError) as error:
            self._migrated = False  # It may come back empty.
            cause = " ".join(str(getattr(error, "orig", error)).split())
            raise HistoryUnavailable(f"the history's database fails: {cause}") from None

    def _migrate(self) -> None:
        if self._migrated:
            return
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
        with _migrating, self._engine.connect() as connection:
            if _format(connection) < FORMAT:
                self._wait_for_turn(connection)
                if not self.folder:
                    connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                config = Config(attributes={"connection": connection})
                config.set_main_option("script_location", f"{__package__}:migrations")
                command.upgrade(config, "head")
                connection.commit()
        self._migrated = True


def _format(connection: sa.Connection) -> int:
    if not sa.inspect(connection).has_table("alembic_version"):
        return 0
    found = int(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))
    if found > FORMAT:
        raise HistoryUnavailable(
            f"the history has format {found} and this gyroscan reads up to {FORMAT}: "
            "upgrade gyroscan"
        )
    return found


def _sqlite(folder: Path) -> sa.Engine:
    url = sa.URL.create("sqlite", database=str(folder / FILE))
    # With no isolation level, the driver leaves BEGIN to us.
    engine = sa.create_engine(url, connect_args={"timeout": WAIT_SECONDS, "isolation_level": None})

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: sqlite3.Connection, _: Any) -> None:
        # Readers then never wait, and a commit survives `kill -9` without waiting for the disk.
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")

    return engine


def _postgresql(where: str) -> sa.Engine:
    try:
        url = sa.make_url(where)
    except ArgumentError, ValueError:
        url = None
    if not url or url.get_backend_name() not in ("postgresql", "postgres"):
        raise GyroscanError("GYROSCAN_HISTORY is a folder, or postgresql://USER:PASSWORD@HOST/NAME")
    ms = 1000 * WAIT_SECONDS
    limits = {
        "connect_timeout": str(WAIT_SECONDS),
        "tcp_user_timeout": str(ms),
        # A replica that hangs must not keep the other writers waiting.
        "options": f"-c statement_timeout={ms} -c idle_in_transaction_session_timeout={ms}",
    }
    url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    with needs_extra("shared-history"):
        return sa.create_engine(url, pool_pre_ping=True)


def upsert(connection: sa.Connection, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that can say what to do on a conflict."""
    return (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(table)


def add_to(connection: sa.Connection, counter: sa.Column[int], rows: list[dict[str, Any]]) -> None:
    """Adds to this column in the rows that have these keys. A new row starts at 0."""
    if rows:
        insert = upsert(connection, counter.table)
        total = {counter.name: counter + insert.excluded[counter.name]}
        keys = list(counter.table.primary_key)
        connection.execute(insert.on_conflict_do_update(index_elements=keys, set_=total), rows)
