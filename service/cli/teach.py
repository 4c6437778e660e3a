import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer
lazy import cv2
lazy import numpy as np

from models.errors import GyroscanError
from models.scoring.result import kind_name
from service.cli.fit import promise
from service.cli.shared import (
    HistoryOption,
    Note,
    Reference,
    announce,
    open_history,
    progress,
    version_to_change,
)
from service.store import Store
lazy from models.images.datasets import (
    defect_pixels,
    good_images,
    image_files,
    masks_beside,
    opened,
)
lazy from models.images.encoding import png
lazy from models.images.photo import Photo
lazy from models.scoring import pictures
lazy from models.storage.lessons import Lesson
lazy from models.storage.model import Spec
lazy from models.training import teaching
lazy from service.history.lessons import from_marks
lazy from service.settings import load_settings

AT_RADIUS = 0.6  # In patches: how much around a point of --at is searched.


@dataclass
class _Given:
    file: Path
    bad: bool
    points: list[tuple[int, int]] = field(default_factory=list)
    kind: str | None = None


def teach(
    name: Reference,
    lessons: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[--good IMAGE...] [--bad IMAGE [--at X,Y]... [--kind KIND]]",
            help="Images or folders.",
        ),
    ] = None,
    reviewed: Annotated[
        bool, typer.Option("--reviewed", help="Learn from the marks in the history.")
    ] = False,
    where: HistoryOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            file_okay=False,
            help="The folder for a picture of each defect that was learnt. [default: NAME-lessons]",
        ),
    ] = None,
    note: Note = "",
) -> None:
    """Store a version that passes the --good images and rejects the --bad ones, and their like.

    To say where a defect is, put --at X,Y after its image, or a file STEM_mask.png beside it.
    --kind names the defects of one --bad. Regions then say which kind they are like.
    """
    version, given = version_to_change(name), _parse(lessons or [])
    if not (given or reviewed):
        raise GyroscanError("name images after --good or --bad, or give --reviewed")

    model = version.load()
    new = [_lesson(one, model.spec) for one in given]
    if reviewed:
        new += from_marks(open_history(where), version.name, model.lessons, typer.echo)
        if not new:
            typer.echo(f"Nothing was changed: the history has no new marks for {version}.")
            return
    model, learnt = teaching.teach(model, new, load_settings().device, progress)
    bad = sum(lesson.bad for lesson in new)
    change = f"teach: {len(new) - bad} good, {bad} bad"
    stored = Store().add(version.name, model, change=change, parent=str(version), note=note)
    for n, (lesson, one) in enumerate(zip(new, learnt, strict=True)):
        text = f"{lesson.name}: now {one.result.verdict}"
        if regions := one.result.mask.regions:
            text += " at x {}, y {}, {} x {} px".format(*regions[0].box)
        if lesson.kind:
            text += f", as {lesson.kind}"
        if one.area is not None:
            again = sum(earlier.name == lesson.name for earlier in new[:n])
            file_name = f"{lesson.name}{f'_{again + 1}' * bool(again)}_learnt.png"
            file = (out or Path(f"{version.name}-lessons")) / file_name
            text += f". {_draw(lesson, one.area, model.spec, file)}"
        typer.echo(text)
    typer.echo(promise(model.spec))
    announce(stored)


def _parse(words: list[str]) -> list[_Given]:
    given: list[_Given] = []
    last: list[_Given] = []
    bad_groups: list[list[_Given]] = []  # The images of each --bad.
    kinds: list[tuple[int, str]] = []  # Each with the number of --bad before it.
    bad, rest = None, iter(words)
    for word in rest:
        option, _, value = word.partition("=")
        if word in ("--good", "--bad"):
            bad, last = word == "--bad", []
            bad_groups += [[]] * bad
        elif option == "--kind":
            kinds.append((len(bad_groups), kind_name(value or next(rest, ""))))
        elif option == "--at":
            point = re.fullmatch(r"(\d+), *(\d+)", value or next(rest, ""))
            if not (point and bad and len(last) == 1):
                raise GyroscanError("--at takes pixels as X,Y, and follows one --bad image")
            last[0].points.append((int(point[1]), int(point[2])))
        elif bad is None:
            raise GyroscanError(f"put --good or --bad before {word}")
        else:
            found = (image_files if bad else good_images)(Path(word))
            given += (last := [_Given(f, bad) for f in found if not f.stem.endswith("_mask")])
            if bad:
                bad_groups[-1] += last
    _name_groups(bad_groups, kinds)
    return given


def _name_groups(groups: list[list[_Given]], kinds: list[tuple[int, str]]) -> None:
    """Each kind follows its --bad, unless the first one comes before any."""
    leading = bool(kinds) and kinds[0][0] == 0
    named = {before - (not leading): kind for before, kind in kinds}
    if len(named) < len(kinds) or len(groups) in named:
        raise GyroscanError("give each --kind its own --bad: --bad cracks/ --kind crack")
    for index, kind in named.items():
        for one in groups[index]:
            one.kind = kind


def _lesson(given: _Given, spec: Spec) -> Lesson:

    with opened(given.file) as data:
        photo = Photo(data)
        if any(x >= photo.width or y >= photo.height for x, y in given.points):
            raise GyroscanError(f"--at lies outside its {photo.width} x {photo.height} px")
    mask, shape = None, (photo.height, photo.width)
    if given.points:
        plan, drawn = spec.tiling.plan(photo.width, photo.height), np.zeros(shape, np.uint8)
        for point in given.points:
            cv2.circle(drawn, point, round(AT_RADIUS * plan.view.width / plan.columns), 1, -1)
        mask = drawn > 0
    elif given.bad and (masks := masks_beside(given.file)):
        mask = defect_pixels(masks, shape)
    return Lesson(typer.format_filename(given.file.name), data, given.bad, mask, given.kind)


def _draw(lesson: Lesson, area: np.ndarray, spec: Spec, file: Path) -> str:
    """Writes the image with the learnt area outlined, and says where."""
    rgb = np.asarray(Photo(lesson.image).decode(spec.levels).convert("RGB"))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(png(pictures.outline(rgb[..., ::-1].copy(), area.view(np.uint8))))
    except OSError as error:  # The version is stored, so this is no failure.
        return f"No picture was written: {error}"
    return f"What was learnt: {file}"
