"""The paper's method: k-means on filter responses, pooled over the quadrants of 99 px windows."""

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from models.numerics.dense import product
from models.pathology.clustering import kmeans
from models.pathology.spherical_kmeans import FILTERS, SIDE, Filters, mirrored

WINDOW = 99
STRIDE = 2  # The stride of the filters within a window.
QUADRANT = ((WINDOW - SIDE) // STRIDE + 1) // 2  # Filter responses along one side of a quadrant.
BLOCK = 4  # k-means is fitted on windows that are this many responses apart.
FITTED_WINDOWS = 10_000
ROWS, BAND = 32, 512  # Pixel rows per step: ROWS when filtering, BAND when labelling.
CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


class Windows(nn.Module):
    centres: Tensor

    def __init__(self, clusters: int) -> None:
        super().__init__()
        self.filters = Filters()
        self.register_buffer("centres", torch.zeros(clusters, len(CORNERS), FILTERS))

    def representations(self, pixels: np.ndarray, places: np.ndarray) -> Tensor:
        """Window features [windows, 4, filters].

        `places` [2, windows] gives the windows' centres, in units of STRIDE * BLOCK pixels.
        """
        padded, span = mirrored(pixels, WINDOW), QUADRANT // BLOCK
        bands = (padded[top : top + ROWS + SIDE - 1] for top in range(0, len(padded), ROWS))
        blocks = [
            F.avg_pool2d(self.filters.responses(band, STRIDE), BLOCK)
            for band in bands
            if len(band) >= SIDE + STRIDE * (BLOCK - 1)
        ]
        means = F.avg_pool2d(torch.cat(blocks, 2), span, 1)[0].permute(1, 2, 0)
        y, x = torch.from_numpy(places)
        return torch.stack([means[y + span * i, x + span * j] for i, j in CORNERS], 1)

    def learn(self, pixels: np.ndarray, tissue: np.ndarray) -> None:
        self.filters.learn(pixels, tissue)
        # Windows that include glass would form their own cluster.
        inner = cv2.erode(tissue.view(np.uint8), np.ones((WINDOW, WINDOW), np.uint8)) > 0
        tissue = inner if inner.sum() > tissue.sum() / 4 else tissue
        places = np.array(tissue[:: STRIDE * BLOCK, :: STRIDE * BLOCK].nonzero())
        chosen = places[:, torch.randperm(places.shape[1])[:FITTED_WINDOWS].numpy()]
        windows = self.representations(pixels, chosen).flatten(1)
        self.centres.copy_(kmeans(windows, len(self.centres))[1].view_as(self.centres))

    def labels(self, pixels: np.ndarray, _tissue: np.ndarray) -> np.ndarray:
        """The nearest centre for the window around every pixel."""
        padded = mirrored(pixels, WINDOW)
        tops = range(0, len(pixels), BAND)
        return np.concatenate([self._band(padded[top : top + BAND + WINDOW - 1]) for top in tops])

    def _band(self, padded: np.ndarray) -> np.ndarray:
        """Labels one horizontal band of the image.

        Pooling is linear, so the responses are projected onto the centres before they are pooled.
        Then only a few maps are pooled instead of 200, and the 800 features of a window are never
        computed.
        """
        height, width = (side - WINDOW + 1 for side in padded.shape[:2])
        maps = torch.empty(
            len(self.centres) * len(CORNERS), *(s - SIDE + 1 for s in padded.shape[:2])
        )
        for top in range(0, maps.shape[1], ROWS):
            responses = self.filters.responses(padded[top : top + ROWS + SIDE - 1], 1)
            dots = product(self.centres.flatten(0, 1), responses[0].permute(1, 2, 0).flatten(0, 1))
            maps[:, top : top + ROWS] = dots.unflatten(1, responses.shape[2:])
        comb = np.zeros(STRIDE * QUADRANT - 1, np.float32)
        comb[::STRIDE] = 1 / QUADRANT
        scores = np.zeros((len(self.centres), height, width), np.float32)
        for cluster, quadrants in enumerate(maps.unflatten(0, (-1, len(CORNERS))).numpy()):
            scores[cluster] -= self.centres[cluster].square().sum().item() / 2
            for dots, (y, x) in zip(quadrants, STRIDE * QUADRANT * np.array(CORNERS), strict=True):
                pooled = cv2.sepFilter2D(dots, -1, comb, comb, anchor=(0, 0))
                scores[cluster] += pooled[y : y + height, x : x + width]
        return scores.argmax(0).astype(np.uint8)
