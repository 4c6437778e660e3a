"""The commands that commission and correct a fitted model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from models.errors import GyroscanError
from service.cli.fit import promise
from service.cli.shared import Reference, announce, progress
from service.store import Store


def rules(
    name: Reference,
    false_reject_rate: Annotated[
        float | None, typer.Option(help="The share of good parts that may be rejected.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Reject scores above this.")] = None,
    ignore: Annotated[
        Path | None,
        typer.Option(
            metavar="MASK", help="An image, white where nothing counts. All black: no zones."
        ),
    ] = None,
    least_area: Annotated[
        int | None, typer.Option(min=0, metavar="PIXELS", help="Smaller regions do not count.")
    ] = None,
    mm_per_pixel: Annotated[
        float | None, typer.Option(min=0, help="Also give regions in millimetres. 0: do not.")
    ] = None,
    localisation: Annotated[
        Literal["reconstruction", "gradient"] | None,
        typer.Option(help="For paper models: the map that the mask is cut from."),
    ] = None,
) -> None:
    """Store a version with other rules, without fitting again. Rules that are not named stay."""
    from models.datasets import opened
    from models.images import Photo
    from models.rules import zones_from

    if false_reject_rate is not None and threshold is not None:
        raise GyroscanError("give --false-reject-rate or --threshold, not both")
    version = Store().find(name)
    model = version.load()
    if localisation and not model.spec.pixel_levels:
        raise GyroscanError("--localisation belongs to models of --preset paper")
    given = {"threshold": threshold, "least_area": least_area, "localisation": localisation}
    changes: dict[str, Any] = {rule: value for rule, value in given.items() if value is not None}
    if false_reject_rate is not None:
        changes |= {"false_reject_rate": false_reject_rate, "threshold": None}
    if mm_per_pixel is not None:
        changes["mm_per_pixel"] = mm_per_pixel or None
    if ignore:
        with opened(ignore) as data:
            changes["ignore"] = zones_from(Photo(data), model.spec.frame_size)
    if not changes:
        raise GyroscanError("name a rule to change: see --help")
    model = model.with_rules(replace(model.spec.rules, **changes))
    stored = Store().add(version.name, model)
    typer.echo(promise(model.spec))
    announce(stored)


def teach(
    name: Reference,
    lessons: Annotated[
        list[str],
        typer.Argument(metavar="[--good IMAGE...] [--bad IMAGE...]", help="Images or folders."),
    ],
) -> None:
    """Store a version that passes the --good images and rejects the --bad ones, and their like.

    A file named STEM_mask.png beside a bad image says where its defect is.
    """
    from models.datasets import image_files, opened
    from models.images import Photo

    version, files, bad = Store().find(name), [], None
    for word in lessons:
        if word in ("--good", "--bad"):
            bad = word == "--bad"
        elif bad is None:
            raise GyroscanError(f"put --good or --bad before {word}")
        else:
            files += [
                (file, bad) for file in image_files(Path(word)) if not file.stem.endswith("_mask")
            ]
    if not files:
        raise GyroscanError("name images after --good or --bad")

    from models import teaching
    from service.settings import load_settings

    new = []
    for file, bad in files:
        mask, mask_file = None, file.with_name(f"{file.stem}_mask.png")
        if bad and mask_file.exists():
            with opened(mask_file) as data:
                mask = Photo(data).as_mask()
        new.append(teaching.Lesson(typer.format_filename(file.name), file.read_bytes(), bad, mask))
    model, results = teaching.teach(version.load(), new, load_settings().device)
    stored = Store().add(version.name, model)
    for lesson, result in zip(new, results, strict=True):
        where = (
            " at x {}, y {}, {} x {} px".format(*result.mask.regions[0].box)
            if result.mask.regions
            else ""
        )
        typer.echo(f"{lesson.name}: now {result.verdict}{where}")
    typer.echo(promise(model.spec))
    announce(stored)


def report(
    name: Reference,
    set_dir: Annotated[
        Path | None, typer.Argument(help="A labelled set, as for `evaluate`.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="[default: NAME-report.html]")] = None,
) -> None:
    """Write a commissioning report as one HTML page."""
    from models.datasets import labelled_set

    version, items = Store().find(name), labelled_set(set_dir) if set_dir else []

    from models.report.page import render
    from service.settings import load_settings

    page = render(str(version), version.load(), items, load_settings().device, progress)
    out = out or Path(f"{version.name}-report.html")
    out.write_text(page, "utf-8", errors="replace")
    typer.echo(f"Wrote {out}")
