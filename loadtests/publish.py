"""Writes results/ into the marked tables and the plot of docs/: python -m loadtests.publish"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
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
from loadtests.records import HERE, read
from loadtests.speed import TIMED
from models.scoring.drift import CAUSES

DOCS = HERE.parent / "docs"
ACCURACY, SPEED = read("accuracy"), read("speed")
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
COST = {"seconds": "Seconds", "peak_mib": "Peak memory, MiB"}


def cell(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count:,} × {status}" for status, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 2 else 2}f}"
    return str(value)


def table(head: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [head, ["---"] * len(head), *([cell(value) for value in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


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
    runs = {name: name for name in OURS} | {"balanced, 32 images": "balanced/images=32"}
    rows = (
        [
            label,
            f"{error(run):.2f}",
            pooled_false_rejects(run),
            float(np.mean(percent(run, "recall"))),
        ]
        for label, run in runs.items()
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


def latency() -> str:
    keys = ("p50_ms", "p99_ms", "decode_and_model_ms", "added_ms", "floor_ms", "hit_p50_ms")
    rows = []
    for (run, name), rival in TIMED.items():
        row, theirs = SPEED["latency"][run][name], SPEED["peers"][rival]["latency_ms"]
        ours = LABELS.get(run, run), name, ACCURACY[run][name]["patches"], *(row[k] for k in keys)
        rows.append([*ours, rival, f"{theirs / row['p50_ms']:.2f} ×"])
    head = ["ms", "Frames", "Patches", "p50", "p99", "Decode and model", "Service adds", "Floor"]
    return table([*head, "Cache hit", "Peer", "Our speed"], rows)


def listing(
    section: str, first: str, columns: dict[str, str], file: str = "speed"
) -> Callable[[], str]:
    return lambda: table(
        [first, *columns.values()],
        (
            [label, *(row.get(key, "") for key in columns)]
            for label, row in read(file)[section].items()
        ),
    )


def drills() -> str:
    def seen(row: dict[str, Any]) -> str:
        return "; ".join(f"{k.replace('_', ' ')}: {cell(v)}" for k, v in row.items() if k != "held")

    rows = ([name, row["held"], seen(row)] for name, row in read("drills").items())
    return table(["Drill", "Held", "Seen"], rows)


def paper_tables() -> str:
    def shown(row: dict[str, Any], *keys: str) -> str:
        return " / ".join(f"{row[key]:.3f}" for key in keys if key in row)

    rows = (
        [
            name,
            label,
            *(shown(row, key) for key in ("precision", "recall", "f1")),
            shown(row, "iou", "iou_reconstruction", "iou_gradient"),
        ]
        for name, found in read("papers")["tables"].items()
        for label, row in found.items()
    )
    return table(["Set", "Model", "Precision", "Recall", "F1", "IoU"], rows)


def nmi() -> str:
    rows = (
        [method, *(f"{value:.3f}" for value in row.values())]
        for method, row in read("papers")["nmi"].items()
    )
    return table(["NMI", "tissue_mosaics", "glands"], rows)


def teaching() -> str:
    def change(row: dict[str, Any], key: str) -> str:
        return " → ".join(f"{100 * row[when][key]:.1f}" for when in ("before", "after"))

    rows = (
        [label, row["good_lessons"], row["refused"], *(change(row, key) for key in row["after"])]
        for label, row in read("station")["teaching"].items()
    )
    return table(
        ["Lessons", "Of them good", "Refused", "Image AUROC, %", "Recall, %", "False rejects, %"],
        rows,
    )


def plot() -> None:
    ours = {
        LABELS.get(run, run).replace("`", ""): (
            np.mean([SPEED["latency"][run][name]["p50_ms"] for name in WHOLE_FRAMES]),
            error(run, sets=WHOLE_FRAMES),
        )
        for run in (LIMITED, "balanced", "accurate")
    }
    dinomaly, patchcore = (100 - np.mean(aurocs) for aurocs, _ in QUOTED.values())
    errors = {"Dinomaly": dinomaly, "PatchCore 1%": patchcore}
    peers = {name: (SPEED["peers"][name]["latency_ms"], value) for name, value in errors.items()}
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, point in (ours | peers).items():
        axes.plot(*point, "o" if name in ours else "s", color="C0" if name in ours else "grey")
        axes.annotate(name, point, (6, 5), textcoords="offset points")
    ticks = [20, 50, 100, 200, 500, 1000]
    axes.set(xscale="log", xlim=(15, 1200), ylabel="Mean error, 1 - image AUROC (%)")
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlabel("ms a frame: gyroscan's whole request, anomalib's forward pass")
    axes.margins(y=0.12)
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    figure.savefig(DOCS / "accuracy-latency.png", dpi=110)


TABLES: dict[str, Callable[[], str]] = {
    **{
        make.__name__: make
        for make in (
            auroc,
            pixels,
            verdicts,
            whole_frames,
            caught,
            disturbed,
            two_models,
            mixed_in,
            curvature,
            latency,
            drills,
            paper_tables,
            nmi,
            teaching,
        )
    },
    "load": listing(
        "load",
        "Clients or rate",
        {
            "p50_ms": "p50, ms",
            "p99_ms": "p99, ms",
            "per_second": "Frames a second",
            "mean_batch": "Mean batch",
            "queue_ms": "Wait for a batch, ms",
            "refused": "Refused at once",
            "late": "Late",
        },
    ),
    "clients": listing("clients", "p50, ms", {"miss_ms": "Cache miss", "hit_ms": "Cache hit"}),
    "sizes": listing(
        "sizes",
        "p50, ms",
        {f"{r} {c}": f"`{r}` {c}" for r in ("/score", "/mask", "/embed") for c in ("miss", "hit")},
    ),
    "commands": listing("commands", "Command", COST),
    "paper_commands": listing("commands", "Command", COST, "papers"),
    "station_commands": listing("commands", "Command", COST, "station"),
    "drift": listing(
        "drift",
        "Set",
        {"calm": "Alarms in 5,000 undisturbed frames", **{c: c.title() for c in CAUSES}},
        "station",
    ),
    "peers": listing("peers", "anomalib", {"latency_ms": "ms", "precision": "Precision"}),
}


def main() -> None:
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        page.write_text(marked.sub(lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}", page.read_text()))
    plot()


if __name__ == "__main__":
    main()
