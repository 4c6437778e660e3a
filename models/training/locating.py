"""Learns from the good images where the part lies, or finds that there is no single part."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from models.images import foreground
from models.images.encoding import as_text
from models.images.locator import TEMPLATE_GAIN, Locator, outside
from models.images.registration import Template, shape_picture, upright
from models.images.view import View, rotation

RARE = 0.05  # This share of the good images may break each rule, since a few may be defective.
MOST_STOPPED = 0.03  # A locator that would stop more of the good images is not used.
LEAST_CUT = 6.0  # In grey levels.
LEAST_BEND = 2.0  # Of an edge that belongs to the part.
LEAST_CLUTTER_BEND = 10.0  # Of the edge of an object in the surroundings.
MOST_VIEW = 0.85  # A part that needs more of the frame than this share is taken to fill it.
MARGIN = 2.5  # Small pixels around the part that are inspected with it.
# A part may lie this much further out than in training: a share of the frame, and degrees.
SHIFT_ALLOWANCE, TURN_ALLOWANCE = 0.075, 10.0
FREE_TURN = 45.0  # Parts that turn further than this in training may lie at any angle.


class NoSinglePart(Exception):
    """The message says what the frames show instead."""


def learn(smalls: Sequence[np.ndarray]) -> Locator:
    """From a `foreground.small_copy` of each good image. All have the same size."""
    locator = _from_whole_parts(smalls)
    height, width = smalls[0].shape[:2]
    found = [locator.find(small, width, height) for small in smalls]
    stopped = sum(one.pose is None or one.surroundings.any() for one in found)
    if stopped > max(1, MOST_STOPPED * len(smalls)):
        raise NoSinglePart("the part is not found reliably")
    return locator


def _from_whole_parts(smalls: Sequence[np.ndarray]) -> Locator:
    height, width = smalls[0].shape[:2]
    contrasts = [foreground.contrast(small) for small in smalls]
    cut = _cut(contrasts)
    parts = _parts(contrasts, cut)
    smalls, contrasts = [smalls[n] for n in parts], [contrasts[n] for n in parts]
    outlines = list(parts.values())
    template, centres, angles = _align([shape_picture(values) for values in contrasts], outlines)

    usual = _usual_outline(smalls, outlines, centres, angles)
    upright_outlines = [
        (outline - centre) @ rotation(angle)
        for outline, centre, angle in zip(outlines, centres, angles, strict=True)
    ]
    box = _box(upright_outlines, usual)
    if box.width * box.height > MOST_VIEW * width * height:
        raise NoSinglePart("the part fills the frame")
    areas = [cv2.contourArea(outline) for outline in outlines]
    least, most = np.quantile((centres + 0.5) / (width, height), [RARE / 2, 1 - RARE / 2], axis=0)
    slack = SHIFT_ALLOWANCE + (most - least) * (0.25 + 4 / len(centres))
    turn = float(np.quantile(np.abs(angles), 1 - RARE))
    locator = Locator(
        cut=cut,
        clutter=(cut, LEAST_CLUTTER_BEND),
        areas=(0.25 * min(areas), 2.5 * max(areas)),
        template=as_text(cv2.convertScaleAbs(TEMPLATE_GAIN * template)),
        outline=tuple(map(tuple, usual.tolist())),
        box=box,
        places=(tuple((least - slack).tolist()), tuple((most + slack).tolist())),
        reach=181 if turn > FREE_TURN else TURN_ALLOWANCE + turn * (1.5 + 4 / len(centres)),
    )
    peaks = [
        outside(foreground.with_bends(values), locator.around(*pose)).max((0, 1))
        for values, *pose in zip(contrasts, centres, angles, strict=True)
    ]
    clutter = np.maximum(locator.clutter, 1.5 * np.quantile(peaks, 0.98, 0, method="lower"))
    return replace(locator, clutter=tuple(clutter.tolist()))


def _cut(contrasts: Sequence[np.ndarray]) -> float:
    """A contrast at which the part's area is steady, and its outline follows sharp edges.

    A lower cut takes in soft shadows, and a higher one loses the part's paler pieces.
    """
    edge = foreground.border(*contrasts[0].shape)
    noise = np.median([np.quantile(values.ravel()[edge], 0.9) for values in contrasts])
    otsu = np.median(
        [
            cv2.threshold(values.clip(0, 255).astype(np.uint8), 0, 1, cv2.THRESH_OTSU)[0]
            for values in contrasts
        ]
    )
    lowest = max(3 * noise, 0.15 * otsu, LEAST_CUT)
    if lowest > otsu:
        raise NoSinglePart("there is no plain background around a part")

    slopes = [np.hypot(*np.gradient(values)) for values in contrasts]
    unsteadiness, sharpness = {}, {}
    for cut in np.geomspace(lowest, 1.3 * otsu, 7).tolist():
        found = [next(iter(foreground.outlines(c, cut)), np.zeros((1, 2), int)) for c in contrasts]
        low, high = np.quantile([cv2.contourArea(one) for one in found], [2 * RARE, 1 - 2 * RARE])
        unsteadiness[cut] = (high + 1) / (low + 1) if low else math.inf
        along = [slope[one[:, 1], one[:, 0]] for slope, one in zip(slopes, found, strict=True)]
        sharpness[cut] = np.quantile(np.concatenate(along), 0.25)
    steady = (cut for cut in sharpness if unsteadiness[cut] <= 1.1 * min(unsteadiness.values()))
    return float(max(steady, key=sharpness.__getitem__))


def _parts(contrasts: Sequence[np.ndarray], cut: float) -> dict[int, np.ndarray]:
    """The part's outline in each image that shows one whole part of the usual size."""
    height, width = contrasts[0].shape
    objects = {n: found for n, c in enumerate(contrasts) if (found := foreground.outlines(c, cut))}
    areas = {n: [cv2.contourArea(outline) for outline in found] for n, found in objects.items()}
    usual = np.median([sizes[0] for sizes in areas.values()] or 0)

    def has_usual_size(n: int) -> bool:
        return bool(16 < 0.6 * usual < areas[n][0] < usual / 0.6)

    def is_inside(n: int) -> bool:
        filled = cv2.fillPoly(np.zeros((height, width), np.uint8), objects[n][:1], 1)
        return bool(filled.sum() - filled[1:-1, 1:-1].sum() < math.sqrt(usual) / 2)

    def is_alone(n: int) -> bool:
        return sum(areas[n][1:]) < 0.25 * areas[n][0]

    rules = {
        "no part of a steady size stands out": has_usual_size,
        "the part goes past the frame's edge": is_inside,
        "there are several parts in a frame": is_alone,
    }
    kept = list(objects)
    for reason, holds in rules.items():
        kept = [n for n in kept if holds(n)]
        if len(kept) < (1 - 2 * RARE) * len(contrasts):
            raise NoSinglePart(reason)
    return {n: objects[n][0] for n in kept}


def _align(
    pictures: Sequence[np.ndarray], outlines: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean of the aligned parts in their most usual pose, and each part's centre and angle."""
    guesses = [foreground.centre_of(outline) for outline in outlines]
    radii = [np.hypot(*(o - guess).T).max() for o, guess in zip(outlines, guesses, strict=True)]
    side = round(2.1 * np.median(radii)) + 4

    def register(mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        template = Template(mean)
        poses = [template.register(*p, FREE_TURN) for p in zip(pictures, guesses, strict=True)]
        return np.array([centre for centre, _ in poses]), np.array([angle for _, angle in poses])

    squares = np.stack([upright(*pair, 0, side) for pair in zip(pictures, guesses, strict=True)])
    mean = squares[np.square(squares - squares.mean(0)).sum((1, 2)).argmin()]
    for _ in range(2):
        centres, angles = register(mean)
        poses = zip(pictures, centres, angles - np.median(angles), strict=True)
        mean = np.mean([upright(*pose, side) for pose in poses], 0)
    return mean, *register(mean)


def _usual_outline(
    smalls: Sequence[np.ndarray],
    outlines: Sequence[np.ndarray],
    centres: np.ndarray,
    angles: np.ndarray,
) -> np.ndarray:
    """Points [n, 2] around what most upright images share: the part, and any edge.

    Edges show the pieces of a part that have nearly the background's colour.
    """
    side = 2 * max(smalls[0].shape[:2]) + 1
    parts, edges = np.zeros((2, side, side), np.float32)
    for small, outline, centre, angle in zip(smalls, outlines, centres, angles, strict=True):
        bends = foreground.bends(small).max(2)
        background = np.quantile(bends.ravel()[foreground.border(*bends.shape)], 0.9)
        sharp = (bends > max(LEAST_BEND, 2 * background)).astype(np.float32)
        part = cv2.fillPoly(np.zeros_like(sharp), [outline], 1)
        for votes, found in ((parts, part), (edges, cv2.dilate(sharp, np.ones((3, 3))))):
            votes += upright(np.pad(found, 1), centre + 1, angle, side) / len(smalls)
    # Dilating allowed for edges that move a little. Eroding takes that width back.
    shared = np.maximum(parts, cv2.erode(edges, np.ones((3, 3))))
    pieces = foreground.outlines(shared, min(0.5, shared.max() / 2))
    outline = pieces[0] if len(pieces) == 1 else cv2.convexHull(np.concatenate(pieces))
    return np.asarray(cv2.approxPolyDP(outline, 0.5, closed=True)[:, 0] - side // 2)


def _box(outlines: Sequence[np.ndarray], usual: np.ndarray) -> View:
    """A small rectangle around the upright parts. It is turned only if that saves much."""
    hulls = [cv2.convexHull(np.r_[one, usual].astype(np.float32))[:, 0] for one in outlines]

    def at(angle: float) -> View:
        turned = [hull @ rotation(angle) for hull in hulls]
        low = -_reach([-points.min(0) for points in turned])
        high = _reach([points.max(0) for points in turned])
        x, y = (rotation(angle) @ (low + high) / 2).tolist()
        width, height = (high - low).tolist()
        return View(x, y, width, height, angle)

    moments = cv2.moments(usual.astype(np.float32))
    main_axis = math.degrees(math.atan2(2 * moments["mu11"], moments["mu20"] - moments["mu02"]) / 2)
    tightest = cv2.minAreaRect(usual.astype(np.float32))[2]
    boxes = [at((angle + 45) % 90 - 45) for angle in (0.0, main_axis, tightest)]
    least = min(box.width * box.height for box in boxes)
    return next(box for box in boxes if box.width * box.height < 1.1 * least)


def _reach(extents: Sequence[np.ndarray]) -> np.ndarray:
    """How far the view must go on one side, in x and y. A few far-out parts do not widen it."""
    middle, high, highest = np.quantile(extents, [0.5, 1 - RARE, 1], axis=0)
    unseen = 8 / len(extents) * (high - middle)  # Few images show little of how parts vary.
    return np.asarray(np.minimum(highest, 2 * high - middle) + unseen + MARGIN)
