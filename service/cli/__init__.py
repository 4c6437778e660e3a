"""The `gyroscan` command. Slow imports are inside the commands, so that --help is fast."""

import sys

import typer

from models.errors import GyroscanError
from service.cli import demo, explore, fit, score, segment, serve, slides, tuning, versions

app = typer.Typer(
    help="Visual inspection from photographs of good parts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo.demo)
app.command()(fit.fit)
app.command()(score.evaluate)
app.command()(score.score)
app.command()(serve.serve)
# --good and --bad each take many files. An option cannot do that, so they are parsed as arguments.
app.command(context_settings={"ignore_unknown_options": True})(tuning.teach)
app.command()(tuning.rules)
app.command()(tuning.report)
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
