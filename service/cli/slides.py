import json
import random
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from models.errors import GyroscanError
from service.cli.fit import keep
from service.cli.refit import earlier_model, with_earlier_work
from service.cli.shared import BackboneWeights, Fresh, Reference, inspector_for, progress
from service.store import Store
lazy from models.images.encoding import png
lazy from models.pathology import slides
lazy from models.pathology.slides import Slide
lazy from models.scoring.rules import Rules
lazy from models.training.fit import fit as fit_model
lazy from models.training.presets import PRESETS
lazy from service.settings import load_settings

app = typer.Typer(
    help="Whole slides. For research, not for diagnosis.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Slides = Annotated[list[Path], typer.Argument(metavar="SLIDE...", exists=True, dir_okay=False)]
Out = Annotated[Path, typer.Option(file_okay=False, help="A folder for the results.")]
TileSide = Annotated[int, typer.Option(min=32, max=4096, help="Side of a tile, in pixels.")]
Microns = Annotated[
    float | None,
    typer.Option("--mpp", min=0.01, help="Microns to a tile's pixel.", show_default=False),
]


def _write_tiles(
    files: Sequence[Path], out: Path, tile: int, microns: float | None, most: int | None
) -> tuple[list[Path], float | None]:
    """Returns the tile files and their resolution. By default the first slide sets it for all."""
    out.mkdir(parents=True, exist_ok=True)
    written = []
    for number, file in enumerate(files, 1):
        slide = Slide(file, tile, microns)
        microns, places = slide.microns_per_pixel, slide.places()
        if most:
            random.Random(0).shuffle(places)
        tissue = filter(slide.has_tissue, progress(places, f"Tiling {file.name}", len(places)))
        for x, y in islice(tissue, most and max(1, most // len(files))):
            written.append(out / f"{number}_{file.stem}_{x}_{y}.png")
            slide.read((x, y)).save(written[-1], compress_level=1)
    return written, microns


@app.command()
def tiles(slides: Slides, out: Out, tile: TileSide = 256, mpp: Microns = None) -> None:
    """Save every tile that holds tissue, to sort by hand before `gyroscan fit`."""
    written, microns = _write_tiles(slides, out, tile, mpp, None)
    resolution = f" at {microns:g} microns a pixel" if microns else ""
    typer.echo(f"Wrote {len(written)} tiles{resolution} to {out}")


@app.command()
def fit(
    slides: Slides,
    name: Annotated[str, typer.Option(help="The model's name.")],
    preset: Literal["fast", "balanced", "accurate"] = "balanced",
    tile: TileSide = 256,
    mpp: Microns = None,
    most: Annotated[int, typer.Option(min=4, help="Tiles to draw from the slides.")] = 1000,
    backbone_weights: BackboneWeights = None,
    fresh: Fresh = False,
) -> None:
    """Fit a model on tiles of slides that hold only normal tissue."""
    earlier = earlier_model(name, fresh)

    with TemporaryDirectory(prefix="gyroscan-") as folder:
        files, microns = _write_tiles(slides, Path(folder), tile, mpp, most)
        fitted = fit_model(
            files,
            replace(PRESETS[preset], budget=None),  # --mpp and --tile set the resolution.
            Rules(),
            region="all",
            backbone_weights=backbone_weights,
            device=load_settings().device,
            keep_outliers=True,  # Rare normal structures are expected.
            progress=progress,
        )
    # Tissue that is unlike the normal kind is a finding, and not a wrong product.
    spec = replace(fitted.model.spec, microns_per_pixel=microns, likeness=None, handedness=None)
    model = replace(fitted.model, spec=spec)
    if earlier:
        model = with_earlier_work(model, earlier, False, load_settings().device)
    keep(name, replace(fitted, model=model), len(files), change="slide fit")


@app.command()
def score(
    name: Reference,
    slide: Annotated[Path, typer.Argument(exists=True, dir_okay=False)],
    out: Out,
    mpp: Microns = None,
) -> None:
    """Score a slide into a heat map and GeoJSON regions."""
    inspector = inspector_for(Store().find(name))
    spec = inspector.spec
    if spec.frame_size[0] != spec.frame_size[1]:
        raise GyroscanError(f"{name} was not fitted on square tiles")
    opened = slides.Slide(slide, spec.frame_size[0], mpp or spec.microns_per_pixel)
    if opened.microns_per_pixel and not (mpp or spec.microns_per_pixel):
        raise GyroscanError(
            f"{name} does not know the resolution of its tiles: give it as --mpp "
            f"(this slide has {opened.microns_per_pixel:g})"
        )
    out.mkdir(parents=True, exist_ok=True)
    places = opened.places()
    result = slides.score(opened, inspector, progress(places, "Scoring", len(places)))
    if not any(result.verdicts.values()):
        raise GyroscanError(f"no tissue was found on {slide}")
    (out / f"{slide.stem}-heat.png").write_bytes(png(result.picture()))
    (out / f"{slide.stem}.geojson").write_text(json.dumps(result.geojson()))
    counts = ", ".join(f"{count} {verdict}" for verdict, count in result.verdicts.items())
    typer.echo(f"Tiles with tissue: {counts}. The heat map and regions are in {out}")
