"""The tables of `loadtests.corrections` and `loadtests.station`."""

from typing import Any

import numpy as np

from loadtests.markdown import table
from loadtests.records import read

STATION = read("station")


def bad_lessons() -> str:
    def change(row: dict[str, float], key: str, factor: float = 1) -> str:
        return " → ".join(f"{factor * row[f'{key}_{when}']:.1f}" for when in ("before", "after"))

    found = STATION["bad_lessons"]
    shares = {
        name: [row[key] / row["escapes_before"] for key in ("escapes_after", "escapes_equal")]
        for name, row in found.items()
    }
    rows = [
        [
            name,
            change(row, "auroc", 100),
            f"{change(row, 'false_rejects')} of {row['good']}",
            change(row, "escapes"),
            *(f"{share:.0%}" for share in shares[name]),
        ]
        for name, row in found.items()
    ]
    rows.append(["Mean", "", "", "", *(f"**{m:.0%}**" for m in np.mean([*shares.values()], 0))])
    head = ["Set", "Image AUROC, %", "False rejects", "Escapes", "Share left"]
    return table([*head, "With no more false rejects"], rows)


def few_images() -> str:
    def cells(sets: dict[str, Any]) -> list[str]:
        stopped, good = (sum(row[key] for row in sets.values()) for key in ("stopped", "good"))
        each = (f"{r['stopped']} of {r['good']} / {r['recall']:.0%}" for r in sets.values())
        return [*each, f"**{stopped / good:.1%}**"]

    found = STATION["few_images"]
    rows = ([images, *cells(sets)] for images, sets in found.items())
    return table(["Images", *next(iter(found.values())), "Good parts not passed, pooled"], rows)


def zones() -> str:
    rows = (
        [
            label,
            f"{row['caught_before']} → {row['caught']} of {row['bad']}",
            f"{row['stopped_before']} → {row['stopped']} of {row['good']}",
            f"{row['marked_stopped']} of {row['marked']}",
            f"{row['reach']:g}",
        ]
        for label, row in STATION["zones"].items()
    )
    head = ["Set and zone", "Defects caught", "Good parts not passed", "Not passed when marked"]
    return table([*head, "Margin, patches"], rows)


def rounding() -> str:
    found = STATION["rounding"].items()
    rows = ([name, row["images"], f"{row['most']:.3f}", row["float32"]] for name, row in found)
    return table(["Set", "Images", "Largest difference", "Computed in float32"], rows)


def products() -> str:
    def share(verdicts: dict[str, int], *wanted: str) -> str:
        return f"{sum(verdicts.get(one, 0) for one in wanted)} of {sum(verdicts.values())}"

    rows = (
        [
            name,
            share(row["other"], "uninspectable"),
            share(row["other"], "pass"),
            share(row["defective"], "uninspectable"),
            share(row["mirrored"], "pass"),
        ]
        for name, row in STATION["products"].items()
    )
    head = ["Model", "Other products: uninspectable", "Passed", "Own defects: uninspectable"]
    return table([*head, "Mirror images passed"], rows)
