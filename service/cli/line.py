import logging
from pathlib import Path
from typing import Annotated

import typer
lazy import uvloop

from models.errors import GyroscanError, needs_extra
lazy from service import logs
lazy from service.line.config import load


def line(
    file: Annotated[Path, typer.Argument(metavar="CONFIG.toml", exists=True, dir_okay=False)],
    check: Annotated[
        bool, typer.Option("--check", help="Try each connection, save a frame, and stop.")
    ] = False,
    collect: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", file_okay=False, help="Save each frame for `fit`. No part passes."
        ),
    ] = None,
) -> None:
    """Connect cameras, the service and a PLC. Ctrl+C stops it."""
    if check and collect:
        raise GyroscanError("give --check or --collect, not both")
    config = load(file)
    with needs_extra("line"):
        from service.line import checking, station
    if not check:
        logs.configure()
        uvloop.run(station.run(config, collect))
        return
    logging.getLogger("gyroscan").disabled = True
    found = uvloop.run(checking.check(config, Path()))
    for name, (works, words) in found.items():
        typer.echo(f"{'ok' if works else 'FAILED':<7} {name}: {words}")
    if failed := [name for name, (works, _) in found.items() if not works]:
        raise GyroscanError(f"these do not work: {', '.join(failed)}")
