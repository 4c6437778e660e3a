"""The tables of results/accuracy.json."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from loadtests.accuracy import (
    CLEAN,
    COMPARED,
    DISTURBANCES,
    FACTORY,
    LIMITED,
    MIXED,
    PEERS,
    SEEDS,
    SETS,
    WHOLE_FRAMES,
)
from loadtests.curvature import VARIANTS
from loadtests.markdown import table
from loadtests.records import read

ACCURACY = read("accuracy")
OURS = ["fast", "balanced"]
LABELS = {
    LIMITED: "balanced, `--max-ms 23`",
    **{run: f"balanced, seed {n}" for n, run in enumerate(SEEDS) if n},
}
# Image AUROC and pixel AP in %. These were not made by `loadtests.accuracy`: the page says where
# they are from.
QUOTED = {
    "Dinomaly ViT-B, as published": ([98.6, 98.6, 98.7], [59.8, 61.5, 51.8]),
    "PatchCore, 1% bank": ([95.8, 99.2, 94.8], [31.7, 46.3, 30.7]),
}


def percent(run: str, metric: str, sets: Sequence[str] = COMPARED) -> list[float]:
    return [100 * ACCURACY[run][name][metric] for name in sets]


def error(run: str, metric: str = "image_auroc", sets: Sequence[str] = COMPARED) -> float:
    return float(100 - np.mean(percent(run, metric, sets)))


def pooled_false_rejects(run: str, sets: Sequence[str] = COMPARED) -> float:
    weights = [ACCURACY[run][name]["good"] for name in sets]
    return float(np.average(percent(run, "false_reject_rate", sets), weights=weights))


def auroc() -> str:
    rows = (
        [
            run,
            *(f"{value:.1f}" for value in percent(run, "image_auroc", SETS)),
            f"**{error(run):.2f}**",
        ]
        for run in (*PEERS, *OURS)
    )
    return table(["Image AUROC, %", *SETS, "Mean error of the first five"], rows)


def pixels() -> str:
    rows = (
        [
            run,
            *percent(run, "pixel_ap", SETS),
            *(float(np.mean(percent(run, m))) for m in ("pixel_ap", "aupro")),
        ]
        for run in (*PEERS, *OURS)
    )
    return table(["Pixel AP, %", *SETS, "Mean of the first five", "Their mean AUPRO"], rows)


def whole_frames() -> str:
    found = QUOTED | {
        LABELS.get(run, run): [percent(run, m, WHOLE_FRAMES) for m in ("image_auroc", "pixel_ap")]
        for run in ("PaDiM", "fast", LIMITED, *SEEDS, "accurate")
    }
    rows = (
        [
            name,
            *(f"{auroc:.1f} / {ap:.1f}" for auroc, ap in zip(aurocs, aps, strict=True)),
            f"**{100 - np.mean(aurocs):.2f}**",
        ]
        for name, (aurocs, aps) in found.items()
    )
    return table(["Image AUROC / pixel AP, %", *WHOLE_FRAMES, "Mean error"], rows)


def caught() -> str:
    rows = (
        [
            LABELS.get(run, run),
            *(f"{value:.0f}" for value in percent(run, "recall", FACTORY)),
            pooled_false_rejects(run, FACTORY),
            100 - error(run, sets=FACTORY[-1:]),
        ]
        for run in ("fast", *SEEDS)
    )
    last = ["Good parts not passed, pooled", f"Image AUROC of {FACTORY[-1]}"]
    return table(["Defects caught, %", *FACTORY, *last], rows)


def disturbed() -> str:
    sets = ACCURACY["disturbed"]

    def share(label: str, kind: str) -> float:
        stopped, images = (
            sum(s[label][k] for s in sets.values()) for k in (f"{kind}_stopped", kind)
        )
        return 100 * stopped / images

    rows = (
        [
            label,
            *("{good_stopped} of {good}".format(**counts[label]) for counts in sets.values()),
            share(label, "good"),
            share(label, "bad"),
        ]
        for label in DISTURBANCES
    )
    return table(["Good parts not passed", *sets, "Pooled, %", "Defects caught, pooled, %"], rows)


def two_models() -> str:
    def errors(runs: Sequence[str], sets: Sequence[str]) -> list[str]:
        metrics = ("sp_vae_auroc", "svdd_auroc", "image_auroc")
        return [f"{np.mean([error(run, m, sets) for run in runs]):.2f}" for m in metrics]

    rows = [
        ["The three whole-frame sets, three seeds", *errors(SEEDS, WHOLE_FRAMES)],
        ["`casting_impeller`, three seeds", *errors(SEEDS, FACTORY[-1:])],
        ["The five sets of tiles and large defects", *errors(SEEDS[:1], COMPARED)],
    ]
    return table(["Mean error, %", "SP-VAE alone", "SVDDs alone", "Fused"], rows)


def verdicts() -> str:
    rows = (
        [
            run,
            f"{error(run):.2f}",
            pooled_false_rejects(run),
            float(np.mean(percent(run, "recall"))),
        ]
        for run in OURS
    )
    return table(["%", "Mean error", "Good parts not passed, pooled", "Mean recall"], rows)


def mixed_in() -> str:
    def verdicts_of(row: dict[str, Any]) -> str:
        return f"{100 * row['recall']:.0f} / {100 * row['false_reject_rate']:.1f}"

    rows = []
    for name, mixed in ACCURACY[MIXED].items():
        clean, found = ACCURACY[CLEAN][name], mixed["defects_left_out"]
        with_defects = found, mixed["left_out"] - found, verdicts_of(mixed)
        rows.append([name, clean["left_out"], verdicts_of(clean), *with_defects])
    head = ["Set", "80 good: left out", "Recall / false rejects, %"]
    return table([*head, "With 20 defects: found", "Good left out", head[-1]], rows)


def curvature() -> str:
    trials = ACCURACY["curvature"]

    def mean(images: str, label: str, key: str) -> float:
        return float(np.mean([found[label][key] for found in trials[images].values()]))

    rows = (
        [
            label,
            *(f"{100 - 100 * mean(images, label, 'image_auroc'):.1f}" for images in trials),
            f"{np.mean([mean(images, label, 'length') for images in trials]):.2f}",
        ]
        for label in VARIANTS
    )
    return table(["Mean error, %", *(f"{n} images" for n in trials), "Length after training"], rows)
