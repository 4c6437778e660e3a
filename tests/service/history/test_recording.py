"""A real engine writes to real stores, which fail in turn."""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing
from threading import Event

import numpy as np
import pytest
import s3fs
from prometheus_client import REGISTRY

from loadtests.rig import workers
from loadtests.stores import s3_server
from models.images.levels import Levels
from models.images.photo import Photo
from models.images.raw import PixelFormat, Raw
from service.engine.engine import Engine, Order
from service.engine.registry import Registry
from service.history import recorder as recording
from service.history.history import History
from service.history.pictures import as_file
from service.history.records import Details, RawFormat, Search
from service.launch import served
from service.settings import Settings
from tests.support import eventually, good, require, stained, verdict


@asynccontextmanager
async def recorded(store, settings):
    engine = Engine(settings, Registry(store, "flange", "cpu", None, 1), cores=1)
    recorder = recording.Recorder(History(settings), settings)
    engine.on_verdict = recorder.inspected
    await engine.start()
    recorder.start()
    try:
        yield engine, recorder.history
    finally:
        await engine.stop()
        await recorder.stop()


def sample(name, **labels):
    return REGISTRY.get_sample_value(f"gyroscan_history_{name}", labels)


def kept(history, **filters):
    return list(history.all(Search(**filters)))


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


def test_which_passes_keep_their_image(store, tmp_path):
    async def passes(name, **given):
        async with recorded(store, Settings(history=str(tmp_path / name), **given)) as (
            engine,
            kept_in,
        ):
            for seed in range(16):
                await engine.score(Order(good(seed)))
        return kept(kept_in, verdict="pass")

    first = asyncio.run(passes("share", history_pass_share=0.5, history_near_miss=0))
    assert len(first) == 16 and 3 < sum(one.has_image for one in first) < 13
    margins = sorted(one.threshold - one.score for one in first)
    near = (margins[3] + margins[4]) / 2
    second = asyncio.run(passes("near", history_pass_share=0, history_near_miss=near))
    assert [one.has_image for one in second] == [one.threshold - one.score < near for one in second]


def test_records_outlast_an_outage_and_what_does_not_fit_is_counted(
    store, postgres, tmp_path, monkeypatch
):
    monkeypatch.setattr(recording, "MOST_RECORDS", 4)
    monkeypatch.setattr(recording, "MOST_IMAGE_BYTES", 2.5 * len(stained(0)))
    monkeypatch.setattr(recording, "RETRY_SECONDS", 0.1)
    settings = Settings(history=postgres.new_database(), history_images=str(tmp_path / "images"))

    async def run():
        postgres.kill()
        async with recorded(store, settings) as (engine, history):
            before = [sample("lost_total", what=what) for what in ("record", "image")]
            try:
                for seed in range(6):
                    order = Order(stained(seed), part_id=f"\0{seed}")
                    assert (await engine.score(order)).verdict == "reject"
                await until(lambda: sample("lost_total", what="record") == before[0] + 2)
                await until(lambda: sample("up", work="records") == 0)
                assert sample("lost_total", what="image") == before[1] + 2
            finally:
                postgres.start()
            await until(lambda: sample("up", work="records") == 1)
        return kept(history)

    assert [one.has_image for one in asyncio.run(run())] == [False, False, True, True]


def test_an_image_store_that_hangs_or_is_full_holds_up_no_record(store, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "RETRY_SECONDS", 0.1)
    settings = Settings(history=str(tmp_path / "history"), history_images=str(tmp_path / "images"))
    (tmp_path / "images").write_text("No folder can be made here.")

    async def run():
        async with recorded(store, settings) as (engine, history):
            write, go_on = history.images.write, Event()
            history.images.write = lambda *given: go_on.wait(60) and write(*given)
            for seed in range(3):
                await engine.score(Order(stained(seed)))
                await until(lambda seed=seed: len(kept(history)) == seed + 1)
            go_on.set()
            await until(lambda: sample("up", work="images") == 0)
            assert not kept(history, with_image=True)
            (tmp_path / "images").unlink()
            await until(lambda: len(kept(history, with_image=True)) == 3)

    asyncio.run(run())


def test_two_workers_fill_postgresql_and_s3_and_sigterm_loses_nothing(
    shared_home, postgres, tmp_path, monkeypatch
):
    require("weed")
    with s3_server(tmp_path) as s3:
        env = {
            "GYROSCAN_HISTORY": postgres.new_database(),
            "GYROSCAN_HISTORY_IMAGES": "s3://kept/a",
        }
        for name, value in (env | s3).items():
            monkeypatch.setenv(name, value)
        bucket = s3fs.S3FileSystem(use_listings_cache=False)
        bucket.mkdir("kept")
        own = {"BENTOML_HOME": str(shared_home), "GYROSCAN_WORKERS": "2"}
        with served([], tmp_path / "log", own) as server:
            server.wait_for_workers(2)
            for seed in range(12):
                for route in ("/score", "/mask"):
                    headers = {"X-Part-Id": str(seed), "Connection": "close"}
                    server.client.post(route, content=stained(seed), headers=headers)
        history = History(Settings())
        records = kept(history)[::-1]
        assert [one.part_id for one in records] == list(map(str, range(12)))
        assert [history.image(one) for one in records] == list(map(stained, range(12)))
        while history.prune(1, records[0].time):
            pass
        assert not bucket.find("kept")


def test_kill_9_leaves_a_sound_history(shared_home, tmp_path):
    env = {"BENTOML_HOME": str(shared_home), "GYROSCAN_HISTORY": "history"}
    with served([], tmp_path / "log", env, cwd=tmp_path) as server:
        history, sent = History(Settings(history=str(tmp_path / "history"))), []

        def send_until_some_are_kept():
            sent.append(verdict(server, stained(len(sent)), str(len(sent))))
            return len(kept(history, with_image=True)) > 5

        eventually(send_until_some_are_kept)
        history.database.close()
        for process in [*workers(server), server.process]:
            process.kill()
    with closing(sqlite3.connect(tmp_path / "history" / "history.sqlite")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    records = kept(history)[::-1]
    assert [one.part_id for one in records] == list(map(str, range(len(records))))
    assert all(history.image(one) == stained(int(one.part_id)) for one in records if one.has_image)


@pytest.mark.parametrize(
    "name", ["Mono8", "Mono12", "Mono16", "BGR8", "RGB10", "BayerGR8", "BayerRG12"]
)
@pytest.mark.parametrize("mosaic", [None, "BayerGB"])
def test_a_raw_frame_as_a_file_has_the_same_pixels(name, mosaic):
    format = PixelFormat.parse(name)
    count = 24 * 16 * (3 if format.colours in ("RGB", "BGR") else 1)
    values = np.random.default_rng(0).integers(2**format.bits, size=count)
    frame, levels = (
        values.astype("u1" if format.bits == 8 else "<u2").tobytes(),
        Levels(16, None, mosaic),
    )
    details = Details(raw=RawFormat(width=24, height=16, pixel_format=name), levels=vars(levels))
    expected = Photo(frame, raw=Raw(24, 16, format)).pixels(levels)
    found = Photo(as_file(frame, details)).pixels(levels)
    assert (np.atleast_3d(found) == np.atleast_3d(expected)).all()
