"""Finds the generators and the stateful parts inside a user's object, and keeps up as they are created and replaced.

`introspection/walk.py` lists every object that can be reached. This module decides which of them the loader must save:

    class Images(Dataset):
        def __init__(self):
            self.rng = np.random.default_rng(0)   # in `generators`, as "dataset/rng:PCG64"
            self.mixup = Mixup()                  # in `parts`, as "dataset/mixup", if it has the two state methods
            self.crop = Curriculum()              # in `with_epoch`, as "dataset/crop", if it has `set_epoch`
            self.teacher = nn.Linear(8, 8)        # left out: weights are for the training script to save
            self.noise = None                     # watched, in case `__getitem__` puts a generator here

A walk is slow, so `Search.poll` repeats it only when a cheap check shows a change.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable, Iterable, Mapping
from operator import is_not
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from ... import torch_private
from ...introspection.probing import cache_by_class, call_or_default
from ...introspection.references import GENERATOR_TYPES, is_container, own_attributes
from ...introspection.walk import MAX_ITEMS, Found, Walk
from ...protocols import has_epoch, has_position, is_stateful, keeps_its_parts
from .changes import MAX_WATCHED, ReferenceWatch, WalkWatch

Predicate = Callable[[object], bool]

_MAX_WATCHED_ITEMS = 16  # A dict of this many items or more is assumed to hold samples, so new keys are ignored.
_MAX_FRUITLESS = 32  # how many repeated searches of a dataset may find nothing new before `poll` slows down
_SLOW_POLL_INTERVAL = 64  # Once `poll` has slowed down, one poll in this many looks for new objects.
_TRAINING_TYPES = (DataLoader, torch.optim.Optimizer)
_GLOBAL_FUNCTIONS: tuple[Any, ...] = (random.random, np.random.normal)


def global_generator_objects() -> tuple[Any, ...]:
    """Return the global generators of `random`, NumPy and torch. The GPUs' are among them once CUDA has started."""
    on_cpu = (*(function.__self__ for function in _GLOBAL_FUNCTIONS), torch.default_generator)
    return (*on_cpu, *torch.cuda.default_generators)


class SearchResult(NamedTuple):
    """The generators and other objects found inside a dataset or sampler, by path, such as "dataset/mixup".

    The result and each dict in it are replaced only when their contents change, so `is` tells whether anything has.
    """

    generators: dict[str, Any] = {}  # noqa: RUF012 - never changed in place
    # The stateful objects that are not inside another object with a `state_dict()`.
    parts: dict[str, Any] = {}  # noqa: RUF012
    # The objects that have a `set_epoch`, outer ones first.
    with_epoch: dict[str, Any] = {}  # noqa: RUF012
    outermost: frozenset[str] = frozenset()  # the paths in `with_epoch` that are not inside an object with `set_epoch`
    gaps: tuple[str, ...] = ()  # a warning for each thing that cannot be saved, such as an unknown kind of generator


class Search:
    """Finds the generators and the *parts* (objects with their own `state_dict()`) inside a dataset or sampler.

    That object, the *target*, is the first of the `roots`, and is never listed as a part of itself. A second root may
    be `collate_fn`. `findings` is as of the last `Walk` through them.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """Create a search that finds nothing until `start` is called."""
        self.roots = roots
        self.findings = SearchResult()
        self.is_blank = False  # The last walk found nothing to save, and met none of the `outside` objects.
        self.met_outside = False  # The roots refer to one of the `outside` objects that were passed to `start`.
        self._outside: list[object] = []
        self._predicates: tuple[Predicate, Predicate] | None = None  # the last two arguments of `start`
        self.ways: list[Found] = []  # each generator and part, and every object on the path to one
        self._findings_watch = ReferenceWatch(())  # sees only a generator or a part being replaced
        self.watch = ReferenceWatch(())  # sees a generator or a part being replaced, or a new one being created
        self.containers: list[Any] = []  # the dicts and lists in which a generator or a part may yet be created
        self._walk_watch: WalkWatch | None = None
        self._fruitless = 0  # how many of `poll`'s walks have found nothing new
        self._polls = 0  # how many polls there have been since `poll` slowed down

    @property
    def target(self) -> Any:
        return next(iter(self.roots.values()))

    def start(
        self, roots: Mapping[str, Any], outside: Iterable[object], is_foreign: Predicate, starts_afresh: Predicate
    ) -> None:
        """Search `roots`, without entering the objects in `outside`.

        Two kinds of stateful object are left out of `findings.parts`, though their generators are listed: one that
        another search saves (`is_foreign`), and one whose state means nothing between epochs (`starts_afresh`).
        """
        self.roots = roots
        self._outside = list(outside)
        self._predicates = is_foreign, starts_afresh
        self.run()

    def take_over(self, other: Search) -> None:
        """Adopt the results of `other`, a search of the same objects, so that a forked worker need not repeat it."""
        vars(self).update(vars(other))
        self._outside = []

    def run(self) -> None:
        """Visit every object reachable from the roots, update `findings`, and start watching for later changes."""
        if self._predicates is None:
            return
        walk = Walk(self.roots, self._outside)
        found, to_save = _classify(walk, *self._predicates)
        before = self.findings
        self.ways = [step for each in to_save for step in (each, *each.ancestors())]
        self._findings_watch = ReferenceWatch(step.reference for step in self.ways)
        near = [each.value for each in walk.found[:MAX_WATCHED] if not each.is_global]
        dicts = [holder for holder in map(_dict_to_watch, near) if holder is not None]
        vacancies = walk.vacancies[:MAX_WATCHED]
        self.watch = ReferenceWatch([each.reference for each in (*self.ways, *vacancies)], dicts)
        self.containers = dicts + [each.reference.holder for each in vacancies if _is_short_list(each.reference.holder)]
        self._walk_watch = WalkWatch(walk)
        self.met_outside = walk.met_outside
        self.is_blank = not (any(found) or walk.met_outside)
        found = SearchResult(*map(_same_or_new, before, found))
        if any(map(is_not, before, found)):
            self.findings = found

    def refresh(self) -> None:
        """Search again if any object that was visited last time may have changed. More thorough than `poll`."""
        if self._walk_watch is None or self._walk_watch.may_have_changed() or self.watch.has_changed():
            self.run()

    def poll(self) -> None:
        """Search again if a generator or a stateful object was replaced, or a new one may have been created.

        This is cheap enough for every batch. But a dataset that fills a cache would cause a useless search each time.
        So after `_MAX_FRUITLESS` useless searches, only one call in `_SLOW_POLL_INTERVAL` looks for new objects.
        """
        if self._fruitless <= _MAX_FRUITLESS or self._is_full_poll_due():
            if not self.watch.has_changed():
                return
        elif not self._findings_watch.has_changed():
            return
        before = self.findings
        self.run()
        self._fruitless += self.findings is before

    def _is_full_poll_due(self) -> bool:
        self._polls += 1
        return not self._polls % _SLOW_POLL_INTERVAL


class InheritedSearch:
    """Spares a forked worker the search for generators and stateful objects, if the main process found none.

    On a dataset of many Python objects, searching again would delay the start of every epoch.

    Pickling drops the search, since a spawned worker gets copies of the objects, and must search those itself.
    """

    def __init__(self, search: Search | None = None) -> None:
        self.search = search if search is not None and search.is_blank else None

    def __reduce__(self) -> tuple[Any, ...]:
        return InheritedSearch, ()


def _classify(walk: Walk, is_foreign: Predicate, starts_afresh: Predicate) -> tuple[SearchResult, list[Found]]:
    """Pick out the generators, the stateful objects and those with `set_epoch`, from all that `walk` reached.

    Also return the `Found` (path and parent) of each generator and stateful object that is to be saved. A stateful
    object is not saved if another search saves it (`is_foreign`), or if it resets each epoch (`starts_afresh`).
    """
    classifier = _Classifier(walk, is_foreign, starts_afresh)
    for found in walk.found:
        call_or_default(None, classifier.add, found)
    gaps = classifier.gaps
    if walk.cut_at is not None:
        gaps.append(f"the search for generators and stateful parts ends at {MAX_ITEMS:,} items of {walk.cut_at}")
    findings = SearchResult(
        classifier.generators, classifier.parts, classifier.with_epoch, frozenset(classifier.outermost), tuple(gaps)
    )
    return findings, classifier.to_save


class _Classifier:
    """Sorts the objects of a walk into the fields of a `SearchResult`.

    `add` must get each object after the one that holds it.
    """

    def __init__(self, walk: Walk, is_foreign: Predicate, starts_afresh: Predicate) -> None:
        self.generators: dict[str, Any] = {}
        self.parts: dict[str, Any] = {}
        self.with_epoch: dict[str, Any] = {}
        self.outermost: set[str] = set()
        self.gaps: list[str] = []
        self.to_save: list[Found] = []
        self._target = walk.found[0]
        self._is_foreign = is_foreign
        self._starts_afresh = starts_afresh
        self._generators_only = _training_objects_in(walk.found)  # objects whose state and epoch are ignored
        # objects that have a `state_dict()`, or are inside one that has
        self._under_state_dict: set[Found | None] = set()
        self._under_set_epoch: set[Found | None] = set()  # objects that have a `set_epoch`, or are inside one that has

    def add(self, found: Found) -> None:
        if issubclass(type(found.value), GENERATOR_TYPES):
            self._add_generator(found)
        elif (
            found.is_global
            or found in self._generators_only
            or found.parent in self._generators_only
            or _manages_own_parts(found.value)
        ):
            self._generators_only.add(found)
        else:
            self._add_epoch(found)
            self._add_state(found)

    def _add_generator(self, found: Found) -> None:
        if _is_global_generator(found.value) or _is_out_of_reach(found.value):
            return
        if (kind := _kind_of(found.value)) is not None:
            self.generators[_unique_name(f"{found.path}:{kind}", self.generators)] = found.value
            self.to_save.append(found)
        # Warn that this generator cannot be saved, unless it is a module-level variable or a `SystemRandom`. Those may
        # have no effect on the data, as when they only randomize retry delays.
        elif not (found.is_global or type(found.value) is random.SystemRandom):
            self.gaps.append(f"{found.path} is a {type(found.value).__name__}, whose state cannot be saved")

    def _add_epoch(self, found: Found) -> None:
        is_target = found is self._target
        has_one = has_epoch(found.value) if is_target else _takes_an_epoch(type(found.value))
        is_inside = found.parent in self._under_set_epoch
        if has_one or is_inside:
            self._under_set_epoch.add(found)
        if has_one and not (is_target or self._is_foreign(found.value)):
            self.with_epoch[found.path] = found.value
            if not is_inside:
                self.outermost.add(found.path)

    def _add_state(self, found: Found) -> None:
        value = found.value
        is_target = found is self._target
        if found.parent in self._under_state_dict:
            self._under_state_dict.add(found)
        elif (is_target or _class_has(value, "state_dict")) and has_position(value):
            self._under_state_dict.add(found)
            if is_stateful(value) and not (is_target or self._is_foreign(value) or self._starts_afresh(value)):
                self.parts[_unique_name(found.path, self.parts)] = value
                self.to_save.append(found)


def _is_global_generator(generator: Any) -> bool:
    numpy_random: Any = np.random  # Some releases leave `get_bit_generator` out of their type stubs.
    is_numpys = getattr(generator, "bit_generator", generator) is numpy_random.get_bit_generator()
    return is_numpys or any(generator is each for each in global_generator_objects())


def _is_out_of_reach(generator: Any) -> bool:
    """Whether this is a GPU's generator in a forked worker, where it can be neither read nor drawn from."""
    return isinstance(generator, torch.Generator) and torch_private.is_lost_by_fork(generator.device)


def _kind_of(generator: Any) -> str | None:
    """Return the suffix of a generator's saved name, or None if its state cannot be saved.

    The suffix keeps a state from being written into a generator of another kind at the same path.
    """
    if isinstance(generator, random.Random):
        return "Random" if type(generator).getstate is random.Random.getstate else None
    if isinstance(generator, torch.Generator):
        return f"torch.{generator.device.type}"
    if isinstance(generator, np.random.RandomState):
        return "RandomState"
    return type(getattr(generator, "bit_generator", generator)).__name__


def _unique_name(name: str, names: Mapping[str, Any]) -> str:
    """Return `name`, with primes added until it is not in `names`.

    Two objects can have one path: an attribute of a subclass and of its base, or the values at the keys 1 and "1".
    """
    while name in names:
        name += "'"
    return name


def _class_has(value: object, name: str) -> bool:
    """Whether the class of `value` has a method called `name`.

    The instance is not asked, since its `__getattr__` could answer for any name. If that forwards to a wrapped object,
    nothing is missed, because the search visits the wrapped object too.
    """
    return callable(getattr(type(value), name, None))


@cache_by_class
def _takes_an_epoch(kind: type) -> bool:
    """Whether the class has a `set_epoch` that can be called with just an epoch number, as the loader would call it."""
    method = inspect.getattr_static(kind, "set_epoch", None)
    try:
        if inspect.isfunction(method):
            inspect.signature(method).bind(None, 0)
    except TypeError:
        return False
    return callable(getattr(kind, "set_epoch", None))


def _manages_own_parts(value: Any) -> bool:
    """Whether `value` is a model with parameters, or a dataset that saves the objects inside it in its own way."""
    if issubclass(type(value), torch.nn.Module) and not _is_indexed_or_iterated(type(value)):
        return next(torch.nn.Module.parameters(value), None) is not None
    return keeps_its_parts(value)


def _training_objects_in(found: list[Found]) -> set[Found | None]:
    """Return the loaders and optimizers in `found`, and the objects that hold them, such as a `Trainer`.

    The script saves these itself, so their `state_dict()` is ignored. A holder that can be indexed or iterated is
    assumed to be a dataset and is not returned, unless it holds the loader whose dataset or sampler is being searched.
    """
    program: set[Found | None] = set()
    roots = {id(each.value) for each in found if each.parent is None}
    for each in found:
        if issubclass(type(each.value), _TRAINING_TYPES) and not each.is_global:
            program.add(each)
            is_this_loader = any(id(value) in roots for value in (own_attributes(each.value) or {}).values())
            for holder in each.ancestors():
                if is_container(holder.value) or holder.parent is None:
                    continue
                if _is_indexed_or_iterated(type(holder.value)) and not is_this_loader:
                    break
                # A function, a partial or the like may refer to a trainer, but is not one itself.
                if type(holder.value).__module__ not in ("builtins", "functools", "abc"):
                    program.add(holder)
    return program


@cache_by_class
def _is_indexed_or_iterated(kind: type) -> bool:
    return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")


def _dict_to_watch(value: Any) -> dict[Any, Any] | None:
    """Return the dict that would grow if `value` gained a generator: its `__dict__`, or itself if a short dict."""
    if issubclass(type(value), dict):
        return value if dict.__len__(value) < _MAX_WATCHED_ITEMS and type(value).__len__ is dict.__len__ else None
    return None if isinstance(value, type) else own_attributes(value)


def _is_short_list(value: object) -> bool:
    return type(value) is list and len(value) <= MAX_WATCHED


def _same_or_new(old: Any, new: Any) -> Any:
    """Return `old` if `new` has the same contents, so that callers can compare with `is`."""
    if type(old) is dict:
        return old if old.keys() == new.keys() and all(old[name] is new[name] for name in old) else new
    return old if old == new else new
