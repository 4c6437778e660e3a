"""Carries the rules and the lessons of the previous version over to a new fit."""

import math
from dataclasses import replace

import typer

from models.errors import BadModel, GyroscanError
from service.store import Store
lazy from models.storage.model import Model
lazy from models.training import teaching
lazy from models.training.presets import PAPER, PRESETS
lazy from models.training.ruling import with_rules


def earlier_model(name: str, fresh: bool) -> Model | None:
    """The version whose rules and lessons a new fit keeps, if there is one.

    Also checks that the new model can be stored, so that this fails before the slow fit.
    """
    store = Store()
    store.require_room_for(name, segmenter=False)
    if fresh or not store.versions(name):
        return None
    try:
        return store.to_change(name).load()
    except BadModel as error:  # A damaged version must not block its own replacement.
        typer.echo(f"No rules or lessons are kept, since {error}.", err=True)
        return None


def with_earlier_work(model: Model, earlier: Model, rate_given: bool, device: str) -> Model:
    old, new = earlier.spec, model.spec
    rules = old.rules
    usual_rate = PRESETS.get(old.preset, PAPER).false_reject_rate
    if rate_given or rules.false_reject_rate == usual_rate:
        rules = replace(rules, false_reject_rate=new.rules.false_reject_rate)
    if rate_given:
        rules = replace(rules, threshold=None)

    (old_width, old_height), (width, height) = old.frame_size, new.frame_size
    same_shape = math.isclose(old_width / old_height, width / height, rel_tol=0.02)
    if same_shape or not (old.limits.one_shape or new.limits.one_shape):
        size = old.pixel_size(width, height)
        scale = rules.mm_per_pixel and rules.mm_per_pixel * size
        rules = replace(rules, least_area=round(rules.least_area / size**2), mm_per_pixel=scale)
    elif rules.ignore or rules.least_area or rules.mm_per_pixel:
        typer.echo("The frames have another shape now: set zones, least area and scale again.")
        rules = replace(rules, ignore=None, painted_on=None, least_area=0, mm_per_pixel=None)
    if rules.least_area and not old.own_areas:  # The same number would now forgive more.
        typer.echo("The least area is now the defect's own area, not its region's: set it again.")
        rules = replace(rules, least_area=0)
    if changed := [
        rule for rule in vars(new.rules) if getattr(rules, rule) != getattr(new.rules, rule)
    ]:
        kept = ", ".join(rule.replace("_", "-") for rule in changed)
        typer.echo(f"Kept the rules: {kept}. --fresh starts without them.")
        model = with_rules(model, rules, device)

    if lessons := earlier.lessons:
        try:
            model, _ = teaching.teach(model, lessons, device)
            typer.echo(f"Taught the {len(lessons)} earlier lessons again.")
        except GyroscanError as error:
            typer.echo(f"The {len(lessons)} earlier lessons are not kept: {error}.")
    return model
