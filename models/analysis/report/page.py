"""Collects the report's results, and renders them as one self-contained HTML page."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
from scipy.stats import binomtest

from models.analysis import latent_space
from models.analysis.evaluation import image_auroc
from models.analysis.report import charts, probes
from models.errors import or_raise
from models.images.datasets import Labelled
from models.images.photo import Photo
from models.inspector import Inspector
from models.progress import Progress
from models.scoring import pictures
from models.scoring.result import Inspection
from models.storage.model import Model

TRIED_IMAGES = 8
MISTAKES = 6
# Training images above this score are shown, even if they are below the threshold.
SUSPECT_SCORE = 3.5


@dataclass(frozen=True)
class Rate:
    count: int
    of: int

    def __str__(self) -> str:
        low, high = binomtest(self.count, self.of).proportion_ci(0.95)
        interval = f"95% interval {low:.1%} to {high:.1%}"
        return f"{self.count / self.of:.1%} ({self.count} of {self.of}; {interval})"


@dataclass(frozen=True)
class Scored:
    item: Labelled
    score: float
    passed: bool
    embedding: np.ndarray


def _pixels(image: bytes, model: Model) -> np.ndarray:
    return np.asarray(Photo(image).decode(model.spec.levels).convert("RGB"))


def _stored_image(model: Model, index: int) -> np.ndarray:
    """A stored training image, resized to its original size."""
    image = Photo(model.evidence[f"image_{index}"].tobytes()).decode().convert("RGB")
    return np.asarray(image.resize(model.evidence["image_sizes"][index].tolist()))


def _suspects(model: Model) -> list[dict[str, Any]]:
    """Training images that `fit` left out, and those that scored high."""
    evidence, scores = model.evidence, model.spec.calibration.scores
    names = evidence["names"].tobytes().decode().split("\0")
    found = [
        {
            "name": names[row],
            "score": scores[row] if row < len(scores) else None,
            "picture": charts.photo(_stored_image(model, index)[..., ::-1]),
        }
        for index, row in enumerate(evidence["image_rows"].tolist())
        if row >= len(scores) or scores[row] > min(model.spec.threshold, SUSPECT_SCORE)
    ]
    return sorted(found, key=lambda suspect: -(suspect["score"] or np.inf))


def _labelled(
    model: Model, inspector: Inspector, good: list[Scored], bad: list[Scored]
) -> dict[str, Any]:
    def shown(row: Scored) -> dict[str, Any]:
        image = row.item.file.read_bytes()
        result: Inspection = inspector.inspect(image)
        picture = charts.photo(pictures.overlay(result.mask, _pixels(image, model)))
        return {
            "name": f"{row.item.file.parent.name}/{row.item.file.name}",
            "result": result,
            "picture": picture,
        }

    missed = sorted((row for row in bad if row.passed), key=lambda row: row.score)
    stopped = sorted((row for row in good if not row.passed), key=lambda row: -row.score)
    found: dict[str, Any] = {
        "false_rejects": good and Rate(len(stopped), len(good)),
        "recall": bad and Rate(len(bad) - len(missed), len(bad)),
        "mistakes": {"Defects that passed": missed, "Good parts that did not pass": stopped},
    }
    found["mistakes"] = {
        title: [shown(row) for row in rows[:MISTAKES]] for title, rows in found["mistakes"].items()
    }
    if good and bad:
        found["auroc"] = image_auroc(
            (r.score for r in good + bad), (r.item.defective for r in good + bad)
        )
        found["roc"] = charts.roc(
            [r.score for r in good], [r.score for r in bad], inspector.threshold
        )
    return found


def render(
    label: str, model: Model, items: Sequence[Labelled], device: str, progress: Progress
) -> str:
    inspector, spec = Inspector(model, device), model.spec
    results = map(
        or_raise, progress(inspector.inspect_files([i.file for i in items]), "Scoring", len(items))
    )
    scored = [
        Scored(item, r.score, r.verdict == "pass", r.output.embedding())
        for item, r in zip(items, results, strict=True)
    ]
    good, bad = (
        [row for row in scored if row.item.defective == wanted] for wanted in (False, True)
    )

    unseen = [row.item.file for row in good if row.passed][:TRIED_IMAGES]
    ordinary = np.flatnonzero(model.evidence["image_rows"] < len(spec.calibration.scores))
    images = [_pixels(file.read_bytes(), model) for file in unseen]
    images = images or [_stored_image(model, index) for index in ordinary[:TRIED_IMAGES]]
    passing = next((p for p in images if inspector.inspect_pixels(p).verdict == "pass"), None)
    spots = [] if passing is None else probes.spots(inspector, passing)

    groups = {"good, held out in fitting": spec.calibration.scores}
    groups |= {
        name: [row.score for row in rows]
        for name, rows in (("good", good), ("defective", bad))
        if rows
    }
    points = np.array([*model.evidence["embeddings"], *(row.embedding for row in scored)])
    kinds = ["training"] * (len(points) - len(scored)) + [
        row.item.file.parent.name for row in scored
    ]
    disc = latent_space.Disc(
        spec.projection(points), "The SP-VAE, by the model's stored projection"
    )
    above = sum(score > spec.threshold for score in spec.calibration.scores)

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("models.analysis", "report"), autoescape=True
    )
    return pages.get_template("page.html").render(
        label=label,
        spec=spec,
        lessons=len(model.evidence.get("lessons_bad", ())),
        expected=spec.calibration.p_value(spec.threshold),
        held_out=Rate(above, len(spec.calibration.scores)),
        scores=charts.scores(groups, spec.threshold),
        suspects=_suspects(model),
        sizes=sorted(spot.smallest for spot in spots if spot.smallest),
        spots=spots,
        spots_picture=passing is not None and charts.blind_spots(passing, spots),
        contrast=probes.CONTRAST,
        tried=len(images),
        unseen=bool(unseen),
        tolerance=probes.tolerance(inspector, images),
        disc=charts.url(latent_space.disc_figure(disc, kinds)),
        labelled=scored and _labelled(model, inspector, good, bad),
    )
