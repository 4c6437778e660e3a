"""Speed on the CPU, beside the peers: python -m loadtests.speed DATA_DIR [SECTION...]

Everything goes through the command line or HTTP. Run loadtests.accuracy first, which stores the
models for `latency`. Use a quiet machine: the client shares the cores with the service.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import bentoml
import numpy as np
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from loadtests.accuracy import LIMITED, WHOLE_FRAMES
from loadtests.load import Client, Reply, at_rate, back_to_back, summary, unseen
from loadtests.records import HOME, WORK, model_name, processor, record, run_peer
from loadtests.rig import RedisServer, memory_mib, metric
from models.numerics import dense
from models.runners.base import inputs
from models.runners.cpu import CpuRunner
from service.launch import Served, served
from service.store import Store

# Each run of loadtests.accuracy and set whose latency is measured, and the peer to beat by half.
TIMED = {
    ("fast", "mvtec_bottle"): "PaDiM",
    ("balanced", "mvtec_bottle"): "PatchCore",
    **{("balanced", name): "PatchCore" for name in WHOLE_FRAMES},
    **{(LIMITED, name): "PatchCore 1%" for name in WHOLE_FRAMES},
    **{("accurate", name): "Dinomaly" for name in WHOLE_FRAMES},
}
# In a small process, since a child's peak memory starts from its parent's.
MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def command(*arguments: str | Path) -> dict[str, float]:
    """Runs gyroscan, and returns its time and peak memory."""
    line = [
        sys.executable,
        "-c",
        MEASURE,
        sys.executable,
        "-m",
        "service.cli",
        *map(str, arguments),
    ]
    output = subprocess.check_output(line, env=os.environ | {"BENTOML_HOME": str(HOME)})
    seconds, kib = map(float, output.split())
    return {"seconds": seconds, "peak_mib": kib / 1024}


def serving_run(run: str, data_set: str, **env: str) -> AbstractContextManager[Served]:
    """Serves a model that loadtests.accuracy has stored."""
    name = model_name(run, data_set)
    return served([name], WORK / f"{name}.log", {"BENTOML_HOME": str(HOME), **env})


def some_images(data: Path, data_set: str) -> list[bytes]:
    files = sorted(data.glob(f"{data_set}/test/*/*"))
    return [file.read_bytes() for file in files[:: len(files) // 16]]


def lone(
    service: Served, frames: Iterator[bytes], route: str = "/score", seconds: float = 3
) -> dict[str, Any]:
    client = Client(service.port, route)
    back_to_back(client, islice(frames, 2), 1, seconds)
    return summary(back_to_back(client, frames, 1, seconds))


class Bench:
    def __init__(self, data: Path) -> None:
        self.data, self.root = data, data / "mvtec_bottle"
        self.files = sorted(self.root.glob("test/*/*.jpg"))
        self.images = [file.read_bytes() for file in self.files]
        self.store = Store(HOME / "models")

    def fit(self, preset: str) -> None:
        cost = command("fit", self.root / "train" / "good", "--name", preset, "--preset", preset)
        record("speed", ["commands", f"fit, {preset}, 209 images"], cost)
        self.store.activate(self.store.find(f"{preset}:latest"))

    def fit_if_missing(self, preset: str) -> None:
        if preset not in self.store.names():
            self.fit(preset)

    def serving(self, preset: str, **env: str) -> AbstractContextManager[Served]:
        self.fit_if_missing(preset)
        return served([preset], WORK / f"{preset}.log", {"BENTOML_HOME": str(HOME), **env})

    def floor_ms(self, name: str) -> float:
        """The pass's matrix products alone, at the best rate that this CPU reaches in each type."""
        model = self.store.find(name).load()
        detector, counter = model.detector(), FlopCounterMode(display=False)
        with counter, torch.inference_mode():
            detector(*inputs([model.spec.tiling.plan(*model.spec.frame_size).blank_tile()]))
        backbone = sum(counter.get_flop_counts()["FeatureDetector.backbone"].values())
        narrow = CpuRunner.fast_type()
        work = [(backbone, narrow), (counter.get_total_flops() - backbone, torch.float32)]
        return 1000 * sum(flops / matrix_rate(dtype) for flops, dtype in work)

    def latency(self) -> None:
        for run, data_set in TIMED:
            name, images = model_name(run, data_set), some_images(self.data, data_set)
            with serving_run(run, data_set) as service:
                result = lone(service, unseen(images), seconds=4)
                stages = sum(
                    mean_ms(service, "stage", stage=stage) for stage in ("decode", "model")
                )
                result["decode_and_model_ms"] = stages
                result["added_ms"] = result.pop("mean_ms") - stages
                back_to_back(Client(service.port), iter(images), 1, 60)
                result["hit_p50_ms"] = lone(service, cycle(images), seconds=0.5)["p50_ms"]
            record("speed", ["latency", run, data_set], result | {"floor_ms": self.floor_ms(name)})
        record("speed", ["peers"], json.loads(run_peer("anomalib_speed.py", "cpu")))
        record("speed", ["machine"], processor())

    def load(self) -> None:
        frames, start = unseen(self.images), time.perf_counter()

        def measure(label: str, service: Served, send: Callable[[Client], list[Reply]]) -> None:
            before = batching_totals(service)
            replies = send(Client(service.port))
            tiles, batches, waited = batching_totals(service) - before
            codes = Counter(r.json()["error"]["code"] for r in replies if r.status != 200)
            row = summary([reply for reply in replies if reply.status == 200])
            row |= {"refused": codes["overloaded"], "late": codes["deadline_passed"]}
            row |= (
                {"mean_batch": tiles / batches, "queue_ms": 1000 * waited / tiles} if tiles else {}
            )
            record("speed", ["load", label], row)

        with self.serving("balanced") as service:
            ready = time.perf_counter() - start
            for n in (1, 4, 16, 64):
                measure(f"{n} back to back", service, lambda c, n=n: back_to_back(c, frames, n, 4))
            ten = islice(frames, 10)
            measure("1, the ten after that burst", service, lambda c: back_to_back(c, ten, 1, 4))
            for n in (5, 12):
                measure(f"{n} a second", service, lambda c, n=n: at_rate(c, frames, n, 6))
            cost = {"seconds": ready, "peak_mib": memory_mib(service)}
            record("speed", ["commands", "serve, until ready; memory after load"], cost)
        for ms in (300, 1000):
            with self.serving("balanced", GYROSCAN_DEADLINE_MS=str(ms)) as service:
                label = f"50 a second, deadline {ms} ms"
                measure(label, service, lambda c: at_rate(c, frames, 50, 6))
        with (
            RedisServer(WORK) as redis,
            self.serving("balanced", GYROSCAN_REDIS_URL=redis.url) as service,
        ):
            measure("1, Redis misses", service, lambda c: back_to_back(c, frames, 1, 3))
            back_to_back(Client(service.port), iter(self.images), 1, 60)
            measure("1, Redis hits", service, lambda c: back_to_back(c, cycle(self.images), 1, 3))

    def clients(self) -> None:
        """The raw route beside the BentoML API, each with a Python client."""
        with (
            self.serving("balanced") as service,
            bentoml.SyncHTTPClient(service.url) as bento,
            TemporaryDirectory() as folder,
        ):
            file = Path(folder, "frame.jpg")
            calls = {
                "`/score` with httpx": lambda: service.client.post(
                    "/score", content=file.read_bytes()
                ),
                "`score` with `bentoml.SyncHTTPClient`": lambda: bento.score(image=file),
            }
            for label, call in calls.items():
                times = []
                for image in islice(unseen(self.images), 100):
                    file.write_bytes(image)
                    times.append([timeit(call, number=1) for _ in ("miss", "hit")])
                miss, hit = (1000 * np.median(times, 0)).tolist()
                record("speed", ["clients", label], {"miss_ms": miss, "hit_ms": hit})

    def many_models(self) -> None:
        """One model under twenty names. The service shares only the backbone between them."""
        self.fit_if_missing("balanced")
        model = self.store.find("balanced").load()
        with TemporaryDirectory() as home:
            for index in range(20):
                Store(Path(home, "models")).add(f"product-{index}", model)
            start = time.perf_counter()
            with served([], WORK / "many.log", {"BENTOML_HOME": home}) as service:
                seconds = time.perf_counter() - start
                for index in range(20):
                    route = f"/score?model=product-{index}"
                    service.client.post(route, content=self.images[0]).raise_for_status()
                cost = {"seconds": seconds, "peak_mib": memory_mib(service)}
        record("speed", ["commands", "serve 20 models, until ready; memory then"], cost)

    def commands(self) -> None:
        self.fit("balanced")
        cost = command("fit", self.data / "mvtec_screw" / "train", "--name", "screw")
        record("speed", ["commands", "fit, balanced, 320 frames of 1,024 px"], cost)
        record("speed", ["commands", "score, 1 image"], command("score", "balanced", self.files[0]))
        record(
            "speed",
            ["commands", "score, 292 images"],
            command("score", "balanced", self.root / "train", self.root / "test"),
        )
        record("speed", ["commands", "--help"], command("--help"))

    def growth(self) -> None:
        originals = [Image.open(file) for file in sorted(self.root.glob("train/good/*"))]
        for count in (300, 3000):
            with TemporaryDirectory() as folder:
                for index, image in zip(range(count), cycle(originals), strict=False):
                    image.rotate(index * 137.5, fillcolor="white").save(
                        Path(folder, f"{index}.jpg")
                    )
                cost = command("fit", folder, "--name", "growth")
            record("speed", ["commands", f"fit, balanced, {count:,} images"], cost)


def matrix_rate(dtype: torch.dtype) -> float:
    layer = torch.nn.Sequential(torch.nn.Linear(1024, 1024)).to(dtype).requires_grad_(False)
    dense.pack(layer)
    x, best = torch.randn(2048, 1024).to(dtype), np.inf
    for _ in range(30):
        start = time.perf_counter()
        layer(x)
        best = min(best, time.perf_counter() - start)
    return 2 * 2048 * 1024**2 / best


def batching_totals(service: Served) -> np.ndarray:
    """So far: tiles, batches, and seconds that tiles have waited in the queue."""
    tiles, batches = (metric(service, f"gyroscan_batch_size_{part}") for part in ("sum", "count"))
    return np.array([tiles, batches, metric(service, "gyroscan_stage_seconds_sum", stage="queue")])


def mean_ms(service: Served, histogram: str, **labels: str) -> float:
    total, count = (
        metric(service, f"gyroscan_{histogram}_seconds_{part}", **labels)
        for part in ("sum", "count")
    )
    return 1000 * total / count


def photograph(file: Path, size: tuple[int, int], kind: str) -> bytes:
    """The picture at another size, with a sensor's noise so that it compresses like a real one."""
    pixels = np.asarray(Image.open(file).resize(size))
    noise = np.random.default_rng(0).integers(0, 4, pixels.shape, np.uint8)
    saved = io.BytesIO()
    Image.fromarray(pixels.clip(0, 251) + noise).save(saved, kind, quality=92, compress_level=1)
    return saved.getvalue()


def main() -> None:
    sections = ["commands", "latency", "load", "clients", "many_models", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", default=sections, help=", ".join(sections))
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    for section in options.sections:
        getattr(Bench(options.data), section)()


if __name__ == "__main__":
    main()
