"""Faults that a user can mend. Each has a stable code and a message that names the cause."""

from typing import TypeVar

T = TypeVar("T")


class GyroscanError(Exception):
    code = "invalid_request"


class UnreadableImage(GyroscanError):
    code = "unreadable_image"


class UnsupportedImage(GyroscanError):
    code = "unsupported_image"


class ImageTooLarge(GyroscanError):
    code = "image_too_large"


class BadFolder(GyroscanError):
    code = "bad_folder"


class BadModel(GyroscanError):
    code = "bad_model"


class UnknownModel(GyroscanError):
    code = "unknown_model"


class Uninspectable(GyroscanError):
    code = "uninspectable"


def or_raise(value: T | GyroscanError) -> T:
    if isinstance(value, GyroscanError):
        raise value
    return value
