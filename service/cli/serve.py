import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from service.cli.shared import HistoryOption
from service.network import require_port
from service.store import Store
lazy from service import app, internals

# Longer than the idle time of proxies and clients, so that they close a connection first and
# never send into one that is closing.
KEEP_ALIVE_SECONDS = 3600


def serve(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[NAME]...", help="Models, or NAME:VERSION to pin. [default: all]"),
    ] = None,
    host: Annotated[str, typer.Option(help="0.0.0.0 for other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 3000,
    history: HistoryOption = None,
) -> None:
    """Serve /score, /mask and /embed."""
    address = require_port(host, port)
    if names:
        os.environ["GYROSCAN_MODELS"] = ",".join(names)
    if history:
        os.environ["GYROSCAN_HISTORY"] = history
    # Workers run in another folder.
    os.environ["BENTOML_HOME"] = str(Store().root.parent)
    for name in ("GYROSCAN_HISTORY", "GYROSCAN_HISTORY_IMAGES"):
        if (where := os.environ.get(name)) and "://" not in where:
            os.environ[name] = str(Path(where).absolute())

    typer.echo(f"Starting on http://{host}:{port} (API at /docs). Ctrl+C stops it.", err=True)
    with tempfile.TemporaryDirectory(prefix="gyroscan-") as scratch:
        internals.serve(
            app.SERVICE,
            scratch,
            # Not the user's folder, where a service.py or models/ would shadow ours.
            working_dir=str(Path(app.__file__).parents[1]),
            host=address,
            port=port,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
