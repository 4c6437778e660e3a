"""Batching, admission and recovery, in this process, around a runner that the test can hold."""

import asyncio
import gc
import threading
import time
import weakref
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch
from service.errors import Overloaded, Unavailable

from loadtests.load import unseen
from models.images.synthetic import flange
from service.engine import registry as stations_module
from service.engine.admission import Backlog, Memory, Work
from service.engine.engine import Worker
from service.engine.loaded_model import LoadedInspector
from service.engine.registry import Registry
from service.settings import Settings
from tests.support import encode, good


class Held:
    """Records batches, lets them run only while `open` is set, and fails those that `fails`."""

    def __init__(self, runner):
        self.batches, self.open, self.fails = [], threading.Event(), lambda tiles: False
        self._run, runner.run = runner.run, self.run

    def run(self, tiles):
        self.batches.append(list(tiles))
        assert self.open.wait(60)
        if self.fails(tiles):
            raise RuntimeError("CUDA out of memory")
        return self._run(tiles)


@asynccontextmanager
async def working(store, reference="flange"):
    worker = Worker(
        Settings(), Registry(store, [reference], "cpu", None, torch.get_num_threads()), cores=2
    )
    await worker.start()
    station = worker.stations.choose(None, LoadedInspector)
    held = Held(station.inspector.runner)
    try:
        yield worker, station, held
    finally:
        held.open.set()
        await worker.stop()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def in_loop(test):
    def run(store, monkeypatch):
        asyncio.run(test(store, monkeypatch))

    return run


def tiles(station, count):
    plan = station.inspector.spec.tiling.plan(384, 384)
    return [plan.blank_tile() for _ in range(count)]


async def queue_behind_one(station, held, jobs):
    tasks = [asyncio.create_task(station.batcher.submit(jobs[0]))]
    await until(lambda: held.batches)
    tasks += [asyncio.create_task(station.batcher.submit(tile)) for tile in jobs[1:]]
    await asyncio.sleep(0)
    return tasks


def indices(held, jobs):
    order = {id(tile): index for index, tile in enumerate(jobs)}
    return [[order[id(tile)] for tile in batch] for batch in held.batches]


@in_loop
async def test_batches_are_capped_first_in_first_out_and_never_wait(store, _):
    async with working(store) as (_, station, held):
        jobs = tiles(station, 11)
        tasks = await queue_behind_one(station, held, jobs)
        held.open.set()
        await asyncio.gather(*tasks)
        assert indices(held, jobs) == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10]]
        station.batcher._dispatcher.optimizer.trigger_refresh()
        assert station.batcher._dispatcher.optimizer.wait == 0


@in_loop
async def test_work_that_nobody_waits_for_is_dropped(store, _):
    async with working(store) as (_, station, held):
        jobs = tiles(station, 4)
        tasks = await queue_behind_one(station, held, jobs)
        tasks.pop(2).cancel()
        await asyncio.sleep(0)
        held.open.set()
        await asyncio.gather(*tasks)
        assert indices(held, jobs) == [[0], [1, 3]]


@in_loop
async def test_one_failing_tile_fails_alone_and_the_worker_recovers(store, _):
    async with working(store) as (worker, station, held):
        jobs = tiles(station, 4)
        held.fails = lambda batch: any(tile is jobs[2] for tile in batch)
        tasks = await queue_behind_one(station, held, jobs)
        held.open.set()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [isinstance(result, Unavailable) for result in results] == [
            False,
            False,
            True,
            False,
        ]
        with pytest.raises(Unavailable):
            worker.stations.require_ready()
        await until(lambda: station.batcher.device.ready)


@in_loop
async def test_numbers_that_are_not_finite_take_the_worker_out_of_service(store, _):
    async with working(store) as (worker, station, held):
        held.open.set()
        station.inspector.runner.detector.projection.bias += torch.nan
        with pytest.raises(Unavailable, match="not finite"):
            await worker.pipeline.inspect(station, good(0), time.monotonic() + 600)
        await until(lambda: len(held.batches) > 2)  # It has failed its own check too.
        with pytest.raises(Unavailable):
            worker.stations.require_ready()


@in_loop
async def test_a_new_version_is_checked_off_the_serving_thread_and_the_old_one_is_freed(store, _):
    async with working(store) as (worker, station, held):
        job = asyncio.create_task(station.batcher.submit(tiles(station, 1)[0]))
        await until(lambda: held.batches)  # The serving thread is busy from here on.
        store.activate(newer := store.add("flange", store.find("flange").load()))
        await until(lambda: worker.stations.current["flange"].version == newer)
        held.open.set()
        await job
        second = weakref.ref(worker.stations.current["flange"].inspector.runner.detector.backbone)
        gc.freeze()  # As the service does. From here on, a cycle is never collected.
        try:
            store.activate(station.version)
            await until(lambda: second() is None)
        finally:
            gc.unfreeze()


@in_loop
async def test_a_worker_whose_model_keeps_failing_or_hangs_ends(store, monkeypatch):
    class Ended(Exception):
        pass

    def end(status):
        raise Ended

    monkeypatch.setattr(stations_module.os, "_exit", end)
    monkeypatch.setattr(stations_module, "WATCH_SECONDS", 0.01)
    for hangs in (False, True):
        async with working(store) as (worker, station, held):
            held.fails = lambda batch: True
            if hangs:
                monkeypatch.setattr(stations_module, "STUCK_SECONDS", 0.2)
            else:
                held.open.set()
            job = asyncio.create_task(station.batcher.submit(tiles(station, 1)[0]))
            with pytest.raises(Ended):
                await asyncio.wait_for(worker._chores[1], 60)
            held.open.set()
            with pytest.raises(Unavailable):
                await job


@in_loop
async def test_a_large_frame_lets_a_small_one_in_and_matches_the_plain_path(store, _):
    model = store.find("flange").load()
    spec = replace(model.spec, tiling=replace(model.spec.tiling, smallest_defect=24))
    version = store.add("flange", replace(model, spec=spec))
    async with working(store, str(version)) as (worker, station, held):
        image, later = encode(flange(0).repeat(14, 0).repeat(14, 1), "JPEG"), time.monotonic() + 600
        large = asyncio.create_task(worker.pipeline.inspect(station, image, later))
        await until(lambda: held.batches)
        small = asyncio.create_task(worker.pipeline.inspect(station, good(0), later))
        await until(
            lambda: any(job.data.tile.rows.frame == 8 for job in station.batcher._dispatcher._queue)
        )
        held.open.set()
        (result, _), _ = await asyncio.gather(large, small)
        order = [tile.rows.frame == 8 for batch in held.batches for tile in batch]
        assert len(order) > 30 and order.index(True) <= 6
        assert result.score == pytest.approx(station.inspector.inspect(image).score, rel=1e-3)


@in_loop
async def test_a_shared_pass_outlives_the_request_that_began_it(store, _):
    async with working(store) as (worker, station, held):
        image, later = next(unseen([good(0)])), time.monotonic() + 600
        first, second = (
            asyncio.create_task(worker.pipeline.inspect(station, image, later)) for _ in "12"
        )
        await until(lambda: held.batches)
        first.cancel()
        held.open.set()
        assert (await second)[0].verdict == "pass" and len(held.batches) == 1


def test_frames_are_shed_only_when_their_deadline_cannot_be_met():
    backlog = Backlog()
    with backlog.admit(Work(0, 0.1, 1000), seconds=0.01):  # An idle worker always tries.
        with backlog.admit(Work(0, 0.1, 1), seconds=1):  # It takes turns with the large one.
            pass
        with pytest.raises(Overloaded, match="deadline"), backlog.admit(Work(0, 0.1, 1), 0.3):
            pass
    with backlog.admit(Work(0, 0.1, 1), 0.3), backlog.admit(Work(0, 0.1, 1), 0.3):
        pass


def test_decoded_frames_stay_within_the_memory_budget():
    async def run():
        memory, held, peaks = Memory(100), [], []

        async def borrow(size):
            async with memory.lend(size):
                held.append(size)
                peaks.append(list(held))
                await asyncio.sleep(0.001)
                held.remove(size)

        await asyncio.gather(*map(borrow, [60, 60, 60, 250, 10]))
        return peaks

    peaks = asyncio.run(run())
    assert len(peaks) == 5 and peaks[1] == [60, 10]
    assert all(sum(held) <= 100 or held == [250] for held in peaks)
