"""Accuracy of the presets and of anomalib's models: python -m loadtests.accuracy DATA_DIR [RUN...]

A run is a peer's name, or a preset with changes such as balanced/images=8, balanced/curvature=0
or balanced/smallest_defect=10. With defects=20, that many defects move from the test set into the
training folder. A peer that is already in results/accuracy.json is not run again.
"""

import argparse
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch

from loadtests.records import WORK, read, record, run_peer
from models.analysis.evaluation import Outcome, evaluate, image_auroc
from models.backbones.dinov2 import DinoV2
from models.errors import or_raise
from models.images.datasets import Labelled, image_files, labelled_set
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.rules import Rules
from models.training.fit import fit
from models.training.presets import PRESETS

COMPARED = ["pcb_tiles", "road_cracks", "magnetic_tile", "mvtec_bottle", "juice_bottle"]
SETS = [*COMPARED, "pcb_boards"]
PEERS = ["PatchCore", "PaDiM", "AnomalyDINO"]
CLEAN, MIXED = "images=80", "images=80/defects=20"
VARIANTS = ["images=8", "images=32", CLEAN, MIXED, "curvature=0", "curvature=1"]
RUNS = [*PEERS, *PRESETS, *(f"balanced/{variant}" for variant in VARIANTS)]


@contextmanager
def backbone_remembering() -> Iterator[None]:
    """Runs on one set show the frozen backbone the same pixels many times over."""
    memory: dict[Any, Any] = {}
    forward = DinoV2.forward

    def remembering(backbone: DinoV2, pixels: torch.Tensor) -> Any:
        key = backbone.config, pixels.shape, hashlib.sha256(pixels.cpu().numpy()).digest()
        if key not in memory:
            memory[key] = forward(backbone, pixels)
        return memory[key]

    with patch.object(DinoV2, "forward", remembering):
        yield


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
    preset, files = PRESETS[name], image_files(root / "train" / "good")
    preset = preset.adapted(options.get("smallest_defect"), options.get("curvature", -1))
    if "images" in options:
        order = np.random.default_rng(0).permutation(len(files))
        files = [files[index] for index in order[: int(options["images"])]]
    defects = [item.file for item in items if item.defective]
    order = np.random.default_rng(0).permutation(len(defects))
    mixed_in = [defects[index] for index in order[: int(options.get("defects", 0))]]
    items = [item for item in items if item.file not in mixed_in]
    fitted = fit([*files, *mixed_in], preset, Rules())
    inspector = Inspector(fitted.model)
    results = [or_raise(result) for result in inspector.inspect_files([i.file for i in items])]
    bad = np.array([item.defective for item in items])
    blind = np.array([result.verdict == "uninspectable" for result in results])

    heads = [
        inspector.spec.fusion.standardise(inspector.spec.network.raw_scores(r.output.arrays))
        for r in results
    ]
    (WORK / "scores").mkdir(parents=True, exist_ok=True)
    columns = {head: [row[head] for row in heads] for head in heads[0]}
    np.savez(WORK / "scores" / f"{run.replace('/', ',')}-{root.name}.npz", bad=bad, **columns)
    return {
        **evaluate(items, map(Outcome.of, results)),
        **{
            f"{m}_auroc": image_auroc((r.scores[m] for r in results), bad)
            for m in ("sp_vae", "svdd")
        },
        "good": int((~bad).sum()),
        "uninspectable_good": int(blind[~bad].sum()),
        "uninspectable_bad": int(blind[bad].sum()),
        "left_out": len(fitted.suspects),
        "defects_left_out": len(set(fitted.suspects) & set(mixed_in)),
    }


def leave_one_out() -> None:
    """Judges each set by the fusion weights that are best on the other four."""
    shares = (0.05, 0.15, 0.33), (0.2, 0.4, 0.6), (0.5, 0.85, 1)
    choices = list(product(*shares, (0, 1, 2), (0, 1, 2, 9), (0, 1, 9)))
    errors = np.zeros((len(choices), len(COMPARED)))
    for column, name in enumerate(COMPARED):
        z = dict(np.load(WORK / "scores" / f"balanced-{name}.npz"))
        for row, (vae, flaw, layout, *offsets) in enumerate(choices):
            votes = [
                vae * z["sp_vae"] + flaw * z["flaw"] + (1 - vae - flaw) * z["novelty"],
                layout * z["layout"] + (1 - layout) * z["positions"] - offsets[0],
                z["flaw"] - offsets[1],
                *([z["whole"] - offsets[2]] if "whole" in z else []),
            ]
            errors[row, column] = 1 - image_auroc(np.logaddexp.reduce(votes), z["bad"])
    best = (errors.sum(1, keepdims=True) - errors).argmin(0)
    record("accuracy", ["left out"], {"mean_error": float(errors[best, range(len(best))].mean())})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", default=RUNS)
    parser.add_argument("--sets", nargs="+", default=SETS)
    arguments = parser.parse_args()
    for name in arguments.sets:
        root = arguments.data / name
        items = labelled_set(root)
        with backbone_remembering():
            for run in arguments.runs:
                if run not in PEERS:
                    record("accuracy", [run, name], ours(run, root, items))
                elif name not in read("accuracy").get(run, {}):
                    record("accuracy", [run, name], peer(run, root, items))
    if all((WORK / "scores" / f"balanced-{name}.npz").exists() for name in COMPARED):
        leave_one_out()


if __name__ == "__main__":
    main()
