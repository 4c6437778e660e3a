"""Real servers: changing versions, several workers, and replicas."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice, takewhile
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from loadtests.load import Client, Reply, back_to_back, unseen
from loadtests.rig import haproxy, metric, workers
from models.scoring.rules import Rules
from models.storage import checkpoint
from service.launch import served
from service.store import Store
from tests.support import ROOT, decode, encode, eventually, good, require, stained, verdict

BROKEN_NVML = """
class NVMLError(Exception): ...
NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = LookupError
def nvmlInit(): raise NVMLError("Driver/library version mismatch")
"""


@contextmanager
def under_load(port, headers=None):
    """Yields a list that, afterwards, holds the replies to eight busy clients."""
    replies, going = [], True
    frames = takewhile(lambda _: going, unseen([stained(0)]))
    with ThreadPoolExecutor() as pool:
        load = pool.submit(back_to_back, Client(port, headers=headers or {}), frames, 8, 300)
        try:
            yield replies
        finally:
            going = False
    replies += load.result()


def with_threshold(model, threshold):
    return model.with_rules(Rules(threshold=threshold))


def test_versions_change_under_load_and_a_damaged_one_is_refused(home, store, tiny_model, tmp_path):
    first, lenient = store.find("flange"), store.add("flange", with_threshold(tiny_model, 1e6))
    damaged = store.add("flange", tiny_model)
    (damaged.folder / checkpoint.WEIGHTS).write_bytes(b"")
    with served([], tmp_path / "log", {"BENTOML_HOME": str(home)}) as server:

        def serving(version):
            return server.client.get("/models").json()["models"][0]["version"] == version.version

        assert decode(server.client.post("/mask", content=stained(1)).content).any()
        store.activate(lenient)
        eventually(lambda: serving(lenient))
        mask = server.client.post("/mask", content=stained(1))
        assert (mask.headers["x-cached"], mask.headers["x-verdict"]) == ("true", "pass")
        assert not decode(mask.content).any()

        with under_load(server.port) as replies:
            store.activate(damaged)
            eventually(lambda: metric(server, "gyroscan_model_refused"))
            assert serving(lenient) and f"Refused {damaged}" in server.log.read_text()
            for version in (first, lenient, first):
                store.activate(version)
                eventually(lambda version=version: serving(version))
        assert {reply.status for reply in replies} == {200}
        seen = {
            (r["model"]["version"], r["verdict"], r["threshold"] == 1e6)
            for r in map(Reply.json, replies)
        }
        assert seen == {(first.version, "reject", False), (lenient.version, "pass", True)}
        assert metric(server, "gyroscan_model_info") == 1
        assert metric(server, "gyroscan_model_info", version=first.version) == 1
        assert metric(server, "gyroscan_model_refused") == 0


def test_two_workers_share_metrics_and_a_killed_one_comes_back(home, store, tiny_model, tmp_path):
    store.add("other", with_threshold(tiny_model, 1e6))
    env = {"BENTOML_HOME": str(home), "GYROSCAN_WORKERS": "2", "BENTOML_CONTAINERIZED": "true"}
    with served([], tmp_path / "log", env) as server:
        eventually(lambda: server.log.read_text().count("Serving other") == 2)
        assert "?model=" in server.client.post("/score", content=good(0)).json()["error"]["message"]
        frames = iter([frame for frame, _ in zip(unseen([stained(0)]), range(200), strict=False)])
        replies = back_to_back(Client(server.port, "/score?model=other"), frames, 16, 300)
        assert {reply.json()["verdict"] for reply in replies} == {"pass"}
        for name in ("verdicts_total", "score_count", "batch_size_sum", "cache_requests_total"):
            assert metric(server, f"gyroscan_{name}") == 200
        for stage in ("decode", "queue", "cache"):
            assert metric(server, "gyroscan_stage_seconds_count", stage=stage) == 200

        def a_busy_worker_lets_go():
            def post(frame):
                return server.client.post("/embed?model=other", content=frame).headers

            with ThreadPoolExecutor(16) as pool:
                replies = pool.map(post, islice(unseen([good(0)]), 32))
            return any(headers.get("connection") == "close" for headers in replies)

        eventually(a_busy_worker_lets_go)
        workers(server)[0].kill()
        eventually(lambda: server.log.read_text().count("Serving other") == 3, 120)
        reply = httpx.post(f"{server.url}/score?model=flange", content=stained(0), trust_env=False)
        assert reply.json()["verdict"] == "reject"
        assert metric(server, "gyroscan_verdicts_total", route="/score") == 201
        assert metric(server, "gyroscan_ready") == 1

        # Without Redis too, the workers know each other's frames.
        frozen = [
            httpx.post(
                f"{server.url}/score?model=flange",
                content=good(7),
                headers={"X-Part-Id": str(part)},
                trust_env=False,
            ).json()["verdict"]
            for part in range(30)
        ]
        assert frozen == ["pass"] + ["uninspectable"] * 29


def test_workers_share_a_batch_server_that_comes_back_and_ends_with_them(
    home, store, tiny_model, tiny_inspector, tmp_path
):
    env = {"BENTOML_HOME": str(home), "GYROSCAN_WORKERS": "2", "GYROSCAN_SHARED_BATCHES": "true"}
    # This module stands for a GPU driver that was updated without a restart.
    (tmp_path / "pynvml.py").write_text(BROKEN_NVML)
    with served([], tmp_path / "log", env | {"PYTHONPATH": str(tmp_path)}) as server:

        def batch_servers():
            return [child for worker in workers(server) for child in worker.children()]

        eventually(lambda: server.log.read_text().count("Serving flange") == 2)
        (first,) = batch_servers()
        images = [image(seed) for seed in range(24) for image in (good, stained)]
        with ThreadPoolExecutor(16) as pool:
            found = pool.map(lambda one: server.client.post("/score", content=one).json(), images)
        expected = [tiny_inspector.inspect(image).score for image in images]
        assert [reply["score"] for reply in found] == pytest.approx(expected, rel=0.02, abs=0.02)
        assert metric(server, "gyroscan_batch_size_sum") == len(images) + 2  # With the self-tests.

        store.activate(newer := store.add("flange", with_threshold(tiny_model, 1e5)))
        eventually(lambda: server.log.read_text().count(f"Serving {newer}") == 2)
        store.activate(older := store.add("flange", tiny_model))
        eventually(lambda: server.log.read_text().count(f"Serving {older}") == 2)

        with under_load(server.port) as replies:
            first.kill()
            (second,) = eventually(lambda: [one for one in batch_servers() if one != first])
            done = metric(server, "gyroscan_verdicts_total")
            eventually(lambda: metric(server, "gyroscan_verdicts_total") > done + 30)
        assert {r.json().get("verdict", r.status) for r in replies} <= {"reject", 503}
        eventually(lambda: metric(server, "gyroscan_ready") == 1)
        assert metric(server, "gyroscan_cache_up") == 1
    eventually(lambda: not second.is_running() or second.status() == "zombie")


def test_replicas_share_a_cache_and_one_stops_without_loss(shared_home, redis, tmp_path):
    require("haproxy")
    env = {
        "BENTOML_HOME": str(shared_home),
        "GYROSCAN_REDIS_URL": redis.url,
        "GYROSCAN_REDIS_TIMEOUT_MS": "1000",
        "GYROSCAN_API_KEY": "key",
    }
    with (
        served([], tmp_path / "one", env) as one,
        served([], tmp_path / "two", env) as two,
        haproxy(ROOT / "deploy" / "haproxy.cfg", [one, two], tmp_path) as port,
    ):
        for seed, (writer, reader) in enumerate([(one, two), (two, one)]):
            assert not writer.client.post("/score", content=good(seed)).json()["cached"]
            eventually(lambda seed=seed: redis.client.dbsize() == seed + 1)
            assert reader.client.post("/score", content=good(seed)).json()["cached"]
        assert verdict(one, good(2), "a") == verdict(two, good(2), "a") == "pass"
        assert verdict(one, good(3), "b") == "pass"
        assert verdict(two, good(3), "c") == verdict(one, good(3), "c") == "uninspectable"
        assert verdict(two, good(3), "b") == "pass"
        with under_load(port, {"Authorization": "Bearer key"}) as replies:
            eventually(lambda: metric(one, "gyroscan_verdicts_total") > 30)
            one.process.terminate()
            assert one.process.wait(60) == 0
            done = metric(two, "gyroscan_verdicts_total")
            eventually(lambda: metric(two, "gyroscan_verdicts_total") > done + 30)
        assert {reply.status for reply in replies} == {200}


def test_haproxy_sends_a_large_frame_again(server, tmp_path):
    """One replica is healthy by its probe, and hangs up on every frame."""
    require("haproxy")
    dropped = []

    class Failing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

        def do_POST(self):
            dropped.append(len(self.rfile.read(int(self.headers["Content-Length"]))))

    frame = encode(decode(stained(0)).repeat(6, 0).repeat(6, 1), "BMP")
    template = tmp_path / "template.cfg"  # This service has no key, so it takes no forwarded frame.
    config = (ROOT / "deploy" / "haproxy.cfg").read_text()
    template.write_text(config.replace("option forwardfor", ""))
    with ThreadingHTTPServer(("127.0.0.1", 0), Failing) as failing, ThreadPoolExecutor() as pool:
        pool.submit(failing.serve_forever)
        try:
            replicas = [SimpleNamespace(port=failing.server_port), server]
            with haproxy(template, replicas, tmp_path) as port:
                replies = back_to_back(Client(port), iter([frame] * 3), 1, 300)
        finally:
            failing.shutdown()
    assert [reply.status for reply in replies] == [200] * 3
    assert dropped and set(dropped) == {len(frame)} and len(frame) > 15 * 2**20


def test_old_connections_end_after_a_reply_and_lose_no_request(shared_home, tmp_path):
    env = {"BENTOML_HOME": str(shared_home), "GYROSCAN_CONNECTION_SECONDS": "1"}
    with served([], tmp_path / "log", env) as server:

        def ends():
            reply = server.client.post("/score", content=good(0)).raise_for_status()
            return reply.headers.get("connection") == "close"

        for _ in range(2):
            eventually(ends)
            eventually(lambda: not ends())


def slow_to_decode():
    return encode(np.random.default_rng(0).integers(0, 9, (5000, 5000), np.uint8), compress_level=1)


def test_a_passed_deadline_is_a_503(shared_home, tmp_path):
    env = {"BENTOML_HOME": str(shared_home), "GYROSCAN_DEADLINE_MS": "1"}
    with served([], tmp_path / "log", env) as server:
        reply = server.client.post("/score", content=slow_to_decode())
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert reply.json()["error"]["code"] == "deadline_passed"
        assert metric(server, "gyroscan_batch_size_count") == 0


def test_work_for_a_client_that_left_is_dropped(server):
    large = slow_to_decode()
    batches = metric(server, "gyroscan_batch_size_count")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(
            b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
            % (len(large), large)
        )
    eventually(lambda: metric(server, "gyroscan_requests_total", status="499"))
    assert metric(server, "gyroscan_batch_size_count") == batches


def test_a_bento_serves_its_own_models_and_reports_nothing(home, store, tiny_model, tmp_path):
    bentoml, built = Path(sys.executable).with_name("bentoml"), store.find("flange")
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "tests"))

    def run(*arguments, home):
        env = os.environ | {"BENTOML_HOME": str(home)}
        subprocess.run([bentoml, *arguments], cwd=source, env=env, check=True)

    run("build", "--version", "1", home=home)
    (bento,) = home.glob("bentos/gyroscan/1")
    assert "geoopt" in (bento / "env" / "python" / "requirements.txt").read_text()
    run("export", "gyroscan:1", tmp_path / "bento.tar", home=home)
    elsewhere = tmp_path / "elsewhere"
    Store(elsewhere / "models").add("flange", with_threshold(tiny_model, 1e6))
    run("import", tmp_path / "bento.tar", home=elsewhere)

    # In this mode BentoML logs each usage report in place of sending it.
    env = {
        "BENTOML_HOME": str(elsewhere),
        "BENTOML_DO_NOT_TRACK": "",
        "__BENTOML_DEBUG_USAGE": "true",
    }
    with served(["gyroscan:1"], tmp_path / "log", env, [bentoml, "serve"], tmp_path) as server:
        replies = [server.client.post("/score", content=stained(0)).json() for _ in range(3)]
        assert {(r["verdict"], r["model"]["version"]) for r in replies} == {
            ("reject", built.version)
        }
        assert server.client.get("/models", headers={"Via": "1.1 proxy"}).status_code == 403
    assert "Tracking Payload" not in server.log.read_text()
    assert "Traceback" not in server.log.read_text()
