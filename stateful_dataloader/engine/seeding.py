"""Tells whether the program has seeded a global generator. It only compares values, and changes nothing.

In a running loader, a generator that has changed counts as seeded if any of these holds:

| it                                   | as after                                     |
|--------------------------------------|----------------------------------------------|
| has given no number since seeding    | `random.seed(1)`                             |
| has a new `torch.initial_seed()`     | `torch.manual_seed(epoch); torch.rand(3)`    |
| stands where the last epoch found it | `random.seed(0); random.random()` each epoch |

Between a load and its first batch, seeding is mostly the script's start-up, and must not steer the data. There it also
has to fit the saved run's habit, which `DataRng` records. That is a `Guess`, so the rest of the job is watched for
anything that shows it to be wrong.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..checkpoint.generators import GLOBAL_NAMES, Names, States, differing, initial_seed_of, is_freshly_seeded
from ..checkpoint.records import DataRng
from .program_side import ProgramSide

HABIT = 2  # steps in a row that were seeded


class Guess(NamedTuple):
    """What was made of the seeding between a load and its first batch, for later epochs and steps to test."""

    is_for_epochs: bool = False  # That batch began an epoch.
    counted: Names = frozenset()  # as a habit, which the next epoch or step must show again
    ignored: States = {}  # noqa: RUF012 - as the start-up, which no later one may repeat
    is_new_seed: bool = False  # torch's was ignored though the run had never had its number, so no step may seed
    # Seeding with the last number again changes nothing, and so cannot be seen. The resumed job may see it where the
    # saved one would not have, which matters only to a loader that was set apart from one beside it.
    last_seed: int | None = None

    def refuted_by(self, seeded: States, is_new_epoch: bool) -> Names:
        """`seeded` are those that the program has seeded before this epoch or step, as it left them."""
        names: set[str] = set()
        if is_new_epoch == self.is_for_epochs:
            names.update(self.counted.difference(seeded))
            names.update(name for name, state in seeded.items() if state == self.ignored.get(name))
        if "torch" in seeded and not is_new_epoch:
            names.update(["torch"] if self.is_new_seed or initial_seed_of(seeded["torch"]) == self.last_seed else [])
        return frozenset(names)


class Seeding(NamedTuple):
    """All that is known at one moment."""

    now: States  # the program's generators
    program: ProgramSide
    notes: DataRng
    came_from: States  # where those that it has moved since the last batch stood then
    at_load: States | None  # where they stood at a load, until its first batch

    def counted(self, is_new_epoch: bool) -> Names:
        """Those that the data is to take over anew."""
        names: Iterable[str] = differing(self.now, self.program.left)
        if self.at_load is not None:
            names = self._before_epoch(self.at_load) if is_new_epoch else self._before_step(self.at_load)
        return frozenset(name for name in names if self._looks_seeded(name, is_new_epoch))

    def counts_new_seed(self, at_load: States, is_new_epoch: bool) -> bool:
        """Whether `torch.manual_seed` has had a number since the load that counts, and that no start-up would give."""
        return self._has_new_seed(at_load) and "torch" in self.counted(is_new_epoch)

    def of_start_up(self, names: Names) -> list[str]:
        """Those of `names` that stand where seeding puts them, and have not been restored from a checkpoint."""
        notes = self.notes
        if torch.initial_seed() not in (notes.first_seed, notes.last_seed):  # No number that this run is known to use.
            names &= differing(self.now, self.at_load or {}).union(notes.before_epoch or (), notes.streaks)
        habits = GLOBAL_NAMES if notes.before_epoch is None else notes.before_epoch
        return [name for name in names if self._is_fresh(name) or (name in habits and self._is_as_found(name))]

    def guess(self, counted: Names, ignored: list[str], is_new_epoch: bool) -> Guess:
        """As the first batch after a load is made."""
        notes, at_load = self.notes, self.at_load
        assert at_load is not None
        counted = counted.difference(notes.pending)
        states = {name: self.now[name] for name in ignored}
        guess = Guess(is_new_epoch, last_seed=notes.last_seed if notes.order and "torch" in notes.streaks else None)
        if not is_new_epoch:
            habits = frozenset(name for name in counted if notes.streaks.get(name) == HABIT)
            since_load = {name: states[name] for name in differing(states, at_load)}
            is_new_seed = "torch" in since_load and self._has_new_seed(at_load)
            return guess._replace(counted=habits, ignored=since_load, is_new_seed=is_new_seed)
        if notes.before_epoch is None and not notes.streaks:
            return guess._replace(counted=counted, ignored=states)
        return guess

    # What the saved run would have seeded here:

    def _before_step(self, at_load: States) -> Iterable[str]:
        is_new = self._has_new_seed(at_load)
        habits = {name for name, streak in self.notes.streaks.items() if streak == HABIT or is_new}
        return habits.difference(self.notes.pending)

    def _before_epoch(self, at_load: States) -> Iterable[str]:
        notes = self.notes
        if notes.before_epoch is None:  # The first epoch shows no habit.
            return [name for name in differing(self.now, at_load) if self._is_not_first_seed(name, at_load[name])]
        # If the state has seeding in it already, that was the habit, unless the program now gives another number.
        is_another = self._has_new_seed(at_load) or torch.initial_seed() == notes.epoch_seed != notes.last_seed
        return [name for name in notes.before_epoch if is_another or name not in notes.pending]

    def _is_not_first_seed(self, name: str, at_load: bytes) -> bool:
        notes = self.notes
        if name != "torch":
            return zlib.crc32(self.now[name]) not in (notes.first_found.get(name), notes.found.get(name))
        is_new = self._is_fresh(name) or initial_seed_of(at_load) != torch.initial_seed()
        return is_new and torch.initial_seed() != notes.first_seed

    def _has_new_seed(self, at_load: States) -> bool:
        """Since the load, and with a number that is not the run's start-up, its epoch's or its last."""
        notes = self.notes
        known = notes.built_seed, notes.first_seed, notes.epoch_seed, notes.last_seed
        return torch.initial_seed() not in (*known, initial_seed_of(at_load["torch"]))

    # The table above:

    def _looks_seeded(self, name: str, is_new_epoch: bool) -> bool:
        if name == "torch" and torch.initial_seed() not in (self.program.seed, self.notes.last_seed):
            return True
        return self._is_fresh(name) or (is_new_epoch and self._is_as_found(name) and not self._has_retraced(name))

    def _is_fresh(self, name: str) -> bool:
        return is_freshly_seeded(name, self.now[name])

    def _is_as_found(self, name: str) -> bool:
        return self.notes.found.get(name) == zlib.crc32(self.now[name])

    def _has_retraced(self, name: str) -> bool:
        """Whether the program has come from the same place as before the last epoch, and had not seeded then.

        Each restarted job draws the same numbers from its start-up seed, so it can get there again without seeding.
        """
        notes = self.notes
        if notes.before_epoch is None or name in notes.before_epoch:
            return False
        return notes.came_from.get(name) == zlib.crc32(self.came_from.get(name, self.program.left.get(name, b"")))
