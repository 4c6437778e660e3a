"""Collects the report's results, and renders them as one self-contained HTML page."""

from collections.abc import Iterable, Sequence
from datetime import date
from itertools import islice
from typing import Any

import jinja2
import numpy as np

from models.analysis import labelled, latent_space
from models.analysis.evaluation import image_auroc
from models.analysis.labelled import Scored
from models.analysis.report import charts, probes
from models.analysis.report.probes import Picture
from models.images.datasets import Labelled, defect_pixels
from models.images.photo import Photo
from models.inspector import Inspector
from models.progress import Progress
from models.storage.model import Model

TRIED_IMAGES = 8
PICTURED_MISTAKES = 24  # Of each sort. All are listed.
# Training images above this score are shown, even if they are below the threshold.
SUSPECT_SCORE = 3.5


def _suspects(model: Model) -> list[dict[str, Any]]:
    """Training images that `fit` left out or that scored high, unless they were taught since."""
    evidence, kept, scores = model.evidence, model.training_images, model.held_out_scores()
    names = evidence["names"].tobytes().decode().split("\0")
    taught = {model.training_row(lesson.image) for lesson in model.lessons}
    found = [
        {
            "name": names[row],
            "score": scores[row] if row < kept else None,
            "picture": charts.photo(Photo(evidence[f"image_{n}"].tobytes()).pixels()),
        }
        for n, row in enumerate(evidence["image_rows"].tolist())
        if row not in taught
        and (row >= kept or scores[row] > min(model.spec.threshold, SUSPECT_SCORE))
    ]
    return sorted(found, key=lambda suspect: -(suspect["score"] or np.inf))


def _measured(model: Model, inspector: Inspector, rows: Sequence[Scored]) -> dict[str, Any]:
    def pictured(row: Scored) -> tuple[Scored, str]:
        picture, masks = Picture.of(row.item.file.read_bytes(), model), row.item.masks
        truth = defect_pixels(masks, picture.frame[::-1]) if masks else None
        return row, charts.with_heat(picture.pixels, picture.inspect(inspector).mask, truth)

    good, bad = ([row for row in rows if row.item.defective == wanted] for wanted in (False, True))
    found: dict[str, Any] = {
        "false_rejects": labelled.stopped(good),
        "caught": labelled.stopped(bad),
        "kinds": labelled.by_kind(rows),
        "mistakes": [
            (title, len(all_rows), wrong, list(map(pictured, wrong[:PICTURED_MISTAKES])))
            for title, all_rows, wrong in zip(
                ("Defects that passed", "Good parts that did not pass"),
                (bad, good),
                labelled.mistakes(rows),
                strict=True,
            )
        ],
    }
    if good and bad:
        found["auroc"] = image_auroc((r.score for r in rows), (r.item.defective for r in rows))
        scores = [row.score for row in good], [row.score for row in bad]
        found["roc"] = charts.roc(*scores, inspector.threshold)
    return found


def _trials(model: Model, inspector: Inspector, rows: Sequence[Scored]) -> dict[str, Any]:
    """On good images of the labelled set if it has any, and otherwise on stored ones."""
    unseen = [row.item.file for row in rows if not row.item.defective and not row.is_mistake]
    pictures: Iterable[Picture] = (Picture.of(file.read_bytes(), model) for file in unseen)
    if not unseen:
        stored = (
            Picture(np.asarray(image.convert("RGB")), (plan.width, plan.height))
            for image, plan in model.good_images()
        )
        pictures = (one for one in stored if one.inspect(inspector).verdict == "pass")
    if not (tried := list(islice(pictures, TRIED_IMAGES))):
        return {}
    points, spots = probes.places(model, inspector, tried[0]), []
    for label, contrast in probes.CONTRASTS.items():
        found = probes.spots(inspector, tried[0], points, contrast)
        sizes = sorted((spot.smallest for spot in found), key=lambda size: size or np.inf)
        picture = charts.blind_spots(tried[0], found)
        spots.append({"label": label, "contrast": contrast, "sizes": sizes, "picture": picture})
    tolerance = probes.tolerance(inspector, tried)
    return {"spots": spots, "tolerance": tolerance, "images": len(tried), "unseen": bool(unseen)}


def render(
    label: str,
    model: Model,
    set_name: str | None,
    items: Sequence[Labelled],
    device: str,
    progress: Progress,
) -> str:
    inspector, spec, fresh = Inspector(model, device), model.spec, labelled.untaught(model, items)
    rows, points = [], list(model.evidence["embeddings"])
    groups = [charts.TRAINING] * len(points)
    scores = {charts.TRAINING: spec.calibration.scores}
    for item, result in progress(labelled.results(inspector, fresh), "Scoring", len(fresh)):
        rows.append(Scored.of(item, result))
        points.append(result.output.embedding())
        groups.append(charts.DEFECTIVE if item.defective else charts.GOOD)
        scores.setdefault(groups[-1], []).append(result.score)
    disc = latent_space.Disc(
        spec.projection(np.array(points)), "The SP-VAE, by the model's stored projection"
    )

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("models.analysis", "report"), autoescape=True
    )
    return pages.get_template("page.html").render(
        label=label,
        today=date.today(),
        spec=spec,
        set_name=set_name,
        left_out=len(items) - len(fresh),
        lessons=[lesson.bad for lesson in model.lessons],
        expected=spec.calibration.p_value(spec.threshold),
        colours=charts.COLOURS,
        scores=charts.scores(scores, spec.threshold),
        suspects=_suspects(model),
        trials=_trials(model, inspector, rows),
        disc=charts.url(latent_space.disc_figure(disc, groups, charts.COLOURS)),
        measured=rows and _measured(model, inspector, rows),
    )
