"""The one result of an inspection. This file needs no torch, so that light programs can use it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from models.heads.scorer import Maps
    from models.scoring.masks import Mask
    from models.scoring.output import NetworkOutput


Verdict = Literal["pass", "reject", "uninspectable"]


@dataclass(frozen=True)
class Inspection:
    verdict: Verdict
    reason: str | None  # Why the frame is uninspectable.
    score: float
    threshold: float
    p_value: float
    scores: dict[str, float]
    mask: Mask
    output: NetworkOutput
    maps: Maps  # Those of the output, after the rules.
    mm_per_pixel: float | None  # Of this frame.
