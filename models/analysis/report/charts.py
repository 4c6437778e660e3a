"""The report's pictures, as data URLs."""

import base64
import io
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib.figure import Figure

from models.analysis.report.probes import Spot


def url(figure: Figure) -> str:
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def photo(bgr: np.ndarray) -> str:
    scale = min(1.0, 320 / max(bgr.shape[:2]))
    size = [max(1, round(scale * side)) for side in bgr.shape[1::-1]]
    small = cv2.imencode(".jpg", cv2.resize(bgr, size, interpolation=cv2.INTER_AREA))[1]
    return "data:image/jpeg;base64," + base64.b64encode(small.tobytes()).decode()


def scores(groups: Mapping[str, Sequence[float]], threshold: float) -> str:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, every = figure.subplots(), np.arcsinh([threshold, *np.concatenate(list(groups.values()))])
    edges = np.sinh(np.linspace(every.min() - 0.1, every.max() + 0.1, 50))
    for label, values in groups.items():
        axes.hist(values, edges.tolist(), alpha=0.6, label=f"{label} ({len(values)})")
    axes.axvline(threshold, color="black", label="threshold")
    ticks = [t for t in (-2, -1, 0, 1, 2, 3, 5, 10, 20, 50, 100, 300) if edges[0] < t < edges[-1]]
    axes.set(xscale="asinh", xlabel="score", ylabel="images", xticks=ticks, xticklabels=ticks)
    figure.legend(loc="outside upper center", ncols=4)
    return url(figure)


def roc(good: Sequence[float], bad: Sequence[float], threshold: float) -> str:
    def above(values: Sequence[float], levels: np.ndarray) -> np.ndarray:
        return 100 - 100 * np.searchsorted(np.sort(values), levels, "right") / len(values)

    figure = Figure(figsize=(4.6, 4), layout="constrained")
    axes, levels, now = figure.subplots(), np.unique([-np.inf, *good, *bad]), np.array([threshold])
    axes.plot(above(good, levels), above(bad, levels))
    axes.plot(above(good, now), above(bad, now), "ko", label="threshold")
    axes.set(xlabel="good parts rejected (%)", ylabel="defects caught (%)")
    axes.legend(loc="lower right")
    return url(figure)


def blind_spots(pixels: np.ndarray, spots: Sequence[Spot]) -> str:
    figure = Figure(figsize=(5.5, 5.5), layout="constrained")
    axes, (height, width) = figure.subplots(), pixels.shape[:2]
    step = max(1, max(height, width) // 800)
    axes.imshow(pixels[::step, ::step], extent=(0, width, height, 0))
    for spot in spots:
        box = {"boxstyle": "round", "color": "white" if spot.smallest else "#ff8080", "alpha": 0.9}
        axes.text(spot.x, spot.y, str(spot.smallest or "blind"), ha="center", va="center", bbox=box)
    axes.set_axis_off()
    return url(figure)
