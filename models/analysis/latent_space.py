"""Pictures of a model's latent spaces: the Poincaré disc, and paths between two images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from models.detectors.paper import PaperDetector, as_input
from models.errors import GyroscanError, needs_extra
from models.geometry.space import Space
from models.heads.scorer import BACKGROUND
from models.images.photo import Photo
from models.scoring.frames import Frame
from models.storage.model import Model

STEPS = 10
UMAP_IMAGES = 10_000


@dataclass(frozen=True)
class Disc:
    points: np.ndarray  # [images, 2]
    caption: str
    # Set only if the points are the SVDD's own. A projection would distort its contour lines.
    svdd: tuple[PaperDetector, float] | None = None  # The detector and the SVDD's radius.


def true_disc(model: Model, embeddings: np.ndarray, tiled: bool) -> Disc | None:
    """The SVDD's own points, without a projection.

    Returns None unless the SVDD has two dimensions and curvature -1, and each frame is one tile.
    """
    if embeddings.shape[1] != 2 or model.spec.network.curvature != -1 or tiled:
        return None
    detector = model.detector()
    assert isinstance(detector, PaperDetector)
    radius = np.quantile(model.evidence["score_svdd"], 0.9) / (1 - BACKGROUND)
    return Disc(embeddings, "The SVDD's own disc; the bold line is its radius", (detector, radius))


def hyperbolic_umap(embeddings: np.ndarray, curvature: float) -> Disc:
    """Runs UMAP on the geodesic distances, with the paper's settings."""
    if not 5 <= len(embeddings) <= UMAP_IMAGES:
        raise GyroscanError(f"UMAP takes 5 to {UMAP_IMAGES:,} images, not {len(embeddings):,}")
    with needs_extra("umap"):
        from umap.umap_ import UMAP
    space, points = Space(curvature), torch.from_numpy(embeddings).double()
    distances = np.stack([space.distance(point, points).numpy() for point in points])
    mapper = UMAP(
        n_neighbors=min(50, len(points) - 1),
        min_dist=0.001,
        metric="precomputed",
        output_metric="hyperboloid",
        random_state=0,
        n_jobs=1,
    )
    spatial, disc = torch.from_numpy(mapper.fit_transform(distances)).double(), Space(-1.0)
    flat = spatial / (1 + (1 + spatial.square().sum(1, keepdim=True)).sqrt())
    return Disc(disc.add(-disc.barycentre(flat), flat).numpy(), "Hyperbolic UMAP of the SP-VAE")


def disc_figure(disc: Disc, groups: Sequence[str], colours: Mapping[str, str] = {}) -> Figure:
    figure = Figure(figsize=(8, 6.6), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.add_patch(Circle((0, 0), 1, fill=False))
    reach = 1.02
    if disc.svdd:
        # Zoom in, because the points may all lie very near the origin.
        reach = min(reach, 1.3 * float(np.abs(disc.points).max()) + 1e-6)
        (detector, radius), line = disc.svdd, torch.linspace(-reach, reach, 400)
        grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
        distances = detector.svdd.centres(grid).masked_fill(grid.norm(dim=-1) >= 1, torch.nan)
        axes.clabel(axes.contour(line, line, distances, 8, colors="grey", linewidths=0.6))
        axes.contour(line, line, distances, [radius], colors="black", linewidths=1.6)
    names, dots = sorted(set(groups)), []
    for name in names:
        own = disc.points[np.array(groups) == name]
        dots += axes.plot(*own.T, "o", color=colours.get(name), markersize=3.5, alpha=0.7)
    for text in figure.legend(dots, names, loc="outside right upper").get_texts():
        text.set_parse_math(False)  # Folder names may contain $.
    axes.set(xlim=(-reach, reach), ylim=(-reach, reach), title=disc.caption)
    return figure


@torch.no_grad()
def interpolation(model: Model, start: Photo, end: Photo) -> np.ndarray:
    """Decodes two paths between the images to RGB: the geodesic above, the straight line below."""
    detector, spec = model.detector().eval(), model.spec
    if not isinstance(detector, PaperDetector):
        raise GyroscanError("only a model of --preset paper decodes to pixels")
    frames = [Frame.of(photo, spec.tiling, spec.levels) for photo in (start, end)]
    if any(len(frame) > 1 for frame in frames):
        raise GyroscanError("each image must be one tile for this model: crop it to a square")
    ends = as_input(torch.from_numpy(np.stack([frame.tile(0).pixels for frame in frames])))
    vae, t = detector.sp_vae, torch.linspace(0, 1, STEPS)
    x, y = vae.posterior(ends).mean
    paths = vae.space.geodesic(x, y, t), torch.lerp(x, y, t[:, None])
    rows = [torch.cat([ends[0], *vae.decode(path), ends[1]], 2) for path in paths]
    return (255 * torch.cat(rows, 1).permute(1, 2, 0)).round().byte().numpy()
