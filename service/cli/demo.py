import tempfile
from pathlib import Path
from typing import Annotated

import typer
lazy from PIL import Image

from service.cli.shared import BackboneWeights, progress
from service.store import Store
lazy from models.images.synthetic import flange
lazy from models.scoring.rules import Rules
lazy from models.training.fit import fit
lazy from models.training.presets import PRESETS
lazy from service.launch import served

GOOD_PARTS = 60


def demo(
    out: Annotated[Path, typer.Option(help="Where the pictures go.")] = Path("gyroscan-demo"),
    backbone_weights: BackboneWeights = None,
) -> None:
    """Draw parts, fit a model, serve it, and inspect a good and a scratched one."""

    (out / "good").mkdir(parents=True, exist_ok=True)
    files = [out / "good" / f"{seed:02}.jpg" for seed in range(GOOD_PARTS)]
    for seed, file in enumerate(files):
        Image.fromarray(flange(seed)).save(file, quality=92)
    typer.echo(f"Drew {GOOD_PARTS} good flanges in {out / 'good'}.")
    fitted = fit(
        files, PRESETS["balanced"], Rules(), backbone_weights=backbone_weights, progress=progress
    )

    # Use a temporary store. A new model in the user's store would change what `gyroscan serve`
    # loads.
    with tempfile.TemporaryDirectory(prefix="gyroscan-") as home:
        Store(Path(home, "models")).add("flange", fitted.model)
        with served(["flange"], out / "service.log", {"BENTOML_HOME": home}) as service:
            typer.echo(f"Serving at {service.url}.\n")
            for seed, label in enumerate(("good", "scratched"), GOOD_PARTS):
                part, overlay = out / f"{label}-part.jpg", out / f"{label}-overlay.png"
                Image.fromarray(flange(seed, label == "scratched")).save(part, quality=92)
                scored, drawn, embedded = (
                    service.client.post(route, content=part.read_bytes()).raise_for_status()
                    for route in ("/score", "/mask?format=overlay", "/embed")
                )
                overlay.write_bytes(drawn.content)
                reply, point = scored.json(), embedded.json()["embedding"]
                boxes = [region["box"] for region in reply["regions"]]
                typer.echo(
                    f"{part}: {reply['verdict']} in {scored.elapsed.total_seconds() * 1e3:.0f} ms\n"
                    f"  /score  {reply['score']:.2f}, threshold {reply['threshold']:.2f}\n"
                    f"  /mask   {overlay}, regions: {boxes}\n"
                    f"  /embed  [{point[0]:.4f}, {point[1]:.4f}, ...], {len(point)} numbers"
                )
    typer.echo("\nFor your own parts: gyroscan fit GOOD_DIR --name NAME, then gyroscan serve")
