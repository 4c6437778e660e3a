import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from models.errors import GyroscanError
from service.cli.fit import promise
from service.cli.measure import without_lessons
from service.cli.shared import Note, Reference, announce, progress, version_to_change
from service.store import Store
lazy from models.analysis.costs import Choices
lazy from models.analysis.labelled import Scored, results
lazy from models.images.datasets import labelled_set, opened
lazy from models.images.photo import Photo
lazy from models.inspector import Inspector
lazy from models.scoring.rules import zones_from
lazy from models.scoring.specks import MOST_SPECK_SHARE
lazy from models.storage.model import Model
lazy from models.training.ruling import anchor_from, with_rules
lazy from models.training.teaching import passing_defects
lazy from service.settings import load_settings


def rules(
    name: Reference,
    false_reject_rate: Annotated[
        float | None, typer.Option(help="The share of good parts that may be rejected.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="Reject scores above this.")] = None,
    labelled: Annotated[
        Path | None,
        typer.Option(
            metavar="SET_DIR", help="Show what each threshold does on this set, as for `evaluate`."
        ),
    ] = None,
    escape_cost: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="A defect that passes costs as much as N false rejects. "
            "Sets the threshold that costs least on --labelled.",
        ),
    ] = None,
    defect_rate: Annotated[
        float, typer.Option(help="For --escape-cost: the share of the line's parts with a defect.")
    ] = 0.01,
    ignore: Annotated[
        Path | None,
        typer.Option(
            metavar="MASK", help="An image, white where nothing counts. All black: no zones."
        ),
    ] = None,
    painted_on: Annotated[
        Path | None,
        typer.Option(
            metavar="IMAGE",
            help="The photograph that MASK was painted on. [default: the part in its usual pose]",
        ),
    ] = None,
    least_area: Annotated[
        int | None, typer.Option(min=0, metavar="PIXELS", help="Smaller defects do not count.")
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
    note: Note = "",
) -> None:
    """Store a version with other rules, without fitting again. Rules that are not named stay."""
    if sum(value is not None for value in (false_reject_rate, threshold, escape_cost)) > 1:
        raise GyroscanError("give --false-reject-rate, --threshold or --escape-cost, not both")
    if escape_cost is not None and not (labelled and 0 < escape_cost < math.inf):
        raise GyroscanError("--escape-cost is a number above 0, and needs --labelled")
    if not 0 < defect_rate < 1:
        raise GyroscanError("--defect-rate is a fraction between 0 and 1")
    if painted_on and not ignore:
        raise GyroscanError("--painted-on belongs to --ignore")

    version, device = version_to_change(name), load_settings().device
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
    words = [
        f"{rule.replace('_', '-')} {value}" for rule, value in changes.items() if value is not None
    ]
    words += ["no scale"] * (mm_per_pixel == 0)
    if ignore:
        changes |= _zones(model, ignore, painted_on)
        words.append(f"ignore {typer.format_filename(ignore.name)}")
    if not (changes or labelled):
        raise GyroscanError("name a rule to change: see --help")
    model = with_rules(model, replace(model.spec.rules, **changes), device)
    if ignore:
        _describe_zones(model)
    if labelled:
        chosen = _show_thresholds(model, labelled, escape_cost, defect_rate, device)
        if chosen is not None:
            model = model.with_rules(replace(model.spec.rules, threshold=chosen))
            words.append(f"threshold {chosen:.2f}, for an escape cost of {escape_cost:g}")
        elif not changes:
            typer.echo("Nothing was changed. Give --escape-cost or --threshold to choose.")
            return
    if missed := passing_defects(model, device):
        raise GyroscanError(
            f"nothing was changed, since the known defect {', '.join(missed)} would pass"
        )
    change = f"rules: {', '.join(words)}"
    stored = Store().add(version.name, model, change=change, parent=str(version), note=note)
    typer.echo(promise(model.spec))
    announce(stored)


def _zones(model: Model, mask: Path, painted_on: Path | None) -> dict[str, str | None]:
    with opened(mask) as data:
        zones = {"ignore": zones_from(Photo(data), model.spec.frame_size), "painted_on": None}
    if painted_on and zones["ignore"]:
        with opened(painted_on) as data:
            zones["painted_on"] = anchor_from(Photo(data), model.spec)
    return zones


def _describe_zones(model: Model) -> None:
    spec, zones = model.spec, model.zones()
    if not (zones and spec.seam):
        return
    if zones.follow:
        typer.echo("Zones on or around the part follow it. Other zones stay in the frame.")
    elif spec.tiling.locator:
        advice = "" if spec.rules.painted_on else " To make them follow it, give --painted-on."
        typer.echo(f"The zones stay in the frame, and never hide the part itself.{advice}")
    if patches := spec.seam.reach:
        plan = spec.tiling.plan(*spec.frame_size)
        pixels = patches * plan.view.width / plan.columns
        typer.echo(
            f"The zones cut a pattern, so up to {pixels:.0f} px around them are ignored too."
        )


def _show_thresholds(
    model: Model, set_dir: Path, escape_cost: float | None, defect_rate: float, device: str
) -> float | None:
    """Prints the table. With a cost, returns the cheapest threshold."""
    items = without_lessons(model, labelled_set(set_dir))
    found = progress(results(Inspector(model, device), items), "Scoring", len(items))
    choices = Choices([Scored.of(*pair) for pair in found], model.spec.calibration.scores)
    marks = {choices.at(model.spec.threshold): "now"}
    if cheapest := (choices.cheapest(escape_cost, defect_rate) if escape_cost else None):
        marks[cheapest] = "chosen"
    typer.echo(f"Threshold  {'Defects caught':<40}{'False rejects':<40}{'Cost' * bool(cheapest)}")
    for row in sorted({*choices.spread(), *marks}, key=lambda row: -row.threshold):
        cost = f"{1000 * row.cost(escape_cost, defect_rate):<8.1f}" if escape_cost else ""
        rates = f"{row.caught!s:<40}{row.false_rejects!s:<40}"
        typer.echo(f"{row.threshold:9.2f}  {rates}{cost}{marks.get(row, '')}".rstrip())
    typer.echo("Ranges are 95% intervals. The good parts include the held-out training images.")
    if cheapest:
        typer.echo(f"Cost is in false rejects for 1,000 parts, of which {defect_rate:.2%} are bad.")
    return cheapest.threshold if cheapest else None
