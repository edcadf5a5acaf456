"""Warnings that point at the user's own line of code."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from types import FrameType

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def warn(message: str) -> None:
    """Call this before any write, since a warnings filter may turn the warning into an error."""
    warnings.warn(message, stacklevel=_users_frame()[1])


def later_warning(message: str) -> Callable[[], None]:
    """Returns a function that warns at the line which the user's code has reached now."""
    frame, _ = _users_frame()
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", "")
    return partial(warnings.warn_explicit, message, UserWarning, *place)


def _users_frame() -> tuple[FrameType, int]:
    """Returns the innermost frame outside the package, and its `stacklevel` for the caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    return frame, level
