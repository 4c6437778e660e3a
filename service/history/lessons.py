"""Turns the reviewers' marks into lessons for `teach`."""

from collections.abc import Callable

import numpy as np

from models.storage.lessons import Lesson
from models.training.teaching import MOST_BYTES
from service.history.errors import NotKept
from service.history.history import History
from service.history.pictures import as_file
from service.history.records import Record, Search

MOST_AT_ONCE = 200


def from_marks(
    history: History, model: str, taught: list[Lesson], tell: Callable[[str], None]
) -> list[Lesson]:
    """The marks that the model has not learnt yet. Those that correct a verdict come first."""
    # Of several records of one frame, the newest counts.
    newest = {one.hash: one for one in reversed([*history.all(Search(model=model, mark="any"))])}
    records = sorted(newest.values(), key=lambda one: (_corrects(one), one.time), reverse=True)
    known, lessons = {lesson.image: lesson for lesson in taught}, list[Lesson]()
    room = MOST_BYTES - sum(map(len, known))
    for record in records:
        try:
            lesson = _lesson(history, record)
        except NotKept as error:
            tell(f"Left out: {error}.")
            continue
        if (old := known.get(lesson.image)) and old.bad != lesson.bad:
            earlier = "bad" if old.bad else "good"
            tell(f"Left out: {lesson.name} was taught as {earlier}. Start from an earlier version.")
        elif not old or _says_more(lesson, old):
            room -= 0 if old else len(lesson.image)
            if room < 0:
                tell(f"The other marks are left out: a model keeps {MOST_BYTES >> 20} MiB.")
                break
            if len(lessons) == MOST_AT_ONCE:
                tell(f"Teaching {MOST_AT_ONCE} marks. Run this again for the others.")
                break
            lessons.append(lesson)
    return lessons


def _is_bad(record: Record) -> bool:
    return record.review is not None and record.review.mark == "bad"


def _corrects(record: Record) -> bool:
    return _is_bad(record) == (record.verdict == "pass")


def _lesson(history: History, record: Record) -> Lesson:
    if record.reason or not (record.frame and record.review):
        raise NotKept(f"inspection {record.id} was not judged ({record.reason})")
    image, mask = as_file(history.image(record), record), None
    if box := record.review.box:
        mask = np.zeros((record.frame.height, record.frame.width), bool)
        mask[box.y : box.y + box.height, box.x : box.x + box.width] = True
    return Lesson(f"inspection-{record.id}", image, _is_bad(record), mask, record.review.kind)


def _says_more(new: Lesson, old: Lesson) -> bool:
    moved = new.mask is not None and (old.mask is None or not np.array_equal(new.mask, old.mask))
    return moved or new.kind not in (None, old.kind)
