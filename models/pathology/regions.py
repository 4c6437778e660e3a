"""The default segmenter. The paper's filters describe texture, and the backbone structure."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from models.backbones.base import Backbone
from models.backbones.dinov2 import PATCH
from models.images.header import reduced
from models.images.tiling import SMALLEST_DEFECT, Tiling
from models.pathology import clustering
from models.pathology.clustering import blur
from models.pathology.spherical_kmeans import FILTERS, SIDE, Filters, mirrored

LAYER = 8
PATCHES = 3000  # The training image is scaled to about this many backbone patches.
TEXTURE_AXES, STRUCTURE_AXES = 24, 32
ROUNDS = 4
AGREEMENT = 0.5  # Texture clusters must explain this share of what structure clusters explain.


class Regions(nn.Module):
    weights: Tensor
    biases: Tensor
    zoom: Tensor
    smoothing: Tensor

    def __init__(self, clusters: int, backbone: Backbone) -> None:
        super().__init__()
        self.filters, self.backbone = Filters(), backbone
        self.register_buffer("weights", torch.zeros(FILTERS + backbone.config.features, clusters))
        self.register_buffer("biases", torch.zeros(clusters))
        # All images use the zoom of the training image, so that labels keep their meaning.
        self.register_buffer("zoom", torch.ones(()))
        self.register_buffer("smoothing", torch.ones(()))

    def _features(self, pixels: np.ndarray) -> Tensor:
        """[rows, columns, filters + backbone features]."""
        tiling = Tiling(patches=1, tile_side=28, smallest_defect=SMALLEST_DEFECT / self.zoom.item())
        plan = tiling.plan(*pixels.shape[1::-1])
        image = reduced(pixels, plan.shrink)
        grid = torch.empty(plan.rows, plan.columns, len(self.weights))
        for index, (rows, columns) in enumerate(plan.places):
            tile = plan.cut(image, index).pixels
            responses = self.filters.responses(mirrored(tile, SIDE), 2)
            texture = F.avg_pool2d(responses, PATCH // 2).sqrt().permute(0, 2, 3, 1)
            patches = torch.cat([texture, self.backbone(torch.tensor(tile)[None])[0]], -1)[0]
            grid[rows.in_frame(), columns.in_frame()] = patches[rows.in_tile(), columns.in_tile()]
        return grid

    def learn(self, pixels: np.ndarray, tissue: np.ndarray) -> None:
        zoom = min(1.5, PATCH * math.sqrt(PATCHES / tissue.size))
        self.zoom.fill_(zoom)
        size = [max(SIDE, round(zoom * side)) for side in tissue.shape[::-1]]
        self.filters.learn(
            np.asarray(Image.fromarray(pixels).resize((size[0], size[1]))), _cover(tissue, size) > 0
        )
        grid = self._features(pixels)
        self._cluster(grid, _tissue_patches(tissue, grid))

    def _cluster(self, grid: Tensor, tissue: Tensor) -> None:
        clusters, x = len(self.biases), grid[tissue]
        clustering.require_enough(x, clusters)
        axes = torch.block_diag(
            clustering.principal_axes(x[:, :FILTERS], TEXTURE_AXES),
            clustering.principal_axes(x[:, FILTERS:], STRUCTURE_AXES),
        )
        grid = (grid - x.mean(0)) @ axes
        texture, structure = (
            blur(grid[..., :TEXTURE_AXES], tissue, 1.2),
            blur(grid[..., TEXTURE_AXES:], tissue, 0.8)[tissue],
        )
        slow = blur(texture @ clustering.slow_directions(texture, tissue, 5, 8), tissue, 0.7)[
            tissue
        ]
        by_texture, by_structure = (
            clustering.kmeans(view, clusters)[0] for view in (slow, structure)
        )

        # Prefer the texture clusters if they also explain enough of the backbone features'
        # variance.
        texture_explains, structure_explains = (
            clustering.explained(structure, split, clusters) for split in (by_texture, by_structure)
        )
        labels, smoothing = (
            (by_texture, 1.5)
            if texture_explains > AGREEMENT * structure_explains
            else (by_structure, 0.7)
        )
        for _ in range(ROUNDS):
            weights, biases = clustering.discriminant(grid[tissue], labels, clusters)
            labels = blur((grid @ weights + biases).softmax(-1), tissue, smoothing)[tissue].argmax(
                1
            )
        self.weights.copy_(axes @ weights)
        self.biases.copy_(biases - x.mean(0) @ self.weights)
        self.smoothing.fill_(smoothing)

    def labels(self, pixels: np.ndarray, tissue: np.ndarray) -> np.ndarray:
        probabilities = (self._features(pixels) @ self.weights + self.biases).softmax(-1)
        labels, best = np.zeros(pixels.shape[:2], np.uint8), np.float32(-1)
        for cluster, probability in enumerate(
            blur(probabilities, _tissue_patches(tissue, probabilities), self.smoothing.item())
            .permute(2, 0, 1)
            .numpy()
        ):
            probability = cv2.resize(probability, pixels.shape[1::-1])
            labels[probability > best] = cluster
            best = np.maximum(best, probability)
        return labels


def _cover(mask: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8) * 255, tuple(size), interpolation=cv2.INTER_AREA)


def _tissue_patches(tissue: np.ndarray, grid: Tensor) -> Tensor:
    """True for patches that are all tissue. Patches at its edge would form their own cluster."""
    return torch.from_numpy(_cover(tissue, grid.shape[1::-1]) > 250)
