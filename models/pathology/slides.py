"""Whole slides, read tile by tile with OpenSlide, so that memory does not grow with their size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from models.errors import GyroscanError, UnreadableImage, needs_extra
from models.inspector import Inspector
from models.scoring.pictures import colours

GLASS = 210  # A pixel is glass if none of its channels is darker than this.
LEAST_TISSUE = 0.05
THUMBNAIL_SIDE = 32  # A tile is checked for tissue on a thumbnail of this size, in pixels.
MAP_SIDE = 4096
CLASSES = {1: ("Anomaly", [255, 40, 40]), 2: ("Uninspectable", [128, 128, 128])}

Place = tuple[int, int]  # A tile's corner, in the pixels of level 0.


class Slide:
    def __init__(self, file: Path, tile: int, microns_per_pixel: float | None = None) -> None:
        """Without `microns_per_pixel`, tiles are cut at the slide's full resolution."""
        with needs_extra("slides"):
            import openslide
        self._file, self._errors = file, openslide.OpenSlideError
        try:
            self._slide = openslide.OpenSlide(file)
        except self._errors as error:
            raise UnreadableImage(f"{file} cannot be opened as a whole slide: {error}") from None
        self._slide.set_cache(openslide.OpenSlideCache(32 * 2**20))
        native = float(self._slide.properties.get(openslide.PROPERTY_NAME_MPP_X, 0)) or None
        if microns_per_pixel and not native:
            raise GyroscanError(f"{file} does not state its resolution, so it cannot be rescaled")
        self.microns_per_pixel = microns_per_pixel or native
        self.tile = tile
        self.span = (
            round(tile * microns_per_pixel / native) if microns_per_pixel and native else tile
        )
        self.width, self.height = self._slide.dimensions
        # Where the scanned area begins. QuPath counts its coordinates from there.
        self.origin = [int(self._slide.properties.get(f"openslide.bounds-{a}", 0)) for a in "xy"]
        if not 0 < self.span <= min(self.width, self.height, 8192):
            raise GyroscanError(f"a tile would span {self.span} px of {file}, which is too many")

    def places(self) -> list[Place]:
        """Tile corners that cover the slide. The last row and column move inwards to fit."""
        xs, ys = (
            [min(start, side - self.span) for start in range(0, side, self.span)]
            for side in (self.width, self.height)
        )
        return [(x, y) for y in ys for x in xs]

    def has_tissue(self, place: Place) -> bool:
        return bool(
            (np.asarray(self._read(place, THUMBNAIL_SIDE)).min(2) < GLASS).mean() >= LEAST_TISSUE
        )

    def read(self, place: Place) -> Image.Image:
        return self._read(place, self.tile)

    def _read(self, place: Place, side: int) -> Image.Image:
        # Allow 1% more, because the levels' downsample factors are seldom exact powers of two.
        level = self._slide.get_best_level_for_downsample(1.01 * self.span / side)
        size = max(1, round(self.span / self._slide.level_downsamples[level]))
        try:
            region = self._slide.read_region(place, level, (size, size))
        except self._errors as error:
            raise UnreadableImage(f"{self._file} is damaged at {place}: {error}") from None
        # Areas that were not scanned count as glass.
        image = Image.new("RGB", region.size, "white")
        image.paste(region, mask=region)
        return image.resize(
            (side, side), Image.Resampling.BOX if size > side else Image.Resampling.BICUBIC
        )


@dataclass
class SlideMap:
    """A slide's heat map and findings, on a raster of limited size."""

    heat: np.ndarray  # NaN on glass.
    found: np.ndarray  # 0, or a key of CLASSES.
    scale: float  # Pixels of level 0 per raster pixel.
    verdicts: dict[str, int]
    origin: list[int]

    def picture(self) -> np.ndarray:
        """The heat map in BGR. Glass is white, and uninspectable tiles are grey."""
        picture = colours(np.nan_to_num(self.heat))
        picture[np.isnan(self.heat)], picture[self.found == 2] = 255, 128
        return picture

    def geojson(self) -> dict[str, Any]:
        """Annotations as QuPath imports them: in pixels of level 0, from the slide's origin."""
        features = [
            {
                "type": "Feature",
                "geometry": polygon.__geo_interface__,
                "properties": {
                    "objectType": "annotation",
                    "classification": {"name": name, "color": colour},
                },
            }
            for value, (name, colour) in CLASSES.items()
            for polygon in self._polygons(self.found == value)
        ]
        return {"type": "FeatureCollection", "features": features}

    def _polygons(self, raster: np.ndarray) -> Iterator[Any]:
        """Joins each row's runs of pixels into polygons. Traced outlines could be invalid ones."""
        with needs_extra("slides"):
            import shapely
        rows, edges = np.diff(raster, prepend=False, append=False).nonzero()
        corners = np.array([edges[::2], rows[::2], edges[1::2], rows[::2] + 1])
        runs = shapely.box(*(corners * self.scale).round() - np.tile(self.origin, 2)[:, None])
        yield from shapely.get_parts(shapely.union_all(runs).simplify(0))


def score(slide: Slide, inspector: Inspector, places: Iterable[Place]) -> SlideMap:
    scale = max(max(slide.width, slide.height) / MAP_SIDE, slide.span / 32, 1)
    shape = math.ceil(slide.height / scale), math.ceil(slide.width / scale)
    counts = dict.fromkeys(("pass", "reject", "uninspectable"), 0)
    blank = np.full(shape, np.nan, np.float32), np.zeros(shape, np.uint8)
    result = SlideMap(*blank, scale, counts, slide.origin)
    for x, y in filter(slide.has_tissue, places):
        inspection = inspector.inspect_pixels(np.asarray(slide.read((x, y))))
        counts[inspection.verdict] += 1
        window = tuple(
            slice(int(at / scale), math.ceil((at + slide.span) / scale)) for at in (y, x)
        )
        heat, found = result.heat[window], result.found[window]
        size = heat.shape[::-1]
        np.fmax(
            heat, cv2.resize(inspection.mask.heat(), size, interpolation=cv2.INTER_AREA), out=heat
        )
        if inspection.verdict == "uninspectable":
            found[found == 0] = 2
        elif inspection.verdict == "reject":
            cover = cv2.resize(
                inspection.mask.pixels().astype(np.float32), size, interpolation=cv2.INTER_AREA
            )
            found[cover >= cover.max() / 2] = 1
    return result
