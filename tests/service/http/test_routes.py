"""The REST contract, on a real server with default settings."""

import json
import socket
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

from loadtests.load import Client, back_to_back, unseen
from loadtests.rig import metric, workers
from models.images.synthetic import flange
from tests.support import DATA, decode, encode, eventually, good, needs_data, require, stained

ROUTES = ["/score", "/mask", "/embed"]


def fresh(image):
    return next(unseen([image]))


def fault(reply):
    (error,) = reply.json().values()
    assert set(error) == {"code", "message"}
    return reply.status_code, error["code"]


def test_a_good_part_passes_with_an_empty_mask(server):
    reply = server.client.post("/score", content=good(0)).json()
    assert reply["verdict"] == "pass" and reply["regions"] == []
    assert reply["score"] <= reply["threshold"] and 0 < reply["p_value"] <= 1
    assert set(reply["scores"]) == {"sp_vae", "svdd"} and reply["model"]["name"] == "flange"
    mask = server.client.post("/mask", content=good(0))
    assert mask.headers["x-verdict"] == "pass"
    assert decode(mask.content).shape == (384, 384) and not decode(mask.content).any()


def test_verdict_regions_and_every_mask_format_agree(server, tiny_inspector):
    image = encode(decode(stained(1))[:350])
    reply = server.client.post("/score", content=image).json()
    assert reply["verdict"] == "reject"
    assert reply["score"] == pytest.approx(tiny_inspector.inspect(image).score, rel=1e-3)
    mask, heatmap, overlay, runs = (
        server.client.post("/mask", content=image, params={"format": format})
        for format in ("mask", "heatmap", "overlay", "json")
    )
    assert {r.headers["x-verdict"] for r in (mask, heatmap, overlay, runs)} == {"reject"}
    pixels, box = decode(mask.content), reply["regions"][0]["box"]
    assert pixels.shape == (350, 384) and pixels[125, 265] == 255
    assert box["x"] < 265 < box["x"] + box["width"] and box["y"] < 125 < box["y"] + box["height"]
    assert sum(region["area"] for region in reply["regions"]) == np.count_nonzero(pixels)
    counts = runs.json()["counts"]
    assert runs.json()["size"] == [350, 384]
    assert (np.repeat(np.arange(len(counts)) % 2 * 255, counts) == pixels.T.ravel()).all()
    assert decode(heatmap.content)[125, 265].sum() > decode(heatmap.content)[300, 30].sum()
    changed = (decode(overlay.content) != decode(image)).any(2)
    assert changed[pixels > 0].all() and changed.sum() < 1.2 * np.count_nonzero(pixels)


@pytest.mark.parametrize(("of", "length"), [("sp_vae", 6), ("svdd", 8)])
def test_an_embedding_is_a_point_in_the_ball(server, of, length):
    one, two, odd = (
        server.client.post("/embed", content=image, params={"of": of}).json()
        for image in (good(0), good(0), stained(0))
    )
    assert one["curvature"] == -1 and len(one["embedding"]) == length
    assert 0 < np.linalg.norm(one["embedding"]) < 1
    assert one["embedding"] == two["embedding"] != odd["embedding"]


@pytest.mark.parametrize(
    "kind",
    ["image/png", "application/x-www-form-urlencoded", "application/json", "multipart/form-data"],
)
def test_a_raw_body_of_any_content_type_is_the_multipart_field(server, kind):
    raw = server.client.post("/score", content=good(2), headers={"content-type": kind})
    form = server.client.post("/score", files={"image": good(2)}, data={"note": "x"})
    chunked = server.client.post("/score", content=iter([good(2)[:99], good(2)[99:]]))
    assert raw.json()["score"] == form.json()["score"] == chunked.json()["score"]


def test_an_uninspectable_frame_has_a_reason_and_no_mask(server):
    dark = encode(flange(0) // 10)
    reply = server.client.post("/score", content=dark).json()
    assert reply["verdict"] == "uninspectable" and "too dark" in reply["reason"]
    for route in ROUTES[1:]:
        assert fault(server.client.post(route, content=dark)) == (422, "uninspectable")


@pytest.mark.parametrize(
    ("path", "options", "expected", "cause"),
    [
        ("/score", {"content": b""}, (400, "unreadable_image"), "empty"),
        ("/mask", {"content": b"http://localhost/a.png"}, (400, "unreadable_image"), "not a JPEG"),
        ("/embed", {"content": good(0)[:4000]}, (400, "unreadable_image"), "incomplete"),
        ("/score", {"content": b"P5 20000 20000 255\n"}, (413, "image_too_large"), "20000 x"),
        ("/score", {"files": {"file": good(0)}}, (400, "invalid_request"), "named image"),
        (
            "/score",
            {"files": [("image", good(0)), ("image", stained(0))]},
            (400, "invalid_request"),
            "not 2",
        ),
        ("/score?model=cap", {"content": good(0)}, (404, "unknown_model"), "flange"),
        ("/mask?format=gif", {"content": good(0)}, (400, "invalid_request"), "format"),
        ("/score?threshold=1000", {"content": good(0)}, (400, "invalid_request"), "'threshold'"),
        ("/embed?format=json", {"content": good(0)}, (400, "invalid_request"), "pixel_format, of"),
        ("/mask?model=a&model=flange", {"content": good(0)}, (400, "invalid_request"), "repeated"),
        (
            "/score",
            {"files": {"image": good(0)}, "data": {"threshold": "1000"}},
            (400, "invalid_request"),
            "'threshold' would be ignored",
        ),
        (
            "/score",
            {"files": {"image": good(0), "underside": stained(0)}},
            (400, "invalid_request"),
            "'underside' would be ignored",
        ),
        (
            "/score",
            {"content": good(0), "headers": {"X-Part-Id": "7" * 201}},
            (400, "invalid_request"),
            "200 characters",
        ),
        ("/nowhere", {}, (404, "not_found"), "/docs"),
        ("/models", {}, (405, "method_not_allowed"), "/docs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_4xx_that_names_the_cause(server, path, options, expected, cause):
    reply = server.client.post(path, **options)
    assert fault(reply) == expected
    assert cause in reply.json()["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(
            b"POST /score HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999999\r\n\r\n"
        )
        assert connection.recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize("together", [False, True])
def test_three_routes_cost_one_pass(server, together):
    image, before = fresh(good(3)), metric(server, "gyroscan_batch_size_sum")
    with ThreadPoolExecutor(3 if together else 1) as pool:
        score, mask, embed = pool.map(
            lambda route: server.client.post(route, content=image), ROUTES
        )
    assert metric(server, "gyroscan_batch_size_sum") == before + 1
    flags = [score.json()["cached"], json.loads(mask.headers["x-cached"]), embed.json()["cached"]]
    assert sorted(flags) == [False, True, True]


def test_under_load_batches_form_and_bad_images_fail_alone(server, tiny_inspector):
    # A PNG is decoded beside the event loop. Otherwise the tiny model could keep pace, unbatched.
    images = [good(4), stained(4), good(5)[:4000], encode(flange(6)[:340])]
    server.client.post("/score", content=fresh(encode(flange(0)[:1, :1])))  # Must not skew timing.
    expected = sorted(tiny_inspector.inspect(images[i]).score for i in (0, 1, 3))
    frames = (frame for frame, _ in zip(unseen(images), range(2000), strict=False))
    with ThreadPoolExecutor() as pool:
        load = pool.submit(back_to_back, Client(server.port), frames, 32, 300)
        probes = [server.client.get("/readyz").status_code for _ in range(200)]
    statuses = [reply.status for reply in load.result()]
    assert (Counter(statuses), set(probes)) == ({200: 1500, 400: 500}, {200})
    scores = sorted(reply.json()["score"] for reply in load.result() if reply.status == 200)
    assert scores == pytest.approx(np.repeat(expected, 500), rel=1e-3, abs=1e-3)
    batches = metric(server, "gyroscan_batch_size_count")
    assert metric(server, "gyroscan_batch_size_bucket", le="1.0") < batches
    assert metric(server, "gyroscan_queue_depth") == 0


def test_requests_cannot_add_metric_series(server):
    def series(word):
        server.client.get(f"/{word}")
        server.client.post(f"/score?model={word}", content=b"x", headers={"x-part-id": word})
        lines = server.client.get("/metrics").text.splitlines()
        return {line.rpartition(" ")[0] for line in lines if not line.startswith("#")}

    series("first")
    assert series("second") == (names := series("third"))
    assert all(name.startswith("gyroscan_") for name in names)


def test_each_inspection_is_one_log_line(server):
    part = 'lot "7" \\ part 12'
    reply = server.client.post("/score", content=stained(2), headers={"x-part-id": part}).json()
    (line,) = eventually(lambda: [x for x in server.log.read_text().splitlines() if "part 12" in x])
    entry = json.loads(line)
    assert (entry["part_id"], entry["verdict"]) == (part, "reject")
    assert entry["version"] == reply["model"]["version"] and len(line) < 400
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("part", "encoding"), [("Gehäuse 7", "utf-8"), ("Gehäuse 8", "latin-1"), ("部" * 200, "utf-8")]
)
def test_a_part_id_comes_back_and_is_logged_whatever_the_outcome(server, part, encoding):
    headers, image = {"x-part-id": part.encode(encoding)}, good(100 + sum(map(ord, part)))
    replies = [
        server.client.post(path, content=content, headers=headers)
        for path, content in [
            *((path, image) for path in ("/score", "/mask?format=json", "/embed")),
            ("/score", image[:4000]),
            ("/score?model=cap", image),
            ("/score?threshold=1", image),
        ]
    ]
    assert [reply.json()["part_id"] for reply in replies[:3]] == [part] * 3
    assert all((b"x-part-id", headers["x-part-id"]) in reply.headers.raw for reply in replies)

    def outcomes():
        lines = [json.loads(x) for x in server.log.read_text().splitlines() if '"part_id"' in x]
        return Counter(x["verdict"] or x["code"] for x in lines if x["part_id"] == part)

    expected = {"unreadable_image": 1, "unknown_model": 1, "invalid_request": 1}
    expected[replies[0].json()["verdict"]] = 3
    eventually(lambda: outcomes() == expected)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_offer_to_upgrade_is_ignored(server, protocol, chunked):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": protocol, "HTTP2-Settings": "AA"}
    for headers in ({}, offer, offer, {}):
        body = iter([stained(0)[:99], stained(0)[99:]]) if chunked else stained(0)
        connection.request("POST", "/score", body, headers)
        assert json.load(connection.getresponse())["verdict"] == "reject"


def test_curl_may_ask_for_http_2(server):
    command = [require("curl"), "--silent", "--http2", "--data-binary", "@-", f"{server.url}/score"]
    assert json.loads(subprocess.check_output(command, input=stained(0)))["verdict"] == "reject"


def test_models_and_the_docs_page_need_nothing_from_outside(server):
    (model,) = server.client.get("/models").json()["models"]
    assert model["name"] == "flange" and model["false_reject_rate"] == pytest.approx(0.0005)
    page = server.client.get("/docs")
    assert "swagger-ui-bundle.js" in page.text and "://" not in page.text
    assert server.client.get("/docs/swagger-ui-bundle.js").is_success


@needs_data
def test_every_valid_sample_file_gets_a_verdict_or_its_bit_depth_is_asked_for(server):
    files = [file for file in DATA.glob("formats/*/*.*") if file.suffix != ".README"]
    for file in files:
        reply = server.client.post("/score", content=file.read_bytes())
        if file.name.startswith(("12in16", "16bit")):
            assert "--bit-depth" in reply.json()["error"]["message"]
        else:
            assert reply.json()["verdict"] in ("reject", "uninspectable"), file.name


def test_an_idle_connection_stays_open_and_uploads_leave_no_files(server):
    (worker,) = workers(server)
    scratch = Path(worker.environ()["PROMETHEUS_MULTIPROC_DIR"])
    server.client.post("/score", content=fresh(good(0)))
    before = set(scratch.iterdir())
    connection = HTTPConnection("127.0.0.1", server.port)
    for pause in (6, 0):  # Longer than uvicorn's default.
        connection.request("POST", "/score", good(0))
        assert json.load(connection.getresponse())["verdict"] == "pass"
        time.sleep(pause)
    written = worker.io_counters().write_chars
    assert server.client.post("/score", files={"image": good(0) + bytes(20_000_000)}).is_success
    assert worker.io_counters().write_chars - written < 100_000
    assert set(scratch.iterdir()) == before
