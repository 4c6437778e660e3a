"""Learns tissue labels from one image, stores them, and applies them to other images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import cv2
import numpy as np
import torch
from pydantic import TypeAdapter

from models.backbones.base import BackboneConfig
from models.backbones.dinov2 import DinoV2
from models.detectors.base import Tensors
from models.errors import GyroscanError, ImageTooLarge
from models.images.levels import Levels, value_range
from models.images.photo import Photo
from models.pathology.regions import LAYER, Regions
from models.pathology.windows import WINDOW, Windows
from models.runners.base import prepare_backbone
from models.storage import checkpoint
from models.storage.migrations import current_spec
from models.storage.model import read_weights, write_folder

MAX_PIXELS = 25_000_000
MIN_SIDE = 32
BACKGROUND = 220


@dataclass(frozen=True)
class SegmenterSpec:
    preset: Literal["default", "paper"]
    clusters: int
    background: int  # Pixels with no channel darker than this may be glass.
    levels: Levels
    backbone: BackboneConfig | None
    kind: Literal["segmenter"] = checkpoint.SEGMENTER


_SPEC = TypeAdapter(SegmenterSpec)


def _read(photo: Photo, spec: SegmenterSpec) -> tuple[np.ndarray, np.ndarray]:
    """RGB pixels and a tissue mask.

    A bright area is glass only if it is at least one window wide. So a lumen counts as tissue.
    """
    if photo.width * photo.height > MAX_PIXELS:
        raise ImageTooLarge(f"segmenting takes at most {MAX_PIXELS:,} pixels: reduce the image")
    if min(photo.width, photo.height) < MIN_SIDE:
        raise GyroscanError(f"segmenting needs at least {MIN_SIDE} px on each side")
    pixels = np.asarray(photo.decode(spec.levels).convert("RGB"))
    bright = cv2.inRange(
        cv2.medianBlur(pixels, 3), np.full(3, spec.background + 1), np.full(3, 256)
    )
    return pixels, cv2.morphologyEx(
        bright, cv2.MORPH_OPEN, np.ones((WINDOW, WINDOW), np.uint8)
    ) == 0


def _prepare(method: Windows | Regions) -> None:
    if isinstance(method, Regions):
        prepare_backbone(method.backbone, "cpu")


class Segmenter:
    def __init__(self, spec: SegmenterSpec, method: Windows | Regions, weights: Tensors) -> None:
        self.spec, self._method, self._weights = spec, method, weights

    @classmethod
    @torch.no_grad()
    def learn(
        cls,
        photo: Photo,
        clusters: int,
        paper: bool,
        background: int,
        backbone_weights: Path | None = None,
    ) -> Segmenter:
        torch.manual_seed(0)
        backbone = None if paper else DinoV2.pretrained((LAYER,), backbone_weights)
        method = Regions(clusters, backbone) if backbone else Windows(clusters)
        weights = method.state_dict()  # Learning fills these in place.
        _prepare(method)
        ranges = [value_range(photo.samples())] if photo.header.deep else []
        spec = SegmenterSpec(
            "paper" if paper else "default",
            clusters,
            background,
            Levels.learn(ranges, photo.header.white, plain=True),
            backbone.config if backbone else None,
        )
        pixels, tissue = _read(photo, spec)
        if tissue.sum() < MIN_SIDE**2:
            raise GyroscanError("the image is all background: raise --background, up to 255")
        if not np.ptp(pixels[tissue], axis=0).any():  # Clustering would invent regions.
            raise GyroscanError("the tissue is one even colour, so it has no regions to learn")
        method.learn(pixels, tissue)
        return cls(spec, method, weights)

    @torch.no_grad()
    def segment(self, photo: Photo) -> np.ndarray:
        """uint8 at the image's size: 0 for background, and clusters from 1."""
        pixels, tissue = _read(photo, self.spec)
        return (self._method.labels(pixels, tissue) + 1) * tissue

    def save(self, folder: Path) -> None:
        write_folder(folder, _SPEC.dump_python(self.spec, mode="json"), self._weights, {})

    @classmethod
    def load(cls, folder: Path, label: str) -> Segmenter:
        spec = _SPEC.validate_python(current_spec(checkpoint.manifest(folder, label), {}))
        with torch.device("meta"):
            method = (
                Regions(spec.clusters, spec.backbone.build())
                if spec.backbone
                else Windows(spec.clusters)
            )
        method.load_state_dict(weights := read_weights(folder), assign=True)
        _prepare(method)
        return cls(spec, method, weights)
