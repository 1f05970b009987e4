"""Tells whether the script has seeded a global generator, or has only drawn from it. Nothing here changes a generator.

Seeding must steer the batches, as it does under torch, and drawing must not. In a running loader, a generator that has
changed counts as seeded if it shows any of three signs:

| the generator                              | as after                                          |
|--------------------------------------------|---------------------------------------------------|
| has given no number since it was seeded    | `random.seed(1)`                                  |
| has a new `torch.initial_seed()`           | `torch.manual_seed(epoch); torch.rand(3)`         |
| is where it was when the last epoch began  | `random.seed(0); random.random()` for every epoch |

Between a load and its first batch the signs are not enough, because a restarted script runs its start-up again:

    loader.load_state_dict(state)          # saved after epoch 2
    torch.manual_seed(42)                  # The start-up. The unbroken run did not seed here, so it must not count.
    for epoch in loader.epochs(9):
        torch.manual_seed(100 + epoch)     # The unbroken run did this before every epoch, so it must count.
        for batch in loader: ...

So there, seeding must also fit the saved run's *habit*: whether it seeded before its last epoch, or before its last
steps. `SeedingNotes` records the habit in the checkpoint. The outcome is a `Guess`, which later epochs and steps test.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...checkpoint.generators import GLOBAL_NAMES, Names, States, differing, initial_seed_of, is_freshly_seeded
from ...checkpoint.records import SeedingNotes
from .program import ProgramSide

HABIT_STREAK = 2  # Seeding before this many steps in a row is taken to happen before every step.


class SeedingDetector(NamedTuple):
    """The evidence at one moment on whether the training script has seeded a global generator, and the conclusions."""

    now: States  # the global generators at this moment
    program: ProgramSide
    notes: SeedingNotes
    at_last_batch: States  # for each generator that the script has changed since the last batch, its state then
    at_load: States | None  # the global generators at a load, if no batch has been made since

    def seeded_names(self, is_new_epoch: bool) -> Names:
        """Return the global generators that count as seeded, and that the loader must therefore copy again."""
        names: Iterable[str] = differing(self.now, self.program.last_seen)
        if self.at_load is not None:
            names = (
                self._expected_before_epoch(self.at_load) if is_new_epoch else self._expected_before_step(self.at_load)
            )
        return frozenset(name for name in names if self._looks_seeded(name, is_new_epoch))

    def counts_new_seed(self, at_load: States, is_new_epoch: bool) -> bool:
        """Whether torch's generator counts as seeded since the load, with a number that is new to the run."""
        return self._has_new_seed(at_load) and "torch" in self.seeded_names(is_new_epoch)

    def seeded_by_start_up(self, names: Names) -> list[str]:
        """Return those of `names` that the script's start-up has left in a seeded state.

        The caller moves them to unrelated states, so one that the script has restored from its own checkpoint must not
        be among them.
        """
        notes = self.notes
        # If torch's seed is neither the saved run's first nor its last, consider only generators that have changed
        # since the load, or that the saved run used to seed.
        if torch.initial_seed() not in (notes.first_seed, notes.last_seed):
            names &= differing(self.now, self.at_load or {}).union(notes.seeded_before_epoch or (), notes.seeded_steps)
        habits = GLOBAL_NAMES if notes.seeded_before_epoch is None else notes.seeded_before_epoch
        return [name for name in names if self._is_fresh(name) or (name in habits and self._is_as_at_last_epoch(name))]

    def updated_guess(self, guess: Guess, counted: Names, ignored: list[str], is_new_epoch: bool) -> Guess:
        """Return `guess`, updated with which seeding has `counted` since the load and which was `ignored`."""
        notes, at_load = self.notes, self.at_load
        assert at_load is not None
        states = {name: self.now[name] for name in ignored}
        if is_new_epoch and notes.seeded_before_epoch is None and not notes.seeded_steps:
            # Saved after the first epoch, so it is unknown whether the script seeds before every epoch. Expect that the
            # seeding since the load comes again before the next one.
            guess = guess._replace(before_epoch=counted.difference(notes.not_taken_over), was_at_first_end=True)
            return guess._replace(ignored=states, was_at_epoch=True)
        states = {name: states[name] for name in differing(states, at_load)}
        was_new_seed = "torch" in states and self._has_new_seed(at_load)
        return guess._replace(ignored=states, was_at_epoch=is_new_epoch, was_new_seed=was_new_seed)

    # After a load, what the saved run would have seeded at this point:

    def _expected_before_step(self, at_load: States) -> Iterable[str]:
        """Return the generators whose seeding may count after a load in mid-epoch.

        Those are the ones that the saved run seeded before every step. If torch has a seed that is new to the run, so
        are the ones that it seeded before any step. Seeding that the checkpoint already records does not count twice.
        """
        is_new = self._has_new_seed(at_load)
        habits = {name for name, streak in self.notes.seeded_steps.items() if streak == HABIT_STREAK or is_new}
        return habits.difference(self.notes.not_taken_over, self._left_by_start_up(at_load, self.notes.last_seed))

    def _expected_before_epoch(self, at_load: States) -> Iterable[str]:
        """Return the generators whose seeding may count after a load between epochs."""
        notes = self.notes
        # Saved after the first epoch, so it is unknown whether the script seeds every epoch. Any seed but the run's
        # first counts.
        if notes.seeded_before_epoch is None:
            return [name for name in differing(self.now, at_load) if self._is_not_first_seed(name, at_load[name])]
        # If the run had already seeded for this epoch when it saved, more seeding counts only with another number.
        is_another = self._has_new_seed(at_load) or torch.initial_seed() == notes.epoch_seed != notes.last_seed
        habits = set(notes.seeded_before_epoch) - self._left_by_start_up(at_load, notes.epoch_seed)
        return [name for name in habits if is_another or name not in notes.not_taken_over]

    def _left_by_start_up(self, at_load: States, habits_seed: int | None) -> Names:
        """Return the generators that have not moved since the load, if torch still has the script's start-up seed.

        Return none if that seed is also `habits_seed`, the one that the saved run last used for an epoch or a step.
        """
        is_start_up = torch.initial_seed() in {self.notes.built_seed, self.notes.first_seed} - {habits_seed}
        return GLOBAL_NAMES - differing(self.now, at_load) if is_start_up else frozenset()

    def _is_not_first_seed(self, name: str, at_load: bytes) -> bool:
        """Whether a generator that has changed since the load is in another state than the run's first seed gave it."""
        notes = self.notes
        if name != "torch":
            return zlib.crc32(self.now[name]) not in (
                notes.checksums_at_first_epoch.get(name),
                notes.checksums_at_epoch.get(name),
            )
        is_new = self._is_fresh(name) or initial_seed_of(at_load) != torch.initial_seed()
        return is_new and torch.initial_seed() != notes.first_seed

    def _has_new_seed(self, at_load: States) -> bool:
        """Whether torch's seed has changed since the load, to a number that the checkpoint does not know."""
        notes = self.notes
        known = notes.built_seed, notes.first_seed, notes.epoch_seed, notes.last_seed
        return torch.initial_seed() not in (*known, initial_seed_of(at_load["torch"]))

    # The three signs of seeding:

    def _looks_seeded(self, name: str, is_new_epoch: bool) -> bool:
        if name == "torch" and torch.initial_seed() not in (self.program.seed, self.notes.last_seed):
            return True
        return self._is_fresh(name) or (
            is_new_epoch and self._is_as_at_last_epoch(name) and not self._has_retraced(name)
        )

    def _is_fresh(self, name: str) -> bool:
        return is_freshly_seeded(name, self.now[name])

    def _is_as_at_last_epoch(self, name: str) -> bool:
        return self.notes.checksums_at_epoch.get(name) == zlib.crc32(self.now[name])

    def _has_retraced(self, name: str) -> bool:
        """Whether the generator has reached its state of the last epoch's start by repeating draws, and not by seeding.

        Each restarted job draws the same numbers from its start-up seed, so that can happen. It has if the generator
        also came from the same state as last time, and the script had not seeded it then.
        """
        notes = self.notes
        if notes.seeded_before_epoch is None or name in notes.seeded_before_epoch:
            return False
        return notes.checksums_at_last_batch.get(name) == zlib.crc32(
            self.at_last_batch.get(name, self.program.last_seen.get(name, b""))
        )


class Guess(NamedTuple):
    """What a resume has assumed about the training script's seeding. Later epochs and steps can show it to be wrong.

    Say a script calls `manual_seed(42)` at its start and before each epoch, and was saved after the first epoch. The
    call after the load is `ignored` as the start-up. An epoch later the same call comes again, which shows that it
    should have counted, and the loader warns.
    """

    # The generators that the script is expected to seed before its next epoch, and before its next step.
    before_epoch: Names = frozenset()
    before_step: Names = frozenset()

    # The seeded states that were ignored as the script's start-up. If it seeds so again, ignoring them was a mistake.
    ignored: States = {}  # noqa: RUF012 - never changed in place
    was_at_epoch: bool = False  # The ignored seeding came before an epoch, and not before a step inside one.
    was_at_first_end: bool = False  # The ignored seeding came between the run's first epoch and its second.
    was_new_seed: bool = False  # The ignored torch seed was new to the run, so any other seed is a repeat too.

    # The saved run's last torch seed, if this loader is zipped with another and the run seeds inside epochs. Calling
    # `manual_seed` twice in a row with one number leaves no trace the second time. After a load it does leave one, so
    # a resumed job may act on a call that the saved run would have missed.
    last_seed: int | None = None

    @classmethod
    def of(cls, notes: SeedingNotes) -> Guess:
        """Return what a loaded state's `notes` lead us to expect.

        Only torch's generator is considered, since seeding one of the others again often leaves no trace.
        """
        before_epoch = frozenset({"torch"}).intersection(notes.seeded_before_epoch or ())
        before_step = frozenset({"torch"} if notes.seeded_steps.get("torch") == HABIT_STREAK else ())
        is_set_apart = notes.order_generator is not None and "torch" in notes.seeded_steps
        return cls(before_epoch, before_step, last_seed=notes.last_seed if is_set_apart else None)

    def repeated_by(self, seeded: States, is_new_epoch: bool) -> set[str]:
        """Return the generators that the script has just seeded in a way that the resume had taken for its start-up.

        `seeded` has the states that the script's seeding left before this epoch or step.
        """
        is_same_place = is_new_epoch == self.was_at_epoch
        names = {name for name, state in seeded.items() if is_same_place and state == self.ignored.get(name)}
        if "torch" in seeded:
            is_last_again = not is_new_epoch and initial_seed_of(seeded["torch"]) == self.last_seed
            names.update(["torch"] if is_last_again or (is_same_place and self.was_new_seed) else [])
        return names
