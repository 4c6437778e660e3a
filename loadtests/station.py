"""Teaching and drift on real images: python -m loadtests.station DATA_DIR [SECTION...]"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from loadtests.accuracy import COMPARED, backbone_remembering
from loadtests.records import HOME, record
from loadtests.speed import command
from models.analysis.evaluation import image_auroc
from models.errors import GyroscanError, or_raise
from models.images.datasets import defect_pixels, image_files, labelled_set
from models.images.disturbances import blurred, lit, moved
from models.images.encoding import bmp
from models.images.photo import Photo
from models.inspector import Inspector
from models.scoring.drift import Drift, cause_of
from models.scoring.output import NetworkOutput
from models.scoring.rules import Rules
from models.storage.model import Model
from models.training.fit import fit
from models.training.presets import PRESETS
from models.training.teaching import Lesson, teach
from service.engine.loaded_model import DRIFT_EVERY
from service.store import Store

POOL = 40  # Images from which a disturbed stream is drawn.


def fitted(root: Path) -> Model:
    store = Store(HOME / "models")
    if root.name not in store.names():
        store.add(
            root.name, fit(image_files(root / "train" / "good"), PRESETS["balanced"], Rules()).model
        )
    return store.find(root.name).load()


def teaching(data: Path) -> None:
    """The lessons are the model's own mistakes, in random order; the rest of the set is judged."""
    for name in ("magnetic_tile", "pcb_tiles"):
        model, items = fitted(data / name), labelled_set(data / name)
        bad = np.array([item.defective for item in items])

        def judged(
            model: Model, files: Sequence[Path] = [item.file for item in items]
        ) -> np.ndarray:
            results = map(or_raise, Inspector(model).inspect_files(files))
            return np.array([(result.score, result.verdict != "pass") for result in results]).T

        with backbone_remembering({}):
            before = judged(model)
            mistakes = iter(np.random.default_rng(0).permutation(np.flatnonzero(before[1] != bad)))
            untaught, refused = np.ones(len(items), bool), 0
            for count in (5, 20):
                while (~untaught).sum() < count:
                    item = items[row := next(mistakes)]
                    photo = Photo(item.file.read_bytes())
                    shape = photo.height, photo.width
                    mask = defect_pixels(item.masks, shape) if item.masks else None
                    untaught[row] = False
                    try:
                        model = teach(
                            model,
                            [Lesson(item.file.name, item.file.read_bytes(), item.defective, mask)],
                        )[0]
                    except GyroscanError:
                        refused += 1
                row = {"good_lessons": int((~untaught & ~bad).sum()), "refused": refused}
                for when, (scores, stopped) in (("before", before), ("after", judged(model))):
                    row[when] = {
                        "auroc": image_auroc(scores[untaught], bad[untaught]),
                        "recall": float(stopped[untaught & bad].mean()),
                        "false_reject_rate": float(stopped[untaught & ~bad].mean()),
                    }
                record("station", ["teaching", f"{name}, {count} lessons"], row)


def timing(data: Path) -> None:
    root = data / "mvtec_bottle"
    fitted(root)
    good, bad = (image_files(root / "test" / kind)[:5] for kind in ("good", "broken_small"))
    record(
        "station",
        ["commands", "teach, 10 images"],
        command("teach", root.name, "--good", *good, "--bad", *bad),
    )
    record(
        "station",
        ["commands", "report, with 83 test images"],
        command("report", root.name, root, "--out", HOME / "report.html"),
    )


def first_alarms(
    model: Model, calm: Iterable[NetworkOutput], then: Iterable[NetworkOutput]
) -> list[tuple[int, str]]:
    """Each evaluation that names a cause, with the number of frames since the change."""
    drift, alarms = Drift(model.evidence), []
    for output in calm:
        drift.add(output)
    for count, output in enumerate(then, 1):
        drift.add(output)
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

    def stream(pool: list[NetworkOutput], count: int) -> list[NetworkOutput]:
        return [pool[index] for index in rng.integers(0, len(pool), count)]

    for name, other in zip(COMPARED, np.roll(COMPARED, 1), strict=True):
        model, images = fitted(data / name), pictures(name)
        inspector = Inspector(model)
        changes: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            "light": partial(lit, gain=0.65),
            "focus": partial(blurred, share=0.01),
            "shift": partial(moved, right=0.03, down=0.02),
        }
        pools = {
            cause: [change(pixels) for pixels in images[:POOL]] for cause, change in changes.items()
        }
        pools["product"] = [
            cv2.resize(pixels, model.spec.frame_size) for pixels in pictures(other)[:POOL]
        ]
        calm = [inspector.inspect(bmp(pixels)).output for pixels in images]
        row: dict[str, object] = {"calm": len(first_alarms(model, [], stream(calm, 5000)))}
        for cause, pool in pools.items():
            outputs = [inspector.inspect(bmp(pixels)).output for pixels in pool]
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


def main() -> None:
    sections = {section.__name__: section for section in (teaching, drift, timing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", default=list(sections), help=", ".join(sections))
    options = parser.parse_args()
    for section in options.sections:
        sections[section](options.data)


if __name__ == "__main__":
    main()
