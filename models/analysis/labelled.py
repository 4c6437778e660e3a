"""A model's results on labelled images: for each kind of defect, and every mistake."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from scipy.special import betaincinv

from models.analysis.evaluation import image_auroc
from models.errors import BadFolder, or_raise
from models.images.datasets import Labelled, opened
from models.inspector import Inspector
from models.scoring.result import Inspection, Verdict
from models.storage.model import Model


@dataclass(frozen=True)
class Rate:
    count: int
    of: int

    @property
    def interval(self) -> tuple[float, float]:
        """The exact 95% confidence interval of Clopper and Pearson."""
        rest = self.of - self.count
        low = betaincinv(self.count, rest + 1, 0.025) if self.count else 0
        return float(low), float(betaincinv(self.count + 1, rest, 0.975) if rest else 1)

    def __str__(self) -> str:
        if not self.of:
            return "no images"
        low, high = self.interval
        return f"{self.count} of {self.of}, {self.count / self.of:.1%} ({low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class Scored:
    item: Labelled
    score: float
    verdict: Verdict
    reason: str | None

    @classmethod
    def of(cls, item: Labelled, result: Inspection) -> Scored:
        return cls(item, result.score, result.verdict, result.reason)

    @property
    def is_mistake(self) -> bool:
        return self.item.defective == (self.verdict == "pass")


@dataclass(frozen=True)
class Kind:
    """The images of one folder."""

    defective: bool
    stopped: Rate
    auroc: float | None  # Against all good images.


def untaught(model: Model, items: Sequence[Labelled]) -> list[Labelled]:
    """Without the model's lessons. It gets those right, so they would flatter it."""
    lessons = {lesson.image for lesson in model.lessons}

    def is_lesson(item: Labelled) -> bool:
        with opened(item.file) as data:
            return data in lessons

    kept = [item for item in items if not (lessons and is_lesson(item))]
    if items and not kept:
        raise BadFolder("the model was taught every image of this set: test it on other images")
    return kept


def results(
    inspector: Inspector, items: Sequence[Labelled]
) -> Iterator[tuple[Labelled, Inspection]]:
    found = inspector.inspect_files([item.file for item in items])
    return zip(items, map(or_raise, found), strict=True)


def stopped(rows: Sequence[Scored]) -> Rate:
    return Rate(sum(row.verdict != "pass" for row in rows), len(rows))


def by_kind(rows: Sequence[Scored]) -> dict[str, Kind]:
    """The kinds of defect, the least caught first, and then the good images."""
    groups: dict[str, list[Scored]] = defaultdict(list)
    for row in rows:
        groups[str(PurePosixPath(row.item.name).parent)].append(row)
    good = [row for row in rows if not row.item.defective]

    def kind(own: list[Scored]) -> Kind:
        if not own[0].item.defective:
            return Kind(False, stopped(own), None)
        labels = (row.item.defective for row in own + good)
        return Kind(True, stopped(own), image_auroc((row.score for row in own + good), labels))

    def order(pair: tuple[str, Kind]) -> tuple[bool, float]:
        return not pair[1].defective, pair[1].stopped.count / pair[1].stopped.of

    return dict(sorted(((name, kind(own)) for name, own in groups.items()), key=order))


def mistakes(rows: Sequence[Scored]) -> tuple[list[Scored], list[Scored]]:
    """The defects that passed, and the good parts that did not. The worst come first."""
    wrong = sorted((row for row in rows if row.is_mistake), key=lambda row: row.score)
    return [r for r in wrong if r.item.defective], [r for r in wrong[::-1] if not r.item.defective]
