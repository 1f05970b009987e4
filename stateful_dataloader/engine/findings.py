"""Sorts what a walk has found into generators, stateful parts and parts with an epoch."""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ..holdings import GENERATOR_TYPES, is_container, own_attributes
from ..probing import by_class, unless_it_raises
from ..protocols import has_epoch, has_position, is_stateful, keeps_its_parts
from ..walk import MAX_ITEMS, Found, Walk

Test = Callable[[object], bool]

_PROGRAM = (DataLoader, torch.optim.Optimizer)
_GLOBAL_FUNCTIONS: tuple[Any, ...] = (random.random, np.random.normal)
GLOBAL_GENERATORS = (*(function.__self__ for function in _GLOBAL_FUNCTIONS), torch.default_generator)


class Findings(NamedTuple):
    """Each by its path. It, and each dict in it, is replaced only when what it holds has changed."""

    generators: dict[str, Any] = {}  # noqa: RUF012 - never changed in place
    parts: dict[str, Any] = {}  # noqa: RUF012 - stateful, and with nothing around them that answers for them
    with_epoch: dict[str, Any] = {}  # noqa: RUF012 - outer ones first
    outermost: frozenset[str] = frozenset()  # of those
    gaps: tuple[str, ...] = ()  # what is known not to be saved


def sort_out(walk: Walk, is_foreign: Test, starts_afresh: Test) -> tuple[Findings, list[Found]]:
    """The findings, and the generators and the stateful parts as the walk found them. Its first root is no part."""
    sorter = _Sorter(walk, is_foreign, starts_afresh)
    for found in walk.found:
        unless_it_raises(None, sorter.add, found)
    gaps = sorter.gaps
    if walk.cut_at is not None:
        gaps.append(f"the search for generators and stateful parts ends at {MAX_ITEMS:,} items of {walk.cut_at}")
    findings = Findings(sorter.generators, sorter.parts, sorter.with_epoch, frozenset(sorter.outermost), tuple(gaps))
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


@by_class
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


@by_class
def _is_indexed_or_iterated(kind: type) -> bool:
    return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
