"""The faults of a request itself, and the HTTP status of every fault."""

from models import errors
from models.errors import GyroscanError
from service.engine.errors import Unavailable
from service.history.errors import NoHistory, NotKept

CLIENT_LEFT = 499  # Nobody receives this status, but the metrics count it.


class Unauthorized(GyroscanError):
    code = "unauthorized"


class Forbidden(GyroscanError):
    code = "forbidden"


class BodyTooLarge(GyroscanError):
    code = "body_too_large"


class UploadTimeout(GyroscanError):
    code = "upload_timeout"


_STATUS: dict[type, int] = {
    GyroscanError: 400,
    Unauthorized: 401,
    Forbidden: 403,
    errors.UnknownModel: 404,
    NoHistory: 404,
    NotKept: 404,
    UploadTimeout: 408,
    BodyTooLarge: 413,
    errors.ImageTooLarge: 413,
    errors.UnsupportedImage: 422,
    errors.Uninspectable: 422,
    Unavailable: 503,
}


def status_of(error: GyroscanError) -> int:
    return next(_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS)
