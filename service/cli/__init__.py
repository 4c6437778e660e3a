"""The `gyroscan` command. Slow imports are lazy, so that --help is fast."""

import sys

import typer

from models.errors import GyroscanError
from service.cli import (
    compare,
    demo,
    explore,
    fit,
    history,
    line,
    measure,
    rules,
    score,
    segment,
    serve,
    slides,
    teach,
    versions,
)

app = typer.Typer(
    help="Visual inspection from photographs of good parts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(fit.fit)
app.command()(measure.evaluate)
app.command()(score.score)
app.command()(compare.compare)
app.command()(serve.serve)
app.command()(line.line)
# --good and --bad each take many files. An option cannot do that, so they are parsed as arguments.
app.command(context_settings={"ignore_unknown_options": True})(teach.teach)
app.command()(history.history)
app.command()(history.review)
app.command()(rules.rules)
app.command()(measure.report)
app.command()(segment.segment)
app.command()(explore.disc)
app.command()(explore.interpolate)
app.add_typer(slides.app, name="slide")
app.add_typer(versions.app, name="models")


def main() -> None:
    try:
        app()
    except (GyroscanError, OSError) as error:
        sys.exit(f"Error: {error}")
