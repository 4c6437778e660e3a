"""Zones, lessons and thresholds: python -m loadtests.corrections DATA_DIR [SECTION...]"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from loadtests.accuracy import COMPARED, backbone_remembering, fitted, training_files
from loadtests.records import record, run_sections
from models.analysis.evaluation import image_auroc
from models.analysis.labelled import results
from models.images.datasets import Labelled, defect_pixels, labelled_set
from models.images.encoding import png
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.rules import zones_from
from models.storage.lessons import Lesson
from models.storage.model import Model
from models.training.ruling import anchor_from, with_rules
from models.training.teaching import teach

LESSONS, DRAWS = 10, 3
LESSON_SETS = ["mvtec_screw", "mvtec_capsule", *COMPARED]  # visa_fryum has too few escapes.
FEWEST_ESCAPES = 15  # With fewer, almost none would remain to be judged.
FEW_IMAGES = 16, 32, 100
FEW_IMAGE_SETS = ["pcb_tiles", "road_cracks", "magnetic_tile"]
ZONE_IMAGES, MARKED_IMAGES = 80, 20
ZONES = {
    "casting_impeller": "background",
    "mvtec_bottle": "background",
    "mvtec_capsule": "background",
    "mvtec_screw": "background",
    "juice_bottle": "middle",
    "pcb_tiles": "middle",
}


def judged(model: Model, items: Sequence[Labelled]) -> tuple[np.ndarray, np.ndarray]:
    """The scores, and whether each part was stopped."""
    found = [result for _, result in results(Inspector(model), items)]
    return np.array([r.score for r in found]), np.array([r.verdict != "pass" for r in found])


def pixels_of(item: Labelled) -> np.ndarray:
    return np.asarray(Photo(item.file.read_bytes()).decode().convert("RGB"))


def truth_of(item: Labelled) -> np.ndarray:
    photo = Photo(item.file.read_bytes())
    return defect_pixels(item.masks, (photo.height, photo.width))


def bad_lessons(data: Path) -> None:
    """The lessons are drawn from the model's own escapes. The rest of the set is judged."""
    for name in LESSON_SETS:
        model, items = fitted(data / name), labelled_set(data / name)
        bad, row = np.array([item.defective for item in items]), {}
        with backbone_remembering({}):
            before = judged(model, items)
            escapes = np.flatnonzero(bad & ~before[1])
            for draw in range(DRAWS if len(escapes) >= FEWEST_ESCAPES else 0):
                chosen = np.random.default_rng(draw).permutation(escapes)[:LESSONS]
                taught = [items[n] for n in chosen]
                lessons = [Lesson(i.name, i.file.read_bytes(), True, truth_of(i)) for i in taught]
                after, rest = judged(teach(model, lessons)[0], items), bad.copy()
                rest[chosen] = False
                # With the threshold raised, if need be, until no more good parts stop than before.
                cut = np.sort(after[0][~bad])[-1 - before[1][~bad].sum()]
                equal = (rest & (~after[1] | (after[0] <= cut))).sum()
                row["escapes_equal"] = row.get("escapes_equal", 0) + float(equal) / DRAWS
                for when, (scores, stopped) in (("before", before), ("after", after)):
                    judged_rows = rest | ~bad
                    found = {
                        "escapes": (rest & ~stopped).sum(),
                        "false_rejects": stopped[~bad].sum(),
                        "auroc": image_auroc(scores[judged_rows], bad[judged_rows]),
                    }
                    for key, value in found.items():
                        row[f"{key}_{when}"] = row.get(f"{key}_{when}", 0) + float(value) / DRAWS
        if row:
            record("station", ["bad_lessons", name], row | {"good": int((~bad).sum())})


def good_lessons(data: Path) -> None:
    root = data / "casting_impeller"
    items, files = labelled_set(root), training_files(root, 252)
    bad, small = np.array([item.defective for item in items]), fitted(root, 100)

    def measure(label: str, model: Model) -> None:
        scores, stopped = judged(model, items)
        counts = {"caught": int(stopped[bad].sum()), "false_rejects": int(stopped[~bad].sum())}
        row = {"auroc": 100 * image_auroc(scores, bad), **counts}
        record("station", ["good_lessons", label], row)

    measure("Fitted on 100", small)
    for total in (150, 252):
        lessons = [Lesson(file.name, file.read_bytes(), False) for file in files[100:total]]
        measure(f"Fitted on 100, taught {len(lessons)}", teach(small, lessons)[0])
        measure(f"Fitted on {total}", fitted(root, total if total < len(files) else None))


def few_images(data: Path) -> None:
    for images, name in product(FEW_IMAGES, FEW_IMAGE_SETS):
        items = labelled_set(data / name)
        bad = np.array([item.defective for item in items])
        stopped = judged(fitted(data / name, images), items)[1]
        row = {"good": int((~bad).sum()), "stopped": int(stopped[~bad].sum())}
        record("station", ["few_images", str(images), name], row | {"recall": stopped[bad].mean()})


def _painted(model: Model, pixels: np.ndarray, where: str) -> np.ndarray:
    height, width = pixels.shape[:2]
    mask = np.zeros((height, width), np.uint8)
    if where == "middle":
        mask[height * 2 // 5 : height * 3 // 5, width // 3 : width * 2 // 3] = 255
    elif pose := Inspector(model).inspect_pixels(pixels).output.pose:
        outline = [pose.outline.astype(np.int32)]
        mask = ~cv2.polylines(cv2.fillPoly(mask, outline, 255), outline, True, 255, width // 20)
    else:  # These parts are round, and fill the frame.
        mask = ~cv2.circle(mask, (width // 2, height // 2), width // 2, 255, -1)
    return mask


def _scribbled(pixels: np.ndarray, zone: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Thick lines in glaring colours, all over the zone."""
    drawn, size = pixels.copy(), pixels.shape[1::-1]
    for _ in range(12):
        ends = rng.integers(0, size, (2, 2)).tolist()
        cv2.line(drawn, *ends, (255 * rng.integers(0, 2, 3)).tolist(), max(size) // 60)
    return np.where(zone[..., None], drawn, pixels)


def zones(data: Path) -> None:
    """Defects count if their mask lies outside the zone."""
    for name, where in ZONES.items():
        model, rng = fitted(data / name), np.random.default_rng(0)
        items = labelled_set(data / name)
        items = [items[n] for n in rng.permutation(len(items))]
        good, bad = ([i for i in items if i.defective == b][:ZONE_IMAGES] for b in (False, True))
        first = Photo(good[0].file.read_bytes())
        mask = Photo(png(_painted(model, pixels_of(good[0]), where)))
        painted = zones_from(mask, model.spec.frame_size), anchor_from(first, model.spec)
        ruled = with_rules(
            model, replace(model.spec.rules, ignore=painted[0], painted_on=painted[1])
        )
        plain, zoned, placed = Inspector(model), Inspector(ruled), ruled.zones()
        row = dict.fromkeys(("bad", "caught_before", "caught", "stopped_before", "stopped"), 0)
        row |= {"good": len(good), "marked": 0, "marked_stopped": 0}
        for item, result in results(plain, good + bad):
            zone = placed.in_frame(result.output.view, result.output.size, result.output.size) == 1
            if item.masks and (truth_of(item) & zone).any():
                continue
            key, pixels = "caught" if item.defective else "stopped", pixels_of(item)
            passed = zoned.inspect(item.file.read_bytes()).verdict == "pass"
            row["bad"] += item.defective
            row[f"{key}_before"] += result.verdict != "pass"
            row[key] += not passed
            if passed and not item.defective and row["marked"] < MARKED_IMAGES:
                row["marked"] += 1
                marked = zoned.inspect_pixels(_scribbled(pixels, zone, rng))
                row["marked_stopped"] += marked.verdict != "pass"
        record("station", ["zones", f"{name}, {where}"], row | {"reach": ruled.spec.seam.reach})


if __name__ == "__main__":
    run_sections(__doc__, bad_lessons, good_lessons, few_images, zones)
