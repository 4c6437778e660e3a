"""A trigger, and what becomes of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal


class Fault(IntEnum):
    """The PLC reads these numbers, so they never change."""

    NONE = 0
    CAMERA = 1
    SERVICE = 2
    DEADLINE = 3
    UNINSPECTABLE = 4
    UNKNOWN_PRODUCT = 5
    OUT_OF_TURN = 6
    REPEATED_PART = 7
    PLC = 8
    COLLECTING = 9


class Failed(Exception):
    """A view was not inspected."""

    def __init__(self, fault: Fault, reason: str) -> None:
        super().__init__(reason)
        self.fault = fault


@dataclass(frozen=True, eq=False)
class Trigger:
    part: int | str  # The PLC's number, or else the frame's name.
    product: int
    time: float  # As time.monotonic() gives it.
    deadline: float


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["pass", "fail", "error"]
    fault: Fault = Fault.NONE
    reason: str | None = None
    views: dict[str, Any] = field(default_factory=dict)  # The reply of /score for each camera.
    camera_seconds: float = 0  # From the trigger until the last frame was there.

    @classmethod
    def error(cls, fault: Fault, reason: str) -> Outcome:
        return cls("error", fault, reason)

    @classmethod
    def of_part(cls, views: Sequence[Outcome]) -> Outcome:
        """It passes only if every view passed. A defect in one view settles it."""
        worst = min(views, key=lambda view: ("fail", "error", "pass").index(view.verdict))
        replies = {camera: reply for view in views for camera, reply in view.views.items()}
        return replace(worst, views=replies, camera_seconds=max(v.camera_seconds for v in views))


LATE = Outcome.error(Fault.DEADLINE, "there was no verdict within deadline_ms")
