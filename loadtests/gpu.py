"""Speed on a GPU, beside the peers on the same card: python -m loadtests.gpu [SECTION...]

It needs no data set: the parts are drawn. Without a network, set GYROSCAN_TRUNK_WEIGHTS and
install anomalib first.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from loadtests.load import Client, Reply, back_to_back, summary, unseen
from loadtests.records import record, run_peer
from loadtests.speed import batching_totals
from models.images.photo import Photo
from models.images.synthetic import flange
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training.fit import fit
from models.training.presets import PRESETS
from service.launch import served
from service.placement import place
from service.settings import load_settings
from service.store import Store

IMAGES, SIDE = 300, 600
SECONDS = 3
# Settings of the service, and loads: client processes, and the connections of each.
SERVICES = {
    "One worker": ({"GYROSCAN_WORKERS": "1"}, [(1, 1), (2, 32)]),
    "Default": ({}, [(1, 1), (4, 64)]),
}


def send(port: int, files: list[Path], connections: int) -> list[Reply]:
    frames = unseen([file.read_bytes() for file in files])
    back_to_back(Client(port), frames, connections, 1)
    return back_to_back(Client(port), frames, connections, SECONDS)


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = [folder / f"{seed}.jpg" for seed in range(IMAGES)]
        for seed, file in enumerate(self.files):
            Image.fromarray(flange(seed)).resize((SIDE, SIDE)).save(file, quality=92)
        self.model = cache(self._fit)

    def _fit(self, preset: str) -> Model:
        weights, start = os.environ.get("GYROSCAN_TRUNK_WEIGHTS"), time.perf_counter()
        fitted = fit(
            self.files, PRESETS[preset], Rules(), backbone_weights=weights and Path(weights)
        )
        record("gpu", ["fit_seconds", preset], time.perf_counter() - start)
        return fitted.model

    def runner(self) -> None:
        for preset in PRESETS:
            record("gpu", ["runner", preset], self._time_runner(Inspector(self.model(preset))))

    def _time_runner(self, inspector: Inspector) -> dict[str, float]:
        """From uint8 tiles in the host's memory to arrays in the host's memory."""
        inspector.warm_up()
        inspector.self_test()
        runner = inspector.runner
        tile = inspector.frame(Photo(self.files[0].read_bytes())).tile(0)

        def times(batch: int) -> list[float]:
            stamps = [time.perf_counter()]
            while stamps[-1] < stamps[0] + SECONDS / 2:
                runner.run([tile] * batch)
                stamps.append(time.perf_counter())
            return np.diff(stamps).tolist()

        lone = times(1)
        with ThreadPoolExecutor(runner.lanes) as pool:
            lanes = list(pool.map(times, [runner.max_batch] * runner.lanes))
        return {
            "p50_ms": 1000 * float(np.median(lone)),
            "p99_ms": 1000 * float(np.quantile(lone, 0.99)),
            "per_second": sum(runner.max_batch * len(lane) / sum(lane) for lane in lanes),
        }

    def http(self) -> None:
        Store(self.folder / "models").add("flange", self.model("balanced"))
        for label, (env, loads) in SERVICES.items():
            workers = int(env.get("GYROSCAN_WORKERS") or place(load_settings()).workers)
            with served(
                [], self.folder / "log", env | {"BENTOML_HOME": str(self.folder)}
            ) as service:
                service.wait_for_workers(workers)
                for processes, connections in loads:
                    before = batching_totals(service)
                    with multiprocessing.get_context("fork").Pool(processes) as pool:
                        jobs = [(service.port, self.files, connections)] * processes
                        replies = [reply for part in pool.starmap(send, jobs) for reply in part]
                    tiles, batches, _ = batching_totals(service) - before
                    result = summary(replies) | {"mean_batch": tiles / batches, "workers": workers}
                    record("gpu", ["http", f"{label}, {processes * connections} clients"], result)

    def peers(self) -> None:
        record("gpu", ["peers"], json.loads(run_peer("anomalib_speed.py", "cuda")))


def main() -> None:
    sections = ["runner", "http", "peers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=sections, help=", ".join(sections))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    machine = f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}"
    record("gpu", ["machine"], machine)
    with TemporaryDirectory() as folder:
        bench = Bench(Path(folder))
        for section in options.sections:
            getattr(bench, section)()


if __name__ == "__main__":
    main()
