"""Cheap tests of whether users' objects have changed, from the quickest to the most thorough.

- `ReferenceWatch` notices when one of a few given attributes or items is assigned. `search.py` uses it after every
  batch, to learn whether a dataset may have replaced or created a generator or an object with `state_dict()`.
- `WalkWatch` notices assignments in every object that a `Walk` (a traversal of all that a dataset holds) has reached.
  It is slower, so `search.py` uses it less often, such as between epochs.
- `ContentsWatch` also notices a change inside an array, such as `dataset.weights[3] = 0.5`. It tells, for example,
  whether a dataset has been modified since `peek()` made a batch early.
"""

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
    is_container,
    is_searched_class,
    own_attributes,
    read,
    references_of,
)
from ...introspection.walk import Walk, is_long
from ...protocols import EPOCH_ATTRIBUTES, has_epoch
from .copies import FixedMemory

MAX_WATCHED = 512  # how many of the objects inside a dataset are watched for changes, shallowest first
MAX_ITEMS = 1024  # `ContentsWatch` does not look inside the items of a longer container.
# To stay fast, `peek()` and the check that a resume is exact do not compare lists and arrays with more items than this.
LONGEST_WATCHED = 1 << 17


class ReferenceWatch:
    """Tells whether any of the given attributes or container items has been assigned another object.

    `has_changed` runs after every batch, so for speed it indexes plain dicts and lists directly.
    """

    def __init__(self, places: Iterable[Reference], dicts: Iterable[Sized] = ()) -> None:
        """Watch the attributes and items in `places`, and also the lengths of the `dicts`."""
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


class WalkWatch:
    """Tells whether a user's objects may have changed since a `Walk` visited them, so that a new walk is needed.

    If the walk found too many objects to watch, or found some inside a long container, the answer is always yes. Long
    containers are not watched, because a reference to one would keep the user's data from being freed.
    """

    def __init__(self, walk: Walk) -> None:
        short = [each for each in walk.found if not is_long(each.value)]
        self._is_whole = len(short) <= MAX_WATCHED and not any(
            each.parent and is_long(each.parent.value) for each in short
        )
        short = short if self._is_whole else []
        self._places = ReferenceWatch([each.reference for each in short])
        self._holders = [holder for each in short for holder in _live_contents_of(each.value)]
        self._contents = self._read_contents()

    def may_have_changed(self) -> bool:
        return not self._is_whole or self._places.has_changed() or self._read_contents() != self._contents

    def _read_contents(self) -> list[list[int]]:
        return [list(map(id, holder)) for holder in self._holders]


class ContentsWatch:
    """Tells whether the attributes, items or array contents of some objects, or of those inside them, have changed."""

    def __init__(self, roots: Any, for_workers: bool = False, enters_globals: bool = False) -> None:
        """Watch the objects in `roots`, a dict by name. Call `note` to record the contents to compare with.

        Pass `for_workers` to learn whether the workers' copies of the objects are out of date. Attributes that hold the
        epoch number are then ignored, since workers are sent the epoch anyway, and so are read-only or memory-mapped
        arrays. Pass `enters_globals` to look also inside classes, and inside the global variables that the objects'
        code uses. With either option, assigning to such a global variable counts as a change.
        """
        self._roots = roots
        self._for_workers = for_workers
        self._enters_globals = enters_globals
        # Notices if one of the compared objects has been replaced by another. `note` must then walk the roots again.
        self._paths: ReferenceWatch | None = None

    def note(self, longest: float = math.inf) -> None:
        """Record the present contents. Containers and arrays with more than `longest` items are not read."""
        if self._paths is None or self._paths.has_changed():
            self._find_owners()
        self._longest = longest
        self._globals = ReferenceWatch(self._global_references)
        self._values, self._numbers = self._read()

    def has_changed(self) -> bool:
        """Whether anything has changed since the last `note`."""
        if self._globals.has_changed():
            return True
        values, numbers = self._read()
        return len(values) != len(self._values) or any(map(is_not, values, self._values)) or numbers != self._numbers

    def has_iterator(self) -> bool:
        """Whether the last `note` found an iterator in the objects. `has_changed` cannot see an iterator advance."""
        return any(issubclass(kind, Iterator) for kind in set(map(type, self._owners + self._values)))

    def _find_owners(self) -> None:
        """Walk the roots to find the objects whose contents are compared, and the globals that their code uses."""
        enters_globals = self._enters_globals
        near = [found for found in Walk(self._roots).found[:MAX_WATCHED] if enters_globals or not found.is_global]
        near = [found for found in near if not (found.parent and _length(found.parent.value) > MAX_ITEMS)]
        self._owners = [found.value for found in near if enters_globals or not isinstance(found.value, type)]
        code = [found.value for found in near if isinstance(found.value, type | types.FunctionType)]
        named = [each for owner in code if self._for_workers or enters_globals for each in references_of(owner)]
        self._global_references = [each for each in named if each.is_global or enters_globals]
        self._paths = ReferenceWatch(found.reference for found in near)

    def _read(self) -> tuple[list[Any], list[object]]:
        """Return what the objects hold, to compare with `is`, and their lengths and array contents, for `==`."""
        values: list[Any] = []
        for owner in self._owners:
            values += call_or_default([], self._values_in, owner)
        fixed = FixedMemory() if self._for_workers else None
        arrays = [value for value in values if type(value) in (np.ndarray, torch.Tensor)]
        numbers = [self._numbers_in(array) for array in arrays if not (fixed and fixed.is_fixed(array))]
        return values, numbers + [_length(owner) for owner in self._owners]

    def _numbers_in(self, array: Any) -> object:
        """Return a value that changes when the array's contents do."""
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
        holders = _live_contents_of(owner)
        if issubclass(type(owner), dict):
            holders.append(dict.keys(owner))
        attributes = own_attributes(owner) if self._for_workers and has_epoch(owner) else None
        if attributes is not None:  # `holders[0]` is the object's attributes.
            holders[0] = [value for name, value in dict.items(attributes) if not _is_epoch(name, value)]
        return [value for holder in holders for value in holder] + slots


def _is_epoch(name: str, value: object) -> bool:
    return name in EPOCH_ATTRIBUTES and (value is None or type(value) is int)


def _length(value: object) -> int:
    return int(base_of(value).__len__(value)) if is_container(value) else 0


def _live_contents_of(value: Any) -> list[Iterable[Any]]:
    """Return live views of the attributes and the items of `value`: iterating one gives its contents at that time."""
    if issubclass(type(value), type):
        return [vars(base).values() for base in value.__mro__ if is_searched_class(base)]
    attributes = own_attributes(value)
    holders: list[Iterable[Any]] = [] if attributes is None else [dict.values(attributes)]
    if issubclass(type(value), dict):
        holders.append(dict.values(value))
    elif is_container(value):
        holders.append(_Items(value))
    return holders


class _Items:
    """Iterates a list, a tuple or a deque without running a subclass's `__iter__`."""

    def __init__(self, container: Any) -> None:
        self._container = container

    def __iter__(self) -> Any:
        return base_of(self._container).__iter__(self._container)
