"""Finds the user's line of Python behind a call into the runtime."""

from __future__ import annotations

import sys
from types import FrameType

_OURS = ("krn.runtime", "krn.stdlib", "contextlib")


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 0
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(_OURS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def user_line() -> tuple[str, int]:
    frame, _ = _user_frame()
    return frame.f_code.co_filename, frame.f_lineno


def user_stack_level() -> int:
    """For `warnings.warn`, in the function that calls this one."""
    return _user_frame()[1]
