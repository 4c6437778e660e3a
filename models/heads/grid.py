"""What the three frame heads share: an SVDD with its own centres for each area of the frame.

Patch heads miss a part that has a piece missing, because every remaining patch looks good.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from models.heads.base import TYPICAL_LENGTH, FrameFeatures, FrameHead, GoodLesson
from models.networks.svdd import GridSVDD
from models.numerics.dense import product
from models.numerics.linear import CHUNK, scale_to, whitening


class GridHead(FrameHead):
    svdd: GridSVDD

    @classmethod
    def image_score(cls, anomaly_map: np.ndarray, peak_patches: int = 1) -> float:
        return float(anomaly_map.max())

    def select(self, features: FrameFeatures) -> Tensor:
        """The features that this head reads."""
        return features.grid

    def forward(self, features: FrameFeatures) -> Tensor:
        return self.svdd(self.select(features))

    def place_centres(self, frames: Tensor, one_for_each_frame: bool) -> None:
        """Whitens the metric. Then puts a centre at each good frame, or one at their mean."""
        svdd, pooled = self.svdd, self.svdd.pool(frames)
        svdd.origin.copy_(pooled.mean(0))
        white = whitening((pooled - svdd.origin).flatten(0, 1), 0.1)
        # Scaled by the features, not by their spread. Aligned parts vary so little that any real
        # change would otherwise land on the edge of the ball.
        scale = scale_to(TYPICAL_LENGTH, product(pooled.flatten(0, 1)[:CHUNK], white))
        svdd.encoder.weight.copy_(white * scale)
        points = svdd.embed(frames).transpose(0, 1)
        svdd.centres.place(points if one_for_each_frame else svdd.space.barycentre(points)[:, None])

    def learn_good(self, lesson: GoodLesson) -> None:
        self.svdd.centres.add(self.svdd.embed(self.select(lesson.frame)).transpose(0, 1))

    def after_lessons(
        self, values: Tensor, features: FrameFeatures, lessons: Sequence[GoodLesson]
    ) -> Tensor:
        return values.minimum(self.distances(features, [lesson.frame for lesson in lessons]))

    def distances(self, frame: FrameFeatures, others: Sequence[FrameFeatures]) -> Tensor:
        """The map of one frame, if the `others` were the only centres."""
        svdd = self.svdd
        centres = svdd.embed(torch.cat([self.select(other) for other in others]))
        distances = svdd.space.distance(svdd.embed(self.select(frame)), centres)
        return distances.amin(0).view(svdd.side, svdd.side)
