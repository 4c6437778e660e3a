"""The report's pictures, as data URLs."""

import base64
import io
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from matplotlib.figure import Figure

from models.analysis.report.probes import Picture, Spot
from models.scoring import pictures
from models.scoring.masks import Mask

TRAINING, GOOD, DEFECTIVE = "good, in fitting", "good", "defective"
COLOURS = {TRAINING: "#8a949e", GOOD: "#1f77b4", DEFECTIVE: "#d62728"}
PHOTO_SIDE = 320


def url(figure: Figure, kind: str = "png") -> str:
    figure.savefig(file := io.BytesIO(), format=kind, dpi=100)
    return f"data:image/{kind};base64," + base64.b64encode(file.getvalue()).decode()


def _small(pixels: np.ndarray) -> np.ndarray:
    """BGR, from grey or RGB."""
    scale = PHOTO_SIDE / max(pixels.shape[:2])
    size = [max(1, round(scale * side)) for side in pixels.shape[1::-1]]
    small = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(small, cv2.COLOR_GRAY2BGR if small.ndim == 2 else cv2.COLOR_RGB2BGR)


def _jpeg_url(bgr: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(cv2.imencode(".jpg", bgr)[1].data).decode()


def photo(pixels: np.ndarray) -> str:
    return _jpeg_url(_small(pixels))


def with_heat(pixels: np.ndarray, mask: Mask, truth: np.ndarray | None) -> str:
    """The frame, and beside it the frame under its heat map."""
    plain = _small(pixels)
    size = plain.shape[1], plain.shape[0]
    heat = cv2.addWeighted(plain, 0.3, pictures.colours(mask.heat(size)), 0.7, 0)
    if truth is not None:
        small = cv2.resize(truth.view(np.uint8) * 255, size, interpolation=cv2.INTER_AREA)
        pictures.outline(plain, cv2.dilate(small, np.ones((5, 5))))
    return _jpeg_url(np.hstack([plain, heat]))


def scores(groups: Mapping[str, Sequence[float]], threshold: float) -> str:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes, every = figure.subplots(), np.arcsinh([threshold, *np.concatenate(list(groups.values()))])
    edges = np.sinh(np.linspace(every.min() - 0.1, every.max() + 0.1, 50))
    for label, values in groups.items():
        axes.hist(
            values,
            edges.tolist(),
            color=COLOURS[label],
            alpha=0.6,
            label=f"{label} ({len(values)})",
        )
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
    axes.plot(above(good, levels), above(bad, levels), color="grey")
    axes.plot(above(good, now), above(bad, now), "ko", label="threshold")
    axes.set(xlabel="good parts rejected (%)", ylabel="defects caught (%)")
    axes.legend(loc="lower right")
    return url(figure)


def blind_spots(picture: Picture, spots: Sequence[Spot]) -> str:
    figure = Figure(figsize=(4.6, 4.6), layout="constrained")
    axes, (width, height) = figure.subplots(), picture.frame
    step = max(1, max(picture.pixels.shape) // 800)
    axes.imshow(picture.pixels[::step, ::step], extent=(0, width, height, 0))
    worst = max(spot.smallest or np.inf for spot in spots)
    for spot in spots:
        colour = "#ffd54a" if (spot.smallest or np.inf) == worst else "white"
        box = {"boxstyle": "round", "color": colour, "alpha": 0.9}
        axes.text(spot.x, spot.y, str(spot.smallest or "blind"), ha="center", va="center", bbox=box)
    axes.set_axis_off()
    return url(figure, "jpeg")
