"""Searches everything that a dataset, a sampler or a `collate_fn` holds, except for the samples.

The loader uses it to find random generators, objects with `state_dict` or `set_epoch`, and samplers that have a rank.
The search is breadth-first, and gives each object the path by which it was first reached:

    >>> import random
    >>> class Photos:
    ...     def __init__(self):
    ...         self.transforms = [{"rng": random.Random(0)}, {"rng": random.Random(1)}]
    ...         self.rng = self.transforms[1]["rng"]
    ...         self.root = "/data"
    ...         self.boxes = [[number] for number in range(1000)]
    >>> for found in Walk({"dataset": Photos()}).found:
    ...     print(found.path)
    dataset
    dataset/transforms
    dataset/rng
    dataset/boxes
    dataset/__class__
    dataset/transforms/0
    dataset/transforms/1
    dataset/boxes/0
    dataset/boxes/999
    dataset/transforms/0/rng

- The second generator is found once, as `dataset/rng`, because that path is shorter than `dataset/transforms/1/rng`.
- `root` is left out, since a string can hold no generator.
- Of the 1,000 boxes only two are entered. They have no state, so the rest are taken for samples too, and the search
  takes no longer for a larger dataset.
- `__class__` leads to class attributes, and to the global variables that methods read.

Generators are saved and seeded by these paths. So what the search finds, in which order and under which paths is part
of the checkpoint format. A change to any rule or limit here can change batches, or leave a saved generator unrestored.
"""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Dataset, Sampler

from .probing import cache_by_class, call_or_default
from .references import GENERATOR_TYPES, Reference, base_of, is_container, is_inert, is_searched_class, references_of

MAX_DEPTH = 24  # the most references between a root, such as the dataset, and an object that is found
MAX_OBJECTS = 50_000  # the most objects in one walk
MAX_ITEMS = 10_000  # the most items of one container, or attributes of one object, that are searched
_FEW_ITEMS = 16  # In a container of up to this many items, every item is searched.
_SCANNED_ITEMS = 256  # Of a longer container, this many items and the last decide which items are searched.
_PROBE_OBJECTS = 64  # the most objects visited to tell whether one item of a long container has any state

# Objects of these types are listed in `Walk.found`, but not looked into.
_NOT_ENTERED = (*GENERATOR_TYPES, torch.optim.Optimizer)
_NOTHING: list[Reference] = []


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield `root` and the objects that it holds, each with a path such as "/transforms/0". Globals are left out."""
    return ((found.path, found.value) for found in Walk({"": root}).found if not found.is_global)


class Found:
    """An object that a `Walk` has reached, with the path to it. `parent` holds it, and is None for a root."""

    __slots__ = ("depth", "is_global", "parent", "path", "reference", "value")

    def __init__(self, reference: Reference, parent: Found | None) -> None:
        self.reference = reference
        self.value = reference.value
        self.parent = parent
        self.path: str = f"{parent.path}/{reference.name}" if parent else reference.name
        self.depth: int = parent.depth + 1 if parent else 0
        # Whether the path leads through a global variable, so that unrelated code may use the object too.
        self.is_global: bool = reference.is_global or (parent is not None and parent.is_global)

    def ancestors(self) -> Iterator[Found]:
        """Yield the objects on the path to this one, from its parent up to the root."""
        ancestor = self.parent
        while ancestor is not None:
            yield ancestor
            ancestor = ancestor.parent


class Walk:
    """A breadth-first search through everything that the `roots` hold. It runs in the constructor.

    Args:
        roots: The objects to search, each under the name that its paths begin with.
        outside: Objects that are neither reported nor entered, such as the dataset when a sampler is searched.
        is_probe: Visit only a few objects. This is for a quick test of whether one item of a long container has state.

    Attributes:
        found: Each object once, root by root, and after the object that holds it. The order is the same in every
            process.
        vacancies: The attributes and items that hold None, where the user's code may later put a random generator.
        cut_at: The path of the first container with more than `MAX_ITEMS` stateful items, of which the rest were
            missed.
        met_outside: Whether a root leads to one of the `outside` objects.
    """

    def __init__(self, roots: Mapping[str, Any], outside: Iterable[object] = (), is_probe: bool = False) -> None:
        self.found: list[Found] = []
        self.vacancies: list[Found] = []
        self.cut_at: str | None = None
        self.met_outside = False
        self._is_probe = is_probe
        self._limit = _PROBE_OBJECTS if is_probe else MAX_OBJECTS
        self._outside = set(map(id, outside)) - set(map(id, roots.values()))
        self._seen = set(self._outside)
        for name, root in roots.items():
            if id(root) not in self._seen:
                self._search_from(Found(Reference(name, root, None, None), None))

    def _search_from(self, root: Found) -> None:
        self._seen.add(id(root.value))
        # A global variable waits until `queue` is empty. So an object that is both a global and an attribute gets the
        # attribute's path, even if that is longer.
        queue = deque([root])
        waiting_globals: deque[Found] = deque()
        while queue or waiting_globals:
            parent = (queue or waiting_globals).popleft()
            self.found.append(parent)
            for reference in call_or_default(_NOTHING, self._children, parent):
                if reference.value is None:
                    self.vacancies.append(Found(reference, parent))
                elif reference.is_global:
                    waiting_globals.append(Found(reference, parent))
                elif self._admit(reference, parent):
                    queue.append(Found(reference, parent))
            while not queue and waiting_globals:
                first = waiting_globals[0]
                if self._admit(first.reference, first.parent or root):
                    break
                waiting_globals.popleft()

    def _admit(self, reference: Reference, parent: Found) -> bool:
        """Mark the referenced object as seen and return True, unless it was seen before or a limit has been reached."""
        value = reference.value
        if id(value) in self._seen:
            self.met_outside |= id(value) in self._outside
            return False
        if parent.depth >= MAX_DEPTH or len(self._seen) >= self._limit:
            return False
        self._seen.add(id(value))
        return True

    def _children(self, found: Found) -> list[Reference]:
        """Return what to visit inside an object, in order: its items, its attributes and the like, and its class."""
        value = found.value
        kind = type(value)
        if kind in (dict, list, tuple):  # the common case, which has no attributes to look at
            return self._items_to_enter(found)
        if issubclass(kind, _NOT_ENTERED):
            return []
        references = self._items_to_enter(found) if is_container(value) else []
        references += filter(_is_of_interest, itertools.islice(references_of(value), MAX_ITEMS))
        if is_searched_class(kind) and not (self._is_probe or issubclass(kind, type)):
            references.append(Reference("__class__", kind, None, None))
        return references

    def _items_to_enter(self, found: Found) -> list[Reference]:
        """Choose which items of a container to visit, so that a list of millions of samples is not searched.

        A short container is entered whole. Of a long one, the first `_SCANNED_ITEMS` items and the last are scanned,
        and the first and the last scanned item of each type serve as examples. The first rule that fits applies:

        1. All scanned items are plain data: enter none.
        2. Two examples of one type have separate state, as in a list of datasets with a generator each: enter all
           items, up to `MAX_ITEMS`.
        3. The whole container was scanned, and it has a dataset, a sampler or a transform: enter all items.
        4. Otherwise enter the examples. If the whole container was scanned, or a dataset, a sampler or a transform was
           among the scanned items, also enter each scanned item that has state.
        """
        container = found.value
        size = _size(container)
        if size <= _FEW_ITEMS or self._is_probe:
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
        each_has_its_own = any(_have_separate_state(first.value, last.value) for first, last in examples)
        if size > MAX_ITEMS and each_has_its_own and self.cut_at is None and not found.is_global:
            self.cut_at = found.path
        if each_has_its_own or (size <= _SCANNED_ITEMS and any(map(_is_dataset_or_transform, by_type))):
            return _first_items(container, MAX_ITEMS)
        entered = [reference for pair in examples for reference in pair]
        if size <= _SCANNED_ITEMS or any(map(_is_dataset_or_transform, by_type)):
            # One item among many of its type may be the only one with a generator.
            entered += [
                reference for reference in scanned if reference.value is not None and _state_in(reference.value)
            ]
        return entered


def _is_of_interest(reference: Reference) -> bool:
    """Whether the referenced value is worth searching, or is a None that a random generator may replace later."""
    return reference.value is None or not call_or_default(True, is_inert, type(reference.value))


# Telling a container of samples from a container of datasets or transforms.


def _have_separate_state(first: object, last: object) -> bool:
    """Whether `first` holds generators or stateful objects, and `last` does not hold exactly the same ones.

    They are two items of one container. If they differ in this way, every item may have state of its own.
    """
    if first is last:
        return False
    in_first = _state_in(first)
    return bool(in_first) and in_first != _state_in(last)


def _state_in(item: object) -> set[int]:
    """Return the ids of the generators, and of objects with `load_state_dict` or `set_epoch`, in `item`.

    Only the first few objects inside `item` are visited.
    """
    found = Walk({"": item}, is_probe=True).found
    return {id(each.value) for each in found if _may_have_state(type(each.value)) and not _is_mapping(each.value)}


@cache_by_class
def _may_have_state(kind: type) -> bool:
    return issubclass(kind, GENERATOR_TYPES) or hasattr(kind, "load_state_dict") or hasattr(kind, "set_epoch")


def _is_mapping(value: object) -> bool:
    """Whether `value` is dict-like. A dict of tensors may have `load_state_dict`, but is a sample and not state."""
    return hasattr(type(value), "keys")


@cache_by_class
def _is_dataset_or_transform(kind: type) -> bool:
    """Whether `kind` is a dataset, a sampler or something callable, and not a class that holds one sample's data."""
    if issubclass(kind, Dataset | Sampler | torch.nn.Module):
        return True
    if is_inert(kind) or issubclass(kind, Mapping | Sequence) or hasattr(kind, "keys"):
        return False
    names: Collection[str] = dir(kind)
    return "__call__" in names or ("__len__" in names and "__getitem__" in names)


# Reading containers without running a subclass's methods.


def is_long(value: object) -> bool:
    """Whether `value` is a container so long that `Walk` may search only some of its items."""
    return is_container(value) and _size(value) > _FEW_ITEMS


def _size(container: Any) -> int:
    return int(base_of(container).__len__(container))


def _first_values(container: Any, count: int) -> list[Any]:
    base = base_of(container)
    return list(itertools.islice(dict.values(container) if base is dict else base.__iter__(container), count))


def _first_items(container: Any, count: int) -> list[Reference]:
    """Return references to the first `count` items, leaving out plain data but not None."""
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
    """Return how to write `key` in a path: `str(key)`, or "#" and its position if the text may hold an address."""
    is_plain = isinstance(key, str | int | float | enum.Enum | None)
    return str(key) if is_plain else f"#{place}"
