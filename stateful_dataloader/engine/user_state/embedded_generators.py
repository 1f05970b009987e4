"""Finds the global generators in a state that saves them, as datasets written for torchdata often do.

Such a state is only right for the process and the moment that it was taken in. Loaded anywhere else, it would
overwrite what that worker was seeded with. So there those parts are replaced by the generators as they stand.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...checkpoint.equality import is_equal
from ...checkpoint.frozen import Frozen, freeze
from ...checkpoint.generators import WorkerGenerators

_MIN_BYTES = 2496  # of any generator's state
_MAX_DEPTH = 8
_MAX_PARTS = 256  # of one container
_MAX_VALUES = 4096


class _Form(NamedTuple):
    """One way in which a program reads a global generator."""

    name: str
    read: Callable[[], Any]


_FORMS = (
    _Form("torch", torch.get_rng_state),
    _Form("torch", lambda: torch.get_rng_state().numpy()),
    _Form("torch", lambda: torch.get_rng_state().tolist()),
    _Form("python", random.getstate),
    _Form("numpy", np.random.get_state),
    _Form("numpy", functools.partial(np.random.get_state, legacy=False)),
)


class Held(NamedTuple):
    """A part of a state that is a global generator's."""

    path: tuple[Any, ...]
    form: int

    @property
    def name(self) -> str:
        return _FORMS[self.form].name


def find_held(snapshot: Frozen | None) -> frozenset[Held]:
    """The parts of a snapshot that equal the generators as they stand."""
    if snapshot is None or len(snapshot.data) < _MIN_BYTES:
        return frozenset()
    present = [form.read() for form in _FORMS]
    return frozenset(
        Held(path, form)
        for path, part in itertools.islice(_parts(snapshot.thaw(), ()), _MAX_VALUES)
        for form, state in enumerate(present)
        if type(part) is type(state) and is_equal(part, state)
    )


def find_followed(present: Frozen | None, capture: Callable[[], Frozen | None]) -> frozenset[Held]:
    """Those that follow the generators, and were not merely copied from them a moment ago. It briefly moves them."""
    held = find_held(present)
    if not held:
        return held
    generators = WorkerGenerators()
    with generators.kept():
        random.random()
        np.random.random()
        torch.rand((), device="cpu")
        return held & find_held(capture())


def with_present(snapshot: Frozen, held: Collection[Held]) -> Frozen:
    if not held:
        return snapshot
    state = snapshot.thaw()
    for part in held:
        state = _replaced(state, part.path, _FORMS[part.form].read())
    return freeze(state)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    if type(value) in (list, tuple) and len(value) <= _MAX_PARTS:
        return enumerate(value)
    return iter(())


def _parts(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield path, value
    if len(path) < _MAX_DEPTH:
        for key, part in itertools.islice(_children(value), _MAX_PARTS):
            yield from _parts(part, (*path, key))


def _replaced(value: Any, path: tuple[Any, ...], new: Any) -> Any:
    """A state that lacks the path stays as it is."""
    if not path:
        return new
    key = path[0]
    if isinstance(value, dict) and key in value:
        value[key] = _replaced(value[key], path[1:], new)
    elif type(value) in (list, tuple) and type(key) is int and key < len(value):
        return type(value)([*value[:key], _replaced(value[key], path[1:], new), *value[key + 1 :]])
    return value
