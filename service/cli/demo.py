import io
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Annotated

import typer
lazy import httpx
lazy import numpy as np
lazy from PIL import Image

from service.cli.shared import BackboneWeights, progress
from service.store import Store
lazy from models.images.synthetic import DEFECTS, flange, flawed_flange
lazy from models.scoring.rules import Rules
lazy from models.storage.lessons import Lesson
lazy from models.training.fit import fit
lazy from models.training.presets import PRESETS
lazy from models.training.teaching import teach
lazy from service.launch import served

GOOD_PARTS, EXAMPLES = 60, 3
DEFECT_EVERY = 7


def demo(
    out: Annotated[Path, typer.Option(help="Where its files go.")] = Path("gyroscan-demo"),
    parts: Annotated[int, typer.Option(min=0, help="In the simulated shift.")] = 120,
    backbone_weights: BackboneWeights = None,
) -> None:
    """Draw parts, fit a model, serve it, and run a short shift that the console can show."""
    (out / "good").mkdir(parents=True, exist_ok=True)
    files = [out / "good" / f"{seed:02}.jpg" for seed in range(GOOD_PARTS)]
    for seed, file in enumerate(files):
        file.write_bytes(_jpeg(flange(seed)))
    typer.echo(f"Drew {GOOD_PARTS} good flanges in {out / 'good'}.")
    fitted = fit(
        files, PRESETS["balanced"], Rules(), backbone_weights=backbone_weights, progress=progress
    )
    examples = enumerate(DEFECTS * EXAMPLES, 100)
    lessons = [Lesson(kind, _jpeg(flawed_flange(n, kind)), True, kind=kind) for n, kind in examples]
    model, _ = teach(fitted.model, lessons, progress=progress)
    typer.echo(f"Taught {EXAMPLES} examples of each kind of defect: {', '.join(DEFECTS)}.")

    # A store of its own. A new model in the user's store would change what `gyroscan serve` loads.
    store, history = Store(out / "models"), out / "history"
    store.activate(store.add("flange", model))
    env = {"BENTOML_HOME": str(out), "GYROSCAN_HISTORY": str(history)}
    with served(["flange"], out / "service.log", env | {"GYROSCAN_HISTORY_IMAGES": ""}) as service:
        typer.echo(f"Serving at {service.url}.\n")
        _show_routes(service.client, out)
        verdicts = Counter(_run_shift(service.client, parts))
    command = f"BENTOML_HOME={shlex.quote(str(out))} {_program()} serve"
    typer.echo(
        f"\nThe shift: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}. "
        f"To see it, run this and open http://localhost:3000/#live/24\n"
        f"  {command} --history {shlex.quote(str(history))}\n"
        "\nFor your own parts: gyroscan fit GOOD_DIR --name NAME, then gyroscan serve"
    )


def _program() -> str:
    """As the user typed it, since `make demo` does not put it on the PATH."""
    return shlex.quote(sys.argv[0])


def _jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def _show_routes(client: httpx.Client, out: Path) -> None:
    for seed, label in enumerate(("good", "scratched"), GOOD_PARTS):
        part, overlay = out / f"{label}-part.jpg", out / f"{label}-overlay.png"
        part.write_bytes(image := _jpeg(flange(seed, label == "scratched")))
        scored, drawn, embedded = (
            client.post(route, content=image).raise_for_status()
            for route in ("/score", "/mask?format=overlay", "/embed")
        )
        overlay.write_bytes(drawn.content)
        reply, point = scored.json(), embedded.json()["embedding"]
        regions = [f"{region['kind']} at {region['box']}" for region in reply["regions"]]
        typer.echo(
            f"{part}: {reply['verdict']} in {scored.elapsed.total_seconds() * 1e3:.0f} ms\n"
            f"  /score  {reply['score']:.2f}, threshold {reply['threshold']:.2f}\n"
            f"  /mask   {overlay}, regions: {', '.join(regions) or 'none'}\n"
            f"  /embed  [{point[0]:.4f}, {point[1]:.4f}, ...], {len(point)} numbers"
        )


def _run_shift(client: httpx.Client, parts: int) -> Iterator[str]:
    """Yields the verdicts. The last part has a defect, so that the live view has one to show."""
    kinds = cycle([DEFECTS[n] for n in (0, 1, 0, 2, 0, 1)])
    for n in progress(range(1, parts + 1), "Running a shift", parts):
        good = (parts - n) % DEFECT_EVERY
        image = _jpeg(flange(1000 + n) if good else flawed_flange(1000 + n, next(kinds)))
        headers = {"X-Part-Id": f"FL-{n:05}", "X-Lot": "A" if n <= parts / 2 else "B"}
        reply = client.post("/score", content=image, headers=headers)
        yield reply.raise_for_status().json()["verdict"]
