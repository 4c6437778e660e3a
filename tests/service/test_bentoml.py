"""The declared APIs, through BentoML's own clients and from another Bento."""

import asyncio
import json
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import bentoml
import pytest
from bentoml.exceptions import BentoMLException
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from loadtests.load import unseen
from loadtests.rig import metric
from models.images.synthetic import flange
from service.launch import served
from tests.support import decode, encode, eventually, good, stained

PICKLE = {"content-type": "application/vnd.bentoml+pickle"}


@pytest.fixture
def defect(tmp_path):
    (tmp_path / "stain.jpg").write_bytes(stained(3))
    return tmp_path / "stain.jpg"


@contextmanager
def listening():
    """A server on loopback. Yields its URL, and a list of the bodies that it receives."""
    bodies = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server, ThreadPoolExecutor() as pool:
        pool.submit(server.serve_forever)
        try:
            yield f"http://127.0.0.1:{server.server_port}", bodies
        finally:
            server.shutdown()


def raw(server, route, file):
    return server.client.post(route, content=file.read_bytes())


def test_the_sync_client_gets_the_results_of_the_raw_routes(server, defect):
    raw(server, "/score", defect)  # From here on, every reply says "cached".
    with bentoml.SyncHTTPClient(server.url) as client:
        assert client.score(image=defect) == raw(server, "/score", defect).json()
        assert client.score(image=defect, model="flange")["verdict"] == "reject"
        assert client.embed(image=defect) == raw(server, "/embed", defect).json()
        assert client.embed(image=defect, of="svdd") == raw(server, "/embed?of=svdd", defect).json()
        mask = client.mask(image=defect)
        assert mask.suffix == ".png" and decode(mask.read_bytes())[125, 265] == 255
        for format in ("mask", "heatmap", "overlay", "json"):
            expected = raw(server, f"/mask?format={format}", defect).content
            assert client.mask(image=defect, format=format).read_bytes() == expected
    assert server.client.get("/healthz").is_success


def test_both_ways_in_share_the_cache_the_part_ids_and_the_metrics(server, tmp_path):
    (file := tmp_path / "part.jpg").write_bytes(good(41))
    before = metric(server, "gyroscan_requests_total", route="/score", status="200")
    with bentoml.SyncHTTPClient(server.url) as client:
        first = client.score(image=file, part_id="Gehäuse 41")
    assert (first["verdict"], first["cached"], first["part_id"]) == ("pass", False, "Gehäuse 41")
    again = server.client.post("/score", content=good(41), headers={"X-Part-Id": "42"}).json()
    assert again["cached"] and "frozen camera" in again["reason"]
    assert metric(server, "gyroscan_requests_total", route="/score", status="200") == before + 2


def test_errors_keep_their_status_and_code(server, defect, tmp_path):
    (dark := tmp_path / "dark.png").write_bytes(encode(flange(0) // 10))
    (cut := tmp_path / "cut.jpg").write_bytes(good(0)[:4000])
    with bentoml.SyncHTTPClient(server.url) as client:
        assert client.score(image=dark)["verdict"] == "uninspectable"
        for api, arguments, status, code in [
            (client.score, {"image": cut, "part_id": "cut-7"}, 400, "unreadable_image"),
            (client.score, {"image": defect, "model": "cap"}, 404, "unknown_model"),
            (client.score, {"image": defect, "part_id": "7" * 201}, 400, "invalid_request"),
            (client.mask, {"image": defect, "format": "gif"}, 400, "invalid_request"),
            (client.embed, {"image": dark}, 422, "uninspectable"),
        ]:
            with pytest.raises(BentoMLException) as caught:
                api(**arguments)
            assert (caught.value.error_code, f'"code":"{code}"' in str(caught.value)) == (
                status,
                True,
            )
    (line,) = eventually(lambda: [x for x in server.log.read_text().splitlines() if "cut-7" in x])
    assert json.loads(line)["code"] == "unreadable_image"
    assert "Traceback" not in server.log.read_text()


def test_an_argument_that_would_be_ignored_is_refused(server):
    for path, form in (("/bentoml/score", {"threshold": "9"}), ("/bentoml/score?model=a", {})):
        reply = server.client.post(path, files={"image": good(0)}, data=form)
        assert (reply.status_code, reply.json()["error"]["code"]) == (400, "invalid_request")


def test_huge_arguments_are_refused_before_they_are_parsed(server):
    reply = server.client.post(
        "/bentoml/score", files={"image": good(0)}, data={"model": "[" * 9000}
    )
    assert "8,192 bytes" in reply.json()["error"]["message"]


def test_no_input_makes_the_service_fetch_a_url_or_load_a_pickle(server):
    with listening() as (url, requests):
        bodies = [
            {"content": url},
            {"json": {"image": url}},
            {"data": {"image": url}},
            {"files": {"image": (None, url)}},
            {"files": [("image", (None, url)), ("image", good(0))]},
            {"content": pickle.dumps({"image": good(0)}), "headers": PICKLE},
        ]
        for route in ("/score", "/bentoml/score", "/bentoml/mask", "/bentoml/embed"):
            assert {server.client.post(route, **body).status_code for body in bodies} == {400}
        with bentoml.SyncHTTPClient(server.url) as client, pytest.raises(BentoMLException):
            client.score(image=url)
    assert not requests


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(
            b"POST /bentoml/score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_the_async_client_with_a_key_and_tracing(shared_home, defect, tmp_path):
    async def calls(url, token):
        async with bentoml.AsyncHTTPClient(url, token=token) as client:
            mask = await client.mask(image=defect)
            return await client.score(image=defect), await client.embed(image=defect), mask.stat()

    with listening() as (collector, exports):
        otlp = {"protocol": "http", "endpoint": f"{collector}/v1/traces"}
        tracing = {"exporter_type": "otlp", "sample_rate": 1.0, "otlp": otlp}
        env = {
            "BENTOML_HOME": str(shared_home),
            "GYROSCAN_API_KEY": "s3cret-key",
            "BENTOML_CONFIG_OVERRIDES": json.dumps(
                {"services": {"gyroscan": {"tracing": tracing}}}
            ),
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }
        with served([], tmp_path / "log", env) as server:
            score, embed, mask = asyncio.run(calls(server.url, "s3cret-key"))
            assert score["verdict"] == "reject" and len(embed["embedding"]) == 6 and mask.st_size
            for token in (None, "wrong"):
                with pytest.raises(BentoMLException, match="unauthorized"):
                    asyncio.run(calls(server.url, token))
            with bentoml.SyncHTTPClient(server.url, token="s3cret-key") as client:
                assert client.score(image=defect)["verdict"] == "reject"
            caller = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
            server.client.post("/score", content=good(0), headers=caller)

            def verdicts():
                return {
                    (span.name, span.trace_id.hex() == "ab" * 16): attribute.value.string_value
                    for export in exports
                    for resource in ExportTraceServiceRequest.FromString(export).resource_spans
                    for scope in resource.scope_spans
                    for span in scope.spans
                    for attribute in span.attributes
                    if attribute.key == "gyroscan.verdict"
                }

            eventually(lambda: verdicts().get(("POST /score", True)) == "pass")
            assert verdicts()["POST /bentoml/score", False] == "reject"
    assert not any(b"s3cret-key" in export for export in exports)


LINE = """
from pathlib import Path
import bentoml
from service.app import Gyroscan

@bentoml.service
class Line:
    gyroscan = bentoml.depends({dependency})

    @bentoml.api
    async def check(self, image: Path) -> dict:
        service = self.gyroscan.to_async
        score = dict(await service.score(image=image))
        embed = dict(await service.embed(image=image))
        mask = await service.mask(image=image, format="json")
        return dict(verdict=score["verdict"], size=len(embed["embedding"]), mask=mask.read_text())
"""


@pytest.mark.parametrize("way", ["in its own process", "in the same process", "by URL"])
def test_another_bento_depends_on_it(way, server, home, tmp_path):
    dependency = f"url={server.url!r}" if way == "by URL" else "Gyroscan"
    (tmp_path / "line.py").write_text(LINE.format(dependency=dependency))
    command = [Path(sys.executable).with_name("bentoml"), "serve"]
    command += ["--development"] if way == "in the same process" else []
    env = {"BENTOML_HOME": str(home)}
    with served(["line:Line"], tmp_path / "log", env, command, tmp_path) as line:

        def check(image):
            return line.client.post("/check", files={"image": image}).raise_for_status().json()

        # By default, BentoML's client closes busy connections after every 100 calls.
        clients, count = (8, 60) if way == "in its own process" else (1, 2)
        frames = [
            frame for frame, _ in zip(unseen([good(0), stained(0)]), range(count), strict=False)
        ]
        with ThreadPoolExecutor(clients) as pool:
            replies = list(pool.map(check, frames))
    assert [reply["verdict"] for reply in replies] == ["pass", "reject"] * (count // 2)
    assert all(json.loads(r["mask"])["verdict"] == r["verdict"] and r["size"] == 6 for r in replies)
    assert "Traceback" not in line.log.read_text()
