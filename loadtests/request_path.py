"""What the service adds to a model: python -m loadtests.request_path DATA_DIR [SECTION...]

Run loadtests.accuracy first, which stores the models. Use a quiet machine with two cores.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import repeat
from pathlib import Path

import numpy as np

from loadtests.load import Client, back_to_back, summary, unseen
from loadtests.records import HERE, record, run_peer, run_sections
from loadtests.rig import workers
from loadtests.speed import command, lone, photograph, serving_run, some_images
from models.images.photo import Photo
from service.launch import Served

BOTTLE = "mvtec_bottle"
SIDES = {"600 px": 600, "5 MP": 2240, "20 MP": 4480}
RAW = "Mono8", "Mono12", "BayerRG8", "RGB8"
TIMED = {
    ("fast", BOTTLE): "PaDiM",
    **{("balanced", name): "PatchCore" for name in (BOTTLE, "mvtec_screw", "mvtec_capsule")},
}


def costing_nothing(**env: str) -> AbstractContextManager[Served]:
    return serving_run("balanced", BOTTLE, PYTHONPATH=str(HERE / "free_model"), **env)


def bottle(data: Path, side: int, kind: str) -> tuple[bytes, str]:
    """A good frame as a file or a raw buffer, and the query that it needs."""
    file = min(data.glob(f"{BOTTLE}/test/good/*"))
    if kind not in RAW:
        return photograph(file, (side, side), kind), ""
    pixels = Photo(photograph(file, (side, side), "BMP")).pixels()
    pixels = pixels if kind == "RGB8" else pixels[..., 1]
    pixels = pixels.astype("<u2") * 16 if kind == "Mono12" else pixels
    return pixels.tobytes(), f"?width={side}&height={side}&pixel_format={kind}"


def new_frames(image: bytes, query: str) -> Iterator[bytes]:
    """A raw frame has no room for padding, so its first pixels change."""
    if not query:
        yield from unseen([image])
    while True:
        yield os.urandom(8) + memoryview(image)[8:]


def cpu_seconds(service: Served) -> np.ndarray:
    """Of all workers, and of all batch servers."""
    own = workers(service)
    groups = own, [server for worker in own for server in worker.children()]
    return np.array([sum(sum(one.cpu_times()[:2]) for one in group) for group in groups])


@contextmanager
def on_cores(cores: Sequence[int]) -> Iterator[None]:
    """For this process, and for those that it starts meanwhile."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def ceiling(data: Path) -> None:
    """With one core for the service, the client has the other. With two, it shares them."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    two = {"GYROSCAN_WORKERS": "2"}
    for label, cores, env in (
        ("1 core", [first], {}),
        ("2 cores", [first, second], two),
        ("2 cores, shared batches", [first, second], two | {"GYROSCAN_SHARED_BATCHES": "true"}),
    ):
        with on_cores(cores), costing_nothing(**env) as service, on_cores([second]):
            service.wait_for_workers(len(cores))
            for kind in ("Mono8", "BayerRG8", "RGB8", "JPEG"):
                image, query = bottle(data, 600, kind)
                client, frames = Client(service.port, f"/score{query}"), new_frames(image, query)
                back_to_back(client, frames, 32, 0.5)
                before = cpu_seconds(service)
                row = summary(replies := back_to_back(client, frames, 32, 3))
                assert set(row["statuses"]) == {"200"}, row
                worker, server = (1000 * (cpu_seconds(service) - before) / len(replies)).tolist()
                found = {"per_second": row["per_second"], "worker_ms": worker}
                found |= {"server_ms": server} if server else {}
                record("request_path", ["ceiling", f"{label}: {kind}"], found)


def sizes(data: Path) -> None:
    with costing_nothing() as service:
        for label, side in SIDES.items():
            for kind in (*RAW, "BMP", "JPEG", "PNG"):
                (image, query), row = bottle(data, side, kind), {}
                for key, route, frames in (
                    ("miss", "/score", new_frames(image, query)),
                    ("hit", "/score", repeat(image)),
                    ("mask", "/mask", repeat(image)),
                ):
                    result = lone(service, frames, route + query, 0.7)
                    assert set(result["statuses"]) == {"200"}, result
                    row[key] = result["p50_ms"]
                record("request_path", ["sizes", f"{label} {kind}"], row)


def latency(data: Path) -> None:
    peers = json.loads(run_peer("anomalib_speed.py", "cpu"))
    record("request_path", ["peers"], peers)
    for (run, data_set), peer in TIMED.items():
        with serving_run(run, data_set) as service:
            row = lone(service, unseen(some_images(data, data_set)), seconds=20)
        found = {key: row[key] for key in ("p50_ms", "p99_ms")} | {"peer": peer}
        found["speed"] = peers[peer]["latency_ms"] / row["p50_ms"]
        record("request_path", ["latency", f"{run}, {data_set}"], found)


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def busy(data: Path) -> None:
    def compare(label: str, measure: Callable[[], float]) -> None:
        quiet = measure()
        with busy_neighbour():
            beside = measure()
        row = {"quiet": quiet, "busy": beside, "ratio": beside / quiet}
        record("request_path", ["busy", label], row)

    frames = unseen(some_images(data, BOTTLE))
    for run in ("fast", "balanced"):
        with serving_run(run, BOTTLE) as service:
            compare(f"A request, {run}, ms", lambda: lone(service, frames, seconds=4)["mean_ms"])
    fit = "fit", data / BOTTLE / "train" / "good", "--name", "busy", "--preset", "fast"
    compare("A fit, fast, 209 images, seconds", lambda: command(*fit)["seconds"])


if __name__ == "__main__":
    run_sections(__doc__, ceiling, sizes, latency, busy)
