"""What users' objects hold, closely enough to tell later that something in them has been changed."""

from __future__ import annotations

import hashlib
import math
import types
from collections.abc import Iterator
from operator import is_not
from typing import Any

import numpy as np
import torch

from .. import holdings, torch_private
from ..probing import slots_of, unless_it_raises
from ..protocols import EPOCH_ATTRIBUTES, has_epoch
from ..walk import Walk
from .copies import FixedMemory
from .watch import MAX_WATCHED, Watch, holders_of

MAX_ITEMS = 1024  # of a container whose items are themselves looked into
LONGEST_WATCHED = 1 << 17  # items of a list or an array, where looking for a change must be quick


class Contents:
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
        named = [each for owner in code if self._for_workers or enters_globals for each in holdings.holdings_of(owner)]
        self._named = [each for each in named if each.is_global or enters_globals]
        self._shape = Watch(found.holding for found in near)

    def _read(self) -> tuple[list[Any], list[object]]:
        held: list[Any] = []
        for owner in self._owners:
            held += unless_it_raises([], self._values_in, owner)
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
        slots = [holdings.read(owner, slot) for slot in slots_of(type(owner)).values()]
        holders = holders_of(owner)
        attributes = holdings.own_attributes(owner) if self._for_workers and has_epoch(owner) else None
        if attributes is not None:  # They are the first holder.
            holders[0] = [value for name, value in dict.items(attributes) if not _is_epoch(name, value)]
        return [value for holder in holders for value in holder] + slots


def _is_epoch(name: str, value: object) -> bool:
    return name in EPOCH_ATTRIBUTES and (value is None or type(value) is int)


def _length(value: object) -> int:
    return int(holdings.base_of(value).__len__(value)) if holdings.is_container(value) else 0
