"""`gyroscan line` as a process, between a real service, camera, broker and Modbus peer."""

import json
import re
import signal
import subprocess
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import cv2
import pytest

from loadtests.line_rig import FakeCamera, Line, Plc, mosquitto, subscribed
from loadtests.rig import samples
from service.launch import free_port
from service.line.results import Fault
from tests.support import decode, eventually, good, require, stained

SEEDS = count(5000)  # The service must never have seen a frame under another part id.


def settings(url, cameras, **more):
    return {
        "deadline_ms": 20_000,
        "service": {"url": url},
        "cameras": cameras,
        "products": {"1": dict.fromkeys(cameras, "flange")},
        **more,
    }


def watched(tmp_path, name="top"):
    (tmp_path / name).mkdir()
    return {name: {"source": "folder", "path": name}}


def losses(line, link):
    found = samples(f"http://127.0.0.1:{line.metrics_port}", "gyroscan_line_losses_total")
    return sum(value for labels, value in found if labels["link"] == link)


def test_a_genicam_line_fails_safe_and_comes_back(server, tmp_path):
    require("arv-tool-0.8"), require("mosquitto")
    cameras, parts = {"top": FakeCamera.settings(384, "RGB8")}, count(70_000)
    with (
        FakeCamera(tmp_path) as camera,
        mosquitto(tmp_path) as broker,
        subscribed(broker.port) as messages,
        Line(
            tmp_path,
            settings(
                server.url,
                cameras,
                plc={"heartbeat_ms": 0},
                mqtt={"host": "127.0.0.1", "port": broker.port},
            ),
        ) as line,
        closing(Plc(line.port)) as plc,
    ):

        def inspect(image):
            camera.show(decode(image).tobytes())
            return plc.inspect(next(parts))

        plc.wait_until_ready()
        assert inspect(stained(next(SEEDS))).failed and inspect(good(next(SEEDS))).passed
        assert plc.inspect(next(parts)).fault == Fault.UNINSPECTABLE  # The camera is frozen.
        assert plc.inspect(next(parts), product=2).fault == Fault.UNKNOWN_PRODUCT
        eventually(lambda: len(messages["gyroscan/result"]) == 4)
        first = json.loads(messages["gyroscan/result"][0])
        assert (first["part"], first["verdict"]) == ("70000", "fail") and first["views"]["top"][
            "regions"
        ]

        broker.kill()
        eventually(lambda: losses(line, "mqtt") == 1)
        assert inspect(good(next(SEEDS))).passed
        camera.kill()
        assert inspect(good(next(SEEDS))).fault == Fault.CAMERA
        assert (
            plc.scan()[:7] == (0, 0, 0, 0, 0, 1, Fault.CAMERA) and losses(line, "camera top") == 1
        )
        camera.start()
        line.process.send_signal(signal.SIGSTOP)  # So that the subscriber is back before it is.
        broker.start()
        eventually(lambda: "New client" in broker.log.read_text().rpartition("running")[2])
        line.process.send_signal(signal.SIGCONT)
        plc.wait_until_ready()
        assert inspect(good(next(SEEDS))).passed
        eventually(lambda: len(messages["gyroscan/result"]) == 7)
        assert messages["gyroscan/status"][-1] == "online"
        line.kill()
        eventually(lambda: messages["gyroscan/status"][-1] == "offline")


def test_mbpoll_gets_one_verdict_for_two_views(server, tmp_path):
    cameras = watched(tmp_path) | watched(tmp_path, "side")
    with Line(tmp_path, settings(server.url, cameras, plc={"heartbeat_ms": 0})) as line:

        def mbpoll(address, *values, table=4):
            command = [require("mbpoll"), "-1", "-0", "-t", table, "-p", line.port, "-r", address]
            command += [*([] if values else ["-c", 9]), "127.0.0.1", *values]
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
            return (
                None
                if done.returncode
                else [int(n) for n in re.findall(r"\]:\s+(\d+)", done.stdout)]
            )

        mbpoll(0, 0)
        assert mbpoll(103, 1) is None and mbpoll(0, 1, table=0) is None
        for part, side, verdict in ((1, good, [1, 0, 0]), (2, stained, [0, 1, 0])):
            eventually(lambda: mbpoll(100)[0])
            mbpoll(0, 1, 0, 1, 0, part)
            (tmp_path / f"top/{part}.jpg").write_bytes(good(next(SEEDS)))
            assert mbpoll(100)[:6] == [0, 1, 0, 0, 0, 0]
            (tmp_path / f"side/{part}.jpg").write_bytes(side(next(SEEDS)))
            eventually(lambda: mbpoll(100)[2])
            assert mbpoll(100, table=3) == [0, 0, 1, *verdict, 0, 0, part]
            mbpoll(0, 0, 1), mbpoll(1, 0)


def test_no_late_or_odd_reply_passes_a_part(tmp_path):
    go_on = threading.Event()

    class Service(BaseHTTPRequestHandler):
        def reply(self, status, body):
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(body.encode())

        def do_GET(self):
            self.reply(200, "{}")

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            part = self.headers["X-Part-Id"]
            go_on.wait(60) if part == "1" else go_on.set()
            passing = json.dumps({"verdict": "pass", "part_id": part})
            odd = {
                "2": (200, passing.replace("pass", "reject")),
                "3": (200, passing.replace("3", "1")),
                "4": (503, passing),
                "5": (200, passing[:-1]),
                "6": (200, passing.replace("pass", "PASS")),
            }
            self.reply(*odd.get(part, (200, passing)))

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as service:
        threading.Thread(target=service.serve_forever).start()
        url = f"http://127.0.0.1:{service.server_port}"
        given = settings(url, watched(tmp_path), plc={"heartbeat_ms": 1500}, deadline_ms=2500)
        try:
            with Line(tmp_path, given) as line, closing(Plc(line.port)) as plc:
                plc.wait_until_ready()
                found = []
                for part in range(1, 8):
                    (tmp_path / f"top/{part}.jpg").write_bytes(good(0))
                    found.append(plc.inspect(part))
                assert [one.passed for one in found] == [0] * 6 + [1]
                assert found[0].fault == Fault.DEADLINE and found[1].failed
                service.shutdown(), service.server_close()
                eventually(lambda: plc.scan().fault == Fault.SERVICE)
                eventually(lambda: losses(line, "plc") == 1)
        finally:
            service.shutdown()


def test_a_video_is_inspected_or_collected_frame_by_frame(server, tmp_path):
    video = cv2.VideoWriter(
        str(tmp_path / "parts.avi"), cv2.VideoWriter.fourcc(*"FFV1"), 10, (384, 384)
    )
    frames = [decode(make(next(SEEDS))) for make in (good, stained, good)]
    for frame in frames:
        video.write(frame[..., ::-1].copy())
    video.release()
    given = settings(server.url, {"top": {"source": "video", "path": "parts.avi"}})
    for options in ((), ("--collect", tmp_path / "collected")):
        with Line(tmp_path, given, *options) as line:
            assert line.process.wait(60) == 0
    assert [one["verdict"] for one in line.results()] == ["pass", "fail", "pass", *["error"] * 3]
    saved = [decode(file.read_bytes()) for file in sorted(tmp_path.glob("collected/flange/*.png"))]
    assert all((one == frame).all() for one, frame in zip(saved, frames, strict=True))


def test_a_folder_with_no_plc_loses_no_file_when_it_is_stopped(station, tmp_path, monkeypatch):
    monkeypatch.setenv("GYROSCAN_API_KEY", "k3y")
    given, names = settings(station.url, watched(tmp_path)), [f"Gehäuse {n}" for n in range(12)]
    for name in names:
        (tmp_path / f"top/{name}.jpg").write_bytes(good(next(SEEDS)))
    for wanted in (1, len(names)):
        with Line(tmp_path, given) as line:
            eventually(lambda wanted=wanted: len(line.results()) >= wanted)
            line.process.terminate()
            assert line.process.wait(60) == 0
    assert sorted((one["part"], one["verdict"]) for one in line.results()) == [
        (n, "pass") for n in sorted(names)
    ]


def test_check_names_what_fails_and_saves_a_frame(server, tmp_path):
    given = settings(
        server.url, watched(tmp_path), plc={}, mqtt={"host": "127.0.0.1", "port": free_port()}
    )
    (tmp_path / "top/1.jpg").write_bytes(good(0))
    given["products"]["2"] = {"top": "lid"}
    with Line(tmp_path, given, "--check") as line, closing(Plc(line.port)) as plc:
        with pytest.raises(ConnectionError):
            eventually(lambda: plc.scan().ready)
        assert line.process.wait(60) == 1
    states = dict(re.findall(r"(?m)^(?:ok|FAILED) +(.+?): (.*)", log := line.log.read_text()))
    assert (
        log.endswith("these do not work: service, mqtt\n") and "products.2.top" in states["service"]
    )
    assert (tmp_path / "check-top.jpg").read_bytes() == (tmp_path / "top/1.jpg").read_bytes()
