"""A line under faults, and the time that it adds: python -m loadtests.line DATA_DIR [SECTION...]

The parts are drawn, so DATA_DIR is not read. The drill takes nine minutes.
"""

import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread

import cv2
import numpy as np
import psutil
import xxhash
from PIL import Image

from loadtests.line_rig import FakeCamera, Line, Plc, mosquitto, subscribed
from loadtests.records import HERE, HOME, record, run_sections
from loadtests.rig import Process, samples
from models.images.synthetic import DEFECTS, SIDE, flange, flawed_flange
from models.scoring.rules import Rules
from models.training.fit import fit
from models.training.presets import PRESETS
from service.history.history import History
from service.history.records import Search
from service.launch import free_port, served
from service.line.results import Fault
from service.settings import Settings
from service.store import Store

PARTS, RATE, DEADLINE_MS, DOWN_SECONDS = 5000, 10, 90, 5
MODEL = "line-flange"


def _fit_if_missing() -> None:
    if MODEL not in (store := Store(HOME / "models")).names():
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{seed}.png") for seed in range(100)]
            for seed, file in enumerate(files):
                Image.fromarray(flange(seed)[..., 1]).save(file)
            store.add(MODEL, fit(files, PRESETS["fast"], Rules()).model)


def _own(pixels: np.ndarray, part: int) -> bytes:
    """The part's number hides in the first pixels' lowest bits, so no two frames are alike."""
    own = pixels.ravel().copy()
    own[:32] = own[:32] & 254 | np.unpackbits(np.frombuffer(part.to_bytes(4), np.uint8))
    return own.tobytes()


class _Service(Process):
    def kill(self) -> None:
        for child in psutil.Process(self.process.pid).children(recursive=True):
            child.kill()
        super().kill()


def _outage(victim: Process) -> Callable[[], None]:
    def run() -> None:
        victim.kill()
        time.sleep(DOWN_SECONDS)
        victim.start()

    return run


def drill(_: Path) -> None:
    """The PLC triggers on time, whether the line is ready or not."""
    _fit_if_missing()
    rng, port, folder = np.random.default_rng(0), free_port(), Path(tempfile.mkdtemp())
    good = [flange(1000 + n)[..., 1] for n in range(300)]
    bad = [flawed_flange(2000 + n, DEFECTS[n % 3])[..., 1] for n in range(60)]
    serve = [sys.executable, "-m", "service.cli", "serve", MODEL, "--port", port]
    serve = ["env", f"BENTOML_HOME={HOME}", *serve, "--history", folder / "history"]
    with (
        _Service(serve, folder / "service.log", port) as service,
        FakeCamera(folder) as camera,
        mosquitto(folder) as broker,
        subscribed(broker.port) as messages,
        Line(
            folder, _settings(port, SIDE) | {"mqtt": {"host": "127.0.0.1", "port": broker.port}}
        ) as line,
        closing(Plc(line.port)) as plc,
    ):
        victims = [service, camera, broker] * 2
        outages = {(n + 1) * PARTS // 7: _outage(victim) for n, victim in enumerate(victims)}
        plc.wait_until_ready()
        start, defective, hashes, signals = time.monotonic(), set(), {}, {}
        for part in range(1, PARTS + 1):
            defective |= {part} if rng.random() < 0.1 else set()
            choices = bad if part in defective else good
            camera.show(pixels := _own(choices[rng.integers(len(choices))], part))
            hashes[part] = xxhash.xxh3_128_hexdigest(pixels)
            time.sleep(max(0, start + part / RATE - time.monotonic()))
            if part in outages:  # Somewhere within this part's inspection.
                Thread(target=lambda job=outages[part]: (time.sleep(0.02), job())).start()
            signals[part] = plc.inspect(part)
        seconds = time.monotonic() - start
        time.sleep(1.5)
        losses = samples(f"http://127.0.0.1:{line.metrics_port}", "gyroscan_line_losses_total")

    passed = {part for part, one in signals.items() if one.passed}
    history = History(Settings(history=str(folder / "history")))
    seen = {int(one.part_id): one.hash for one in history.all(Search(verdict="pass"))}
    logged = (service_line for service_line in service.log.read_text().splitlines())
    judged = {int(json.loads(one)["part_id"]) for one in logged if '"verdict": "pass"' in one}
    results = Counter(int(one["part"]) for one in line.results())
    published = {int(json.loads(one)["part"]) for one in messages["gyroscan/result"]}
    errors = Counter(Fault(one.fault).name.lower() for one in signals.values() if one.error)
    found = {
        "Triggers": PARTS,
        "Triggers a second": PARTS / seconds,
        "Triggers with exactly one result": sum(results[part] == 1 for part in signals),
        "Defective parts": len(defective),
        "Passed": len(passed),
        "Failed": sum(one.failed for one in signals.values()),
        **{f"Error: {name}": count for name, count in errors.most_common()},
        "Passed, but defective": len(passed & defective),
        "Passed, but the service logged no pass": len(passed - judged),
        "Passed on another part's frame": sum(seen[p] != hashes[p] for p in passed & seen.keys()),
        "Passed, and the record was lost in a kill": len(passed - seen.keys()),
        "Results that reached a subscriber": len(published),
        **{f"Losses counted: {labels['link']}": int(count) for labels, count in losses},
    }
    record("line", ["drill"], found)


def _settings(port: int, side: int, deadline_ms: int = DEADLINE_MS) -> dict[str, object]:
    return {
        "deadline_ms": deadline_ms,
        "service": {"url": f"http://127.0.0.1:{port}"},
        "plc": {},
        "cameras": {"top": FakeCamera.settings(side, "Mono8")},
        "products": {"1": {"top": MODEL}},
    }


def added_time(_: Path) -> None:
    """As the PLC sees it, less the camera's time. The model costs nothing, so it adds no noise."""
    _fit_if_missing()
    env = {"BENTOML_HOME": str(HOME), "PYTHONPATH": str(HERE / "free_model")}
    for side in (SIDE, 1024, 2048):
        pixels, folder = cv2.resize(flange(1000)[..., 1], (side, side)), Path(tempfile.mkdtemp())
        with (
            served([MODEL], folder / "service.log", env) as service,
            FakeCamera(folder) as camera,
            Line(folder, _settings(service.port, side, 1000)) as line,
            closing(Plc(line.port)) as plc,
        ):
            client = HTTPConnection("127.0.0.1", service.port)
            route, bare, seen = f"/score?width={side}&height={side}&pixel_format=Mono8", [], {}
            plc.wait_until_ready()
            for part in range(1, 201):  # The two take turns, so that both meet the same noise.
                camera.show(_own(pixels, part))
                time.sleep(0.5 / RATE)
                if not plc.inspect(part, scan_seconds=0.0005).error:
                    seen[str(part)] = 1000 * plc.seconds
                time.sleep(0.5 / RATE)
                frame, start = _own(pixels, 1000 + part), time.perf_counter()
                client.request("POST", route, frame, {"X-Part-Id": f"bare-{part}"})
                assert b"verdict" in client.getresponse().read()
                bare.append(1000 * (time.perf_counter() - start))
            time.sleep(0.1)
            whole = [seen[r["part"]] - r["camera_ms"] for r in line.results() if r["part"] in seen]
        row = {"parts": len(whole), "request": np.median(bare), "line": np.median(whole)}
        record("line", ["added", f"{side} px"], row | {"added": row["line"] - row["request"]})


if __name__ == "__main__":
    run_sections(__doc__, added_time, drill)
