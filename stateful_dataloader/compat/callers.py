"""Finds the library function that is calling the loader.

Some libraries wrap or rebuild a loader without telling it. The call stack is then the only place that shows their
wrapper. For example, Fabric's wrapper is the local variable `self` of the function `__iter__` in its module `wrappers`.
"""

from __future__ import annotations

import sys
from collections.abc import Collection
from types import FrameType

_MAX_DEPTH = 16  # how many calls lie, at most, between such a function and the loader


def find_caller(modules: Collection[str], function: str) -> FrameType | None:
    """Return the innermost running call of a function with this name in one of `modules`, if it is near."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MAX_DEPTH):
        if frame is None or (frame.f_code.co_name == function and frame.f_globals.get("__name__") in modules):
            return frame
        frame = frame.f_back
    return None
