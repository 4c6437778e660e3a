"""The commands that tune and check a fitted model: rules, teach and report."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from models.errors import GyroscanError
from service.cli.fit import promise
from service.cli.shared import Reference, announce, output_file, progress, version_to_change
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
    allow_repeats: Annotated[
        bool | None,
        typer.Option(
            "--allow-repeats/--refuse-repeats",
            help="Whether one frame may come with several part ids, as from a frozen camera.",
        ),
    ] = None,
) -> None:
    """Store a version with other rules, without fitting again. Rules that are not named stay."""
    from models.images.datasets import opened
    from models.images.photo import Photo
    from models.scoring.rules import MOST_SPECK_SHARE, zones_from
    from models.training.teaching import passing_defects
    from service.settings import load_settings

    if false_reject_rate is not None and threshold is not None:
        raise GyroscanError("give --false-reject-rate or --threshold, not both")
    version = version_to_change(name)
    model = version.load()
    width, height = model.spec.frame_size
    if least_area and least_area > (most := int(MOST_SPECK_SHARE * width * height)):
        raise GyroscanError(
            f"the least area is at most {most:,} pixels, {MOST_SPECK_SHARE:.0%} of a "
            f"{width} x {height} px frame"
        )
    if localisation and not model.spec.pixel_levels:
        raise GyroscanError("--localisation belongs to models of --preset paper")
    given = {
        "threshold": threshold,
        "least_area": least_area,
        "localisation": localisation,
        "allow_repeats": allow_repeats,
    }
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
    if missed := passing_defects(model, load_settings().device):
        raise GyroscanError(
            f"nothing was changed, since the known defect {', '.join(missed)} would pass"
        )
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
    from models.images.datasets import defect_pixels, good_images, image_files, masks_beside, opened
    from models.images.photo import Photo

    version, files, bad = version_to_change(name), [], None
    for word in lessons:
        if word in ("--good", "--bad"):
            bad = word == "--bad"
        elif bad is None:
            raise GyroscanError(f"put --good or --bad before {word}")
        else:
            found = (image_files if bad else good_images)(Path(word))
            files += [(file, bad) for file in found if not file.stem.endswith("_mask")]
    if not files:
        raise GyroscanError("name images after --good or --bad")

    from models.training import teaching
    from service.settings import load_settings

    new = []
    for file, bad in files:
        with opened(file) as data:
            photo = Photo(data)
        masks = masks_beside(file) if bad else []
        mask = defect_pixels(masks, (photo.height, photo.width)) if masks else None
        new.append(teaching.Lesson(typer.format_filename(file.name), data, bad, mask))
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
    out: Annotated[str | None, typer.Option(help="[default: NAME-report.html]")] = None,
) -> None:
    """Write a commissioning report as one HTML page."""
    from models.images.datasets import labelled_set

    version, items = Store().find(name), labelled_set(set_dir) if set_dir else []
    file = output_file(out, f"{version.name}-report.html")

    from models.analysis.report.page import render
    from service.settings import load_settings

    page = render(str(version), version.load(), items, load_settings().device, progress)
    file.write_text(page, "utf-8", errors="replace")
    typer.echo(f"Wrote {file}")
