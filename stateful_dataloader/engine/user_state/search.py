"""Sorts what a walk has found into generators, stateful parts and parts with an epoch."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterable, Mapping
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ...introspection.probing import cache_by_class, call_or_default
from ...introspection.references import GENERATOR_TYPES, is_container, own_attributes
from ...introspection.walk import MAX_ITEMS, Found, Walk
from ...protocols import has_epoch, has_position, is_stateful, keeps_its_parts
from .changes import MAX_WATCHED, Outline, Watch

Test = Callable[[object], bool]

_PROGRAM = (DataLoader, torch.optim.Optimizer)
_GLOBAL_FUNCTIONS: tuple[Any, ...] = (random.random, np.random.normal)
GLOBAL_GENERATORS = (*(function.__self__ for function in _GLOBAL_FUNCTIONS), torch.default_generator)


class SearchResult(NamedTuple):
    """Each by its path. It, and each dict in it, is replaced only when what it holds has changed."""

    generators: dict[str, Any] = {}  # noqa: RUF012 - never changed in place
    parts: dict[str, Any] = {}  # noqa: RUF012 - stateful, and with nothing around them that answers for them
    with_epoch: dict[str, Any] = {}  # noqa: RUF012 - outer ones first
    outermost: frozenset[str] = frozenset()  # of those
    gaps: tuple[str, ...] = ()  # what is known not to be saved


def sort_out(walk: Walk, is_foreign: Test, starts_afresh: Test) -> tuple[SearchResult, list[Found]]:
    """The findings, and the generators and the stateful parts as the walk found them. Its first root is no part."""
    sorter = _Sorter(walk, is_foreign, starts_afresh)
    for found in walk.found:
        call_or_default(None, sorter.add, found)
    gaps = sorter.gaps
    if walk.cut_at is not None:
        gaps.append(f"the search for generators and stateful parts ends at {MAX_ITEMS:,} items of {walk.cut_at}")
    findings = SearchResult(
        sorter.generators, sorter.parts, sorter.with_epoch, frozenset(sorter.outermost), tuple(gaps)
    )
    return findings, sorter.kept


class _Sorter:
    """It is given each object after the one that holds it."""

    def __init__(self, walk: Walk, is_foreign: Test, starts_afresh: Test) -> None:
        self.generators: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}
        self.with_epoch: dict[str, Any] = {}
        self.outermost: set[str] = set()
        self.gaps: list[str] = []
        self.kept: list[Found] = []
        self._target = walk.found[0]
        self._is_foreign = is_foreign
        self._starts_afresh = starts_afresh
        self._fenced = _program_in(walk.found)  # Only generators are taken from these.
        self._answered: set[Found | None] = set()  # It has a `state_dict()`, or something around it has.
        self._told: set[Found | None] = set()  # likewise for `set_epoch`

    def add(self, found: Found) -> None:
        if issubclass(type(found.value), GENERATOR_TYPES):
            self._add_generator(found)
        elif found.is_global or found in self._fenced or found.parent in self._fenced or _is_closed(found.value):
            self._fenced.add(found)
        else:
            self._add_epoch(found)
            self._add_state(found)

    def _add_generator(self, found: Found) -> None:
        if _is_global_generator(found.value):
            return
        if (kind := _kind_of(found.value)) is not None:
            self.generators[_unused(f"{found.path}:{kind}", self.generators)] = found.value
            self.kept.append(found)
        elif not (found.is_global or type(found.value) is random.SystemRandom):  # which may be only for retries
            self.gaps.append(f"{found.path} is a {type(found.value).__name__}, whose state cannot be saved")

    def _add_epoch(self, found: Found) -> None:
        is_target = found is self._target
        has_one = has_epoch(found.value) if is_target else _takes_an_epoch(type(found.value))
        is_inside = found.parent in self._told
        if has_one or is_inside:
            self._told.add(found)
        if has_one and not (is_target or self._is_foreign(found.value)):
            self.with_epoch[found.path] = found.value
            if not is_inside:
                self.outermost.add(found.path)

    def _add_state(self, found: Found) -> None:
        value = found.value
        is_target = found is self._target
        if found.parent in self._answered:
            self._answered.add(found)
        elif (is_target or _class_has(value, "state_dict")) and has_position(value):
            self._answered.add(found)
            if is_stateful(value) and not (is_target or self._is_foreign(value) or self._starts_afresh(value)):
                self.parts[_unused(found.path, self.parts)] = value
                self.kept.append(found)


def _is_global_generator(generator: Any) -> bool:
    numpy_random: Any = np.random  # Some releases leave `get_bit_generator` out of their type stubs.
    is_numpys = getattr(generator, "bit_generator", generator) is numpy_random.get_bit_generator()
    return is_numpys or any(generator is each for each in GLOBAL_GENERATORS)


def _kind_of(generator: Any) -> str | None:
    """It ends the generator's name, so that no state is written to another kind. None if it cannot be saved."""
    if isinstance(generator, random.Random):
        return "Random" if type(generator).getstate is random.Random.getstate else None
    if isinstance(generator, torch.Generator):
        is_out_of_reach = generator.device.type != "cpu" and torch.utils.data.get_worker_info() is not None
        return None if is_out_of_reach else f"torch.{generator.device.type}"
    if isinstance(generator, np.random.RandomState):
        return "RandomState"
    return type(getattr(generator, "bit_generator", generator)).__name__


def _unused(name: str, names: Mapping[str, Any]) -> str:
    """A subclass's attribute and its base's have one path, as do the keys 1 and "1"."""
    while name in names:
        name += "'"
    return name


def _class_has(value: object, name: str) -> bool:
    """Without asking `__getattr__`, which may make up anything. What a wrapper forwards to is found by itself."""
    return callable(getattr(type(value), name, None))


@cache_by_class
def _takes_an_epoch(kind: type) -> bool:
    """A `set_epoch` that needs more belongs to some other protocol."""
    method = inspect.getattr_static(kind, "set_epoch", None)
    try:
        if inspect.isfunction(method):
            inspect.signature(method).bind(None, 0)
    except TypeError:
        return False
    return callable(getattr(kind, "set_epoch", None))


def _is_closed(value: Any) -> bool:
    """A model, or something that saves its parts in a way of its own."""
    if issubclass(type(value), torch.nn.Module) and not _is_indexed_or_iterated(type(value)):
        return next(torch.nn.Module.parameters(value), None) is not None
    return keeps_its_parts(value)


def _program_in(found: list[Found]) -> set[Found | None]:
    """Loaders, optimizers, and the trainers that hold them. Their states are the program's to save."""
    program: set[Found | None] = set()
    roots = {id(each.value) for each in found if each.parent is None}
    for each in found:
        if issubclass(type(each.value), _PROGRAM) and not each.is_global:
            program.add(each)
            is_this_loader = any(id(value) in roots for value in (own_attributes(each.value) or {}).values())
            for holder in each.ancestors():
                if is_container(holder.value) or holder.parent is None:
                    continue
                if _is_indexed_or_iterated(type(holder.value)) and not is_this_loader:
                    break
                if type(holder.value).__module__ not in ("builtins", "functools", "abc"):  # and so no mere link
                    program.add(holder)
    return program


@cache_by_class
def _is_indexed_or_iterated(kind: type) -> bool:
    return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")


# Keeps up with the generators and the parts that a user's object holds, while they are made and replaced.


_MAX_WATCHED_ITEMS = 16
_PATIENCE = 32  # searches that find nothing new, after which only every `_SELDOM`th poll looks for what is made
_SELDOM = 64


class Inherited:
    """A blank search, which a forked worker need not make again. To any other process it is pickled as nothing."""

    def __init__(self, search: Search | None = None) -> None:
        self.search = search if search is not None and search.is_blank else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Inherited, ()


class Search:
    """`findings` is as of the last `run` or `poll`. The first root is the target, and is never among the parts."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """It finds nothing until it is aimed."""
        self.roots = roots
        self.findings = SearchResult()
        self.is_blank = False  # It has seen everything, and found nothing.
        self.met_outside = False
        self._outside: list[object] = []
        self._tests: tuple[Test, Test] | None = None  # until it is aimed
        self.ways: list[Found] = []  # to the generators and the parts
        self._in_place = Watch(())
        self.watch = Watch(())  # Unless it has changed, a poll would find nothing.
        self.containers: list[Any] = []  # the dicts and lists in which something may yet be made
        self._outline: Outline | None = None
        self._fruitless = self._polls = 0

    @property
    def target(self) -> Any:
        return next(iter(self.roots.values()))

    def aim(self, roots: Mapping[str, Any], outside: Iterable[object], is_foreign: Test, starts_afresh: Test) -> None:
        """What is `outside` is not entered. What `is_foreign` is left to another search, but for its generators.

        A part that `starts_afresh` has a state that means nothing between epochs.
        """
        self.roots = roots
        self._outside = list(outside)
        self._tests = is_foreign, starts_afresh
        self.run()

    def take_over(self, other: Search) -> None:
        """Go on from where `other` is, on the same objects."""
        vars(self).update(vars(other))
        self._outside = []

    def run(self) -> None:
        if self._tests is None:
            return
        walk = Walk(self.roots, self._outside)
        found, kept = sort_out(walk, *self._tests)
        before = self.findings
        self.ways = [step for each in kept for step in (each, *each.ancestors())]
        self._in_place = Watch(step.reference for step in self.ways)
        near = [each.value for each in walk.found[:MAX_WATCHED] if not each.is_global]
        dicts = [holder for holder in map(_dict_to_watch, near) if holder is not None]
        vacancies = walk.vacancies[:MAX_WATCHED]
        self.watch = Watch([each.reference for each in (*self.ways, *vacancies)], dicts)
        self.containers = dicts + [each.reference.holder for each in vacancies if _is_short_list(each.reference.holder)]
        self._outline = Outline(walk)
        self.met_outside = walk.met_outside
        self.is_blank = not (any(found) or walk.met_outside)
        found = SearchResult(*map(_same_or_new, before, found))
        if any(map(is_not, before, found)):
            self.findings = found

    def refresh(self) -> None:
        """Search again, unless it is clear that nothing has changed."""
        if self._outline is None or self._outline.may_have_changed() or self.watch.has_changed():
            self.run()

    def poll(self) -> None:
        """Search again if something that was found has been replaced, or something may have been made. It is cheap."""
        if self._fruitless <= _PATIENCE or self._is_seldom_due():
            if not self.watch.has_changed():
                return
        elif not self._in_place.has_changed():
            return
        before = self.findings
        self.run()
        self._fruitless += self.findings is before

    def _is_seldom_due(self) -> bool:
        self._polls += 1
        return not self._polls % _SELDOM


def _dict_to_watch(value: Any) -> dict[Any, Any] | None:
    if issubclass(type(value), dict):
        return value if dict.__len__(value) < _MAX_WATCHED_ITEMS and type(value).__len__ is dict.__len__ else None
    return None if isinstance(value, type) else own_attributes(value)


def _is_short_list(value: object) -> bool:
    return type(value) is list and len(value) <= MAX_WATCHED


def _same_or_new(old: Any, new: Any) -> Any:
    if type(old) is dict:
        return old if old.keys() == new.keys() and all(old[name] is new[name] for name in old) else new
    return old if old == new else new
