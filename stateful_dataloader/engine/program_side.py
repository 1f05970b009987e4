"""What one loader knows of the program's side of the three global generators. `data_generators.py` has the other side.

A state that was saved before a takeover has no numbers of the data's own yet. It holds the program's generator as it
stood, which is then *pending*. Two zipped loaders that are saved just after `torch.manual_seed(1)` both hold the same:

    a.load_state_dict(saved_a), b.load_state_dict(saved_b)
    next(iter(a))    # In the saved run this would have moved the program's generator before `b` took it over.
    next(iter(b))    # So `b`'s pending one is moved alike. If the program has restored its own, `b` just takes that.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch

from ..checkpoint.generators import GlobalGenerators, Names, States, differing
from ..checkpoint.records import DataRng

T = TypeVar("T")

clock = itertools.count()  # orders what different loaders do
_LOADED: weakref.WeakValueDictionary[int, ProgramSide] = weakref.WeakValueDictionary()  # by id


class ProgramSide:
    """The program's generators as one loader has last left them. All of that loader's iterators share this."""

    def __init__(self) -> None:
        self.generators = GlobalGenerators()
        self.thread = threading.get_ident()
        self.since = next(clock)  # Loaders that ran before this, as in an earlier run, are none of its concern.
        self.built_seed = self.seed = torch.initial_seed()
        self.at_build = self.generators.read()
        self.loaded: object = None  # what a load gave the data
        self.pending: States = {}  # the saved run's, where that had yet to take them over
        self.restored: Names = frozenset()  # those of them that the program has been seen to have again
        self.moves: dict[bytes, bytes] = {}  # that other loaders have made to those
        self.is_copy = False  # made by `peek()`
        self.left: States = {}  # as the loader last saw them
        self.stamp: object = None  # of `left`
        self.changes: Counter[str] = Counter()  # how often the program has been seen to move each
        self.is_swapped_out = False

    @property
    def may_swap(self) -> bool:
        return threading.get_ident() == self.thread

    def note(self, states: States) -> None:
        self.left = self.left | states
        self.stamp = self.generators.stamp()

    def note_load(self, states: States, notes: DataRng) -> None:
        self.loaded = states, notes
        self.pending = {name: states[name] for name in states.keys() & notes.pending}
        self.restored = frozenset()
        self.moves = {}
        _LOADED[id(self)] = self

    def look_for_restored(self, now: States) -> None:
        """For the other loaded loaders too, since this one is about to move the generators."""
        for side in [self] if self.is_copy else alive(_LOADED):
            side.restored |= {name for name, state in side.pending.items() if now[name] == state}

    def move_pending(self, name: str, before: bytes, after: bytes) -> None:
        """The saved run would have moved the program's generator so, before other loaders took it over too."""
        if self.pending.get(name) != before or after == before:
            return
        self.pending = self.pending | {name: after}
        for side in () if self.is_copy else alive(_LOADED):
            # A loader with the same state is another run of this one, and no loader beside it.
            if side.pending.get(name) == before and side.loaded != self.loaded:
                side.pending = side.pending | {name: after}
                side.moves = side.moves | {before: after}

    def forget_moves(self) -> None:
        """A loader that runs to its end before another has begun, as for a validation, was not zipped with it."""
        for side in () if self.is_copy else alive(_LOADED):
            side.moves = {}

    def write(self, states: States) -> None:
        self.generators.write(states)
        self.note(states)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        states = self.generators.read()
        try:
            yield
        finally:
            self.write(states)

    def moment(self) -> ProgramMoment:
        return ProgramMoment(self.generators.read(), self.left, self.seed, self.changes.copy())

    def return_to(self, moment: ProgramMoment) -> None:
        """Takes back what the loader has done since, to each generator that the program has left alone."""
        now = self.generators.read()
        # A change that the program had made before that moment was counted only after it.
        expected = moment.changes + Counter(differing(moment.states, moment.left))
        alone = [name for name in now if now[name] == self.left.get(name) and self.changes[name] <= expected[name]]
        for name in alone:
            self.changes[name] = moment.changes[name]
        self.generators.write({name: moment.states[name] for name in alone if now[name] != moment.states[name]})
        self.left, self.seed, self.stamp = moment.left, moment.seed, None  # Any seeding since is to be found again.


class ProgramMoment(NamedTuple):
    """A `ProgramSide` at one moment."""

    states: States
    left: States
    seed: int
    changes: Counter[str]


def alive(registry: weakref.WeakValueDictionary[int, T]) -> list[T]:
    """Another thread may be changing it."""
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]
