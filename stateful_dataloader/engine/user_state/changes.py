"""Cheap ways to tell that the objects which a search has walked are no longer as they were."""

from __future__ import annotations

import hashlib
import math
import types
from collections.abc import Iterable, Iterator, Sized
from operator import is_not
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from ... import torch_private
from ...introspection.probing import call_or_default, slots_of
from ...introspection.references import (
    Reference,
    base_of,
    has_references,
    is_container,
    own_attributes,
    read,
    references_of,
)
from ...introspection.walk import Walk, is_long
from ...protocols import EPOCH_ATTRIBUTES, has_epoch
from .copies import FixedMemory

MAX_WATCHED = 512  # objects, nearest first


class Watch:
    """Places, and whether each still holds the same object. It is asked after every batch."""

    def __init__(self, places: Iterable[Reference], dicts: Iterable[Sized] = ()) -> None:
        """It also tells if one of the `dicts` has grown."""
        unique = {(id(place.holder), place.name): place for place in places if place.holder is not None}.values()
        entries = [(place.holder, place.key, read(place.holder, place.key)) for place in unique]
        self._plain = [entry for entry in entries if type(entry[0]) in (dict, list, MappingProxyType)]
        self._others = [entry for entry in entries if type(entry[0]) not in (dict, list, MappingProxyType)]
        self._sizes = [(holder, len(holder)) for holder in dicts]

    def has_changed(self) -> bool:
        try:
            for holder, key, value in self._plain:
                if holder[key] is not value:
                    return True
        except LookupError:
            return True
        for holder, key, value in self._others:
            if read(holder, key) is not value:
                return True
        for holder, size in self._sizes:  # noqa: SIM110 - a generator would take twice as long
            if len(holder) != size:
                return True
        return False


class Outline:
    """All that a small walk has seen. It keeps no long container alive, since those are the user's data."""

    def __init__(self, walk: Walk) -> None:
        short = [each for each in walk.found if not is_long(each.value)]
        is_whole = len(short) <= MAX_WATCHED and not any(each.parent and is_long(each.parent.value) for each in short)
        self._is_whole = is_whole
        short = short if is_whole else []
        self._places = Watch([each.reference for each in short])
        self._holders = [holder for each in short for holder in holders_of(each.value)]
        self._contents = self._read_contents()

    def may_have_changed(self) -> bool:
        return not self._is_whole or self._places.has_changed() or self._read_contents() != self._contents

    def _read_contents(self) -> list[list[int]]:
        return [list(map(id, holder)) for holder in self._holders]


def holders_of(value: Any) -> list[Iterable[Any]]:
    """Live views."""
    if issubclass(type(value), type):
        return [vars(base).values() for base in value.__mro__ if has_references(base)]
    attributes = own_attributes(value)
    holders: list[Iterable[Any]] = [] if attributes is None else [dict.values(attributes)]
    if issubclass(type(value), dict):
        holders.append(dict.values(value))
    elif is_container(value):
        holders.append(_Items(value))
    return holders


class _Items:
    """Of a list, a tuple or a deque, without running a subclass's `__iter__`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __iter__(self) -> Any:
        return base_of(self._container).__iter__(self._container)


# What users' objects hold, closely enough to tell later that something in them has been changed.


MAX_ITEMS = 1024  # of a container whose items are themselves looked into
LONGEST_WATCHED = 1 << 17  # items of a list or an array, where looking for a change must be quick


class ContentsWatch:
    """What an object and the things inside it hold: attributes, items and the numbers in arrays."""

    def __init__(self, roots: Any, for_workers: bool = False, enters_globals: bool = False) -> None:
        """`for_workers` leaves out epochs, since workers are told those, and notices a global that is bound anew.

        `enters_globals` notices that too, and also looks inside globals and classes.
        """
        self._roots = roots
        self._for_workers = for_workers
        self._enters_globals = enters_globals
        self._shape: Watch | None = None  # the ways to the objects in `_owners`

    def note(self, longest: float = math.inf) -> None:
        """Containers and arrays that have more items than `longest` are passed over, and all others are read whole."""
        if self._shape is None or self._shape.has_changed():
            self._find_owners()
        self._longest = longest
        self._globals = Watch(self._named)
        self._held, self._numbers = self._read()

    def has_changed(self) -> bool:
        """Since the last `note`."""
        if self._globals.has_changed():
            return True
        held, numbers = self._read()
        return len(held) != len(self._held) or any(map(is_not, held, self._held)) or numbers != self._numbers

    def has_iterator(self) -> bool:
        """As of the last `note`. Nothing shows whether an iterator has been advanced."""
        return any(issubclass(kind, Iterator) for kind in set(map(type, self._owners + self._held)))

    def _find_owners(self) -> None:
        enters_globals = self._enters_globals
        near = [found for found in Walk(self._roots).found[:MAX_WATCHED] if enters_globals or not found.is_global]
        near = [found for found in near if not (found.parent and _length(found.parent.value) > MAX_ITEMS)]
        self._owners = [found.value for found in near if enters_globals or not isinstance(found.value, type)]
        code = [found.value for found in near if isinstance(found.value, type | types.FunctionType)]
        named = [each for owner in code if self._for_workers or enters_globals for each in references_of(owner)]
        self._named = [each for each in named if each.is_global or enters_globals]
        self._shape = Watch(found.reference for found in near)

    def _read(self) -> tuple[list[Any], list[object]]:
        held: list[Any] = []
        for owner in self._owners:
            held += call_or_default([], self._values_in, owner)
        fixed = FixedMemory() if self._for_workers else None
        arrays = [value for value in held if type(value) in (np.ndarray, torch.Tensor)]
        numbers = [self._numbers_in(array) for array in arrays if not (fixed and fixed.holds(array))]
        return held, numbers + [_length(owner) for owner in self._owners]

    def _numbers_in(self, array: Any) -> object:
        if isinstance(array, torch.Tensor):
            return torch_private.version_of(array)
        if array.size > self._longest:
            return None
        if array.size <= MAX_ITEMS or array.dtype.hasobject:
            return array.tobytes()
        return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).digest()

    def _values_in(self, owner: Any) -> list[Any]:
        if _length(owner) > self._longest:
            return []
        slots = [read(owner, slot) for slot in slots_of(type(owner)).values()]
        holders = holders_of(owner)
        attributes = own_attributes(owner) if self._for_workers and has_epoch(owner) else None
        if attributes is not None:  # They are the first holder.
            holders[0] = [value for name, value in dict.items(attributes) if not _is_epoch(name, value)]
        return [value for holder in holders for value in holder] + slots


def _is_epoch(name: str, value: object) -> bool:
    return name in EPOCH_ATTRIBUTES and (value is None or type(value) is int)


def _length(value: object) -> int:
    return int(base_of(value).__len__(value)) if is_container(value) else 0
