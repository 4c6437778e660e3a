"""Calls Aravis 0.8, the library for GenICam cameras.

Its own Python binding needs PyGObject, which has no wheels and must match the system's GLib.
"""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint32, c_void_p
from functools import cache
from typing import Any

from models.errors import GyroscanError

LIBRARY = "libaravis-0.8.so.0"
GIGE = "GigEVision"


class _GError(ctypes.Structure):
    _fields_ = [("domain", c_uint32), ("code", c_int), ("message", c_char_p)]


class Handle(c_void_p):
    """A pointer that ctypes does not turn into an int, which it would pass on as 32 bits."""


@cache
def library() -> ctypes.CDLL:
    """It also gives the functions of GLib, to which it is linked."""
    try:
        return ctypes.CDLL(LIBRARY)
    except OSError:
        raise GyroscanError("GenICam cameras need Aravis: apt install libaravis-0.8-0") from None


def call(name: str, *arguments: Any, gives: Any = Handle) -> Any:
    function = library()[name]  # A new object each time, so threads do not share its `restype`.
    function.restype = gives
    return function(*(one.encode() if isinstance(one, str) else one for one in arguments))


def checked(name: str, *arguments: Any, gives: Any = Handle) -> Any:
    """For a function whose last argument is a GError."""
    error = POINTER(_GError)()
    result = call(name, *arguments, byref(error), gives=gives)
    if error:
        message = error.contents.message.decode(errors="replace")
        call("g_error_free", error)
        raise OSError(message)
    return result
