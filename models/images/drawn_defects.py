"""Synthetic scratches, spots and misplaced material, drawn on good images."""

import cv2
import numpy as np

SUBPIXEL = 4  # The number of fractional bits in OpenCV's drawing coordinates.
KINDS = ("scratch", "scratch", "stain", "misplaced", "displaced")


def _scratch(mask: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> None:
    steps = rng.integers(3, 45)
    bends, jags = (rng.normal(0, rng.uniform(0, most), steps) for most in (0.25, 0.6))
    angles = rng.uniform(0, 2 * np.pi) + bends.cumsum() + jags
    points = centre + 4 * np.c_[np.cos(angles), np.sin(angles)].cumsum(0)
    line = (points * 2**SUBPIXEL).astype(np.int32)
    cv2.polylines(mask, [line], False, 255, int(rng.integers(1, 3)), cv2.LINE_AA, SUBPIXEL)


def _spot(mask: np.ndarray, centre: np.ndarray, rng: np.random.Generator) -> None:
    angles = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    radii = np.exp(rng.uniform(np.log(3), np.log(18))) * rng.uniform(0.6, 1.3, 10)
    outline = radii * (np.cos(angles) + 1j * rng.uniform(0.3, 1) * np.sin(angles))
    outline *= np.exp(1j * rng.uniform(0, 2 * np.pi))
    points = ((centre + np.c_[outline.real, outline.imag]) * 2**SUBPIXEL).astype(np.int32)
    cv2.fillPoly(mask, [points], 255, cv2.LINE_AA, SUBPIXEL)


def with_defects(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A copy of an RGB image with two to four defects. Sizes suit the network's input pixels."""
    size = np.array(pixels.shape[:2])
    good = pixels.astype(np.float32)
    result = good.copy()
    for kind in rng.choice(KINDS, rng.integers(2, 5)):
        mask = np.zeros(size, np.uint8)
        (_scratch if kind == "scratch" else _spot)(mask, rng.random(2) * size[::-1], rng)
        cover = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.1, 1))[..., None] / np.float32(255)
        if kind == "misplaced":
            fill = np.roll(np.flip(good, int(rng.integers(2))), rng.integers(0, size), (0, 1))
        elif kind == "displaced":  # Breaks an edge or a pattern, and changes nothing else.
            fill = np.roll(good, rng.integers(-8, 9, 2), (0, 1))
        else:
            colours = np.array([[0, 0, 0], [255, 255, 255], rng.uniform(0, 255, 3)], np.float32)
            strength = (0.2 if kind == "scratch" else 0.4) ** rng.random()
            fill = good + strength * (rng.choice(colours, p=[0.55, 0.3, 0.15]) - good)
        result += cover * (fill - result)
    return result.round().astype(np.uint8)
