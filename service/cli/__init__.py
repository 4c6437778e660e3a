"""The `gyroscan` command. Commands import what they need, so that --help is instant."""

import sys

import typer

from models.errors import GyroscanError
from service.cli import demo, fit, score, serve, versions

app = typer.Typer(
    help="Visual inspection from photographs of good parts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo.demo, fit.fit, score.evaluate, score.score, serve.serve, versions.rules):
    app.command()(command)
app.add_typer(versions.app, name="models")


def main() -> None:
    try:
        app()
    except (GyroscanError, OSError) as error:
        sys.exit(f"Error: {error}")
