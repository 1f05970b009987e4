"""Tells whether the program has seeded a global generator. It only compares values, and changes nothing.

In a running loader, a generator that has changed counts as seeded if any of these holds:

| it                                   | as after                                     |
|--------------------------------------|----------------------------------------------|
| has given no number since seeding    | `random.seed(1)`                             |
| has a new `torch.initial_seed()`     | `torch.manual_seed(epoch); torch.rand(3)`    |
| stands where the last epoch found it | `random.seed(0); random.random()` each epoch |

Between a load and its first batch, seeding is mostly the script's start-up, and must not steer the data. There it also
has to fit the saved run's habit, which `SeedingNotes` records. That is a `Guess`, so the rest of the job is watched for
anything that shows it to be wrong.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...checkpoint.generators import GLOBAL_NAMES, Names, States, differing, initial_seed_of, is_freshly_seeded
from ...checkpoint.records import SeedingNotes
from .program import ProgramSide

HABIT = 2  # steps in a row that were seeded


class Guess(NamedTuple):
    """What a resume has assumed about the program's seeding. Later epochs and steps can show it to be wrong.

    Say a script calls `manual_seed(42)` at its start and before each epoch, and was saved after the first. The call
    after the load is `ignored` as the start-up. An epoch later the same call comes again, so it was not.
    """

    # The habits, which the next epoch and the next step must show:
    before_epoch: Names = frozenset()
    before_step: Names = frozenset()

    # The seeding after the load that was put down to the start-up, which the program must not repeat:
    ignored: States = {}  # noqa: RUF012 - never changed in place
    was_at_epoch: bool = False  # The load's first batch began an epoch.
    was_at_first_end: bool = False  # and the one before that was the run's first
    was_new_seed: bool = False  # The run had never had torch's number, so any other number repeats it too.

    # Of a loader that is zipped with another, in a run that seeds inside epochs. The same `manual_seed` twice in a row
    # leaves no trace the second time. After a load it does, so a resumed job may heed a call that the saved did not.
    last_seed: int | None = None

    @classmethod
    def of(cls, notes: SeedingNotes) -> Guess:
        """As a state is loaded. It goes by torch's generator, since seeding the others again often leaves no trace."""
        before_epoch = frozenset({"torch"}).intersection(notes.seeded_before_epoch or ())
        before_step = frozenset({"torch"} if notes.seeded_steps.get("torch") == HABIT else ())
        is_set_apart = notes.order_generator is not None and "torch" in notes.seeded_steps
        return cls(before_epoch, before_step, last_seed=notes.last_seed if is_set_apart else None)

    def repeated_by(self, seeded: States, is_new_epoch: bool) -> set[str]:
        """`seeded` are those that the program has seeded before this epoch or step, as it left them."""
        is_same_place = is_new_epoch == self.was_at_epoch
        names = {name for name, state in seeded.items() if is_same_place and state == self.ignored.get(name)}
        if "torch" in seeded:
            is_last_again = not is_new_epoch and initial_seed_of(seeded["torch"]) == self.last_seed
            names.update(["torch"] if is_last_again or (is_same_place and self.was_new_seed) else [])
        return names


class Seeding(NamedTuple):
    """All that is known at one moment."""

    now: States  # the program's generators
    program: ProgramSide
    notes: SeedingNotes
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
            names &= differing(self.now, self.at_load or {}).union(notes.seeded_before_epoch or (), notes.seeded_steps)
        habits = GLOBAL_NAMES if notes.seeded_before_epoch is None else notes.seeded_before_epoch
        return [name for name in names if self._is_fresh(name) or (name in habits and self._is_as_found(name))]

    def guessed(self, guess: Guess, counted: Names, ignored: list[str], is_new_epoch: bool) -> Guess:
        """With what is made of the seeding since the load, as its first batch is made."""
        notes, at_load = self.notes, self.at_load
        assert at_load is not None
        states = {name: self.now[name] for name in ignored}
        if (
            is_new_epoch and notes.seeded_before_epoch is None and not notes.seeded_steps
        ):  # The first epoch shows no habit.
            guess = guess._replace(before_epoch=counted.difference(notes.not_taken_over), was_at_first_end=True)
            return guess._replace(ignored=states, was_at_epoch=True)
        states = {name: states[name] for name in differing(states, at_load)}
        was_new_seed = "torch" in states and self._has_new_seed(at_load)
        return guess._replace(ignored=states, was_at_epoch=is_new_epoch, was_new_seed=was_new_seed)

    # What the saved run would have seeded here:

    def _before_step(self, at_load: States) -> Iterable[str]:
        is_new = self._has_new_seed(at_load)
        habits = {name for name, streak in self.notes.seeded_steps.items() if streak == HABIT or is_new}
        return habits.difference(self.notes.not_taken_over, self._from_before_load(at_load, self.notes.last_seed))

    def _before_epoch(self, at_load: States) -> Iterable[str]:
        notes = self.notes
        if notes.seeded_before_epoch is None:  # The first epoch shows no habit.
            return [name for name in differing(self.now, at_load) if self._is_not_first_seed(name, at_load[name])]
        # If the state has seeding in it already, that was the habit, unless the program now gives another number.
        is_another = self._has_new_seed(at_load) or torch.initial_seed() == notes.epoch_seed != notes.last_seed
        habits = set(notes.seeded_before_epoch) - self._from_before_load(at_load, notes.epoch_seed)
        return [name for name in habits if is_another or name not in notes.not_taken_over]

    def _from_before_load(self, at_load: States, habits_seed: int | None) -> Names:
        """Those that still stand where the start-up has put them, unless the habit has that number too."""
        is_start_up = torch.initial_seed() in {self.notes.built_seed, self.notes.first_seed} - {habits_seed}
        return GLOBAL_NAMES - differing(self.now, at_load) if is_start_up else frozenset()

    def _is_not_first_seed(self, name: str, at_load: bytes) -> bool:
        notes = self.notes
        if name != "torch":
            return zlib.crc32(self.now[name]) not in (
                notes.checksums_at_first_epoch.get(name),
                notes.checksums_at_epoch.get(name),
            )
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
        return self.notes.checksums_at_epoch.get(name) == zlib.crc32(self.now[name])

    def _has_retraced(self, name: str) -> bool:
        """Whether the program has come from the same place as before the last epoch, and had not seeded then.

        Each restarted job draws the same numbers from its start-up seed, so it can get there again without seeding.
        """
        notes = self.notes
        if notes.seeded_before_epoch is None or name in notes.seeded_before_epoch:
            return False
        return notes.checksums_at_last_batch.get(name) == zlib.crc32(
            self.came_from.get(name, self.program.left.get(name, b""))
        )
