"""The one search through the objects that a dataset, a sampler or a `collate_fn` holds. It passes over the samples."""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from .probing import cache_by_class, call_or_default
from .references import GENERATOR_TYPES, Reference, base_of, has_references, is_container, is_inert, references_of

MAX_DEPTH = 24
MAX_OBJECTS = 50_000
MAX_ITEMS = 10_000  # of one container whose items each have state of their own
_FEW_ITEMS = 16  # A container of no more is read whole, whatever it holds.
_SCANNED_ITEMS = 256  # of a longer one, for their types
_TRIAL_OBJECTS = 64  # that are looked at inside one of its items

_NOT_ENTERED = (*GENERATOR_TYPES, torch.optim.Optimizer)
_NOTHING: list[Reference] = []


class Found:
    """An object, and the shortest way to it."""

    __slots__ = ("depth", "is_global", "parent", "path", "reference", "value")

    def __init__(self, reference: Reference, parent: Found | None) -> None:
        self.reference = reference
        self.value = reference.value
        self.parent = parent
        self.path: str = f"{parent.path}/{reference.name}" if parent else reference.name
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_global: bool = reference.is_global or (parent is not None and parent.is_global)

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
                self._from(Found(Reference(name, root, None, None), None))

    def _from(self, root: Found) -> None:
        self._seen.add(id(root.value))
        # What a function names as a global comes last, so that it is known by a way of its own if it has one.
        own = deque([root])
        named: deque[Found] = deque()
        while own or named:
            parent = (own or named).popleft()
            self.found.append(parent)
            for reference in call_or_default(_NOTHING, self._inside, parent):
                if reference.value is None:
                    self.vacancies.append(Found(reference, parent))
                elif reference.is_global:
                    named.append(Found(reference, parent))
                elif self._admits(reference, parent):
                    own.append(Found(reference, parent))
            while not own and named and not self._admits(named[0].reference, named[0].parent or root):
                named.popleft()

    def _admits(self, reference: Reference, parent: Found) -> bool:
        value = reference.value
        if id(value) in self._seen:
            self.met_outside |= id(value) in self._outside
            return False
        if parent.depth >= MAX_DEPTH or len(self._seen) >= self._limit:
            return False
        self._seen.add(id(value))
        return True

    def _inside(self, found: Found) -> list[Reference]:
        value = found.value
        kind = type(value)
        if kind in (dict, list, tuple):
            return self._items(found)
        if issubclass(kind, _NOT_ENTERED):
            return []
        references = self._items(found) if is_container(value) else []
        references += filter(_is_of_interest, itertools.islice(references_of(value), MAX_ITEMS))
        if has_references(kind) and not (self._is_trial or issubclass(kind, type)):
            references.append(Reference("__class__", kind, None, None))
        return references

    def _items(self, found: Found) -> list[Reference]:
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
        by_type: dict[type, list[Reference]] = {}
        for reference in scanned:
            by_type.setdefault(type(reference.value), []).append(reference)
        examples = [[alike[0], alike[-1]] for kind, alike in by_type.items() if not is_inert(kind)]
        each_has_its_own = any(_hold_their_own(first.value, last.value) for first, last in examples)
        if size > MAX_ITEMS and each_has_its_own:
            self._cut(found)
        if each_has_its_own or (size <= _SCANNED_ITEMS and any(map(_is_machinery, by_type))):
            return _first_items(container, MAX_ITEMS)
        entered = [reference for pair in examples for reference in pair]
        if size <= _SCANNED_ITEMS or any(map(_is_machinery, by_type)):  # One among many may be the only random one.
            entered += [
                reference for reference in scanned if reference.value is not None and _state_in(reference.value)
            ]
        return entered

    def _cut(self, found: Found) -> None:
        if self.cut_at is None and not found.is_global:
            self.cut_at = found.path


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `root` holds, by their paths from it."""
    return ((found.path, found.value) for found in Walk({"": root}).found if not found.is_global)


@cache_by_class
def may_have_state(kind: type) -> bool:
    return issubclass(kind, GENERATOR_TYPES) or hasattr(kind, "load_state_dict") or hasattr(kind, "set_epoch")


def _is_of_interest(reference: Reference) -> bool:
    return reference.value is None or not call_or_default(True, is_inert, type(reference.value))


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


@cache_by_class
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


def _first_items(container: Any, count: int) -> list[Reference]:
    if base_of(container) is dict:
        items = list(itertools.islice(dict.items(container), count))
    else:
        items = list(enumerate(_first_values(container, count)))
    return [
        Reference(_name_of(key, place), value, container, key)
        for place, (key, value) in enumerate(items)
        if value is None or not is_inert(type(value))
    ]


def _last_item(container: Any) -> Reference:
    base = base_of(container)
    place = _size(container) - 1
    if base is dict:
        key, value = next(reversed(dict.items(container)))
        return Reference(_name_of(key, place), value, container, key)
    return Reference(str(place), base.__getitem__(container, place), container, place)


def _name_of(key: object, place: int) -> str:
    """Other objects' text may show their address."""
    is_plain = isinstance(key, str | int | float | enum.Enum | None)
    return str(key) if is_plain else f"#{place}"
