"""Errors that a user can fix. Each has a stable code and a message that names the cause."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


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


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts the subject, such as a file name, before the message of any GyroscanError."""
    try:
        yield
    except GyroscanError as error:
        raise type(error)(f"{subject}: {error}") from None


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turns an ImportError into a message that says which optional extra to install."""
    try:
        yield
    except ImportError as error:
        raise GyroscanError(
            f"this needs {error.name}: in gyroscan's folder, run pip install -e '.[{extra}]'"
        ) from None


def or_raise[T](value: T | GyroscanError) -> T:
    if isinstance(value, GyroscanError):
        raise value
    return value


def describe_invalid(faults: Iterable[Any]) -> GyroscanError:
    """From the faults of a pydantic validation."""
    parts = (": ".join(map(str, [*fault["loc"][-1:], fault["msg"]])) for fault in faults)
    return GyroscanError("; ".join(parts))
