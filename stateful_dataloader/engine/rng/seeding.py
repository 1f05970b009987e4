"""Tells whether the script has seeded a global generator, or has only drawn from it. Nothing here changes a generator.

The script's seeding must change the batches, as it does under torch, but its draws must not. In a running loader, a
generator that has changed counts as seeded if it shows any of three signs:

| the generator                              | as after                                          |
|--------------------------------------------|---------------------------------------------------|
| has given no number since it was seeded    | `random.seed(1)`                                  |
| has a new `torch.initial_seed()`           | `torch.manual_seed(epoch); torch.rand(3)`         |
| is where it was when the last epoch began  | `random.seed(0); random.random()` for every epoch |

Between a load and its first batch the signs are not enough, because a restarted script runs its start-up again:

    loader.load_state_dict(state)          # saved after epoch 2
    torch.manual_seed(42)                  # Start-up code. An uninterrupted run would not seed here: ignore it.
    for epoch in loader.epochs(9):
        torch.manual_seed(100 + epoch)     # The saved run did this before every epoch: apply it.
        for batch in loader: ...

So after a load, seeding counts only if it also fits the saved run's *habit*: whether that run seeded before its last
epoch, or before its last batches. `SeedingNotes` records the habit in the checkpoint. What the loader concludes is a
`Guess`, which `guesses.py` compares with the script's later seeding.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...checkpoint.generators import GLOBAL_NAMES, Names, States, differing, initial_seed_of, is_freshly_seeded
from ...checkpoint.records import SeedingNotes
from .program import ProgramSide

HABIT_STREAK = 2  # A script that seeds before this many batches in a row is assumed to seed before every batch.


class SeedingDetector(NamedTuple):
    """Decides, from the global generators' states at one moment, which of them the training script has seeded."""

    now: States  # the global generators at this moment
    program: ProgramSide
    notes: SeedingNotes
    at_last_batch: States  # each generator's state at the last batch, if the script has changed it since
    at_load: States | None  # the global generators at a load, if no batch has been made since

    def seeded_names(self, is_new_epoch: bool) -> Names:
        """Return the global generators that the script has seeded, whose states the loader must copy for its own draws.

        Just after a load, only seeding that the saved run would also have done at this point is included.
        """
        names: Iterable[str] = differing(self.now, self.program.last_seen)
        if self.at_load is not None:
            names = (
                self._expected_before_epoch(self.at_load) if is_new_epoch else self._expected_before_step(self.at_load)
            )
        return frozenset(name for name in names if self._looks_seeded(name, is_new_epoch))

    def counts_new_seed(self, at_load: States, is_new_epoch: bool) -> bool:
        """Whether, since the load, the script has seeded torch with a number that the checkpoint does not record.

        It is False if that seeding is taken for the restarted script's start-up code, and so is to change no batch.
        """
        return self._has_new_seed(at_load) and "torch" in self.seeded_names(is_new_epoch)

    def seeded_by_start_up(self, names: Names) -> list[str]:
        """Return the generators in `names` that the restarted script's start-up code has left in a seeded state.

        The caller overwrites their states. So a generator that the script has restored from its own checkpoint must not
        be returned, or the restored state would be lost.
        """
        notes = self.notes
        # An unfamiliar torch seed suggests that the script restored its own generators before `load_state_dict`. So
        # leave out those that have not changed since the load. The exception is one that the saved run seeded for its
        # epochs or batches: if the caller did not overwrite it, the same seeding later would cause no change to notice.
        if torch.initial_seed() not in (notes.first_seed, notes.last_seed):
            names &= differing(self.now, self.at_load or {}).union(notes.seeded_before_epoch or (), notes.seeded_steps)
        habits = GLOBAL_NAMES if notes.seeded_before_epoch is None else notes.seeded_before_epoch
        return [name for name in names if self._is_fresh(name) or (name in habits and self._is_as_at_last_epoch(name))]

    def updated_guess(self, guess: Guess, counted: Names, ignored: list[str], is_new_epoch: bool) -> Guess:
        """Return `guess` with a record of which seeding since the load was applied, so that a mistake can be reported.

        The loader had to guess whether each `manual_seed` was meant to change the batches, or was the restarted
        script's start-up code. It applied the seeding of the generators in `counted`, and took that of the generators
        in `ignored` for start-up code. The script's later seeding is compared with the result.
        """
        notes, at_load = self.notes, self.at_load
        assert at_load is not None
        states = {name: self.now[name] for name in ignored}
        if is_new_epoch and notes.seeded_before_epoch is None and not notes.seeded_steps:
            # The saved run had only one epoch, so it is unknown whether the script seeds before every epoch. Assume
            # that it does: expect the generators in `counted` to be seeded again before the following epoch.
            guess = guess._replace(before_epoch=counted.difference(notes.not_taken_over), was_at_first_end=True)
            return guess._replace(ignored=states, was_at_epoch=True)
        states = {name: states[name] for name in differing(states, at_load)}
        was_new_seed = "torch" in states and self._has_new_seed(at_load)
        return guess._replace(ignored=states, was_at_epoch=is_new_epoch, was_new_seed=was_new_seed)

    # After a load, seeding may change the batches only where the saved run would have seeded. These methods say where:

    def _expected_before_step(self, at_load: States) -> Iterable[str]:
        """After a load in mid-epoch, return the generators that the saved run would have seeded before the next batch.

        A generator that the saved run seeded before every batch is one of them. If the script has since given torch a
        seed that the checkpoint does not know, so is one that was seeded before only some batches. One that had already
        been seeded for this batch at the save (`not_taken_over`) is left out, so that the seeding is not applied twice.
        """
        is_new = self._has_new_seed(at_load)
        habits = {name for name, streak in self.notes.seeded_steps.items() if streak == HABIT_STREAK or is_new}
        return habits.difference(self.notes.not_taken_over, self._left_by_start_up(at_load, self.notes.last_seed))

    def _expected_before_epoch(self, at_load: States) -> Iterable[str]:
        """After a load between epochs, return the generators whose seeding by the script should steer the next epoch.

        Those are the ones that the saved run would have seeded before that epoch, had it not been stopped. Seeding of
        any other is taken for the restarted script's start-up code, and changes no batch.
        """
        notes = self.notes
        # The saved run had only one epoch, so it is unknown whether the script seeds before every epoch. Include every
        # generator seeded since the load, except with the run's first seed, which is probably the start-up code's.
        if notes.seeded_before_epoch is None:
            return [name for name in differing(self.now, at_load) if self._is_not_first_seed(name, at_load[name])]
        # The generators in `not_taken_over` had already been seeded for the coming epoch at the save. Include them
        # only if torch's seed has changed since the save. Otherwise the same seeding would be applied twice.
        is_another = self._has_new_seed(at_load) or torch.initial_seed() == notes.epoch_seed != notes.last_seed
        habits = set(notes.seeded_before_epoch) - self._left_by_start_up(at_load, notes.epoch_seed)
        return [name for name in habits if is_another or name not in notes.not_taken_over]

    def _left_by_start_up(self, at_load: States, habits_seed: int | None) -> Names:
        """Return the generators that only the restarted script's start-up has seeded, as with `manual_seed(42)`.

        Seeding normally overwrites the generator states that batches draw from. This seeding must not, or the states
        from the checkpoint would be lost. It has two signs: torch's seed is one that the saved run started with,
        and the generator has not changed since the load.

        `habits_seed` is the seed that the saved run used for its last epoch or batch. If torch has that seed, the
        script may be seeding every epoch or batch with one number, so no generator is returned.
        """
        is_start_up = torch.initial_seed() in {self.notes.built_seed, self.notes.first_seed} - {habits_seed}
        return GLOBAL_NAMES - differing(self.now, at_load) if is_start_up else frozenset()

    def _is_not_first_seed(self, name: str, at_load: bytes) -> bool:
        """Whether a generator's change since the load is more than a repeat of the saved run's first seeding."""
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

    # The signs of seeding: a new torch seed, no draw since seeding, or the same state as at the last epoch's start.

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
        """Whether the generator is back in its state from the previous epoch's start through draws alone, not seeding.

        Say that a job is restarted after every epoch, and seeds with 42 at each start. The model then draws the same
        numbers in every epoch, so each epoch begins with the same state, although nothing seeded it there. The sign is
        that the state at the latest batch also equals the state at the last batch of the epoch before.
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
    loader takes the call after the load for start-up code, and ignores it. An epoch later the same call comes again.
    That shows that the ignored call was meant to seed an epoch, and the loader warns.
    """

    # The generators that the script is expected to seed before its next epoch, and before its next step.
    before_epoch: Names = frozenset()
    before_step: Names = frozenset()

    # The generator states left by seeding that the loader ignored, taking it for the restarted script's start-up code.
    # If later seeding leaves the same state, it was not start-up code, and ignoring it was a mistake.
    ignored: States = {}  # noqa: RUF012 - never changed in place
    was_at_epoch: bool = False  # The ignored seeding came before an epoch, and not before a step inside one.
    was_at_first_end: bool = False  # The ignored seeding came between the run's first epoch and its second.
    # The ignored torch seed was not in the checkpoint. The script may then use a new number each time, so later seeding
    # with any number shows that ignoring it was a mistake.
    was_new_seed: bool = False

    # The saved run's last torch seed, if that run seeded in mid-epoch while zipped with another loader. If the script
    # seeds with this number again, an uninterrupted run may miss the call while a resumed run applies it. Their batches
    # could then differ, so such a repeat is reported.
    last_seed: int | None = None

    @classmethod
    def of(cls, notes: SeedingNotes) -> Guess:
        """Return the seeding to expect after a load, judging by the saved run's seeding as recorded in `notes`.

        Only torch's generator is considered, since reseeding Python's or NumPy's often cannot be detected.
        """
        before_epoch = frozenset({"torch"}).intersection(notes.seeded_before_epoch or ())
        before_step = frozenset({"torch"} if notes.seeded_steps.get("torch") == HABIT_STREAK else ())
        is_set_apart = notes.order_generator is not None and "torch" in notes.seeded_steps
        return cls(before_epoch, before_step, last_seed=notes.last_seed if is_set_apart else None)

    def repeated_by(self, seeded: States, is_new_epoch: bool) -> set[str]:
        """Return the generators whose latest seeding repeats one that the resume ignored as the script's start-up code.

        Start-up code runs only once, so a repeat means that the resume guessed wrong. `seeded` has the states that the
        script's seeding left before this epoch or step.
        """
        is_same_place = is_new_epoch == self.was_at_epoch
        names = {name for name, state in seeded.items() if is_same_place and state == self.ignored.get(name)}
        if "torch" in seeded:
            is_last_again = not is_new_epoch and initial_seed_of(seeded["torch"]) == self.last_seed
            names.update(["torch"] if is_last_again or (is_same_place and self.was_new_seed) else [])
        return names
