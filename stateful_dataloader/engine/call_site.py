"""Tells `next(iter(loader))` from a loop that was left after one batch. Nothing but the caller's code can."""

from __future__ import annotations

import dis
import inspect
import types
from typing import NamedTuple

_CALLS = ("CALL", "PRECALL")  # as they begin, in each version of Python
_BETWEEN = (*_CALLS, "LOAD_CONST", "EXTENDED_ARG")  # `next` may be given a default


class CallSite(NamedTuple):
    """One instruction of the program."""

    code: types.CodeType
    offset: int

    @classmethod
    def of_caller(cls, depth: int) -> CallSite | None:
        """`depth` is 1 for the caller of the function that asks."""
        frame = inspect.currentframe()
        for _ in range(depth + 1):
            frame = frame and frame.f_back
        return None if frame is None else cls(frame.f_code, frame.f_lasti)


def is_one_expression(made: CallSite, used: CallSite) -> bool:
    """Whether an iterator went straight from one call into another, so that nothing can ask it for a second batch."""
    if made.code is not used.code or used.offset <= made.offset:
        return False
    steps = [step.opname for step in dis.get_instructions(made.code) if made.offset < step.offset <= used.offset]
    return bool(steps) and steps[-1].startswith(_CALLS) and all(step.startswith(_BETWEEN) for step in steps)
