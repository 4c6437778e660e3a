import json
from pathlib import Path
from typing import Annotated

import typer

from models.errors import BadModel, GyroscanError
from service.cli.shared import AsJson, Reference, announce, inspector_for, output_file
from service.store import Store, Version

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
            detail = f"{spec['preset']}, {spec[size]} {size}"
        except BadModel as error:
            detail = row["error"] = str(error)
        rows.append(row)
        if not as_json:
            typer.echo(f"{'*' if row['active'] else ' '} {version}  {detail}")
    if as_json:
        typer.echo(json.dumps(rows))
    elif not rows:
        typer.echo(f"{store.root} holds no models: make one with `gyroscan fit`.")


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
