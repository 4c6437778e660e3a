"""The runner on a GPU, beside the peers on the same card: python -m loadtests.gpu

It needs no data set and no BentoML. Without a network, pass
--trunk-weights, and --no-peers or a ready .work/peers-venv.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

from loadtests.records import record, run_peer
from models.fitting.fit import fit
from models.images.photo import Photo
from models.inspection import Inspector
from models.presets import PRESETS
from models.rules import Rules
from models.synthetic import flange


def measure(inspector: Inspector, image: bytes, seconds: float) -> dict[str, float]:
    """From uint8 tiles in the host's memory to arrays in the host's memory."""
    inspector.warm_up()
    inspector.check()
    runner, tile = inspector.runner, inspector.frame(Photo(image)).tile(0)

    def times(batch: int) -> list[float]:
        stamps = [time.perf_counter()]
        while stamps[-1] < stamps[0] + seconds:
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trunk-weights", type=Path)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("torch sees no GPU")
    record("gpu", ["card"], torch.cuda.get_device_name())
    with TemporaryDirectory() as folder:
        files = [Path(folder, f"{seed}.jpg") for seed in range(209)]
        for seed, file in enumerate(files):
            Image.fromarray(flange(seed)).save(file)
        for name, preset in PRESETS.items():
            model = fit(files, preset, Rules(), trunk_weights=options.trunk_weights).model
            record("gpu", ["runner", name], measure(Inspector(model), files[0].read_bytes(), 3))
    if not options.no_peers:
        record("gpu", ["peers"], json.loads(run_peer("anomalib_speed.py", "cuda")))


if __name__ == "__main__":
    main()
