"""The service's own faults, and the HTTP status of every fault."""

from models import errors
from models.errors import GyroscanError


class Unauthorized(GyroscanError):
    code = "unauthorized"


class Forbidden(GyroscanError):
    code = "forbidden"


class BodyTooLarge(GyroscanError):
    code = "body_too_large"


class UploadTimeout(GyroscanError):
    code = "upload_timeout"


class Unavailable(GyroscanError):
    """Worth trying again, here or on another replica."""

    code = "unavailable"


class Overloaded(Unavailable):
    code = "overloaded"


class DeadlinePassed(Unavailable):
    code = "deadline_passed"


_STATUS: dict[type, int] = {
    GyroscanError: 400,
    Unauthorized: 401,
    Forbidden: 403,
    errors.UnknownModel: 404,
    UploadTimeout: 408,
    BodyTooLarge: 413,
    errors.ImageTooLarge: 413,
    errors.UnsupportedImage: 422,
    errors.Uninspectable: 422,
    Unavailable: 503,
}


def status_of(error: GyroscanError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
