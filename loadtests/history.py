"""The history's cost and speed: python -m loadtests.history DATA_DIR [SECTION...]

Run loadtests.accuracy first, which stores the models. `pages` needs 20 GB of disk, and keeps its
SQLite history in .work/ for the next run.
"""

import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import sqlalchemy as sa

from loadtests.load import Client, at_rate, back_to_back, unseen
from loadtests.records import WORK, record, run_sections
from loadtests.request_path import BOTTLE, bottle, new_frames
from loadtests.rig import workers
from loadtests.speed import command, serving_run, some_images
from loadtests.stores import PostgresServer
from service.history.history import History
from service.history.records import Search
from service.history.tables import EPOCH, inspections
from service.settings import Settings

RECORDS = 10_000_000
START = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(12)
MIDDLE = (START + timedelta(seconds=RECORDS // 20)).isoformat()
# Ten parts a second. Products change every 3 hours, versions daily, lots every 83 minutes. 2% are
# rejects of 5 kinds, and one in 10,000 is uninspectable.
COLUMNS = {
    "part_id": "'P' || n",
    "lot": "'L' || (n / 50000)",
    "model": "'product-' || (n / 100000 % 4)",
    "version": "'20270101-000000-' || (n / 1000000)",
    "verdict": "CASE WHEN n % 50 = 0 THEN 'reject' WHEN n % 10000 = 1 THEN 'uninspectable' "
    "ELSE 'pass' END",
    "kind": "CASE WHEN n % 50 = 0 THEN 'kind-' || (n / 50 % 5) END",
    "mark": "CASE WHEN n % 5000 = 0 THEN 'bad' END",
    "image_bytes": "CASE WHEN n % 25 = 0 THEN 100000 END",
    "hash": "'hash-of-32-characters-' || (n * 2654435761 % 4294967296)",
    "score": "n % 7",
    "scored": "true",
    "record_bytes": "700",
    "details": """'{"threshold": 3.1234567890123457, "p_value": 0.4123456789012345, "scores":
        {"sp_vae": 0.123456789012345, "svdd": 0.123456789012345},
        "frame": {"width": 600, "height": 600, "view": [300.0, 300.0, 600.0, 600.0, 0.0]}}'""",
}
SEARCHES = {
    "Newest": {},
    "One part": {"part_id": "P1234567"},
    "A lot's rejects": {"lot": "L77", "verdict": "reject"},
    "Before a time": {"until": MIDDLE},
    "A rare verdict": {"verdict": "uninspectable", "model": "product-1"},
    "A kind": {"kind": "kind-3", "model": "product-2"},
    "An old version": {"model": "product-1:20270101-000000-1"},
    "Marked, with an image": {"mark": "any", "with_image": "true"},
    "No match: a lot and another model": {"lot": "L77", "model": "product-0"},
    "No match: a kind and an unknown model": {"kind": "kind-3", "model": "other"},
}


def _fill(history: History) -> None:
    """Builds the indexes last, which is many times faster."""
    if history.page(Search(), 1).inspections:
        return
    with history.database.writing() as connection:
        if connection.dialect.name == "sqlite":
            numbers = (
                f"WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s LIMIT {RECORDS})"
            )
            when = f"{int((START - EPOCH).total_seconds())} * 1000000 + n * 100000"
        else:
            connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
            connection.exec_driver_sql("SET LOCAL maintenance_work_mem = '1GB'")
            numbers = f"WITH s(n) AS (SELECT generate_series(1, {RECORDS}::bigint))"
            when = f"'{START}'::timestamptz + n * interval '0.1 s'"
        for index in inspections.indexes:
            index.drop(connection)
        names, values = ", ".join(COLUMNS), ", ".join(COLUMNS.values())
        insert = f"{numbers} INSERT INTO inspections (time, {names}) SELECT {when}, {values} FROM s"
        connection.execute(sa.text(insert))
        for index in inspections.indexes:
            index.create(connection)
        if connection.dialect.name != "sqlite":  # As autovacuum would have done.
            connection.exec_driver_sql("ANALYZE inspections")


def _median_ms(job: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        job()
        return 1000 * (time.perf_counter() - start)

    return float(np.median([once() for _ in range(7)]))


def _time_pages(label: str, where: str) -> None:
    env = {"GYROSCAN_HISTORY": where, "GYROSCAN_HISTORY_IMAGES": str(WORK / "history-images")}
    _fill(History(Settings(history=where, history_images=env["GYROSCAN_HISTORY_IMAGES"])))
    with serving_run("fast", BOTTLE, **env) as service:

        def timed(path: str, query: dict[str, str]) -> float:
            return _median_ms(lambda: service.client.get(path, params=query).raise_for_status())

        for name, query in SEARCHES.items():
            found = service.client.get("/inspections", params=query).json()["inspections"]
            assert bool(found) != name.startswith("No match"), name
            record("history", ["pages", name, label], timed("/inspections", query))
        shift = {"model": "product-3", "since": (START + timedelta(hours=270)).isoformat()}
        record(
            "history", ["pages", "A shift's summary", label], timed("/inspections/summary", shift)
        )


def sqlite_pages(data: Path) -> None:
    _time_pages("sqlite", where := str(WORK / "history"))
    for options in (("--part-id", "P1234567"), ("--lot", "L77", "--csv", WORK / "lot.csv")):
        label = f"history {options[0]}{', 50,000 records as CSV' * (len(options) > 2)}"
        record("history", ["commands", label], command("history", "--history", where, *options))


def postgresql_pages(data: Path) -> None:
    with PostgresServer() as server:
        _time_pages("postgresql", server.new_database())


def overhead(data: Path) -> None:
    """Two services take turns, so that both meet the same noise. The idle one costs nothing."""
    large, query = bottle(data, 2240, "Mono8")
    in_colour = bottle(data, 2240, "RGB8")  # This one passes, and the grey one does not.
    mixed = some_images(data, BOTTLE)
    for label, run, route, frames, rate in (
        ("fast, 600 px JPEG", "fast", "/score", unseen(mixed), 10),
        ("fast, 5 MP Mono8", "fast", f"/score{query}", new_frames(large, query), 10),
        ("fast, 5 MP RGB8", "fast", f"/score{in_colour[1]}", new_frames(*in_colour), 10),
        ("balanced, 600 px JPEG", "balanced", "/score", unseen(mixed), 3),
    ):
        with (
            tempfile.TemporaryDirectory() as folder,
            serving_run(run, BOTTLE) as plain,
            serving_run(run, BOTTLE, GYROSCAN_HISTORY=folder) as keeping,
        ):
            for pace, send in (
                (f"{rate} a second", partial(at_rate, frames=frames, rate=rate, seconds=2)),
                ("no pause", partial(back_to_back, frames=frames, clients=1, seconds=2)),
            ):
                times: list[list[float]] = [[], []]
                for _ in range(6):
                    for own, service in zip(times, (plain, keeping), strict=True):
                        replies = send(Client(service.port, route))
                        assert {reply.status for reply in replies} == {200}
                        own += [1000 * reply.seconds for reply in replies[1:]]
                        time.sleep(0.6)
                row = {"without": np.median(times[0]), "with": np.median(times[1])}
                row["p50_percent"] = 100 * (row["with"] / row["without"] - 1)
                row["mean_percent"] = 100 * (np.mean(times[1]) / np.mean(times[0]) - 1)
                history = History(Settings(history=folder))
                row["kept_percent"] = 100 * np.mean(
                    [one.has_image for one in history.all(Search())]
                )
                record("history", ["overhead", f"{label}, {pace}"], row)


def crash(data: Path) -> None:
    """The age of the oldest reply whose record `kill -9` lost."""
    ages = []
    for seconds in (3.0, 3.1, 3.2, 3.3):
        with tempfile.TemporaryDirectory() as folder:
            with serving_run("fast", BOTTLE, GYROSCAN_HISTORY=folder) as service:
                doomed, frames = (
                    [*workers(service), service.process],
                    unseen(some_images(data, BOTTLE)),
                )
                kill = seconds, lambda doomed=doomed: [process.kill() for process in doomed]
                replies = at_rate(Client(service.port), frames, 20, 4, [kill])
            ends = sorted(one.due + one.seconds for one in replies if one.status == 200)
            kept = len(list(History(Settings(history=folder)).all(Search())))
        ages.append(replies[0].due + seconds - ends[kept] if kept < len(ends) else 0.0)
    record("history", ["crash", "most_seconds_lost"], max(ages))


if __name__ == "__main__":
    run_sections(__doc__, overhead, crash, sqlite_pages, postgresql_pages)
