"""Handles a `state_dict()` that embeds the global generators' states, as datasets written for torchdata often do.

    def state_dict(self):
        return {"position": self.position, "rng": torch.get_rng_state()}

That "rng" entry is right only for the process and the moment that it was taken in. If the main process's state were
loaded into a worker, it would overwrite the worker's own seeding. So the loader finds such entries, and replaces them
with the current states before any load that must leave the global generators alone.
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

_MIN_BYTES = 2496  # Every global generator's state is at least this large, so a smaller snapshot embeds none.
_MAX_DEPTH = 8
_MAX_ITEMS = 256  # items that are examined in one container
_MAX_VALUES = 4096  # values that are examined in one snapshot


class _Form(NamedTuple):
    """One way for user code to read the state of the global generator `name`."""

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


class EmbeddedGenerator(NamedTuple):
    """An entry of a snapshot that is the state of a global generator."""

    path: tuple[Any, ...]  # the keys that lead to the entry
    form: int  # an index into `_FORMS`

    @property
    def name(self) -> str:
        return _FORMS[self.form].name


def find_embedded(snapshot: Frozen | None) -> frozenset[EmbeddedGenerator]:
    """Return the entries of `snapshot` that equal the current state of a global generator."""
    if snapshot is None or len(snapshot.data) < _MIN_BYTES:
        return frozenset()
    present = [form.read() for form in _FORMS]
    return frozenset(
        EmbeddedGenerator(path, form)
        for path, entry in itertools.islice(_entries(snapshot.thaw(), ()), _MAX_VALUES)
        for form, state in enumerate(present)
        if type(entry) is type(state) and is_equal(entry, state)
    )


def find_live_embedded(present: Frozen | None, capture: Callable[[], Frozen | None]) -> frozenset[EmbeddedGenerator]:
    """Return the entries of the snapshot `present` that `state_dict()` reads from a global generator at each call.

    A generator state that the dataset stored earlier, as in `__iter__`, is left out, since a load must restore it. To
    tell the two apart, this draws from the generators, calls `capture` for another snapshot, and undoes the draws.
    """
    embedded = find_embedded(present)
    if not embedded:
        return embedded
    generators = WorkerGenerators()
    with generators.kept():
        random.random()
        np.random.random()
        torch.rand((), device="cpu")
        return embedded & find_embedded(capture())


def with_current_generators(snapshot: Frozen, embedded: Collection[EmbeddedGenerator]) -> Frozen:
    """Return `snapshot` with each `embedded` entry replaced by its generator's current state."""
    if not embedded:
        return snapshot
    state = snapshot.thaw()
    for entry in embedded:
        state = _replaced(state, entry.path, _FORMS[entry.form].read())
    return freeze(state)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        return iter(value.items())
    if type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
        return enumerate(value)
    return iter(())


def _entries(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield `value` and the values nested in it, each with the keys that lead to it."""
    yield path, value
    if len(path) < _MAX_DEPTH:
        for key, entry in itertools.islice(_children(value), _MAX_ITEMS):
            yield from _entries(entry, (*path, key))


def _replaced(value: Any, path: tuple[Any, ...], new: Any) -> Any:
    """Return `value` with `new` at `path`, or unchanged if it has no such path. Dicts are changed in place."""
    if not path:
        return new
    key = path[0]
    if isinstance(value, dict) and key in value:
        value[key] = _replaced(value[key], path[1:], new)
    elif type(value) in (list, tuple) and type(key) is int and key < len(value):
        return type(value)([*value[:key], _replaced(value[key], path[1:], new), *value[key + 1 :]])
    return value
