"""Gives a model other rules. For new zones, also measures what their seam does to good parts."""

from collections import defaultdict
from collections.abc import Iterator

import cv2
import numpy as np
import torch

from models.errors import GyroscanError
from models.heads.base import FrameFeatures
from models.heads.layout import LayoutHead
from models.images import foreground
from models.images.blanking import Blanking, Sample
from models.images.disturbances import unfamiliar
from models.images.encoding import as_text
from models.images.photo import Photo
from models.inspector import Inspector
from models.runners.base import Arrays
from models.scoring.frames import Frame
from models.scoring.rules import SEAM_MARGINS, Rules, Seam, require_shape
from models.storage.model import Model, Spec

HARMLESS_RISE = 0.2  # Of the threshold.
SEAM_QUANTILE = 0.75  # The highest scores set the threshold, so the mean seam would be too little.
MOST_IGNORED = 0.95


def with_rules(model: Model, rules: Rules, device: str = "auto") -> Model:
    ruled = model.with_rules(rules)
    if not rules.ignore or rules.same_zones(model.spec.rules):
        return ruled
    return ruled.calibrated(_narrowest_seam(ruled, device))


def anchor_from(photo: Photo, spec: Spec) -> str | None:
    """The value of `Rules.painted_on` for a photograph. A model that locates no part needs none."""
    if not (locator := spec.tiling.locator):
        return None
    require_shape(photo, spec.frame_size, "photograph")
    reduced = foreground.reduced(photo.decode(spec.levels), *spec.frame_size)
    if not locator.find(foreground.smoothed(reduced), *spec.frame_size).pose:
        raise GyroscanError("no part is found in this photograph")
    return as_text(reduced)


@torch.no_grad()
def _narrowest_seam(model: Model, device: str) -> Seam:
    """On a plain surface, the paint joins the frame unseen. In a pattern, it breaks the lines.

    So each stored image is scored as it is, and painted over from the other images. The margin
    grows until the threshold is as low as it was without zones, or hardly falls any more.
    """
    spec, pairs = model.spec, list(_plain_and_painted(model, device))
    zones = pairs[0][1]["zones"]
    part = spec.tiling.locator.usual_cover() if spec.tiling.locator else np.ones_like(zones)
    if np.average(cv2.resize(zones, part.shape[::-1]), weights=part) > MOST_IGNORED:
        raise GyroscanError("the zones would hide the whole part: paint only the zones white")

    def measured(margin: int) -> Seam:
        changes = defaultdict(list)
        for pair in pairs:
            zones = pair[1]["zones"]
            outside = (spec.outside_zones(maps, zones, Seam(margin)) for maps in pair)
            plain, painted = map(spec.network.raw_scores, outside)
            for name in plain:
                changes[name].append(max(painted[name], 0) ** 2 - max(plain[name], 0) ** 2)
        squares = {name: float(np.quantile(own, SEAM_QUANTILE)) for name, own in changes.items()}
        return Seam(margin, {name: square for name, square in squares.items() if square > 0})

    def threshold(seam: Seam | None) -> float:
        return model.calibrated(seam).spec.calibration.threshold(spec.rules.false_reject_rate)

    seams = [measured(margin) for margin in range(len(SEAM_MARGINS))]
    thresholds = np.array([threshold(seam) for seam in seams])
    enough = max(threshold(None), thresholds.min() + HARMLESS_RISE)
    return seams[int(np.argmax(thresholds <= enough))]


def _plain_and_painted(model: Model, device: str) -> Iterator[list[Arrays]]:
    inspector, zones = Inspector(model, device, with_features=True), model.zones()
    assert zones
    layout = dict(model.detector().named_modules()).get(f"heads.{LayoutHead.name}")
    frames = {
        row: FrameFeatures.of(kept.grid, kept.token)
        for row, record in enumerate(model.records)
        if (kept := record.features) and kept.grid.any()
    }

    def maps(frame: Frame, row: int) -> Arrays:
        arrays = frame.read(inspector.runner).arrays
        if frames and isinstance(layout, LayoutHead):  # It has a centre at this very image.
            own = FrameFeatures.of(arrays["grid"], arrays["token"])
            others = [features for n, features in frames.items() if n != row]
            arrays[layout.name] = layout.distances(own, others).numpy()
        return {name: values for name, values in arrays.items() if "features" not in name}

    # The samples move too. Otherwise they would fit worse than they do on the line.
    images = [(unfamiliar(image), plan) for image, plan in model.good_images()]
    samples, rows = [Sample.of(*pair) for pair in images], model.evidence["image_rows"]
    for n, (image, plan) in enumerate(images):
        others = Blanking(zones, [*samples[:n], *samples[n + 1 :]])
        yield [
            maps(Frame(np.asarray(image), plan, blanking=one), rows[n]) for one in (None, others)
        ]
