"""The batch server's parts, in this process. test_lifecycle.py has the real processes."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.errors import BadModel
from models.images.photo import Photo
from models.inspector import Inspector
from models.storage import checkpoint
from service.engine.sharing.channel import APART, Channel
from service.engine.sharing.client import SharedRunner
from service.engine.sharing.server import Server, SharedModel
from service.engine.threads import Device
from tests.support import eventually, good, stained, tiled_tiny


@given(st.lists(st.sampled_from([0, 1, APART - 1, APART, 300_001]), max_size=5))
def test_a_channel_carries_arrays_of_any_size(sizes):
    arrays = [np.random.default_rng(n).integers(0, 256, n, np.uint8) for n in sizes]
    one, other = map(Channel, socket.socketpair())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (one.send(arrays), one.send("next"), one.close()))
        assert [a.tobytes() for a in other.receive()] == [a.tobytes() for a in arrays]
        assert other.receive() == "next"
    with pytest.raises(ConnectionError):
        other.receive()
    other.close()


def test_calls_of_several_workers_share_a_batch_and_a_failing_one_fails_alone(store):
    inspector = Inspector(store.find("flange").load(), "cpu")
    device, gate = Device(1, 1), threading.Event()
    tiles = [inspector.frame(Photo(good(seed))).tile(0) for seed in range(8)]
    expected, run, sizes = inspector.runner.run(tiles), inspector.runner.run, []

    def failing(batch):
        sizes.append(len(batch))
        if any(tile is tiles[7] for tile in batch):
            raise RuntimeError("CUDA out of memory")
        return run(batch)

    inspector.runner.run = failing
    model, calls = SharedModel("flange", inspector, device, None), [[0], [1, 2], [3], [4, 5], [7]]
    device.submit(gate.wait)
    with ThreadPoolExecutor(len(calls)) as pool:
        results = []
        for call in calls:
            results.append(pool.submit(model.run, [tiles[n] for n in call]))
            eventually(lambda: len(model.waiting) == len(results))
        gate.set()
    assert sizes[:4] == [4, 3, 2, 1] and "out of memory" in str(results[-1].exception())
    for call, result in zip(calls[:-1], results, strict=False):
        for index, output in zip(call, result.result(), strict=True):
            np.testing.assert_allclose(output.maps["flaw"], expected[index].maps["flaw"], 1e-2)
    assert not device.submit(lambda: device.failed).result()
    inspector.runner.detector.projection.bias += np.nan  # Now the self-test fails too.
    with pytest.raises(RuntimeError):
        model.run(tiles[7:])
    assert device.submit(lambda: device.failed).result()


def test_a_server_joins_tiles_names_a_damaged_model_and_ends_with_its_last_worker(
    store, tiny_model, tmp_path
):
    model = replace(tiny_model, spec=replace(tiny_model.spec, tiling=tiled_tiny()))
    version, damaged = store.add("tiled", model), store.add("damaged", model)
    (damaged.folder / checkpoint.WEIGHTS).write_bytes(b"")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "cpu.socket"))
        listener.listen()
        server = Server("cpu", None)
        (serving := threading.Thread(target=server.serve, args=[listener], daemon=True)).start()
        inspector = Inspector(model, SharedRunner(version, model, "cpu", tmp_path))
        with pytest.raises(BadModel, match="damaged"):
            SharedRunner(damaged, model, "cpu", tmp_path)
        assert len(inspector.frame(Photo(stained(0)))) > 1
        score = inspector.inspect(stained(0)).score
        del inspector
        eventually(lambda: not serving.is_alive())
    assert score == pytest.approx(Inspector(model, "cpu").inspect(stained(0)).score, rel=1e-3)
    assert not server._models
