"""Batching, loading and recovery, in this process, around a runner that the test can hold."""

import asyncio
import gc
import shutil
import threading
import time
import weakref
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch
from prometheus_client import REGISTRY

from loadtests.load import unseen
from models.errors import GyroscanError, UnknownModel
from models.images.photo import Photo
from models.images.synthetic import flange
from models.storage import checkpoint
from service.engine import registry as registry_module
from service.engine.batching import BatchTimes
from service.engine.engine import Engine, Order
from service.engine.errors import Unavailable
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
async def working(store, references="flange"):
    registry = Registry(store, references, "cpu", None, torch.get_num_threads())
    engine = Engine(Settings(deadline_ms=600_000), registry, cores=2)
    await engine.start()
    model = registry.choose("flange", LoadedInspector)
    held = Held(model.inspector.runner)
    try:
        yield engine, model, held
    finally:
        held.open.set()
        await engine.stop()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def in_loop(test):
    def run(store, monkeypatch):
        asyncio.run(test(store, monkeypatch))

    return run


def frames(model, count):
    return [model.inspector.frame(Photo(good(seed))) for seed in range(count)]


def read(model, frame, seconds=600):
    return asyncio.create_task(model.batcher.read(frame, time.monotonic() + seconds))


async def queue_behind_one(model, held, jobs, seconds=()):
    tasks = [read(model, jobs[0])]
    await until(lambda: held.batches)
    tasks += [read(model, frame, dict(seconds).get(n, 10**6)) for n, frame in enumerate(jobs) if n]
    await asyncio.sleep(0)
    return tasks


def indices(held, jobs):
    order = {id(frame.tile(0)): index for index, frame in enumerate(jobs)}
    return [[order[id(tile)] for tile in batch] for batch in held.batches]


@in_loop
async def test_batches_are_capped_first_in_first_out_and_never_wait(store, _):
    async with working(store) as (_, model, held):
        jobs = frames(model, 12)
        tasks = await queue_behind_one(model, held, jobs[:11])
        held.open.set()
        await asyncio.gather(*tasks)
        await read(model, jobs[11])
        assert indices(held, jobs) == [[0], [1, 2, 3, 4], [5, 6, 7, 8], [9, 10], [11]]


@in_loop
async def test_a_batch_is_never_so_large_that_a_frame_in_it_is_late(store, _):
    async with working(store) as (_, model, held):
        model.batcher.times = BatchTimes(one_tile=100)
        model.batcher.times.note = lambda size, seconds: None
        jobs = frames(model, 8)
        # Frame 1 has time for a batch of two. Frame 5 would be late even alone.
        tasks = await queue_behind_one(model, held, jobs, {1: 350, 5: 90})
        held.open.set()
        await asyncio.gather(*tasks)
        assert indices(held, jobs) == [[0], [1, 2], [3, 4, 5, 6], [7]]


def test_batch_times_are_learnt_for_each_size():
    times = BatchTimes(one_tile=0.010)
    assert times.estimate(8) == pytest.approx(0.080)
    times.note(4, 0.012)  # As on a GPU, where a batch costs little more than one tile.
    assert [times.estimate(size) for size in (1, 4, 8)] == pytest.approx([0.010, 0.012, 0.024])
    for _ in range(50):
        times.note(4, 0.1)
    assert (times.estimate(4), times.per_tile) == pytest.approx((0.1, 0.025), rel=1e-3)


@in_loop
async def test_work_that_nobody_waits_for_is_dropped(store, _):
    async with working(store) as (_, model, held):
        jobs = frames(model, 4)
        tasks = await queue_behind_one(model, held, jobs)
        tasks.pop(2).cancel()
        await until(lambda: len(model.batcher.queue) == 2)
        held.open.set()
        await asyncio.gather(*tasks)
        assert indices(held, jobs) == [[0], [1, 3]]


@in_loop
async def test_one_failing_tile_fails_alone_and_the_worker_recovers(store, _):
    async with working(store) as (engine, model, held):
        jobs = frames(model, 4)
        held.fails = lambda batch: any(tile is jobs[2].tile(0) for tile in batch)
        tasks = await queue_behind_one(model, held, jobs)
        held.open.set()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert [n for n, result in enumerate(results) if isinstance(result, Unavailable)] == [2]
        with pytest.raises(Unavailable):
            engine.registry.require_ready()
        await until(lambda: model.batcher.device.ready)


@in_loop
async def test_numbers_that_are_not_finite_take_the_worker_out_of_service(store, _):
    async with working(store) as (engine, model, held):
        held.open.set()
        model.inspector.runner.detector.projection.bias += torch.nan
        with pytest.raises(Unavailable, match="not finite"):
            await engine.score(Order(good(0)))
        await until(lambda: len(held.batches) > 2)  # It has failed its self-test too.
        with pytest.raises(Unavailable):
            engine.registry.require_ready()


@in_loop
async def test_a_new_version_is_tested_off_the_serving_thread_and_the_old_one_is_freed(store, _):
    async with working(store) as (engine, model, held):
        job, current = read(model, *frames(model, 1)), engine.registry.current
        await until(lambda: held.batches)  # The serving thread is busy from here on.
        store.activate(newer := store.add("flange", store.find("flange").load()))
        await until(lambda: current["flange"].version == newer)
        held.open.set()
        await job
        await engine.score(Order(good(0)))
        second = weakref.ref(current["flange"].inspector.runner.detector.projection)
        gc.freeze()  # As the service does. From here on, a cycle is never collected.
        try:
            store.activate(model.version)
            await until(lambda: second() is None)
        finally:
            gc.unfreeze()


@in_loop
async def test_a_new_name_is_served_and_requests_without_a_name_keep_their_model(store, _):
    async with working(store, references="") as (engine, _, held):
        held.open.set()
        stored, current = store.find("flange").load(), engine.registry.current
        (store.add("broken", stored).folder / checkpoint.WEIGHTS).write_bytes(b"")
        store.add("cap", stored)
        await until(lambda: "cap" in current)
        assert set(current) == {"flange", "cap"}
        assert (await engine.score(Order(good(0), "cap"))).model.name == "cap"
        assert (await engine.score(Order(good(0)))).model.name == "flange"
        backbones = {id(loaded.inspector.runner.detector.backbone) for loaded in current.values()}
        assert len(backbones) == 1

        def refused():
            return REGISTRY.get_sample_value("gyroscan_model_refused", {"model": "broken"})

        assert refused() == 1
        shutil.rmtree(store.root / "broken")
        await until(lambda: refused() == 0)


@in_loop
async def test_a_service_with_a_list_of_names_keeps_to_it_and_has_no_default(store, _):
    stored = store.find("flange").load()
    store.add("cap", stored)
    async with working(store, references="flange,cap") as (engine, _, _):
        store.add("bolt", stored)
        store.activate(newer := store.add("cap", stored))
        await until(lambda: engine.registry.current["cap"].version == newer)
        with pytest.raises(UnknownModel):
            await engine.score(Order(good(0), "bolt"))
        with pytest.raises(GyroscanError, match="several models"):
            await engine.score(Order(good(0)))


@in_loop
async def test_a_worker_whose_model_keeps_failing_or_hangs_ends(store, monkeypatch):
    class Ended(Exception):
        pass

    def end(status):
        raise Ended

    monkeypatch.setattr(registry_module.os, "_exit", end)
    monkeypatch.setattr(registry_module, "WATCH_SECONDS", 0.01)
    for hangs in (False, True):
        async with working(store) as (engine, model, held):
            held.fails = lambda batch: True
            if hangs:
                monkeypatch.setattr(registry_module, "STUCK_SECONDS", 0.2)
            else:
                held.open.set()
            job = read(model, *frames(model, 1))
            with pytest.raises(Ended):
                await asyncio.wait_for(engine._background[1], 60)
            held.open.set()
            with pytest.raises(Unavailable):
                await job


@in_loop
async def test_a_large_frame_lets_a_small_one_in_and_matches_the_plain_path(store, _):
    stored = store.find("flange").load()
    spec = replace(stored.spec, tiling=replace(stored.spec.tiling, smallest_defect=24))
    version = store.add("flange", replace(stored, spec=spec))
    async with working(store, str(version)) as (engine, model, held):
        image = encode(flange(0).repeat(14, 0).repeat(14, 1), "JPEG")
        large = asyncio.create_task(engine.score(Order(image)))
        await until(lambda: held.batches)
        small = asyncio.create_task(engine.score(Order(good(0))))
        await until(lambda: len(model.batcher.queue) == 2)
        held.open.set()
        result, _ = await asyncio.gather(large, small)
        order = [tile.is_whole_frame for batch in held.batches for tile in batch]
        assert len(order) > 30 and order.index(True) <= 6
        assert result.score == pytest.approx(model.inspector.inspect(image).score, rel=1e-3)


@in_loop
async def test_a_shared_pass_outlives_the_request_that_began_it(store, _):
    async with working(store) as (engine, _, held):
        order = Order(next(unseen([good(0)])))
        first, second = (asyncio.create_task(engine.score(order)) for _ in "12")
        await until(lambda: held.batches)
        first.cancel()
        held.open.set()
        assert (await second).verdict == "pass" and len(held.batches) == 1
