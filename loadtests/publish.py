"""Writes results/ into the marked tables and the plot of docs/: python -m loadtests.publish"""

import re
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from loadtests.accuracy import (
    LIMITED,
    WHOLE_FRAMES,
)
from loadtests.accuracy_tables import (
    ACCURACY,
    LABELS,
    QUOTED,
    auroc,
    caught,
    curvature,
    disturbed,
    error,
    mixed_in,
    pixels,
    two_models,
    verdicts,
    whole_frames,
)
from loadtests.kinds import TARGET_SETS
from loadtests.markdown import cell, table
from loadtests.records import HERE, read
from loadtests.speed import TIMED
from loadtests.station_tables import bad_lessons, few_images, products, rounding, zones

DOCS = HERE.parent / "docs"
SPEED = read("speed")
DRIFTS = "light", "focus", "shift", "turn", "product"
COST = {"seconds": "Seconds", "peak_mib": "Peak memory, MiB"}


def latency() -> str:
    keys = ("p50_ms", "p99_ms", "decode_and_model_ms", "added_ms", "floor_ms", "hit_p50_ms")
    rows = []
    for (run, name), rival in TIMED.items():
        row, theirs = SPEED["latency"][run][name], SPEED["peers"][rival]["latency_ms"]
        ours = LABELS.get(run, run), name, ACCURACY[run][name]["patches"], *(row[k] for k in keys)
        rows.append([*ours, rival, f"{theirs / row['p50_ms']:.2f} ×"])
    head = ["ms", "Frames", "Patches", "p50", "p99", "Decode and model", "Service adds", "Floor"]
    return table([*head, "Cache hit", "Peer", "Our speed"], rows)


def kinds() -> str:
    shares = {
        "rejected": "Defects rejected",
        "hyperbolic": "Right kind",
        "euclidean": "Euclidean control",
        "new_is_unknown": "A new kind is `unknown`",
        "purity": "Purity of groups",
    }
    found = read("kinds")
    mean = {key: np.mean([found[name][key] for name in TARGET_SETS]) for key in shares}
    rows = [(f"{name}, {row['kinds']} kinds", row) for name, row in found.items()]
    rows.insert(len(TARGET_SETS), ("Mean of these four", mean))
    return table(
        ["%", *shares.values()],
        ([name, *(f"{100 * row[k]:.1f}" for k in shares)] for name, row in rows),
    )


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
            row.get("epochs", ""),
            *(shown(row, key) for key in ("image_auroc", "precision", "recall", "f1")),
            shown(row, "iou", "iou_reconstruction", "iou_gradient"),
        ]
        for name, found in read("papers")["tables"].items()
        for label, row in found.items()
    )
    return table(["Set", "Model", "Epochs", "AUROC", "Precision", "Recall", "F1", "IoU"], rows)


def nmi() -> str:
    rows = (
        [method, *(f"{value:.3f}" for value in row.values())]
        for method, row in read("papers")["nmi"].items()
    )
    return table(["NMI", "tissue_mosaics", "glands"], rows)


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
            bad_lessons,
            few_images,
            zones,
            products,
            rounding,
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
        {"miss": "`/score` miss", "hit": "`/score` hit", "mask": "`/mask` hit"},
        "request_path",
    ),
    "ceiling": listing(
        "ceiling",
        "600 px frames",
        {
            "per_second": "Frames a second",
            "worker_ms": "CPU ms in a worker",
            "server_ms": "CPU ms in the batch server",
        },
        "request_path",
    ),
    "float32_latency": listing(
        "latency",
        "Model",
        {"p50_ms": "p50, ms", "p99_ms": "p99, ms", "peer": "Peer", "speed": "Our speed"},
        "request_path",
    ),
    "float32_peers": listing("peers", "anomalib", {"latency_ms": "ms"}, "request_path"),
    "busy": listing(
        "busy",
        "Mean time",
        {"quiet": "Quiet", "busy": "Beside a busy process", "ratio": "Ratio"},
        "request_path",
    ),
    "commands": listing("commands", "Command", COST),
    "kinds": kinds,
    "line_drill": lambda: table(["", "Count"], read("line")["drill"].items()),
    "line_added": listing(
        "added",
        "Frame",
        {"request": "Bare request, ms", "line": "Through the line, ms", "added": "Added, ms"},
        "line",
    ),
    "history_overhead": listing(
        "overhead",
        "Model and frames",
        {
            "kept_percent": "Images kept, %",
            "without": "Without, ms",
            "with": "With, ms",
            "p50_percent": "Added, %",
            "mean_percent": "Added to the mean, %",
        },
        "history",
    ),
    "history_pages": listing(
        "pages", "Search", {"sqlite": "SQLite", "postgresql": "PostgreSQL"}, "history"
    ),
    "history_commands": listing("commands", "Command", COST, "history"),
    "paper_commands": listing("commands", "Command", COST, "papers"),
    "station_commands": listing("commands", "Command", COST, "station"),
    "good_lessons": listing(
        "good_lessons",
        "casting_impeller",
        {"auroc": "Image AUROC, %", "caught": "Caught, of 91", "false_rejects": "Stopped, of 80"},
        "station",
    ),
    "drift": listing(
        "drift",
        "Set",
        {"calm": "Alarms in 5,000 undisturbed frames", **{c: c.title() for c in DRIFTS}},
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
