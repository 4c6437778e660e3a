"""The images that a model was taught, as it stores them."""

from collections import defaultdict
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
    kind: str | None = None
    embedding: np.ndarray | None = None  # Of a defect that has a kind. `teach` sets it.


def read_lessons(evidence: Mapping[str, np.ndarray]) -> list[Lesson]:
    def mask(file: np.ndarray | None) -> np.ndarray | None:
        return None if file is None else Photo(file.tobytes()).pixels() > 0

    return [
        Lesson(
            evidence[f"lesson_name_{n}"].tobytes().decode(),
            evidence[f"lesson_{n}"].tobytes(),
            bool(bad),
            mask(evidence.get(f"lesson_mask_{n}")),
            _kind(evidence, n),
            evidence.get(f"lesson_embedding_{n}"),
        )
        for n, bad in enumerate(evidence.get("lessons_bad", ()))
    ]


def _kind(evidence: Mapping[str, np.ndarray], n: int) -> str | None:
    name = evidence.get(f"lesson_kind_{n}")
    return None if name is None else name.tobytes().decode()


def kind_examples(evidence: Mapping[str, np.ndarray]) -> Arrays:
    """The embeddings [n, features] of each kind's lessons."""
    examples = defaultdict(list)
    for n in range(len(evidence.get("lessons_bad", ()))):
        if kind := _kind(evidence, n):
            examples[kind].append(evidence[f"lesson_embedding_{n}"])
    return {kind: np.stack(own) for kind, own in examples.items()}


def lesson_arrays(lessons: Sequence[Lesson]) -> Arrays:
    """The evidence that `read_lessons` reads."""
    arrays = {"lessons_bad": np.array([lesson.bad for lesson in lessons])}
    for n, lesson in enumerate(lessons):
        arrays[f"lesson_{n}"] = np.frombuffer(lesson.image, np.uint8)
        arrays[f"lesson_name_{n}"] = np.frombuffer(lesson.name.encode(errors="replace"), np.uint8)
        if lesson.mask is not None:
            arrays[f"lesson_mask_{n}"] = np.frombuffer(png(lesson.mask.view(np.uint8)), np.uint8)
        if lesson.kind and lesson.embedding is not None:
            arrays[f"lesson_kind_{n}"] = np.frombuffer(lesson.kind.encode(), np.uint8)
            arrays[f"lesson_embedding_{n}"] = lesson.embedding
    return arrays
