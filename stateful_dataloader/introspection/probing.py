"""Looks at users' objects in ways that torch's loader does not, and so must not fail where that would not."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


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


def call_or_default(default: T, action: Callable[..., T], *arguments: Any) -> T:
    try:
        return action(*arguments)
    except Exception as error:
        raise_unless_it_recurs(error, action, *arguments)
        return default


def cache_by_class(question: Callable[[type], T]) -> Callable[[type], T]:
    """Remembers its answer for each class."""
    return functools.lru_cache(maxsize=1024)(question)


@cache_by_class
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    """The attributes that a class and its bases declare in `__slots__`."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def attributes_of(owner: object) -> dict[str, Any]:
    """A copy of its `__dict__`, with the slots that are set."""
    attributes = dict(attribute(owner, "__dict__") or {})
    for name, slot in slots_of(type(owner)).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(owner)
    return attributes


def release_of(version: str) -> tuple[int, ...]:
    """The numbers of a package's version: (4, 46, 0) for "4.46.0.dev0"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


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
