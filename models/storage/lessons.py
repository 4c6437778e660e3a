"""The images that a model was taught, as it stores them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from models.images.encoding import png
from models.images.photo import Photo
from models.runners.base import Arrays


@dataclass(frozen=True)
class Lesson:
    name: str
    image: bytes
    bad: bool
    mask: np.ndarray | None = None  # Marks the defect, for when the model cannot locate it.


def read_lessons(evidence: Mapping[str, np.ndarray]) -> list[Lesson]:
    def mask(file: np.ndarray | None) -> np.ndarray | None:
        return None if file is None else Photo(file.tobytes()).pixels() > 0

    return [
        Lesson(
            evidence[f"lesson_name_{n}"].tobytes().decode(),
            evidence[f"lesson_{n}"].tobytes(),
            bool(bad),
            mask(evidence.get(f"lesson_mask_{n}")),
        )
        for n, bad in enumerate(evidence.get("lessons_bad", ()))
    ]


def lesson_arrays(lessons: Sequence[Lesson]) -> Arrays:
    """The evidence that `read_lessons` reads."""
    arrays = {"lessons_bad": np.array([lesson.bad for lesson in lessons])}
    for n, lesson in enumerate(lessons):
        arrays[f"lesson_{n}"] = np.frombuffer(lesson.image, np.uint8)
        arrays[f"lesson_name_{n}"] = np.frombuffer(lesson.name.encode(errors="replace"), np.uint8)
        if lesson.mask is not None:
            arrays[f"lesson_mask_{n}"] = np.frombuffer(png(lesson.mask.view(np.uint8)), np.uint8)
    return arrays
