import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from models.errors import BadModel, GyroscanError
from service.cli.fit import framing
from service.cli.shared import AsJson, Reference, announce, inspector_for, output_file
from service.store import Store, Version
lazy from models.storage.model import Model

PICTURE_RULES = "ignore", "painted_on"

app = typer.Typer(
    help="The stored versions of models.", no_args_is_help=True, rich_markup_mode=None
)


def _check(version: Version) -> None:
    if version.is_segmenter:
        version.load_segmenter()
        return
    inspector = inspector_for(version)
    try:
        inspector.self_test()
    except BadModel as error:
        raise BadModel(f"{version} is refused: {error}") from None


@app.command("list")
def list_(as_json: AsJson = False) -> None:
    """List every version, oldest first. A star marks the active ones."""
    store, rows = Store(), []
    for version in (version for name in store.names() for version in store.versions(name)):
        row = {"name": version.name, "version": version.version, "active": store.is_active(version)}
        try:
            spec = version.manifest(verify=False)["spec"]
            size = "clusters" if version.is_segmenter else "images"
            row |= {"preset": spec["preset"], size: spec[size]}
            row |= (notes := version.notes)
            # A version of release 0.4 or earlier has no notes.
            change = notes["change"] or _rules(spec.get("rules", {}))
            words = f"{spec['preset']}, {spec[size]} {size}", change, notes["note"]
            detail = "; ".join(filter(None, words))
        except BadModel as error:
            detail = row["error"] = str(error)
        rows.append(row)
        if not as_json:
            typer.echo(f"{'*' if row['active'] else ' '} {version}  {detail}")
    if as_json:
        typer.echo(json.dumps(rows))
    elif not rows:
        typer.echo(f"{store.root} holds no models: make one with `gyroscan fit`.")


def _rules(rules: dict[str, Any]) -> str:
    return ", ".join(
        name.replace("_", "-") + ("" if value is True or name in PICTURE_RULES else f" {value}")
        for name, value in rules.items()
        if value and value != "reconstruction"
    )


@app.command()
def show(name: Reference, as_json: AsJson = False) -> None:
    """Show how one version was made, with its threshold, rules and lessons."""
    store = Store()
    version = store.find(name)
    facts: dict[str, Any] = {
        "name": version.name,
        "version": version.version,
        "active": store.is_active(version),
        "created": version.created.isoformat(timespec="seconds"),
        **version.notes,
    }
    if version.is_segmenter:
        spec = version.manifest()["spec"]
        facts |= {"preset": spec["preset"], "clusters": spec["clusters"]}
    else:
        facts |= _facts(version.load())
    if as_json:
        typer.echo(json.dumps(facts))
        return
    for key, value in facts.items():
        text = _rules(value) if isinstance(value, dict) else value
        text = ", ".join(map(str, text)) if isinstance(text, list) else text
        if text != "":
            typer.echo(f"{key:<18} {f'{text:.4g}' if isinstance(text, float) else text}")


def _facts(model: Model) -> dict[str, Any]:
    spec = model.spec
    return {
        "preset": spec.preset,
        "images": spec.images,
        "frame_size": list(spec.frame_size),
        "inspects": framing(spec).replace("\n", " "),
        "threshold": spec.threshold,
        "false_reject_rate": spec.calibration.p_value(spec.threshold),
        "calibration_images": len(spec.calibration.scores),
        "rules": asdict(spec.rules) | {n: bool(getattr(spec.rules, n)) for n in PICTURE_RULES},
        "good_lessons": [lesson.name for lesson in model.lessons if not lesson.bad],
        "bad_lessons": [lesson.name for lesson in model.lessons if lesson.bad],
    }


@app.command()
def export(
    name: Reference,
    file: Annotated[
        str | None, typer.Argument(help="A file, or FOLDER/. [default: NAME-VERSION.zip]")
    ] = None,
) -> None:
    """Write one version, complete, to a file."""
    version = Store().find(name)
    target = output_file(file, f"{version.name}-{version.version}.zip")
    Store().export(version, target)
    typer.echo(f"Exported {version} to {target}")


@app.command("import")
def import_(file: Annotated[Path, typer.Argument(exists=True, dir_okay=False)]) -> None:
    """Check an exported version and add it to the store."""
    announce(Store().import_(file, _check))


@app.command()
def activate(
    name: Annotated[
        str, typer.Argument(metavar="NAME:VERSION", help="The version may be `latest`.")
    ],
) -> None:
    """Check a version and put it in use. Services on this store change over by themselves."""
    if ":" not in name:
        raise GyroscanError(f"say which version, as {name}:VERSION or {name}:latest")
    version = Store().find(name)
    _check(version)
    Store().activate(version)
    typer.echo(f"{version} is active.")
