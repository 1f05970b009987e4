"""The one search through the objects that a dataset, a sampler or a `collate_fn` holds. It passes over the samples."""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from .holdings import GENERATOR_TYPES, Holding, base_of, has_holdings, holdings_of, is_container, is_inert
from .probing import by_class, unless_it_raises

MAX_DEPTH = 24
MAX_OBJECTS = 50_000
MAX_ITEMS = 10_000  # of one container whose items each have state of their own
_FEW_ITEMS = 16  # A container of no more is read whole, whatever it holds.
_SCANNED_ITEMS = 256  # of a longer one, for their types
_TRIAL_OBJECTS = 64  # that are looked at inside one of its items

_NOT_ENTERED = (*GENERATOR_TYPES, torch.optim.Optimizer)
_NOTHING: list[Holding] = []


class Found:
    """An object, and the shortest way to it."""

    __slots__ = ("depth", "holding", "is_global", "parent", "path", "value")

    def __init__(self, holding: Holding, parent: Found | None) -> None:
        self.holding = holding
        self.value = holding.value
        self.parent = parent
        self.path: str = f"{parent.path}/{holding.name}" if parent else holding.name
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_global: bool = holding.is_global or (parent is not None and parent.is_global)

    def ancestors(self) -> Iterator[Found]:
        """Nearest first."""
        ancestor = self.parent
        while ancestor is not None:
            yield ancestor
            ancestor = ancestor.parent


class Walk:
    """`found` has each object once, nearest first and root by root, in an order that is the same in every process."""

    def __init__(self, roots: Mapping[str, Any], outside: Iterable[object] = (), is_trial: bool = False) -> None:
        """What is `outside` is not entered. A trial is a short look inside one sample."""
        self.found: list[Found] = []
        self.vacancies: list[Found] = []  # places that hold None
        self.cut_at: str | None = None  # the path of a container whose stateful items were too many
        self.met_outside = False
        self._is_trial = is_trial
        self._limit = _TRIAL_OBJECTS if is_trial else MAX_OBJECTS
        self._outside = set(map(id, outside)) - set(map(id, roots.values()))
        self._seen = set(self._outside)
        for name, root in roots.items():
            if id(root) not in self._seen:
                self._from(Found(Holding(name, root, None, None), None))

    def _from(self, root: Found) -> None:
        self._seen.add(id(root.value))
        # What a function names as a global comes last, so that it is known by a way of its own if it has one.
        own = deque([root])
        named: deque[Found] = deque()
        while own or named:
            parent = (own or named).popleft()
            self.found.append(parent)
            for holding in unless_it_raises(_NOTHING, self._inside, parent):
                if holding.value is None:
                    self.vacancies.append(Found(holding, parent))
                elif holding.is_global:
                    named.append(Found(holding, parent))
                elif self._admits(holding, parent):
                    own.append(Found(holding, parent))
            while not own and named and not self._admits(named[0].holding, named[0].parent or root):
                named.popleft()

    def _admits(self, holding: Holding, parent: Found) -> bool:
        value = holding.value
        if id(value) in self._seen:
            self.met_outside |= id(value) in self._outside
            return False
        if parent.depth >= MAX_DEPTH or len(self._seen) >= self._limit:
            return False
        self._seen.add(id(value))
        return True

    def _inside(self, found: Found) -> list[Holding]:
        value = found.value
        kind = type(value)
        if kind in (dict, list, tuple):
            return self._items(found)
        if issubclass(kind, _NOT_ENTERED):
            return []
        holdings = self._items(found) if is_container(value) else []
        holdings += filter(_is_of_interest, itertools.islice(holdings_of(value), MAX_ITEMS))
        if has_holdings(kind) and not (self._is_trial or issubclass(kind, type)):
            holdings.append(Holding("__class__", kind, None, None))
        return holdings

    def _items(self, found: Found) -> list[Holding]:
        container = found.value
        size = _size(container)
        if size <= _FEW_ITEMS or self._is_trial:
            return _first_items(container, _FEW_ITEMS)
        values = _first_values(container, _SCANNED_ITEMS)
        if all(map(is_inert, set(map(type, values)))) and is_inert(type(_last_item(container).value)):
            return []
        scanned = _first_items(container, _SCANNED_ITEMS)
        if size > _SCANNED_ITEMS:
            scanned.append(_last_item(container))
        by_type: dict[type, list[Holding]] = {}
        for holding in scanned:
            by_type.setdefault(type(holding.value), []).append(holding)
        examples = [[alike[0], alike[-1]] for kind, alike in by_type.items() if not is_inert(kind)]
        each_has_its_own = any(_hold_their_own(first.value, last.value) for first, last in examples)
        if size > MAX_ITEMS and each_has_its_own:
            self._cut(found)
        if each_has_its_own or (size <= _SCANNED_ITEMS and any(map(_is_machinery, by_type))):
            return _first_items(container, MAX_ITEMS)
        entered = [holding for pair in examples for holding in pair]
        if size <= _SCANNED_ITEMS or any(map(_is_machinery, by_type)):  # One among many may be the only random one.
            entered += [holding for holding in scanned if holding.value is not None and _state_in(holding.value)]
        return entered

    def _cut(self, found: Found) -> None:
        if self.cut_at is None and not found.is_global:
            self.cut_at = found.path


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `root` holds, by their paths from it."""
    return ((found.path, found.value) for found in Walk({"": root}).found if not found.is_global)


@by_class
def may_have_state(kind: type) -> bool:
    return issubclass(kind, GENERATOR_TYPES) or hasattr(kind, "load_state_dict") or hasattr(kind, "set_epoch")


def _is_of_interest(holding: Holding) -> bool:
    return holding.value is None or not unless_it_raises(True, is_inert, type(holding.value))


def _hold_their_own(first: object, last: object) -> bool:
    """Two items of one type each lead to state that the other does not, so all the others may too."""
    if first is last:
        return False
    ones = _state_in(first)
    return bool(ones) and ones != _state_in(last)


def _state_in(item: object) -> set[int]:
    found = Walk({"": item}, is_trial=True).found
    return {id(each.value) for each in found if may_have_state(type(each.value)) and not _holds_rows(each.value)}


def _holds_rows(value: object) -> bool:
    return hasattr(type(value), "keys")


@by_class
def _is_machinery(kind: type) -> bool:
    """A dataset, a sampler or a transform, and not a record."""
    if issubclass(kind, Dataset | Sampler | torch.nn.Module):
        return True
    if is_inert(kind) or issubclass(kind, Mapping | Sequence) or hasattr(kind, "keys"):
        return False
    names: Collection[str] = dir(kind)
    return "__call__" in names or ("__len__" in names and "__getitem__" in names)


def is_long(value: object) -> bool:
    return is_container(value) and _size(value) > _FEW_ITEMS


def _size(container: Any) -> int:
    return int(base_of(container).__len__(container))


def _first_values(container: Any, count: int) -> list[Any]:
    base = base_of(container)
    return list(itertools.islice(dict.values(container) if base is dict else base.__iter__(container), count))


def _first_items(container: Any, count: int) -> list[Holding]:
    if base_of(container) is dict:
        items = list(itertools.islice(dict.items(container), count))
    else:
        items = list(enumerate(_first_values(container, count)))
    return [
        Holding(_name_of(key, place), value, container, key)
        for place, (key, value) in enumerate(items)
        if value is None or not is_inert(type(value))
    ]


def _last_item(container: Any) -> Holding:
    base = base_of(container)
    place = _size(container) - 1
    if base is dict:
        key, value = next(reversed(dict.items(container)))
        return Holding(_name_of(key, place), value, container, key)
    return Holding(str(place), base.__getitem__(container, place), container, place)


def _name_of(key: object, place: int) -> str:
    """Other objects' text may show their address."""
    is_plain = isinstance(key, str | int | float | enum.Enum | None)
    return str(key) if is_plain else f"#{place}"
