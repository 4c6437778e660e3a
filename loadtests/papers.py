"""The two papers' experiments: python -m loadtests.papers DATA_DIR [SECTION...] [--epochs N,N,N]"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from skimage.filters import threshold_multiotsu
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import normalized_mutual_info_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from loadtests.drawn_slides import TILE, write_slide
from loadtests.records import HOME, WORK, record
from loadtests.speed import command
from models.analysis.evaluation import Outcome, evaluate, image_auroc
from models.errors import or_raise
from models.images.datasets import Labelled, image_files, labelled_set
from models.images.photo import Photo
from models.inspector import PIXEL_MAP_CUT, Inspector
from models.pathology.clustering import kmeans
from models.pathology.segmenter import BACKGROUND, Segmenter
from models.scoring.result import Inspection
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training.fit import fit
from models.training.paper_learner import Schedule
from models.training.presets import PAPER, PRESETS
from service.launch import served
from service.store import Store

# Each row's label, model and curvature. The paper trains its SVDD in the ball alone.
ROWS = {
    "flat": ("SP-VAE, Euclidean", "sp_vae", 0.0),
    "sphere": ("SP-VAE, Projected sphere", "sp_vae", 1.0),
    "ball": ("SP-VAE, Poincaré ball", "sp_vae", -1.0),
    "svdd": ("SVDD, Poincaré ball", "svdd", -1.0),
}


def inspected(model: Model, files: list[Path]) -> list[Inspection]:
    return [or_raise(result) for result in Inspector(model).inspect_files(files)]


def stored(name: str, model: Model) -> None:
    store = Store(HOME / "models")
    store.activate(store.add(name, model))


def alone(
    model: Model, head: str, items: list[Labelled], results: list[Inspection]
) -> dict[str, Any]:
    """One of the paper's models, cut at the 90th percentile of its held-out good images."""
    radius = np.quantile(model.evidence[f"score_{head}"], 0.9)
    scores = [model.spec.network.raw_scores(result.output.arrays)[head] for result in results]
    row = {}
    for name, (mean, deviation) in model.spec.pixel_levels.items():
        maps = (result.output.arrays[name] for result in results)
        outcomes = (
            Outcome(s, s <= radius, m, m > mean + PIXEL_MAP_CUT * deviation)
            for s, m in zip(scores, maps, strict=True)
        )
        metrics = evaluate(items, outcomes)
        row |= {key: metrics[key] for key in ("precision", "recall", "f1", "image_auroc")}
        row |= {f"iou_{name}": metrics["iou"]} if head == "sp_vae" else {}
    return row


def tables(options: argparse.Namespace) -> None:
    for name in options.sets:
        root = options.data / name
        items, good = labelled_set(root), image_files(root / "train" / "good")
        files, everything = [item.file for item in items], np.ones((128, 128), np.float32)
        flagged = evaluate(items, (Outcome(0, False, everything, everything) for _ in items))
        record("papers", ["tables", name, "Flag everything"], flagged)
        if "balanced" in options.rows:
            results = inspected(fit(good, PRESETS["balanced"], Rules(0.1)).model, files)
            metrics = evaluate(items, map(Outcome.of, results))
            record("papers", ["tables", name, "balanced"], metrics)
        for row in (row for row in options.rows if row in ROWS):
            (label, head, k), schedule = ROWS[row], options.epochs
            if head == "svdd":
                epochs = f"{schedule.autoencoder_epochs} + {schedule.svdd_epochs}"
                schedule = replace(schedule, vae_epochs=0)
            else:
                epochs = str(schedule.vae_epochs)
                schedule = replace(schedule, autoencoder_epochs=0, svdd_epochs=0)
            model = fit(good, replace(PAPER.adapted(None, k), schedule=schedule), Rules(0.1)).model
            stored(f"{row}-{name}", model)
            metrics = alone(model, head, items, inspected(model, files))
            record("papers", ["tables", name, label], metrics | {"epochs": epochs})


def tissue(options: argparse.Namespace) -> None:
    data = options.data
    train, test = (image_files(data / "tissue_tiles" / part) for part in ("train", "test"))
    # "complex" is stroma with single tumour cells, so it is neither normal nor plain tumour.
    normal = [file for file in train if file.parent.name not in ("tumor", "complex")]
    stored("tissue", fit(normal, PRESETS["balanced"], Rules(0.1)).model)
    with served(["tissue"], WORK / "tissue.log", {"BENTOML_HOME": str(HOME)}) as service:
        embedded = {
            file: service.client.post("/embed", content=file.read_bytes()) for file in train + test
        }
        scored = [service.client.post("/score", content=file.read_bytes()).json() for file in test]
    kinds = np.array([file.parent.name for file in test])
    scores, stopped = np.array([(r["score"], r["verdict"] != "pass") for r in scored]).T
    judged = kinds != "complex"
    flagging = {"auroc": image_auroc(scores[judged], kinds[judged] == "tumor")}
    record(
        "papers",
        ["tumour"],
        flagging | {kind: float(stopped[kinds == kind].mean()) for kind in sorted(set(kinds))},
    )

    def table(files: list[Path]) -> tuple[list[list[float]], list[str]]:
        return [embedded[f].raise_for_status().json()["embedding"] for f in files], [
            f.parent.name for f in files
        ]

    classifier = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000)).fit(
        *table(train)
    )
    points, labels = table(test)
    auc = roc_auc_score(labels, classifier.predict_proba(points), multi_class="ovr")
    record(
        "papers",
        ["embedding"],
        {"auc": float(auc), "accuracy": float(classifier.score(points, labels))},
    )


def segmentation(options: argparse.Namespace) -> None:
    data = options.data

    def colour_kmeans(photo: Photo, clusters: int) -> np.ndarray:
        pixels = torch.tensor(np.asarray(photo.decode())).flatten(0, 1).float()
        centres = kmeans(pixels[::10], clusters)[1]
        return torch.cdist(pixels, centres).argmin(1).numpy()

    def otsu(photo: Photo, clusters: int) -> np.ndarray:
        grey = np.asarray(photo.decode().convert("L"))
        return np.digitize(grey, threshold_multiotsu(grey, clusters))

    methods = {
        "Default": lambda photo, c: Segmenter.learn(photo, c, False, BACKGROUND).segment(photo),
        "`--paper`": lambda photo, c: Segmenter.learn(photo, c, True, BACKGROUND).segment(photo),
        "k-means on colour": colour_kmeans,
        "Multi-level Otsu": otsu,
    }
    for label, method in methods.items():
        for name in ("tissue_mosaics", "glands"):
            values = []
            for file in image_files(data / name / "images"):
                truth = np.asarray(Image.open(data / name / "labels" / f"{file.stem}.png"))
                found = method(Photo(file.read_bytes()), len(np.unique(truth)))
                values.append(normalized_mutual_info_score(truth.ravel(), found.ravel()))
            record("papers", ["nmi", label, name], float(np.mean(values)))


def timing(options: argparse.Namespace) -> None:
    data = options.data
    image, out = WORK / "slice.png", WORK / "labels.png"
    Image.open(image_files(data / "tissue_mosaics" / "images")[0]).resize((2000, 1000)).save(image)
    for flags in ([], ["--paper"]):
        cost = command("segment", image, "--clusters", "3", "--out", out, *flags)
        record("papers", ["commands", " ".join(["segment", *flags]) + ", 2,000 × 1,000 px"], cost)

    real = data / "slide" / "CMU-1-Small-Region.svs"
    command("slide", "fit", real, "--name", "slide", "--preset", "fast")
    files = image_files(data / "tissue_tiles" / "test" / "mucosa")[:8]
    kinds = np.stack([Image.open(file).resize((TILE, TILE)) for file in files])
    for across in (49, 98, 196):
        # One tile in 49 is tissue, at every size.
        write_slide(
            WORK / "drawn.svs", across, kinds, lambda y, x: -1 if y % 7 or x % 7 else (x + y) % 8
        )
        cost = command("slide", "score", "slide", WORK / "drawn.svs", "--out", WORK / "slide")
        record("papers", ["commands", f"slide score, {across * TILE:,} px a side"], cost)


def main() -> None:
    sections = {section.__name__: section for section in (tables, tissue, segmentation, timing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    parser.add_argument("--epochs", type=Schedule.parse, default=Schedule())
    parser.add_argument("--sets", nargs="+", default=["road_cracks", "pcb_tiles"])
    rows = ["balanced", *ROWS]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    options = parser.parse_args()
    WORK.mkdir(exist_ok=True)
    for section in options.sections:
        sections[section](options)


if __name__ == "__main__":
    main()
