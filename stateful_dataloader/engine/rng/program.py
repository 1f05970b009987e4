"""What one loader remembers about the three global generators as the training script, *the program*, uses them.

`ProgramSide` records the states in which the loader last saw those generators, to notice when the program changes them.
`data.py` has the separate copies that the sampler and the dataset, *the data*, draw from.

A checkpoint may be saved just before a *takeover*: when the loader copies the program's generator for the data. The
resumed loader still has to make that copy, but a load must not write to the program's generators. So a `StandIn` holds
the saved run's generator until the first batch, and the loader copies that instead:

    torch.manual_seed(1)
    saved = a.state_dict(), b.state_dict()   # Neither has copied torch's generator yet, so both save the same state.
    # In a new process:
    a.load_state_dict(saved[0])
    b.load_state_dict(saved[1])              # The two loaders share one stand-in.
    next(zip(a, b))                          # `a` copies the stand-in and advances it, so `b` gets other numbers.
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

clock = itertools.count()  # a logical time, to order the events of different loaders
# Every live `StandIn` in this process, keyed by its own `id()`, so that loaders saved together can share one.
_STAND_INS: weakref.WeakValueDictionary[int, StandIn] = weakref.WeakValueDictionary()


class ProgramSide:
    """One loader's record of the global generators as the training script uses them. All its iterators share it.

    Only its own methods write its fields. The exception is `DataGenerators`, which writes them directly to save time,
    in the two methods that it runs for every batch.
    """

    def __init__(self) -> None:
        self.generators = GlobalGenerators()
        self.thread = threading.get_ident()  # the thread that built the loader
        # Loaders that run side by side, as in `zip(a, b)`, are kept from drawing the same random numbers. Another
        # loader counts as running beside this one only if it has run since this `clock` time.
        self.zipped_since = next(clock)
        self.built_seed = torch.initial_seed()  # torch's seed when the loader was built
        self.seed = self.built_seed  # torch's seed when the loader last checked it
        self.at_build = self.generators.read()  # the generators when the loader was built
        # After a load: the saved run's global generators, which the loader copies instead of the real ones.
        self.stand_ins: list[StandIn] = []
        self.is_copy = False  # True in the temporary loader of `peek()`, which must not affect any other loader.
        self.last_seen: States = {}  # the global generators when the loader last read or wrote them
        self.stamp: object = None  # a few bytes of `last_seen`, which are quicker to compare
        self.changes: Counter[str] = Counter()  # how often the script was seen to change each generator
        self.is_swapped_out = False  # True while the global generators hold an iterator's states, not the script's.

    @property
    def may_swap(self) -> bool:
        """Whether this thread may put an iterator's states into the global generators.

        Only the thread that built the loader may. On any other, a swap would race with the model's draws.
        """
        return threading.get_ident() == self.thread

    def note(self, states: States) -> None:
        """Record the global generators' present `states`, so that only a later change counts as the script's."""
        self.last_seen = self.last_seen | states
        self.stamp = self.generators.stamp()

    def note_changes(self, now: States, changed: Names) -> None:
        """Record that the script has seeded or drawn from the generators `changed`. `now` has all global states."""
        for name in changed:
            self.changes[name] += 1
        self.note(now)

    def note_seed(self) -> None:
        """Record `torch.initial_seed()`, so that only a later change to it counts as seeding."""
        self.seed = torch.initial_seed()

    def note_load(self, now: States, saved_seed: int) -> None:
        """Record the states `now` of the global generators as a checkpoint is loaded.

        From here on, seeding is detected by comparing torch's seed with `saved_seed`, its last value in the saved run.
        """
        self.seed = saved_seed
        self.note(now)

    def ignore_earlier_loaders(self) -> None:
        """Count another loader as running beside this one, as in `zip(a, b)`, only if it runs again from now on."""
        self.zipped_since = next(clock)

    def write(self, states: States) -> None:
        """Set the real global generators, and record that the loader did so and not the script."""
        self.generators.write(states)
        self.note(states)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the global generators after the block, and record that the loader did so and not the script."""
        states = self.generators.read()
        try:
            yield
        finally:
            self.write(states)

    @contextlib.contextmanager
    def swapped_in(self, states: States) -> Iterator[None]:
        """Put `states` into the global generators for the block, and then put the script's back.

        This does nothing if an iterator's states are already in them, or on any thread but the one that built the
        loader.
        """
        if self.is_swapped_out or not self.may_swap:
            yield
            return
        program_states = self.generators.read()
        try:
            self.is_swapped_out = True
            self.generators.write(states)
            yield
        finally:
            self.is_swapped_out = False
            try:
                self.generators.write(program_states)
            except BaseException:  # Ctrl-C must not leave the loader's states in the script's generators.
                self.generators.write(program_states)
                raise

    def imitate(self, other: ProgramSide) -> None:
        """Copy `other` for the temporary loader of `peek()`, whose draws must not change any of `other`'s fields."""
        vars(self).update(vars(other), changes=Counter(), stand_ins=list(map(copy.copy, other.stand_ins)), is_copy=True)

    # Stand-ins, which hold the saved run's global generators from a load until the first batch:

    def make_stand_ins(self, saved: States, state_dict: object) -> None:
        self.stand_ins = [StandIn.of(name, state, state_dict) for name, state in saved.items()]

    def stand_in_states(self) -> States:
        return {each.name: each.state for each in self.stand_ins if each.is_needed}

    def join_stand_ins(self, own: States) -> None:
        """Share any other loader's `StandIn` that is in the same state as our copy of that generator in `own`.

        A `StandIn` replaces a global generator from a load until the first batch. Say that, at the save, loader A had
        just copied the generator and loader B was about to. A's first draw would then have moved the real generator, so
        that B got different numbers. By sharing B's `StandIn`, A moves it in the same way after a resume.
        """
        missing = own.keys() - {each.name for each in self.stand_ins}
        others = () if self.is_copy else alive(_STAND_INS)
        self.stand_ins = self.stand_ins + [
            each for each in others if each.name in missing and each.state == own[each.name]
        ]

    def dismiss_stand_ins(self, now: States, seeded: Names) -> None:
        """Stop using a `StandIn` (a saved global generator) once the script has restored or `seeded` the real one.

        The real one counts as restored, as by `torch.set_rng_state(saved)`, if its state `now` is the saved state. Then
        other loaders' stand-ins are dismissed too: this loader is about to move the real generator, so those loaders
        would not notice the restore themselves.
        """
        for each in self.stand_ins if self.is_copy else alive(_STAND_INS):
            if now[each.name] == each.saved or (each.name in seeded and each in self.stand_ins):
                each.dismiss()

    def move_stand_in(self, name: str, move: Callable[[bytes], bytes]) -> None:
        for each in self.stand_ins:
            if each.name == name and each.is_needed:
                each.move(move, self)

    def reset_stand_ins(self) -> None:
        for each in self.stand_ins:
            each.reset()

    # Undoing what the loader has done:

    def restore_on_exit(self, stack: contextlib.ExitStack) -> None:
        """Make `stack` restore the global generators, our fields and the states of `self.stand_ins` as it closes."""
        stack.callback(vars(self).update, vars(self) | {"changes": self.changes.copy()})
        stack.callback(self._undo_stand_in_moves, self.moment())
        stack.enter_context(self.generators.kept())

    def moment(self) -> ProgramSnapshot:
        stand_ins = {each: each.state for each in self.stand_ins}
        return ProgramSnapshot(self.generators.read(), self.last_seen, self.seed, self.changes.copy(), stand_ins)

    def return_to(self, moment: ProgramSnapshot) -> None:
        """Undo what the loader has done to the global generators since the snapshot `moment`, as after a trial batch.

        A generator that the script itself has seeded or drawn from since then stays as it is.
        """
        now = self.generators.read()
        # `changes` counts a seeding or draw by the script only when the loader next reads the generators. So one made
        # just before `moment` is missing from `moment.changes`. Add it, or it would pass for a change after `moment`.
        expected = moment.changes + Counter(differing(moment.states, moment.last_seen))
        untouched = [
            name for name in now if now[name] == self.last_seen.get(name) and self.changes[name] <= expected[name]
        ]
        for name in untouched:
            self.changes[name] = moment.changes[name]
        self.generators.write({name: moment.states[name] for name in untouched if now[name] != moment.states[name]})
        # Clear `stamp`, the quick test for unchanged generators, so that the next batch compares them in full and finds
        # any seeding since `moment` again.
        self.last_seen, self.seed, self.stamp = moment.last_seen, moment.seed, None
        self._undo_stand_in_moves(moment)

    def _undo_stand_in_moves(self, moment: ProgramSnapshot) -> None:
        for each, state in moment.stand_ins.items():
            each.undo_moves(state, self)


class ProgramSnapshot(NamedTuple):
    """A snapshot of a `ProgramSide` and the global generators, for `ProgramSide.return_to`."""

    states: States  # the global generators themselves
    last_seen: States  # This field and the next two are copies of the `ProgramSide`'s.
    seed: int
    changes: Counter[str]
    # The state of each `StandIn`: a checkpoint's global generator, which replaces the real one until the first batch.
    stand_ins: dict[StandIn, bytes]


class StandIn:
    """Takes the place of one of the saved run's global generators, from a load until the first batch.

    A loader draws from its own copies of the global generators. If it was saved just before it made a copy, the resumed
    loader needs the generator as it was then. A load must not write to the real one, so the loader copies this instead.
    """

    def __init__(self, name: str, saved: bytes) -> None:
        self.name = name
        self.saved = saved  # the generator's state at the save
        self.state = saved  # its present state, which loaders advance just as they would the real generator
        self.is_needed = True  # False once the script restores the real generator, or seeds it as the saved run did.
        self.state_dicts: list[object] = []  # the dict passed to `load_state_dict` by each loader that shares this
        self.mover = 0  # the `id()` of the `ProgramSide` that last changed `state`
        _STAND_INS[id(self)] = self

    @classmethod
    def of(cls, name: str, saved: bytes, state_dict: object) -> StandIn:
        """Return a stand-in for the global generator `name` at the state `saved`, for a loader that loads `state_dict`.

        Loaders that were saved together share a stand-in, as they shared the real generator. Two loaders that load the
        very same dict are two separate runs, so they do not share. Nor does an internal load (`state_dict` is None).
        """
        unused = [each for each in alive(_STAND_INS) if each.is_needed and each.state == each.saved == saved]
        others = (each for each in unused if all(one is not state_dict and one is not None for one in each.state_dicts))
        stand_in = (None if state_dict is None else next(others, None)) or cls(name, saved)
        stand_in.state_dicts.append(state_dict)
        return stand_in

    def move(self, move: Callable[[bytes], bytes], mover: ProgramSide) -> None:
        self.state, self.mover = move(self.state), id(mover)

    def undo_moves(self, state: bytes, mover: ProgramSide) -> None:
        """Go back to `state`, but only if the last change to this stand-in was made by `mover`."""
        if self.mover == id(mover):
            self.state = state

    def reset(self) -> None:
        self.state = self.saved

    def dismiss(self) -> None:
        self.is_needed = False


def alive(registry: weakref.WeakValueDictionary[int, T]) -> list[T]:
    """Return the values of `registry`. Unlike `values()`, this is safe while another thread changes it."""
    return [each for reference in registry.valuerefs() if (each := reference()) is not None]
