"""Asks questions of users' objects, whose properties, `__getattr__` or `__len__` may raise anything.

torch's loader would not have asked, so such an error must not stop training, and a default is returned instead. But an
error may also come from a signal handler that happened to run during the call, and that one must not be swallowed.
`raise_unless_it_recurs` tells the two apart.
"""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def raise_unless_it_recurs(error: Exception, action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` again after it has raised `error`. Return if it fails again, and raise `error` if it succeeds.

    An error that the user's object raises comes on every call, and the caller may ignore it. One that does not recur is
    taken to be from a signal handler that ran during the call, as on preemption, and must reach the training script.
    """
    try:
        action(*arguments)
    except Exception:
        return
    raise error


def attribute(owner: object, name: str, default: Any = None) -> Any:
    """Return `getattr(owner, name)`, or `default` if that raises any error."""
    try:
        return getattr(owner, name, default)
    except Exception as error:
        raise_unless_it_recurs(error, getattr, owner, name, default)
        return default


def call_or_default(default: T, action: Callable[..., T], *arguments: Any) -> T:
    """Return `action(*arguments)`, or `default` if it raises. After an error, `action` is called once more."""
    try:
        return action(*arguments)
    except Exception as error:
        raise_unless_it_recurs(error, action, *arguments)
        return default


def cache_by_class(question: Callable[[type], T]) -> Callable[[type], T]:
    """Decorate a function of a class so that its answers are cached."""
    return functools.lru_cache(maxsize=1024)(question)


@cache_by_class
def slots_of(kind: type) -> dict[str, types.MemberDescriptorType]:
    """Return the descriptors of the `__slots__` of a class and its bases, by name."""
    return {
        name: slot
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is types.MemberDescriptorType
    }


def attributes_of(owner: object) -> dict[str, Any]:
    """Return a new dict of an object's instance attributes: its `__dict__`, and those of its slots that are set."""
    attributes = dict(attribute(owner, "__dict__") or {})
    for name, slot in slots_of(type(owner)).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(owner)
    return attributes


def version_numbers(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version string: (4, 46, 0) for "4.46.0.dev0"."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def has_method(owner: object, name: str) -> bool:
    return callable(attribute(owner, name))


def is_spent_generator(iterator: object) -> bool:
    """Whether `iterator` is a Python generator that has returned or raised, and so can yield nothing more."""
    return attribute(iterator, "gi_code") is not None and attribute(iterator, "gi_frame", True) is None


def length_of(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has no length or `__len__` raises."""
    try:
        return len(sized)
    except Exception as error:
        raise_unless_it_recurs(error, len, sized)
        return None
