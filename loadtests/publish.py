"""Writes results/ into the marked tables and the plot of docs/: python -m loadtests.publish"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from loadtests.accuracy import CLEAN, COMPARED, MIXED, PEERS, SETS
from loadtests.records import HERE, read
from models.scoring.drift import CAUSES
from models.training.presets import PRESETS

DOCS = HERE.parent / "docs"
ACCURACY, SPEED = read("accuracy"), read("speed")
# PatchCore's accuracy was measured with the small bank.
RIVALS = {"fast": "PaDiM", "balanced": "PatchCore 1%", "accurate": "PatchCore"}
WHOLE_FRAMES = ["mvtec_screw", "mvtec_capsule", "visa_fryum"]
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


def error(run: str, metric: str = "image_auroc") -> float:
    return float(100 - np.mean(percent(run, metric)))


def pooled_false_rejects(run: str) -> float:
    weights = [ACCURACY[run][name]["good"] for name in COMPARED]
    return float(np.average(percent(run, "false_reject_rate"), weights=weights))


def auroc() -> str:
    rows = (
        [
            run,
            *(f"{value:.1f}" for value in percent(run, "image_auroc", SETS)),
            f"**{error(run):.2f}**",
        ]
        for run in (*PEERS, *PRESETS)
    )
    return table(["Image AUROC, %", *SETS, "Mean error of the first five"], rows)


def pixels() -> str:
    rows = (
        [
            run,
            *percent(run, "pixel_ap", SETS),
            *(float(np.mean(percent(run, m))) for m in ("pixel_ap", "aupro")),
        ]
        for run in (*PEERS, *PRESETS)
    )
    return table(["Pixel AP, %", *SETS, "Mean of the first five", "Their mean AUPRO"], rows)


def whole_frames() -> str:
    # The peers' figures were not made by `loadtests.accuracy`: the page says where they are from.
    aurocs = {
        "Dinomaly ViT-B, as published": [98.6, 98.6, 98.7],
        "PatchCore, 1% bank": [95.8, 99.2, 94.8],
        "balanced": percent("balanced", "image_auroc", WHOLE_FRAMES),
    }
    rows = [[name, *row, f"**{100 - np.mean(row):.1f}**"] for name, row in aurocs.items()]
    caught = ["Defects that `balanced` catches", *percent("balanced", "recall", WHOLE_FRAMES), ""]
    return table(["Image AUROC, %", *WHOLE_FRAMES, "Mean error"], [*rows, caught])


def verdicts() -> str:
    runs = {name: name for name in PRESETS}
    runs |= {f"balanced, {n} images": f"balanced/images={n}" for n in (32, 8)}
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
    for name, mixed in ACCURACY[f"balanced/{MIXED}"].items():
        clean, found = ACCURACY[f"balanced/{CLEAN}"][name], mixed["defects_left_out"]
        with_defects = found, mixed["left_out"] - found, verdicts_of(mixed)
        rows.append([name, clean["left_out"], verdicts_of(clean), *with_defects])
    head = ["Set", "80 good: left out", "Recall / false rejects, %"]
    return table([*head, "With 20 defects: found", "Good left out", head[-1]], rows)


def curvature() -> str:
    runs = {"-1 (default)": "balanced", "0": "balanced/curvature=0", "+1": "balanced/curvature=1"}
    metrics = ("sp_vae_auroc", "svdd_auroc", "image_auroc")
    rows = ([k, *(f"{error(run, metric):.2f}" for metric in metrics)] for k, run in runs.items())
    return table(["Mean error, %, at curvature", "SP-VAE alone", "SVDDs alone", "Fused"], rows)


def latency() -> str:
    keys = ("p50_ms", "p99_ms", "decode_and_model_ms", "added_ms", "floor_ms", "hit_p50_ms")
    rows = (
        [name, *(row[key] for key in keys), rival, theirs, f"{theirs / row['p50_ms']:.2f} ×"]
        for name, rival in RIVALS.items()
        for row, theirs in [(SPEED["latency"][name], SPEED["peers"][rival]["latency_ms"])]
    )
    head = ["ms", "p50", "p99", "Decode and model", "Service adds", "Floor", "Cache hit"]
    return table([*head, "Peer", "Its forward pass", "Our speed"], rows)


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
    points = {name: (SPEED["latency"][name]["p50_ms"], error(name)) for name in PRESETS}
    for name in PEERS:
        timed = "PatchCore 1%" if name == "PatchCore" else name
        points[timed] = SPEED["peers"][timed]["latency_ms"], error(name)
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for name, point in points.items():
        axes.plot(
            *point, "o" if name in PRESETS else "s", color="C0" if name in PRESETS else "grey"
        )
        axes.annotate(name, point, (6, 5), textcoords="offset points")
    axes.set(xscale="log", xlim=(5, 250), ylabel="Mean error, 1 - image AUROC (%)")
    axes.set_xticks([5, 10, 20, 50, 100, 200], ["5", "10", "20", "50", "100", "200"])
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
    "peers": listing(
        "peers", "anomalib in OpenVINO", {"latency_ms": "ms", "precision": "Precision"}
    ),
}


def main() -> None:
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in DOCS.glob("*.md"):
        page.write_text(marked.sub(lambda m: f"{m[1]}{TABLES[m[2]]()}\n{m[3]}", page.read_text()))
    plot()


if __name__ == "__main__":
    main()
