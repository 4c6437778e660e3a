"""Does curvature help the SVDD? python -m loadtests.curvature DATA_DIR

The default keeps features near the origin, where the ball is flat. This trial also starts them
further out, and lets training choose the curvature. Every variant has the same features, centres
and loss as the Euclidean control.
"""

import argparse
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from loadtests.records import record
from models.analysis.evaluation import image_auroc
from models.errors import or_raise
from models.geometry.descent import descend, random_rows
from models.geometry.layers import NearestCentre
from models.geometry.space import Space
from models.heads.novelty import NoveltyHead
from models.heads.scorer import Scorer
from models.heads.training_set import Patches, TrainingSet
from models.images.datasets import image_files, labelled_set
from models.runners.base import runner_for
from models.scoring.reading import open_frames
from models.training import framing
from models.training.job import Job
from models.training.presets import PRESETS
from models.training.survey import survey

SETS = ["mvtec_screw", "mvtec_capsule", "road_cracks"]
IMAGES = [8, 80]
# Curvature, and the length of a typical tangent. Only curvature * length² matters, so learning the
# length is learning the curvature.
VARIANTS = {
    "Euclidean control": (0.0, 0.05, False),
    "Ball, length 0.05 (the default)": (-1.0, 0.05, False),
    "Ball, length 0.5": (-1.0, 0.5, False),
    "Ball, length 1": (-1.0, 1.0, False),
    "Ball, length learnt from 0.5": (-1.0, 0.5, True),
    "Sphere, length 0.5": (1.0, 0.5, False),
}
STEPS, BATCH, MARGIN = 60, 128, 1.5


class Trial(nn.Module):
    """An SVDD that learns a gain for each feature, to put a margin around good patches."""

    def __init__(self, patches: Patches, k: float, length: float, learnt: bool) -> None:
        super().__init__()
        self.space, self.centres = Space(k), patches.centres
        self.size = patches.good.square().mean(0)
        self.log_gains = nn.Parameter(torch.zeros_like(self.size))
        self.log_length = nn.Parameter(torch.tensor(length).log(), requires_grad=learnt)

        def loss() -> Tensor:
            both = torch.cat([random_rows(x, BATCH) for x in (patches.good, patches.flawed)])
            good, flawed = self(both).log().split(BATCH)
            return (np.log(MARGIN) + good[:, None] - flawed).relu().mean()

        descend(self.parameters(), loss, STEPS, 0.03)

    def embed(self, x: Tensor) -> Tensor:
        gains = self.log_gains.exp()
        typical = (gains.square() * self.size).sum().sqrt()
        return self.space.exp0(x * gains * self.log_length.exp() / typical)

    def forward(self, x: Tensor) -> Tensor:
        points, centres = self.embed(x), self.embed(self.centres)
        with torch.no_grad():
            search = NearestCentre(self.space, x.shape[1], len(centres))
            search.place(centres)
            gaps = search.search(torch.cat([points, points.square().sum(1, keepdim=True)], 1))
        return self.space.distance(points, centres[gaps.argmin(1)])


@torch.no_grad()
def trial(root: Path, images: int) -> dict[str, dict[str, float]]:
    preset, items = PRESETS["fast"], labelled_set(root)
    found = survey(image_files(root / "train")[:images])
    job = Job(found, preset.tiling, found.levels, "cpu", 0, lambda x, *_: x, None, None)
    job = framing.choose(job, preset, "part")[0]
    torch.manual_seed(0)
    with patch.object(NoveltyHead, "fit", autospec=True) as fitting:
        trained = preset.learner(job).train(np.ones(len(found.files), bool))
    data: TrainingSet = fitting.call_args.args[1]
    runner = runner_for(trained.network.restore(trained.weights, with_features=True), "cpu")
    frames = map(or_raise, open_frames([item.file for item in items], job.tiling, job.levels))
    features = [torch.from_numpy(f.read(runner).arrays["features"]).flatten(0, 1) for f in frames]
    results = {}
    for label, variant in VARIANTS.items():
        torch.manual_seed(0)
        svdd = Trial(data.patches, *variant)
        maps = svdd(torch.cat(features)).split([len(x) for x in features])
        scores = (Scorer.image_score(values.numpy()) for values in maps)
        auroc = image_auroc(scores, (item.defective for item in items))
        results[label] = {"image_auroc": auroc, "length": svdd.log_length.exp().item()}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    for name in SETS:
        for images in IMAGES:
            record("accuracy", ["curvature", str(images), name], trial(data / name, images))


if __name__ == "__main__":
    main()
