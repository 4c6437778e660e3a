"""Accuracy of the presets and of anomalib's models: python -m loadtests.accuracy DATA_DIR [RUN...]

A run is a peer's name, or a preset with changes such as balanced/images=8, balanced/curvature=0,
balanced/seed=1 or balanced/max_ms=24. With defects=20, that many defects move from the test set
into the training folder. A peer that is already in results/accuracy.json is not run again.
"""

import argparse
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch

from loadtests.records import HOME, WORK, model_name, read, record, run_peer
from models.analysis.evaluation import Outcome, evaluate, image_auroc
from models.backbones.dinov2 import DinoV2
from models.errors import or_raise
from models.images import disturbances
from models.images.datasets import Labelled, image_files, labelled_set
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training.fit import fit
from models.training.presets import PRESETS, Budget
from service.store import Store

WHOLE_FRAMES = ["mvtec_screw", "mvtec_capsule", "visa_fryum"]
FACTORY = [*WHOLE_FRAMES, "casting_impeller"]
COMPARED = ["pcb_tiles", "road_cracks", "magnetic_tile", "mvtec_bottle", "juice_bottle"]
SETS = [*COMPARED, "pcb_boards"]
DISTURBED_SETS = [*FACTORY, "juice_bottle"]
PEERS = ["PatchCore", "PaDiM", "AnomalyDINO"]
CLEAN, MIXED = "balanced/images=80", "balanced/images=80/defects=20"
SEEDS = ["balanced", "balanced/seed=1", "balanced/seed=2"]
LIMITED = "balanced/max_ms=23"
# The runs that the docs show, and their sets.
RUNS = {
    **dict.fromkeys(PEERS, SETS),
    "PaDiM": WHOLE_FRAMES + SETS,
    **dict.fromkeys(("fast", "balanced"), FACTORY + SETS),
    **dict.fromkeys(SEEDS[1:], FACTORY),
    **dict.fromkeys(("accurate", LIMITED), WHOLE_FRAMES),
    **{run: ["mvtec_capsule", "casting_impeller"] for run in (CLEAN, MIXED)},
}
DISTURBED_IMAGES = 40  # Good ones, and as many with a defect.
DISTURBANCES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "None": lambda pixels: pixels,
    "15% less light": partial(disturbances.lit, gain=0.85),
    "15% more light": partial(disturbances.lit, gain=1.15),
    "Light changes by 10% across the frame": partial(disturbances.shaded, change=0.1),
    "Shifted right by 5%": partial(disturbances.moved, right=0.05, down=0),
    "Turned by 5°": partial(disturbances.moved, right=0, down=0, degrees=5),
    "JPEG quality 70": partial(disturbances.compressed, quality=70),
    "Noise of 2 grey levels": partial(disturbances.noisy, deviation=2, seed=0),
}


@contextmanager
def backbone_remembering(memory: MutableMapping[Any, Any]) -> Iterator[None]:
    """Runs on one set show the frozen backbone the same pixels many times over."""
    forward = DinoV2.forward

    def one(backbone: DinoV2, pixels: torch.Tensor) -> Any:
        digest = hashlib.sha256(pixels.cpu().numpy()).digest()
        key = backbone.config, backbone.dtype, backbone.device, pixels.shape, digest
        if (found := memory.get(key)) is None:
            found = memory[key] = forward(backbone, pixels[None])
        return found

    def remembering(backbone: DinoV2, pixels: torch.Tensor) -> Any:
        return tuple(map(torch.cat, zip(*(one(backbone, tile) for tile in pixels), strict=True)))

    with patch.object(DinoV2, "forward", remembering):
        yield


def training_files(root: Path, images: int | None = None) -> list[Path]:
    """All of them, or so many random ones. A larger choice holds every smaller one."""
    files = image_files(root / "train" / "good")
    order = np.random.default_rng(0).permutation(len(files))
    return [files[index] for index in order[:images]] if images else files


def fitted(root: Path, images: int | None = None) -> Model:
    """The default model of a set. It is fitted only if no benchmark has stored it yet."""
    store, run = Store(HOME / "models"), f"balanced/images={images}" if images else "balanced"
    if (name := model_name(run, root.name)) not in store.names():
        store.add(name, fit(training_files(root, images), PRESETS["balanced"], Rules()).model)
    return store.find(name).load()


def peer(name: str, root: Path, items: list[Labelled]) -> dict[str, Any]:
    file = WORK / "peers" / f"{name}-{root.name}.npz"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        run_peer("anomalib_maps.py", name, root, file)
    saved = dict(np.load(file))
    rows = {root / path: row for row, path in enumerate(saved["files"])}
    # Our histograms are finest near 1.
    maps = (saved["maps"] - saved["maps"].mean()) / saved["maps"].std()

    def outcome(item: Labelled) -> Outcome:
        photo, row = Photo(item.file.read_bytes()), rows[item.file]
        heat = cv2.resize(maps[row], (photo.width, photo.height))
        return Outcome(saved["scores"][row], True, heat, np.zeros_like(heat))

    metrics = evaluate(items, map(outcome, items))
    # Without defects to validate on, the peers have no threshold.
    return {key: metrics[key] for key in ("image_auroc", "pixel_auroc", "pixel_ap", "aupro")}


def ours(run: str, root: Path, items: list[Labelled]) -> dict[str, Any]:
    name, *changes = run.split("/")
    options = {key: float(value) for key, value in (change.split("=") for change in changes)}
    preset, files = PRESETS[name], training_files(root, int(options.get("images", 0)))
    preset = preset.adapted(options.get("smallest_defect"), options.get("curvature", -1))
    if "max_ms" in options:
        preset = replace(preset, budget=Budget(options["max_ms"]))
    defects = [item.file for item in items if item.defective]
    order = np.random.default_rng(0).permutation(len(defects))
    mixed_in = [defects[index] for index in order[: int(options.get("defects", 0))]]
    items = [item for item in items if item.file not in mixed_in]
    done = fit([*files, *mixed_in], preset, Rules(), seed=int(options.get("seed", 0)))
    if run in (*PRESETS, LIMITED):  # `loadtests.speed` times these same models.
        store = Store(HOME / "models")
        store.activate(store.add(model_name(run, root.name), done.model))
    inspector = Inspector(done.model)
    results = [or_raise(result) for result in inspector.inspect_files([i.file for i in items])]
    bad = np.array([item.defective for item in items])
    blind = np.array([result.verdict == "uninspectable" for result in results])

    if run == "balanced" and root.name in DISTURBED_SETS:
        record("accuracy", ["disturbed", root.name], disturbed(inspector, items))
    plan = inspector.spec.tiling.plan(*inspector.spec.frame_size)
    return {
        **evaluate(items, map(Outcome.of, results)),
        **{
            f"{m}_auroc": image_auroc((r.scores[m] for r in results), bad)
            for m in ("sp_vae", "svdd")
        },
        "located": plan.locator is not None,
        "patches": plan.rows * plan.columns,
        "good": int((~bad).sum()),
        "uninspectable_good": int(blind[~bad].sum()),
        "uninspectable_bad": int(blind[bad].sum()),
        "left_out": len(done.suspects),
        "defects_left_out": len(set(done.suspects) & set(mixed_in)),
    }


def disturbed(inspector: Inspector, items: list[Labelled]) -> dict[str, Any]:
    """For each disturbance, how many good and defective images do not pass."""
    order = np.random.default_rng(0).permutation(len(items))
    counts: dict[str, Any] = {label: Counter() for label in DISTURBANCES}
    for kind, defective in (("good", False), ("bad", True)):
        chosen = [items[n] for n in order if items[n].defective == defective]
        for item in chosen[:DISTURBED_IMAGES]:
            pixels = np.asarray(Photo(item.file.read_bytes()).decode().convert("RGB"))
            for label, change in DISTURBANCES.items():
                stopped = inspector.inspect_pixels(change(pixels)).verdict != "pass"
                counts[label].update({kind: 1, f"{kind}_stopped": int(stopped)})
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=list(RUNS))
    parser.add_argument("--sets", nargs="+", help="By default, those that the docs show.")
    arguments = parser.parse_args()
    for name in arguments.sets or FACTORY + SETS:
        root = arguments.data / name
        items, memory = labelled_set(root), {}
        for run in arguments.runs:
            if not arguments.sets and name not in RUNS.get(run, [name]):
                continue
            if run not in PEERS:
                # `fit` times the backbone to meet a limit, so it must then really run.
                with nullcontext() if "max_ms" in run else backbone_remembering(memory):
                    record("accuracy", [run, name], ours(run, root, items))
            elif name not in read("accuracy").get(run, {}):
                record("accuracy", [run, name], peer(run, root, items))


if __name__ == "__main__":
    main()
