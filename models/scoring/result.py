"""The one result of an inspection. This file needs no torch, so that light programs can use it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from models.errors import GyroscanError

if TYPE_CHECKING:
    from models.heads.scorer import Maps
    from models.scoring.masks import Mask
    from models.scoring.output import NetworkOutput


Verdict = Literal["pass", "reject", "uninspectable"]
UNKNOWN = "unknown"  # The kind of a region that is like no taught kind.
LONGEST_KIND = 60


def kind_name(text: str) -> str:
    """The user's name for a kind of defect, without stray spaces."""
    name = " ".join(text.split())
    if not (0 < len(name) <= LONGEST_KIND and name.isprintable()) or name.lower() == UNKNOWN:
        raise GyroscanError(
            f"a kind is named with 1 to {LONGEST_KIND} printable characters, and not {UNKNOWN!r}"
        )
    return name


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
    kinds: tuple[str, ...] = ()  # One for each region, if the model was taught kinds.
