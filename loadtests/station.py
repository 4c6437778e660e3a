"""Drift, wrong products and commands: python -m loadtests.station DATA_DIR [SECTION...]"""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from loadtests.accuracy import COMPARED, fitted
from loadtests.records import HOME, model_name, record, run_sections
from loadtests.speed import command
from models.analysis.labelled import results
from models.images.datasets import image_files, labelled_set
from models.images.disturbances import blurred, lit, moved
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.drift import cause_of
from models.scoring.output import NetworkOutput
from models.storage.model import Model
from models.training.rounding import RoundingRunner, needs_float32
from service.engine.loaded_model import DRIFT_EVERY
from service.store import Store

ROUNDED_IMAGES = 30
POOL = 20  # Images from which a disturbed stream is drawn.
DRIFTING = [*COMPARED, "mvtec_capsule"]

Scored = tuple[NetworkOutput, float]


def timing(data: Path) -> None:
    root = data / "mvtec_bottle"
    fitted(root)
    name = model_name("balanced", root.name)
    good, bad = (image_files(root / "test" / kind) for kind in ("good", "broken_small"))
    large = HOME / "large"
    (large / "test" / "good").mkdir(parents=True, exist_ok=True)
    for file in good[:4]:
        Image.open(file).resize((6000, 6000)).save(large / "test" / "good" / file.name)
    Image.fromarray(np.tri(600, k=-450, dtype=bool)).save(zone := HOME / "zone.png")
    # Each change starts from the fitted version.
    version, page = str(Store(HOME / "models").find(name)), HOME / "report.html"
    commands = {
        "teach, 20 good images": ("teach", version, "--good", *good),
        "teach, 10 bad images": ("teach", version, "--bad", *bad[:10], "--out", HOME / "lessons"),
        "rules --ignore": ("rules", version, "--ignore", zone),
        "report, 4 images of 6,000 px": ("report", name, large, "--out", page),
        "report, 83 test images": ("report", name, root, "--out", page),
    }
    for label, arguments in commands.items():
        record("station", ["commands", label], command(*arguments))


def first_alarms(
    model: Model, calm: Iterable[Scored], then: Iterable[Scored]
) -> list[tuple[int, str]]:
    """Each evaluation that names a cause, with the number of frames since the change."""
    drift, alarms = model.drift(), []
    for output in calm:
        drift.add(*output)
    for count, output in enumerate(then, 1):
        drift.add(*output)
        if count % DRIFT_EVERY == 0 and (cause := cause_of(drift.strengths())):
            alarms.append((count, cause))
    return alarms


def drift(data: Path) -> None:
    """Streams are drawn, with repeats, from each set's good test images."""
    rng = np.random.default_rng(0)

    def pictures(name: str) -> list[np.ndarray]:
        files = image_files(data / name / "test" / "good")
        return [
            np.asarray(Photo(files[n].read_bytes()).decode().convert("RGB"))
            for n in rng.permutation(len(files))
        ]

    def stream(pool: list[Scored], count: int) -> list[Scored]:
        return [pool[index] for index in rng.integers(0, len(pool), count)]

    def scored(inspector: Inspector, pictures: Iterable[np.ndarray]) -> list[Scored]:
        outputs = (inspector.inspect_pixels(pixels).output for pixels in pictures)
        return [(output, inspector.score_of(output)) for output in outputs]

    for name, other in zip(DRIFTING, np.roll(DRIFTING, 1), strict=True):
        model, images = fitted(data / name), pictures(name)
        inspector = Inspector(model)
        changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "light": partial(lit, gain=0.65),
            "focus": partial(blurred, share=0.01),
            "shift": partial(moved, right=0.03, down=0.02),
            "turn": partial(moved, right=0, down=0, degrees=4),
        }
        pools = {
            cause: [change(pixels) for pixels in images[:POOL]] for cause, change in changes.items()
        }
        pools["product"] = [
            cv2.resize(pixels, model.spec.frame_size) for pixels in pictures(other)[:POOL]
        ]
        calm = scored(inspector, images)
        row: dict[str, object] = {"calm": len(first_alarms(model, [], stream(calm, 5000)))}
        for cause, pool in pools.items():
            outputs = scored(inspector, pool)
            alarms = dict(first_alarms(model, stream(calm, 100), stream(outputs, 200)))
            # From when the right cause is named and stays.
            wrong = [
                count
                for count in range(DRIFT_EVERY, 201, DRIFT_EVERY)
                if alarms.get(count) != cause
            ]
            row[cause] = (
                alarms.get(200, "nothing") if 200 in wrong else max(wrong, default=0) + DRIFT_EVERY
            )
        record("station", ["drift", name], row)


def products(data: Path) -> None:
    """Each model is shown two good parts of every other set, and its own in a mirror."""
    sets = [*DRIFTING, "mvtec_screw", "casting_impeller"]

    def good(name: str, count: int) -> list[np.ndarray]:
        files = image_files(data / name / "test" / "good")[:count]
        return [np.asarray(Photo(file.read_bytes()).decode().convert("RGB")) for file in files]

    for name in sets:
        inspector, items = Inspector(fitted(data / name)), labelled_set(data / name)
        size = inspector.spec.frame_size
        others = (cv2.resize(p, size) for other in sets if other != name for p in good(other, 2))
        groups = {
            "other": map(inspector.inspect_pixels, others),
            "mirrored": (inspector.inspect_pixels(cv2.flip(p, 1)) for p in good(name, 10)),
            "defective": (r for item, r in results(inspector, items) if item.defective),
        }
        row = {key: Counter(result.verdict for result in found) for key, found in groups.items()}
        record("station", ["products", name], row)


def rounding(data: Path) -> None:
    """The largest difference between bfloat16 and float32, divided by 1 + |score|."""
    for name in [*DRIFTING, "mvtec_screw", "casting_impeller"]:
        model = fitted(data / name)
        files = image_files(data / name / "test" / "good")[:ROUNDED_IMAGES]
        exact, rounded = (Inspector(model, "cpu", exact=True) for _ in range(2))
        rounded.runner = RoundingRunner(model)
        a, b = (np.array([r.score for r in one.inspect_files(files)]) for one in (exact, rounded))
        row = {"images": len(files), "float32": needs_float32(model)}
        record("station", ["rounding", name], row | {"most": max(abs(a - b) / (1 + abs(a)))})


if __name__ == "__main__":
    run_sections(__doc__, drift, products, rounding, timing)
