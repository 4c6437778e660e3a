"""The history by itself, in SQLite and in PostgreSQL."""

import json
import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Timer

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from models.errors import GyroscanError
from service.engine.engine import Order
from service.history import entries, retention, summary, tables, writing
from service.history.errors import HistoryUnavailable, NotKept
from service.history.history import History
from service.history.images import file_of
from service.history.records import OUTCOMES, Review, Search
from service.replies import ModelName
from service.settings import Settings
from tests.support import ROOT

NOW = datetime.now(UTC)
LONG_AGO = NOW - timedelta(999)


def entry(image, route="/score", verdict="pass", seconds=0.0, keep=False, **columns):
    made = entries.of_failure(route, Order(image), ModelName(name="cap", version="1"), "", "")
    made.row |= {"verdict": verdict, "time": NOW + timedelta(seconds=seconds), **columns}
    return writing.Entry(made.row, image if keep else None)


def add(history, *given):
    with history.database.writing() as connection:
        rows = writing.add(connection, given)
    written = [(row, one.image) for row, one in zip(rows, given, strict=True) if one.image]
    for row, image in written:
        history.images.write(file_of(row), image)
    history.note_images([(row, len(image)) for row, image in written])
    return [row["id"] for row in rows]


def test_the_migrations_make_the_tables_that_the_code_uses(history):
    with history.database.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


@pytest.mark.parametrize("format", range(1, tables.FORMAT + 1))
def test_a_history_of_a_released_format_opens_whole(format, tmp_path):
    """The files in tests/data/history-* must never be made again."""
    folder = shutil.copytree(ROOT / f"tests/data/history-{format}", tmp_path / "history")
    history, expected = History(Settings(history=str(folder))), folder / "expected.json"
    records = list(history.all(Search()))
    for record, wanted in zip(records, json.loads(expected.read_text()), strict=True):
        assert wanted.items() <= record.model_dump(mode="json").items()
    assert [len(history.image(one)) > 0 for one in records if one.has_image] == [True] * 3


def test_a_newer_format_is_refused(history, settings):
    with history.database.writing() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = '99'"))
    with pytest.raises(HistoryUnavailable, match=r"format 99 .* upgrade gyroscan"):
        History(settings).page(Search(), 1)


def test_wrong_settings_name_their_variable_and_no_password():
    for given, words in (
        ({"history": "mysql://me:hunter2@localhost/x"}, "GYROSCAN_HISTORY is a folder"),
        ({"history": "postgresql://me:hunter2@localhost/x"}, "GYROSCAN_HISTORY_IMAGES must"),
        ({"history": "x", "history_images": "ftp://localhost/x"}, "GYROSCAN_HISTORY_IMAGES is"),
    ):
        with pytest.raises(GyroscanError, match=words) as refusal:
            History(Settings(**given))
        assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("together", [True, False])
def test_which_requests_share_a_record(history, together):
    cases = {
        "three routes": (1, [{}, {"route": "/mask"}, {"route": "/embed"}, {"route": "/mask"}]),
        "the mask first": (1, [{"route": "/mask"}, {"part_id": "a"}]),
        "a retry": (1, [{"part_id": "a"}, {"part_id": "a"}, {"route": "/mask"}]),
        "a failed picture": (1, [{}, {"route": "/mask", "verdict": "error"}]),
        "no ids": (2, [{}, {}]),
        "two parts": (2, [{"part_id": "a"}, {"part_id": "b"}]),
        "failed, then passed": (2, [{"part_id": "a", "verdict": "error"}, {"part_id": "a"}]),
        "two versions": (2, [{"part_id": "a"}, {"part_id": "a", "version": "2"}]),
        "the next day": (2, [{"part_id": "a"}, {"part_id": "a", "seconds": 86_400}]),
    }
    for name, (records, requests) in cases.items():
        given = [entry(name.encode(), **{"seconds": n} | one) for n, one in enumerate(requests)]
        ids = add(history, *given) if together else [add(history, one)[0] for one in given]
        assert len(set(ids)) == records, name
    assert [one.part_id for one in history.all(Search())].count("a") == 9
    again = entry(b"its commit got no answer")
    assert add(history, again) == add(history, again)


def test_replicas_that_start_and_write_together_make_one_record_of_a_frame(settings):
    def replica(route):
        own = History(settings)
        return [add(own, entry(b"%d" % n, route))[0] for n in range(15)]

    with ThreadPoolExecutor() as pool:
        first, *others = pool.map(replica, ["/score", "/mask", "/embed"])
    assert len(set(first)) == 15 and others == [first, first]


def test_pages_of_any_search_hold_what_a_plain_filter_finds(history):
    rng = random.Random(0)
    choices = {"part_id": "abc", "lot": "AB", "kind": ["dent", None], "verdict": OUTCOMES}
    choices |= {"model": ["cap", "lid"], "version": "12", "mark": ["good", "bad", None, None]}
    given = [
        entry(b"%d" % n, seconds=rng.randrange(30), keep=rng.random() < 0.5)  # Many share a time.
        for n in range(200)
    ]
    for one in given:
        one.row |= {name: rng.choice(values) for name, values in choices.items()}
    ids = add(history, *given)
    rows = [
        one.row | {"id": id, "kept": bool(one.image)} for id, one in zip(ids, given, strict=True)
    ]
    rows.sort(key=lambda row: (row["time"], row["id"]), reverse=True)
    middle = NOW + timedelta(seconds=15)
    filters = [
        *(
            (key, values[0], lambda r, k=key, v=values[0]: r[k] == v)
            for key, values in choices.items()
        ),
        ("model", "lid:2", lambda r: (r["model"], r["version"]) == ("lid", "2")),
        ("mark", "any", lambda r: r["mark"]),
        ("mark", "none", lambda r: not r["mark"]),
        ("with_image", True, lambda r: r["kept"]),
        ("since", middle, lambda r: r["time"] >= middle),
        ("until", middle, lambda r: r["time"] < middle),
    ]
    for _ in range(40):
        chosen = {one[0]: one for one in rng.sample(filters, rng.randrange(4))}
        chosen.pop("version", None)
        search, found, after = Search(**{key: value for key, value, _ in chosen.values()}), [], None
        while not found or after:
            page = history.page(search, 17, after)
            found, after = [*found, [one.id for one in page.inspections]], page.next
        wanted = [row["id"] for row in rows if all(test(row) for *_, test in chosen.values())]
        assert [id for page in found for id in page] == wanted


def prune(history, most_bytes, oldest=LONG_AGO):
    while history.prune(most_bytes, oldest):
        pass
    with history.database.reading() as connection:
        rows = connection.execute(sa.select(tables.inspections)).mappings().all()
        used = retention.used(connection)
    counted = [row["record_bytes"] + (row["image_bytes"] or 0) for row in rows if not row["mark"]]
    assert used.total() == sum(counted) <= most_bytes
    return {row["id"]: bool(row["image_bytes"]) for row in rows}


def test_the_oldest_passes_go_first_and_reviewed_images_never(history, tmp_path):
    def image(n):
        return b"%10000d" % n

    verdicts = ["pass", "pass", "pass", "reject"] * 10
    ids = add(history, *(entry(image(n), "/score", v, n, True) for n, v in enumerate(verdicts)))
    history.review(ids[0], Review(mark="bad", kind="dent"))
    history.review(ids[1], Review(mark="good"))
    history.review(ids[1], None)
    rejects, passes = ids[3::4], [id for id in ids[1:] if id not in ids[3::4]]

    kept = prune(history, 250_000)
    assert len(kept) == 40 and all(kept[id] for id in rejects)
    assert [kept[id] for id in passes] == [False] * 16 + [True] * 13
    # Old rejects must leave room for the newest passes.
    kept = prune(history, 100_000)
    assert kept[passes[-1]] and kept[rejects[-1]] and not kept[rejects[0]]
    assert len(list((tmp_path / "images").glob("*/*"))) == sum(kept.values())

    assert prune(history, 10**9, NOW + timedelta(seconds=38)).keys() == {ids[0], *ids[38:]}
    with history.database.reading() as connection:
        counts = summary.summary(connection, "cap", LONG_AGO).counts
    assert counts["pass"] >= 1 and counts["reject"] >= 1
    assert prune(history, 1) == {ids[0]: True}
    assert history.image(history.record(ids[0])) == image(0)
    assert len(list((tmp_path / "images").glob("*/*"))) == 1


def test_the_shift_is_counted_in_full_when_its_records_are_gone(history):
    verdicts = random.Random(0).choices(OUTCOMES, k=60)
    add(history, *(entry(b"%d" % n, verdict=v, seconds=-300 * n) for n, v in enumerate(verdicts)))
    assert prune(history, 1) == {}
    with history.database.reading() as connection:
        shift = summary.summary(connection, "cap", NOW - timedelta(hours=8))
    assert shift.counts == Counter(verdicts) and len(shift.intervals) <= summary.MOST_INTERVALS


def test_an_image_that_is_still_being_written_is_waited_for(history):
    with history.database.writing() as connection:
        (row,) = writing.add(connection, [entry(b"pixels", keep=True, time=datetime.now(UTC))])
    history.images.write(file_of(row), b"pixels")
    Timer(0.2, history.note_images, [[(row, 6)]]).start()
    assert history.with_image(row["id"])[0] == b"pixels"


def test_a_damaged_or_missing_image_is_never_given_out(history, tmp_path):
    record = history.record(*add(history, entry(b"pixels", keep=True)))
    (file,) = (tmp_path / "images").glob("*/*")
    for damage, words in ((lambda: file.write_bytes(b"pix"), "damaged"), (file.unlink, "missing")):
        damage()
        with pytest.raises(NotKept, match=words):
            history.image(record)
