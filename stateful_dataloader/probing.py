"""Looks at users' objects in ways that torch's loader does not, and so must not fail where that would not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def raise_unless_it_recurs(error: Exception, action: Callable[..., object], *arguments: Any) -> None:
    """Tells a fault in the data, which comes again, from an error that a signal handler raised in passing."""
    try:
        action(*arguments)
    except Exception:
        return
    raise error


def attribute(owner: object, name: str, default: Any = None) -> Any:
    """`getattr`, for an object whose properties or `__getattr__` may raise anything."""
    try:
        return getattr(owner, name, default)
    except Exception as error:
        raise_unless_it_recurs(error, getattr, owner, name, default)
        return default


def has_method(owner: object, name: str) -> bool:
    return callable(attribute(owner, name))


def is_spent_generator(iterator: object) -> bool:
    return attribute(iterator, "gi_code") is not None and attribute(iterator, "gi_frame", True) is None


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except Exception as error:
        raise_unless_it_recurs(error, len, sized)
        return None
