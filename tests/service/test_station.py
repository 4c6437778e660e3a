"""What the engineer at the line uses: the report, teaching, and the docs' examples."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice

import cv2
import numpy as np
import pytest
from PIL import Image

from loadtests.load import unseen
from loadtests.rig import metric
from models.images.disturbances import lit
from models.images.synthetic import flange
from models.scoring.rules import Rules
from service.launch import free_port, served
from service.store import Store
from tests.support import (
    MARKUP,
    ROOT,
    encode,
    eventually,
    fit_tiny,
    fits_the_screen,
    good,
    stained,
    verdict,
    write_images,
)


@pytest.fixture(scope="module")
def keyed(tiny_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("keyed")
    spec = replace(tiny_model.spec, rules=Rules(0.0005, mm_per_pixel=0.1))
    Store(home / "models").add("flange", replace(tiny_model, spec=spec))
    with served([], home / "log", {"BENTOML_HOME": str(home), "GYROSCAN_API_KEY": "k3y"}) as server:
        yield server


def test_the_report_shows_planted_defects_and_mistakes(
    page, run, store, good_files, tiny_backbone, tmp_path
):
    planted = [tmp_path / MARKUP, tmp_path / "scratch.png"]
    planted[0].write_bytes(encode(cv2.circle(flange(76), (190, 90), 40, (0, 0, 255), -1)))
    planted[1].write_bytes(encode(cv2.line(flange(77), (80, 150), (150, 300), (0, 200, 0), 30)))
    store.add("planted", fit_tiny([*good_files, *planted], tiny_backbone, Rules(0.0005)).model)
    for name, image in {
        "good/a.jpg": good(0),
        "good/b.jpg": stained(5),
        "dent/c.jpg": stained(1),
        "dent/d.jpg": good(1),
    }.items():
        (tmp_path / "set" / "test" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set" / "test" / name).write_bytes(image)
    for labelled in ([], [tmp_path / "set"]):
        assert run("report", "planted", *labelled, "--out", tmp_path / "report.html")[1] is None
        page.goto((tmp_path / "report.html").as_uri())
        text = page.inner_text("body")
        assert f"{MARKUP}: left out" in text and "scratch.png: left out" in text
        assert "Clear spots, at the worst place" in text and str(date.today()) in text
        assert "Rotation" in text and "JPEG quality" in text
        assert ("95% intervals" in text) == ("Not measured" not in text) == bool(labelled)
        assert (
            ("ROC curve" in text)
            == ("dent/d.jpg" in text)
            == ("good/b.jpg" in text)
            == bool(labelled)
        )
        assert page.evaluate(
            "[...document.images].every(i => i.naturalWidth && i.src.startsWith('data:'))"
        )
        assert fits_the_screen(page)


def test_the_report_stays_true_after_lessons_and_rules(
    page, run, store, good_files, tiny_backbone, tmp_path
):
    marked = tmp_path / "marked.png"
    marked.write_bytes(encode(cv2.circle(flange(76), (130, 260), 30, (0, 0, 255), -1)))
    store.add("cap", fit_tiny([*good_files, marked], tiny_backbone, Rules(0.0005)).model)
    write_images(tmp_path / "set/test/good", map(flange, range(100, 103)))
    (tmp_path / "set/test/stain").mkdir()
    (tmp_path / "set/test/stain/taught.jpg").write_bytes(stained(0))
    run("teach", "cap", "--good", marked, "--bad", tmp_path / "set/test/stain/taught.jpg")

    def text():
        assert run("report", "cap:latest", tmp_path / "set", "--out", "cap.html")[1] is None
        page.goto((tmp_path / "cap.html").as_uri())
        return page.inner_text("body")

    shown = text()
    assert "1 good, 1 defective" in shown and "taught them: 1 of its images" in shown
    assert "Not measured: that needs labelled defects" in shown and "marked.png" not in shown

    write_images(tmp_path / "set/test/unseen/night", map(flange, range(200, 227)))
    shown = text()
    assert "27 of 27, the worst first. The first 24 have pictures" in shown
    assert all(f"unseen/night/{n:03}.png" in shown for n in range(27))


def test_teaching_makes_a_version_that_waits_and_can_be_rolled_back(run, store, tmp_path):
    first, folder = store.find("flange"), tmp_path / "fine"
    folder.mkdir()
    for seed in range(2):
        (folder / f"{seed}.jpg").write_bytes(stained(seed))
    marked = flange(9)
    marked[250:300, 100:150] = (20, 40, 220)
    Image.fromarray(marked).save(tmp_path / "bad.png")
    Image.fromarray((marked != flange(9)).any(2)).save(tmp_path / "bad_mask.png")
    output, error = run(
        "teach", "flange", "--good", *folder.iterdir(), "--bad", tmp_path / "bad.png"
    )
    assert error is None and "0.jpg: now pass" in output and "bad.png: now reject at" in output
    for version, expected in ((first, "reject"), ("flange:latest", "pass"), (first, "reject")):
        run("models", "activate", version)
        assert run("score", "flange", folder / "0.jpg")[0].startswith(expected)
    assert "put --good or --bad" in run("teach", "flange", folder)[1]


def test_rules_add_up_and_only_zones_need_a_cache_of_their_own(run, store, tmp_path):
    Image.fromarray(np.tri(96, k=-60, dtype=bool)).save(tmp_path / "zone.png")
    assert run("rules", "flange", "--ignore", tmp_path / "zone.png", "--least-area", 50)[1] is None
    assert run("rules", "flange:latest", "--mm-per-pixel", 0.2)[1] is None
    rules = store.find("flange:latest").load().spec.rules
    assert (rules.least_area, rules.mm_per_pixel, rules.zones[90, 5], rules.zones[5, 90]) == (
        50,
        0.2,
        1,
        0,
    )
    plain, zoned, scaled = (version.load().fingerprint for version in store.versions("flange"))
    assert plain != zoned == scaled


def test_drift_shows_in_the_metrics(keyed):
    dim = [encode(lit(flange(seed), 0.7), "JPEG", quality=92) for seed in range(100, 120)]
    assert metric(keyed, "gyroscan_drift_cause") == 0
    for frame in islice(unseen(dim), 140):
        keyed.client.post("/score", content=frame)
    eventually(lambda: metric(keyed, "gyroscan_drift_cause", cause="light") == 1)
    assert (
        metric(keyed, "gyroscan_drift_cause") == 1 < metric(keyed, "gyroscan_drift", cause="light")
    )


def test_the_examples_for_a_line_run(keyed, tmp_path):
    examples = dict(
        re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "line.md").read_text(), re.DOTALL)
    )

    def output(command, image, url=keyed.url, key="k3y"):
        (tmp_path / "part.jpg").write_bytes(image)
        env = os.environ | {"URL": url, "KEY": key}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    curl, python = ["sh", "-c", examples["sh"]], [sys.executable, "-c", examples["python"]]
    assert json.loads(output(curl, stained(0)))["verdict"] == "reject"
    assert output(python, good(0)) == "let through\n"
    assert output(python, stained(0)) == output(python, b"text") == "divert\n"
    assert output(python, good(0), url=f"http://127.0.0.1:{free_port()}") == "divert\n"
    assert output(python, good(0), key="wrong") == ""

    # A pass that comes a byte at a time: no single wait is long, and the whole reply is late.
    late = b'HTTP/1.1 200 OK\r\nContent-Length: 19\r\n\r\n{"verdict": "pass"}'
    with socket.create_server(("127.0.0.1", 0)) as slow, ThreadPoolExecutor() as pool:

        def drip():
            with slow.accept()[0] as connection, suppress(OSError):
                for byte in late:
                    connection.sendall(bytes([byte]))
                    time.sleep(0.1)

        slow.settimeout(60)
        pool.submit(drip)
        assert (
            output(python, good(0), url=f"http://127.0.0.1:{slow.getsockname()[1]}") == "divert\n"
        )


def test_a_frozen_camera_passes_one_part_only(keyed):
    repeats = partial(metric, keyed, "gyroscan_repeated_frames_total")
    before, image = repeats(), good(50)
    stamped = image[:2] + b"\xff\xfe\0\x0a09:15:01" + image[2:]  # The camera's clock still runs.
    assert [verdict(keyed, image, "a"), verdict(keyed, image, "a")] == ["pass"] * 2
    assert [verdict(keyed, image, "b"), verdict(keyed, stamped, "c")] == ["uninspectable"] * 2
    assert [verdict(keyed, image, "a"), verdict(keyed, good(51), "b")] == ["pass"] * 2
    mask = keyed.client.post("/mask", content=image, headers={"X-Part-Id": "d"})
    assert mask.status_code == 422 and "frozen camera" in mask.text
    assert [verdict(keyed, good(52)) for _ in range(4)] == ["pass"] * 4
    eventually(lambda: repeats() == before + 2 + 3)


def test_a_rule_allows_repeated_frames(run, home, tmp_path):
    assert run("rules", "flange", "--allow-repeats")[1] is None
    assert run("models", "activate", "flange:latest")[1] is None
    with served([], tmp_path / "log", {"BENTOML_HOME": str(home)}) as server:
        assert {verdict(server, good(0), part) for part in ("a", "b", None, None)} == {"pass"}
        assert metric(server, "gyroscan_repeated_frames_total") == 0
