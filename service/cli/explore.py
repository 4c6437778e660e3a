from pathlib import Path
from typing import Annotated

import typer
lazy import numpy as np
lazy from PIL import Image

from models.errors import or_raise
from service.cli.shared import Png, Reference, progress
from service.store import Store
lazy from models.analysis import latent_space
lazy from models.analysis.latent_space import interpolation
lazy from models.images.datasets import image_files, opened
lazy from models.images.photo import Photo
lazy from models.inspector import Inspector
lazy from service.settings import load_settings


def disc(
    name: Reference,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Images or folders.")],
    out: Png,
    umap: Annotated[bool, typer.Option("--umap", help="Lay out by hyperbolic UMAP.")] = False,
) -> None:
    """Draw images as points on the Poincaré disc, coloured by their folders."""
    model, files = Store().find(name).load(), [file for path in paths for file in image_files(path)]
    results = Inspector(model, load_settings().device).inspect_files(files)
    vae, svdd, tiled = [], [], False
    for result in progress(results, "Embedding", len(files)):
        output = or_raise(result).output
        vae.append(output.embedding())
        svdd.append(output.embedding("svdd"))
        tiled |= len(model.spec.tiling.plan(output.width, output.height).places) > 1
    if umap:
        drawn = latent_space.hyperbolic_umap(np.stack(vae), model.spec.network.curvature)
    else:
        drawn = latent_space.true_disc(model, np.stack(svdd), tiled) or latent_space.Disc(
            model.spec.projection(np.stack(vae)), "The SP-VAE, by the model's stored projection"
        )
    folders = [typer.format_filename(file.parent.name) for file in files]
    latent_space.disc_figure(drawn, folders).savefig(out, dpi=110)
    typer.echo(f"{drawn.caption}: {out}")


def interpolate(name: Reference, start: Path, end: Path, out: Png) -> None:
    """Decode ten points between two images: the geodesic above, the straight line below."""
    photos = []
    for file in (start, end):
        with opened(file) as data:
            photos.append(Photo(data))
    Image.fromarray(interpolation(Store().find(name).load(), *photos)).save(out)
    typer.echo(f"The geodesic is the upper row of {out}")
