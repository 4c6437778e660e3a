"""Why a frame that may be fine was not inspected."""

from models.errors import GyroscanError


class Unavailable(GyroscanError):
    """Worth trying again, here or on another replica."""

    code = "unavailable"


class Overloaded(Unavailable):
    code = "overloaded"


class DeadlinePassed(Unavailable):
    code = "deadline_passed"
