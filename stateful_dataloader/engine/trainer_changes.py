"""Tells whether the trainer may have changed its dataset or sampler between two fetches."""

from __future__ import annotations

from operator import is_not
from typing import Any

import numpy as np
import torch

from .. import holdings, torch_private
from ..checkpoint.records import EpochState
from ..probing import slots_of, unless_it_raises
from ..walk import Walk
from .user_objects import UserObjects
from .watch import MAX_WATCHED, Watch, holders_of

MAX_ITEMS = 1024  # of a container or an array that is watched


class TrainerChanges:
    """A state from before a wrapper's read-ahead must hold them, and the last step's snapshot does not.

    A sampler or a map-style dataset often has its state for the trainer to steer it by, so it always counts as changed.
    A stream's may be a whole shuffle buffer, too much to take for each batch, so the stream is watched.
    """

    def __init__(self, objects: UserObjects, is_stream: bool) -> None:
        self._objects = objects
        self._is_stream = is_stream
        self._contents: _Contents | None = None
        self._are_pending = True

    def after_fetch(self, state: EpochState) -> None:
        dataset = self._objects.dataset
        if not self._is_stream or state.config.num_workers or not dataset.has_state() or dataset.starts_afresh():
            self._contents = None
            return
        if self._contents is None or self._contents.is_outdated():
            self._contents = _Contents(dataset.search.roots)
        self._contents.note()
        self._are_pending &= bool(state.workers[0].steps_to_replay)

    def are_unsaved(self, state: EpochState) -> bool:
        """Whether the committed `state` may lack some. Asked as a fetch begins."""
        has_dataset = not state.config.num_workers and self._objects.dataset.has_state()
        if not self._is_stream:
            return has_dataset or bool(state.sampler and state.sampler.worker and self._objects.sampler.has_state())
        if self._contents is not None and self._contents.has_changed():
            self._are_pending = True
        return has_dataset and self._are_pending and not self._objects.dataset.starts_afresh()


class _Contents:
    """What an object and the small things inside it hold: attributes, items and the numbers in arrays."""

    def __init__(self, roots: Any) -> None:
        near = [found for found in Walk(roots).found[:MAX_WATCHED] if not found.is_global]
        near = [found for found in near if not (found.parent and _is_large(found.parent.value))]
        self._shape = Watch(found.holding for found in near)
        self._owners = [found.value for found in near if not isinstance(found.value, type)]
        self._held: list[Any] = []
        self._numbers: list[object] = []

    def is_outdated(self) -> bool:
        return self._shape.has_changed()

    def note(self) -> None:
        self._held, self._numbers = self._read()

    def has_changed(self) -> bool:
        held, numbers = self._read()
        return len(held) != len(self._held) or any(map(is_not, held, self._held)) or numbers != self._numbers

    def _read(self) -> tuple[list[Any], list[object]]:
        held: list[Any] = []
        for owner in self._owners:
            held += unless_it_raises([], _values_in, owner)
        return held, [_numbers_in(value) for value in held if type(value) in (np.ndarray, torch.Tensor)]


def _values_in(owner: Any) -> list[Any]:
    if _is_large(owner):
        return []
    slots = [holdings.read(owner, slot) for slot in slots_of(type(owner)).values()]
    return [value for holder in holders_of(owner) for value in holder] + slots


def _is_large(value: object) -> bool:
    return holdings.is_container(value) and holdings.base_of(value).__len__(value) > MAX_ITEMS


def _numbers_in(array: Any) -> object:
    if isinstance(array, torch.Tensor):
        return torch_private.version_of(array)
    return array.tobytes() if array.size <= MAX_ITEMS else None
