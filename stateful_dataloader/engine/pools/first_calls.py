"""Runs a few calls in a new process before it imports anything."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Call(NamedTuple):
    """Never arrives as itself: unpickling it makes the call."""

    function: Callable[..., object]
    arguments: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class NameWithCalls(str):
    """A process's name is all that it reads before it spends seconds on importing the main module."""

    calls: tuple[Call, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((*self.calls, str(self)), -1)


def with_calls(name: str, *calls: Call) -> str:
    named = NameWithCalls(name)
    named.calls = calls
    return named
