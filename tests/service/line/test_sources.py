"""Each source gives a trigger its own frame, or none."""

import asyncio
import threading
import time
from contextlib import contextmanager
from unittest.mock import Mock

import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtests.rig import Process
from models.images.synthetic import flange
from service.launch import free_port
from service.line.cameras import video
from service.line.cameras.base import Camera
from service.line.cameras.folder import WatchedFolder
from service.line.cameras.video import Clock, LiveVideo
from service.line.config import Folder, Stream
from service.line.results import Trigger
from tests.support import encode, eventually, good, require


def trigger(part, seconds=0.2):
    return Trigger(part, 1, now := time.monotonic(), now + seconds)


def folder(path, deadline=None, **options):
    return WatchedFolder(Folder(source="folder", path=path, settle_ms=0, **options), deadline)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF", "PPM", "WEBP"])
def test_half_a_file_is_never_taken(kind, tmp_path):
    data, source = encode(flange(0), kind), folder(tmp_path)
    with source.connected(), (tmp_path / f"part.{kind}").open("wb", buffering=0) as upload:
        for start, stop in ((0, 0), (0, 9), (9, len(data) // 2), (len(data) // 2, len(data) - 40)):
            upload.write(data[start:stop])
            assert source.next() is None
        upload.write(data[-40:])
        assert source.next().data == data


def test_each_file_gets_one_result_across_a_crash(tmp_path):
    (tmp_path / "night").mkdir()
    for name in ("a_1.JPG", "b.jpg", "night/c.jpg", "d.jpg.part", ".e.jpg", "notes.txt"):
        (tmp_path / name).write_bytes(good(0))
    with (source := folder(tmp_path)).connected():
        source.next().done()
        assert source.next().name == "b.jpg"  # It crashes before this has a result.
    (tmp_path / "a_1.JPG").write_bytes(good(1))  # The camera's counter began again.
    with (source := folder(tmp_path)).connected():
        frames = list(iter(source.next, None))
    assert sorted(frame.name for frame in frames) == ["a_1.JPG", "b.jpg", "c.jpg"]
    for frame in frames:
        frame.done()
    assert len(list((tmp_path / "done").iterdir())) == 4 and not any(
        (tmp_path / "working").iterdir()
    )


def test_a_trigger_takes_only_the_new_file_with_its_number(tmp_path):
    (tmp_path / "top_7.jpg").write_bytes(good(0))
    with (source := folder(tmp_path, 0.05, name="*{part}")).connected():
        assert source.take(trigger(7)) is None
        (tmp_path / "top_18.jpg").write_bytes(good(1))
        assert source.take(trigger(8)) is None
        (tmp_path / "top_008.jpg").write_bytes(good(2))  # It comes too late.
        (tmp_path / "top_009.jpg").write_bytes(good(3))
        assert source.take(trigger(9, 30)).data == good(3)
        eventually(lambda: source.idle() or len(list(tmp_path.glob("done/*unasked*"))) == 3)


def test_a_file_that_a_crash_left_is_no_later_triggers(tmp_path):
    with (source := folder(tmp_path, 60)).connected():
        (tmp_path / "1.jpg").write_bytes(good(0))
        assert source.take(trigger(1, 30))
    with (source := folder(tmp_path, 60)).connected():  # The PLC counts from 1 again.
        assert source.take(trigger(1)) is None


@given(st.floats(-1e4, 1e4), st.lists(st.floats(0, 3), min_size=1, max_size=50))
def test_a_frame_that_was_held_up_never_looks_new(offset, delays):
    clock, arrived = Clock(), 0.0
    for n, delay in enumerate([0, *delays]):
        arrived = max(arrived, (taken := 1000 + n / 25) + delay)
        assert clock.taken(taken + offset, arrived) == pytest.approx(taken, abs=0.002)


def test_a_stream_whose_clock_jumps_back_is_opened_again(monkeypatch):
    stamps = iter([60_000, 60_040, 0])
    capture = Mock(get=lambda _: next(stamps))
    monkeypatch.setattr(video, "CATCH_UP_SECONDS", -1)
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    source = LiveVideo(Stream(source="rtsp", url="rtsp://127.0.0.1/top"))
    with pytest.raises(OSError, match="clock has jumped"), source.connected():
        source.idle()


@contextmanager
def filming(url, scene):
    """Sends 25 frames a second of the grey scene["level"]. They wait while scene["held"] is set."""
    stopping = threading.Event()

    def run():
        with av.open(url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output:
            stream = output.add_stream(
                "libx264", 25, {"tune": "zerolatency", "g": "5"}, width=64, height=48
            )
            start, waiting = time.monotonic(), []
            while not stopping.wait(0.04):
                frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), scene["level"], np.uint8))
                frame.pts = max(scene["sent"], int(25 * (time.monotonic() - start)))
                scene["sent"] = frame.pts + 1
                waiting += stream.encode(frame)
                while waiting and not scene.get("held"):
                    output.mux(waiting.pop(0))

    scene["sent"] = 0
    (thread := threading.Thread(target=run)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def test_an_rtsp_stream_gives_no_frame_from_before_the_trigger_and_comes_back(tmp_path):
    port, scene = free_port(), {"level": 50}
    others = "".join(f"{name}: no\n" for name in ("rtmp", "hls", "webrtc", "srt"))
    settings = f"rtspAddress: 127.0.0.1:{port}\nrtspTransports: [tcp]\n{others}paths: {{top: }}\n"
    (tmp_path / "mediamtx.yml").write_text(settings)
    url = f"rtsp://127.0.0.1:{port}/top"
    camera = Camera("top", LiveVideo(Stream(source="rtsp", url=url, delay_ms=100)))

    def level():
        now = trigger(1, 30)
        return np.frombuffer(asyncio.run(camera.frame(lambda one: one.take(now))).data, "u1").mean()

    with Process([require("mediamtx"), tmp_path / "mediamtx.yml"], tmp_path / "log", port):
        camera.start()
        try:
            with filming(url, scene):
                eventually(lambda: not camera.link.fault)
                assert level() == pytest.approx(50, abs=5)
                scene["held"] = True
                time.sleep(0.6)
                scene["level"] = 200
                threading.Timer(0.4, scene.pop, ["held"]).start()
                assert level() == pytest.approx(200, abs=5)
            eventually(lambda: camera.link.fault)
            with filming(url, scene):
                eventually(lambda: not camera.link.fault)
                assert level() == pytest.approx(200, abs=5)
        finally:
            camera.stop()
