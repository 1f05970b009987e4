"""Asks the garbage collector whether a `zip` or an `itertools.cycle` reads an iterator.

Their calls are those of a plain loop, so the iterator has no other way to know.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

_WRAPPERS = 8  # objects between a consumer and its iterator
_ATTRIBUTES = 16
_CONTAINERS: tuple[Any, ...] = (), {}, {}.values(), {}.items()
_OVER_CONTAINERS = tuple(type(iter(each)) for each in _CONTAINERS)


class Age(NamedTuple):
    """When an iterator was made. Searching the objects that are younger is quick, and searching all takes 20 ms."""

    collections: int  # that have moved objects into the oldest generation

    @classmethod
    def now(cls) -> Age:
        return cls(sum(generation["collections"] for generation in gc.get_stats()[1:]))


def read_with(kind: type, iterator: object, since: Age | None = None) -> list[Any]:
    """All that is read by an object of this `kind` that reads `iterator`, through wrappers too."""
    for consumer in _instances_of(kind, since):
        found: list[Any] = []
        holders = [consumer]
        for _ in range(_WRAPPERS):
            holders = [part for part in gc.get_referents(*holders) if _may_wrap(part)]
            found += holders
        # A generator that is running does not show what it holds.
        if any(part is iterator or (inspect.isgenerator(part) and part.gi_running) for part in found):
            return found
    return []


def members_of_zip(iterator: object, since: Age) -> tuple[Any, ...]:
    """Of a `zip` that reads `iterator` with no wrapper in between."""
    for consumer in _instances_of(zip, since):
        members: tuple[Any, ...] = gc.get_referents(consumer)[0]
        if any(each is iterator for each in members):
            return members
    return ()


def has_one_holder(member: weakref.ref[Any]) -> bool:
    """Only the `zip` that opened this iterator holds it, and no subclass of the loader has kept it."""
    return sys.getrefcount(member()) == 2  # The argument counts too.


def _instances_of(kind: type, since: Age | None) -> list[Any]:
    objects = gc.get_objects(0) + gc.get_objects(1) if since else []
    if since != Age.now():  # asked afterwards, since making that list may have started a collection
        objects = gc.get_objects()
    is_of_kind = map(operator.is_, map(type, objects), itertools.repeat(kind))  # faster than a loop
    return list(itertools.compress(objects, is_of_kind))


def _may_wrap(part: Any) -> bool:
    """A dict may be a wrapper's attributes, and a tuple the iterators of a `zip`."""
    if type(part) in _OVER_CONTAINERS:  # That cycle goes over iterators or their names, and not over batches.
        return False
    return issubclass(type(part), Iterator | types.FrameType) or (
        type(part) in (dict, tuple) and len(part) < _ATTRIBUTES
    )
