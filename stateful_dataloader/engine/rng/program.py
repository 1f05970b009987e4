"""What one loader knows of the program's side of the three global generators. `data_generators.py` has the other side.

A state that was saved just before a takeover holds the program's generator as it stood. A load must not write that
back, so a `StandIn` takes its place until the first batch. The takeover then goes just as it would have:

    torch.manual_seed(1)
    saved = a.state_dict(), b.state_dict()     # Neither has taken torch's over yet, so both hold the same.
    ...
    a.load_state_dict(saved[0]), b.load_state_dict(saved[1])    # They get one stand-in between them.
    next(zip(a, b))                            # `a` takes it over and moves it, so `b` draws apart.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch

from ...checkpoint.generators import GlobalGenerators, Names, States, differing

T = TypeVar("T")

clock = itertools.count()  # orders what different loaders do
_STAND_INS: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()  # of all loaders, by id


class StandIn:
    """One of the program's generators in the run that was saved."""

    def __init__(self, name: str, saved: bytes) -> None:
        self.name = name
        self.saved = saved
        self.state = saved  # as the loaders have moved it since
        self.is_needed = True  # until the program restores the real one, or seeds it as the saved run would have
        self.origins: list[object] = []  # the dicts that its loaders have loaded
        self.mover = 0  # the id of the `ProgramSide` that has last moved it
        _STAND_INS[id(self)] = self

    @classmethod
    def of(cls, name: str, saved: bytes, origin: object) -> StandIn:
        """Loaders that were saved together share one. Two that load the very same dict are two runs, and do not."""
        unused = [each for each in alive(_STAND_INS) if each.is_needed and each.state == each.saved == saved]
        others = (each for each in unused if all(one is not origin and one is not None for one in each.origins))
        stand_in = (None if origin is None else next(others, None)) or cls(name, saved)
        stand_in.origins.append(origin)
        return stand_in


class ProgramSide:
    """The program's generators as one loader has last left them. All of that loader's iterators share this."""

    def __init__(self) -> None:
        self.generators = GlobalGenerators()
        self.thread = threading.get_ident()
        self.since = next(clock)  # Loaders that ran before this, as in an earlier run, are none of its concern.
        self.built_seed = self.seed = torch.initial_seed()
        self.at_build = self.generators.read()
        self.stand_ins: list[StandIn] = []  # from the last load
        self.is_copy = False  # It belongs to a loader that `peek()` made, which must not affect any other.
        self.left: States = {}  # as the loader last saw them
        self.stamp: object = None  # a few bytes of `left`, which are quicker to compare
        self.changes: Counter[str] = Counter()  # how often the program has been seen to move each
        self.is_swapped_out = False  # The data's code is running.

    @property
    def may_swap(self) -> bool:
        return threading.get_ident() == self.thread

    def note(self, states: States) -> None:
        self.left = self.left | states
        self.stamp = self.generators.stamp()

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

    def imitate(self, other: ProgramSide) -> None:
        vars(self).update(vars(other), changes=Counter(), stand_ins=list(map(copy.copy, other.stand_ins)), is_copy=True)

    # Stand-ins:

    def stand_in_for(self, saved: States, origin: object) -> None:
        self.stand_ins = [StandIn.of(name, state, origin) for name, state in saved.items()]

    def standing_in(self) -> States:
        return {each.name: each.state for each in self.stand_ins if each.is_needed}

    def join_stand_ins(self, own: States) -> None:
        """Adopts the stand-in of another loader for a generator that this one had taken over, so its draws move it."""
        lacked = own.keys() - {each.name for each in self.stand_ins}
        others = () if self.is_copy else alive(_STAND_INS)
        self.stand_ins = self.stand_ins + [
            each for each in others if each.name in lacked and each.state == own[each.name]
        ]

    def dismiss_stand_ins(self, now: States, seeded: Names) -> None:
        """For generators that the program has restored or seeded. Other loaders' too, as this one will move those."""
        for each in self.stand_ins if self.is_copy else alive(_STAND_INS):
            if now[each.name] == each.saved or (each.name in seeded and each in self.stand_ins):
                each.is_needed = False

    def move_stand_in(self, name: str, move: Callable[[bytes], bytes]) -> None:
        for each in self.stand_ins:
            if each.name == name and each.is_needed:
                each.state, each.mover = move(each.state), id(self)

    # Undoing what the loader has done:

    def moment(self) -> ProgramMoment:
        stand_ins = {each: each.state for each in self.stand_ins}
        return ProgramMoment(self.generators.read(), self.left, self.seed, self.changes.copy(), stand_ins)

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
        self.put_stand_ins_at(moment)

    def put_stand_ins_at(self, moment: ProgramMoment) -> None:
        for each, state in moment.stand_ins.items():
            if each.mover == id(self):
                each.state = state


class ProgramMoment(NamedTuple):
    """A `ProgramSide` at one moment."""

    states: States
    left: States
    seed: int
    changes: Counter[str]
    stand_ins: dict[StandIn, bytes]


def alive(registry: weakref.WeakValueDictionary[int, T]) -> list[T]:
    """Another thread may be changing it."""
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]
