"""Options and functions that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
lazy from pydantic import SecretStr

from models.errors import GyroscanError
lazy from models.inspector import Inspector
lazy from service.history.database import FILE
lazy from service.history.history import History
lazy from service.settings import load_settings
lazy from service.store import Store, Version

Reference = Annotated[
    str, typer.Argument(metavar="NAME", help="A model's active version, or NAME:VERSION.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Fresh = Annotated[
    bool, typer.Option("--fresh", help="Keep no rules or lessons of this name's earlier version.")
]
Note = Annotated[
    str,
    typer.Option(
        metavar="TEXT",
        show_default=False,
        callback=lambda text: " ".join(typer.format_filename(text).split()),
        help="Your own words on this version, for `models list`.",
    ),
]
HistoryOption = Annotated[
    str | None,
    typer.Option(
        "--history",
        metavar="DIR",
        help="The history's folder or database URL. [default: GYROSCAN_HISTORY]",
    ),
]
BackboneWeights = Annotated[
    Path | None,
    typer.Option(
        "--trunk-weights",
        envvar="GYROSCAN_TRUNK_WEIGHTS",
        exists=True,
        dir_okay=False,
        help="The backbone's model.safetensors, where there is no network.",
    ),
]


def _png(file: Path) -> Path:
    if file.suffix.lower() != ".png":
        raise typer.BadParameter("the name must end in .png")
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


Png = Annotated[Path, typer.Option(callback=_png, help="The PNG file to write.")]


def output_file(given: str | None, usual_name: str) -> Path:
    """The path to write to. Creates its folder. If `given` is a folder, appends `usual_name`."""
    file = Path(given or ".")
    if file.is_dir() or str(given).endswith("/"):
        file /= usual_name
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def progress(items: Iterable[Any], label: str, total: int) -> Iterable[Any]:
    """Shows progress on standard error: a bar on a terminal, and otherwise one line."""
    with typer.progressbar(items, total, label, file=sys.stderr, show_pos=True) as bar:
        yield from bar


def open_history(where: str | None) -> History:
    """An existing history. A mistyped folder must not look like an empty one."""
    settings = load_settings()
    if where:
        settings = settings.model_copy(update={"history": SecretStr(where)})
    history = History(settings)
    if (folder := history.database.folder) and not (folder / FILE).is_file():
        raise GyroscanError(f"{folder} holds no history: `gyroscan serve --history` starts one")
    return history


def inspector_for(version: Version) -> Inspector:
    return Inspector(version.load(), load_settings().device)


def version_to_change(reference: str) -> Version:
    version, named = Store().to_change(reference), Store().find(reference)
    if version != named:
        typer.echo(f"Adding to {version}, which waits. To start from the active one, name {named}.")
    return version


def announce(version: Version) -> None:
    if Store().is_active(version):
        typer.echo(f"Stored {version}, which is active.")
    else:
        typer.echo(f"Stored {version}. It is not in use until: gyroscan models activate {version}")
