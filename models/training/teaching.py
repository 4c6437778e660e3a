"""Corrects a model from a few images, without its training folder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from models.detectors.features import FeatureConfig
from models.errors import GyroscanError, naming
from models.images.photo import Photo
from models.inspector import Inspector
from models.progress import Progress
from models.scoring.result import Inspection
from models.storage.lessons import Lesson, lesson_arrays
from models.storage.model import Model
from models.training.bad_lessons import with_defects
from models.training.defects import Defect
from models.training.good_lessons import Reading, with_good_lessons

MOST_BYTES = 256 * 2**20
ROUNDS = 3  # A lesson that still gets the wrong verdict is learnt again, more fully.


@dataclass(frozen=True)
class Learnt:
    result: Inspection  # Of the corrected model.
    area: np.ndarray | None  # For a bad lesson, the pixels that were learnt as a defect.


def passing_defects(model: Model, device: str) -> list[str]:
    """The names of the taught defects that this model lets pass."""
    defects = [lesson for lesson in model.lessons if lesson.bad]
    if not defects:
        return []
    inspector = Inspector(model, device)
    return [one.name for one in defects if inspector.inspect(one.image).verdict == "pass"]


@torch.no_grad()
def teach(
    model: Model,
    new: Sequence[Lesson],
    device: str = "auto",
    progress: Progress = lambda items, label, total: items,
) -> tuple[Model, list[Learnt]]:
    """Returns the corrected model, and what became of each new lesson.

    Raises an error if the corrected model gets any lesson wrong, old or new.
    """
    if not isinstance(model.spec.network, FeatureConfig):
        raise GyroscanError("a model of --preset paper cannot be taught: fit it again")
    # A defect that is taught again, perhaps with a better place, replaces its earlier lesson.
    again = {(lesson.image, lesson.bad) for lesson in new}
    old = [lesson for lesson in model.lessons if (lesson.image, lesson.bad) not in again]
    kinds = {lesson.image: lesson.kind for lesson in model.lessons}
    lessons = [*old, *(replace(one, kind=one.kind or kinds.get(one.image)) for one in new)]
    if sum(len(lesson.image) for lesson in lessons) > MOST_BYTES:
        raise GyroscanError(
            f"a model keeps at most {MOST_BYTES >> 20} MiB of lessons: fit it again"
        )

    reader, readings, defects = Inspector(model, device, with_features=True), [], {}
    relearn = any(lesson.bad for lesson in new)  # The taught heads learn all defects together.
    wanted = [n for n, lesson in enumerate(lessons) if n >= len(old) or (relearn and lesson.bad)]
    for n in progress(wanted, "Reading lessons", len(wanted)):
        lesson = lessons[n]
        with naming(lesson.name):
            result = reader.inspect(lesson.image)
            # A part that looks like another product may be a new variant, or badly broken.
            if (fault := model.spec.limits.fault(result.output)) and n >= len(old):
                raise GyroscanError(f"an uninspectable frame teaches nothing ({fault})")
            if lesson.bad:
                image = Photo(lesson.image).decode(model.spec.levels)
                defects[n] = Defect.of(model, result, image, lesson.mask)
            else:
                seen_before = model.training_row(lesson.image) is not None
                readings.append(Reading.of(model, result, seen_before))

    taught = _without_known_defects(model, new)
    for _ in range(ROUNDS):
        if readings:
            taught = with_good_lessons(taught, readings)
        if defects:
            taught = with_defects(taught, list(defects.values()))
        inspector = Inspector(taught, device)
        results = [
            inspector.inspect(one.image) for one in progress(lessons, "Checking", len(lessons))
        ]
        wrong = [n for n, one in enumerate(lessons) if one.bad == (results[n].verdict == "pass")]
        if not wrong:
            break
        defects |= {n: replace(defects[n], by_heart=True) for n in wrong if n in defects}
        reader = Inspector(taught, device, with_features=True)
        stopped = (reader.inspect(lessons[n].image) for n in wrong if not lessons[n].bad)
        readings = [Reading.of(taught, result, seen_before=True) for result in stopped]
    for lesson, result in zip(lessons, results, strict=True):
        _require_right(lesson, result)
    for n, defect in defects.items():
        # With a mask, it is learnt from the same place next time.
        mask = defect.area if lessons[n].mask is None else lessons[n].mask
        lessons[n] = replace(lessons[n], mask=mask, embedding=defect.embedding)
    evidence = {k: v for k, v in taught.evidence.items() if not k.startswith("lesson")}
    evidence["proof"] = np.array(list(inspector.self_test_scores().values()))
    learnt = [Learnt(r, defects[n].area if n in defects else None) for n, r in enumerate(results)]
    return replace(taught, evidence=evidence | lesson_arrays(lessons)), learnt[len(old) :]


def _without_known_defects(model: Model, lessons: Sequence[Lesson]) -> Model:
    """A training image that turns out to be defective must not set the threshold."""
    rows = {model.training_row(lesson.image) for lesson in lessons if lesson.bad}
    records = [
        replace(row, counts=False) if n in rows and n < model.training_images else row
        for n, row in enumerate(model.records)
    ]
    if sum(row.counts for row in records) < 2:
        raise GyroscanError("nothing was taught, since too few good images would remain")
    return model.with_records(records)


def _require_right(lesson: Lesson, result: Inspection) -> None:
    if lesson.bad and result.verdict == "pass":
        raise GyroscanError(f"nothing was taught, since the known defect {lesson.name} would pass")
    if not lesson.bad and result.verdict != "pass":
        raise GyroscanError(
            f"nothing was taught, since the good part {lesson.name} would be rejected"
        )
