"""The loader's own copies of the three global generators.

Here *the data* is the code that makes batches in the main process, and *the program* is the rest of the script.

Samplers, and datasets without workers, run in the main process and draw from `random`, NumPy and torch. So does the
model. If they shared those generators, every batch would depend on all that the model has drawn. So the loader keeps a
separate state of each for the data, and swaps it in around each call of the data's code. To *take over* a generator is
to copy the program's current state into the data's:

    torch.manual_seed(0)
    batches = iter(loader)   # The data takes over all three generators.
    next(batches)            # The dataset calls torch.rand(). The program's generator would give the same numbers
                             # next, so it is moved to an unrelated state.
    model(x)                 # Dropout draws from the program's state, which changes no batch.
    next(batches)            # The dataset continues its own state, as it would under torch if nothing else drew.
    torch.manual_seed(1)
    next(batches)            # The program has seeded, so the data takes over torch's generator again.

The loader calls `take_up_seeding` and `begin_epoch` in `iter()`. Each `next()` calls `take_up_seeding_at_step`, `run`
and, unless `is_steady`, `end_step`. There are four special cases:

- torch's loader draws a worker seed and a shuffle for each epoch. `draw` takes them from the data's state, and advances
  the program's generator by the same draws, so that the program sees the numbers that it would under torch.
- In `zip(a, b)`, both loaders can take over the same state, and would make the same augmentations. So after its first
  batch, the second loader moves its copy to an unrelated state.
- Only the thread that built the loader may swap, since the model may be drawing on that thread at any time. On a
  prefetcher's thread, the data's code uses the program's generators, as under torch.
- A resumed script seeds again as it starts up, which must not change the data. `seeding.py` distinguishes that from
  seeding that is meant for the data. `program.py` handles a checkpoint that was saved just before a takeover.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from ...checkpoint.generators import (
    GLOBAL_NAMES,
    Names,
    States,
    TorchGenerator,
    checksums_of,
    derive_seed,
    differing,
    elsewhere,
    generator_at,
    initial_seed_of,
    is_close,
    is_freshly_seeded,
)
from ...checkpoint.records import EpochState, SeedingNotes
from .guesses import GuessCheck, report
from .program import ProgramSide, alive, clock
from .seeding import HABIT_STREAK, Guess, SeedingDetector

T = TypeVar("T")
U = TypeVar("U")

_NONE: Names = frozenset()

# The `DataGenerators` of every iterator in this process that is in mid-epoch, by id. Two loaders that are listed at
# the same time may be running side by side, as in `zip(a, b)`.
_RUNNING: weakref.WeakValueDictionary[int, DataGenerators] = weakref.WeakValueDictionary()


class DataGenerators:
    """One iterator's own copies of the global generators, and its record of when the script has seeded them.

    The shuffle, the sampler and a dataset without workers draw from these copies, so that the model's draws change no
    batch. Generators go by the names "python", "numpy" and "torch". Every field but `program` is replaced whole and
    never changed in place, so a shallow copy is an independent one.
    """

    def __init__(self, program: ProgramSide) -> None:
        self.program = program
        self.own: States = {}  # this iterator's copy of each global generator's state
        self.notes = SeedingNotes()  # when and how the script has seeded, which is saved with `own`
        # True while `end_step` may be skipped after a batch, because there is no seeding by the script to record.
        self.is_steady = False
        self.ran_at = 0  # when `end_step` last ran, on the counter `clock` that all loaders share
        # The generators to copy into `own` again whenever the script changes them, even by a mere draw. One is dropped
        # from this set at the next batch, or once the sampler or dataset draws from it. This imitates torch's loader
        # without workers, where a draw by the script between `iter()` and `next()` changes the first batch.
        self._to_take_over = GLOBAL_NAMES
        self._seeded: States = {}  # the state just after seeding, of each generator seeded since the last batch
        # For each generator that the script has seeded or drawn from since the last batch, its state at that batch.
        self._at_last_batch: States = {}
        self._drawn_by_program = _NONE  # the generators that the script has used between this epoch's batches

        # Only a resumed loader uses the fields below.
        self._check = GuessCheck()  # what the resume expects the script to seed, and whether it has done so
        # The script's generators at the load. It is None again once the loader has begun an epoch or made a batch.
        self._at_load: States | None = None
        # True from a load until its first batch, if the saved loader was about to copy the script's generators. `own`
        # is then filled from their checkpointed states (each kept in a `StandIn`), and not from the real generators.
        self._uses_stand_ins = False
        # The names of the loaded states in `own` to write into the real global generators, if the first batch is made
        # on a thread that did not build the loader. Such a thread cannot swap `own` in and out.
        self._to_share: tuple[str, ...] = ()

    @property
    def shared_with_program(self) -> Names:
        """The real global generators that the script draws from between batches, and that the dataset must use too.

        This is empty on the thread that built the loader. Only there can the dataset be given the copies in `own`.
        """
        return _NONE if self.program.may_swap else self._drawn_by_program

    def fork(self) -> DataGenerators:
        """Return a copy for a new iterator. It shares `program`, the loader's one record of the script's generators."""
        forked = object.__new__(DataGenerators)
        vars(forked).update(vars(self))
        return forked

    def imitate(self, other: DataGenerators) -> None:
        """Copy `other`, so that the temporary loader which `peek()` runs treats seeding as the real one would."""
        program = self.program
        program.imitate(other.program)
        vars(self).update(vars(other), program=program)

    def set_apart(self, salt: int) -> None:
        """Move `own` to unrelated states, so that an extra loop over the loader does not repeat an epoch's draws."""
        self.own = {name: elsewhere(name, state, salt) for name, state in self.own.items()}
        self.notes = self.notes._replace(order_generator=None, drawn=tuple(sorted(GLOBAL_NAMES)))
        self._to_take_over = _NONE

    def restore_on_exit(self, stack: contextlib.ExitStack) -> None:
        """Make `stack` undo, as it closes, every later change to this object and to the real global generators."""
        stack.callback(vars(self).update, dict(vars(self)))
        self.program.restore_on_exit(stack)

    def write(self, states: States) -> None:
        """Set this iterator's copy of each global generator that `states` names. The real ones are not touched."""
        self.own = self.own | {name: states[name] for name in GLOBAL_NAMES.intersection(states)}

    def rewind_order_generator(self, earlier: SeedingNotes) -> None:
        self.notes = self.notes._replace(order_generator=earlier.order_generator)

    # Running the sampler, and the dataset and `collate_fn` if there are no workers:

    def run(self, action: Callable[[T], U], argument: T) -> U:
        """Call `action(argument)` with this iterator's states in the global generators, then restore the script's.

        This runs for every batch, so it sets `program.is_swapped_out` itself and uses no context manager.
        """
        program = self.program
        if threading.get_ident() != program.thread:
            return self._run_shared(action, argument)
        if program.is_swapped_out:
            return action(argument)
        generators = program.generators
        program_states = generators.read()
        own = self.own if len(self.own) == 3 else program_states | self.own
        try:
            program.is_swapped_out = True
            if program_states is not own:
                generators.change(program_states, own)
            return action(argument)
        finally:
            program.is_swapped_out = False
            try:
                after = generators.read()
                if after is not program_states:
                    generators.change(after, program_states)
            except BaseException:  # Ctrl-C must not leave the loader's states in the script's generators.
                generators.write(program_states)
                raise
            if after is not own:
                if after != own:
                    self.advance_to(after, own)
                elif own is self.own:
                    self.own = after  # Equal contents, but `read` caches this dict, so the next `is` test can succeed.

    def advance_to(self, after: States, before: States) -> None:
        """Record that the sampler or the dataset has drawn from this iterator's generators, from `before` to `after`.

        If this is the first draw since a generator was copied from the script's, the model would draw the same numbers
        next. So the script's generator is moved to an unrelated state.
        """
        self.own = after
        if len(self.notes.drawn) < 3 and (first := differing(after, before).difference(self.notes.drawn)):
            self.notes = self.notes._replace(drawn=_sorted_union(self.notes.drawn, first))
            self._to_take_over -= first
            self._check = self._check._replace(drawn=self._check.drawn | first)
            self.is_steady &= not self._check.wrong
            self._move_program_away(first)
            for name in first:
                self.program.move_stand_in(name, functools.partial(elsewhere, name))

    def _run_shared(self, action: Callable[[T], U], argument: T) -> U:
        """Call `action(argument)` on the real global generators, without swapping `own` in, and record its draws.

        This is used on any thread but the one that built the loader. Swapping there would race with the model's draws.
        """
        program = self.program
        if self._to_share:
            program.write({name: self.own[name] for name in self._to_share})
            self._to_share = ()
        # The model may draw from torch's generator during this call, and those draws would end up in `own`. Give the
        # shuffles a separate generator, so that the model cannot change later epochs' orders.
        if self.notes.order_generator is None:
            self.notes = self.notes._replace(order_generator=self.own.get("torch"))
        self.is_steady = False
        before = program.generators.read()
        try:
            return action(argument)
        finally:
            after = program.generators.read()
            drawn = differing(after, before)
            program.note({name: after[name] for name in drawn})
            self.own = self.own | {name: after[name] for name in drawn}
            self.notes = self.notes._replace(
                shared=_sorted_union({*self.notes.shared, *drawn} - self._drawn_by_program)
            )

    def draw(self, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
        """Make one of the draws that torch's loader makes, such as a shuffle, by calling `make(generator)`.

        The result comes from this iterator's copy of torch's generator, or from `notes.order_generator`, a separate
        one for shuffles, if that is set. The real global generator is advanced by the same call, as under torch.
        Returns the result, and the generator state from which `make` would give the same result again.
        """
        program_generator = TorchGenerator(torch.default_generator)
        order = self.notes.order_generator
        before = order or self.own["torch"]
        # If the real generator is in the same state as this iterator's copy, one draw serves both.
        is_same_state = before == program_generator.read() and self.program.may_swap
        made = make(torch.default_generator)
        after = program_generator.read()
        self.program.note({"torch": after})
        if not is_same_state:
            made, after = _drawn_from(before, make)
        if order is not None:  # The copy that the dataset draws from advances too, as it would under torch.
            self.notes = self.notes._replace(order_generator=after)
            _, after = _drawn_from(self.own["torch"], make)
        self.program.move_stand_in("torch", lambda state: _drawn_from(state, make)[1])
        self.own = self.own | {"torch": after}
        return made, before

    # The training script's seeding:

    def take_up_seeding_at_step(self) -> None:
        """Before a batch, copy each generator that the script has seeded into `own`. A faster `take_up_seeding`.

        This runs for every batch, so it updates the fields of `program` itself, without calling `note_changes`.
        """
        program = self.program
        if not self.is_steady and (self._to_take_over or self._at_load or len(self.own) < 3 or not program.may_swap):
            self.take_up_seeding(is_new_epoch=False)
            return
        stamp = program.generators.stamp()
        if stamp == program.stamp:
            return
        now = program.generators.read()
        changed = differing(now, program.last_seen)
        if torch.initial_seed() != program.seed or any(is_freshly_seeded(name, now[name]) for name in changed):
            self.take_up_seeding(is_new_epoch=False)
            return
        self._drawn_by_program |= changed
        for name in changed:
            program.changes[name] += 1
        program.last_seen, program.stamp = now, stamp

    def take_up_seeding(self, is_new_epoch: bool) -> None:
        """Copy each generator that the script has seeded into `own`. Call it before the sampler or dataset runs."""
        program = self.program
        now = program.generators.read()
        changed = _NONE if now == program.last_seen else differing(now, program.last_seen)
        seeded = self._detector(now).seeded_names(is_new_epoch) if changed or self._at_load else _NONE
        # A resumed script that restores its generator with `torch.set_rng_state(saved)` can look as if it had seeded.
        # Do not count that as seeding if the restored state is the one that `own` already has.
        if self._at_load is not None and now["torch"] == self.own.get("torch"):
            seeded -= {"torch"}
        if self._at_load is None or "torch" in seeded:
            program.note_seed()
        if self._at_load is not None:
            seeded |= self._update_stand_ins(now, seeded, self._at_load, is_new_epoch)
        self.own, self.notes = self._after_takeover(self._as_in_saved_run(now), seeded)
        self._to_take_over |= seeded
        self._seeded = self._seeded | {name: now[name] for name in seeded}
        if changed:
            self._at_last_batch = {name: program.last_seen.get(name, b"") for name in changed} | self._at_last_batch
        if not (is_new_epoch or self._to_take_over or self._at_load):
            self._drawn_by_program |= changed
        program.note_changes(now, changed)
        self.is_steady = False

    def _update_stand_ins(self, now: States, seeded: Names, at_load: States, is_new_epoch: bool) -> Names:
        """After a load, choose for each global generator whether to copy its real state or its `StandIn`.

        A checkpoint taken just after `torch.manual_seed(1)` holds the seeded state that the loader was about to copy. A
        load must not write to the real generator, so an object called a `StandIn` keeps that state. If the resumed
        script has restored the real generator, or has seeded it (`seeded`), the stand-in is dropped. If the script has
        only drawn from it, the stand-in lacks those draws, which `guesses.py` reports.

        Returns the generators that the saved run had seeded between its last batch and the save, for the caller to
        treat as seeded now.
        """
        program = self.program
        program.join_stand_ins(self.own)
        program.dismiss_stand_ins(now, seeded)
        unmoved = {each.name for each in program.stand_ins if each.state == each.saved}
        stale = {name for name in differing(now, at_load) & unmoved if not is_freshly_seeded(name, now[name])}
        self._check = self._check._replace(stale=self._check.stale | stale)
        still_seeded = frozenset(self._still_seeded(self._as_in_saved_run(now), is_new_epoch))
        self.notes = self.notes._replace(just_seeded={})
        return still_seeded

    def _still_seeded(self, now: States, is_new_epoch: bool) -> States:
        """Return the states in `now` of the generators that were seeded just before the save, and still look seeded.

        A generator looks seeded if it is still in the state that the seeding left. Another loader may have drawn from
        it since, so two more signs count: torch's seed differs from the one that this loader last copied, or a new
        epoch begins with the generator in the state that it had when the previous epoch began.
        """
        notes = self.notes
        names = {name for name, state in notes.just_seeded.items() if now[name] == state}
        names |= {"torch"} if initial_seed_of(now["torch"]) != notes.seed else set()
        if notes.just_seeded and is_new_epoch:
            names |= {name for name, _ in checksums_of(now).items() & notes.checksums_at_epoch.items()}
        return {name: now[name] for name in notes.just_seeded if name in names}

    def _as_in_saved_run(self, now: States) -> States:
        """Return the global generators' states `now`, as the saved run would have had them.

        If the saved loader was about to copy one of the script's generators, the checkpoint has that generator's state
        (a `StandIn`). From the load until the first batch, that state replaces the one in `now`.
        """
        return now | self.program.stand_in_states() if self._uses_stand_ins else now

    def _detector(self, now: States) -> SeedingDetector:
        return SeedingDetector(now, self.program, self.notes, self._at_last_batch, self._at_load)

    def _after_takeover(self, now: States, seeded: Names) -> tuple[States, SeedingNotes]:
        """Return what `own` and `notes` would be after copying from `now`, the states of the script's generators.

        Copied are the `seeded` generators, any that `own` lacks, and any that differs from `own` while even a draw by
        the script must be copied, as before an epoch's first batch (`_to_take_over`).
        """
        taken = seeded | (self._to_take_over & differing(now, self.own)) | (GLOBAL_NAMES - self.own.keys())
        if not taken:
            return self.own, self.notes
        notes = self.notes._replace(drawn=_sorted_union(set(self.notes.drawn) - taken))
        if "torch" in taken:
            notes = notes._replace(seed=initial_seed_of(now["torch"]))
        if "torch" in seeded or ("torch" in taken and "torch" in self.own):
            notes = notes._replace(order_generator=None)
        if notes.first_seed is None or (notes.epoch_seed is None and "torch" in taken):
            notes = notes._replace(first_seed=initial_seed_of(now["torch"]), built_seed=self.program.built_seed)
        return self.own | {name: now[name] for name in taken}, notes

    def _move_program_away(self, names: Iterable[str], salt: int = 0) -> None:
        """Move the real global generators in `names` to unrelated states, which do not look seeded."""
        now = self.program.generators.read()
        self.program.write({name: elsewhere(name, now[name], salt) for name in names})

    def _finish_load(self, is_new_epoch: bool = False) -> None:
        """End the period after a load in which seeding may be taken for start-up code. Do nothing if it has ended.

        A resumed script's start-up may call `manual_seed(42)`, which the loader ignores. The real generators that were
        seeded in that way are now moved to unrelated states. If they stayed where they are, the same `manual_seed(42)`
        an epoch later would change nothing, and so could not be detected.
        """
        if self._at_load is None:
            return
        now = self.program.generators.read()
        notes = self.notes
        detector = self._detector(now)
        names = detector.seeded_by_start_up(differing(now, self.own).difference(self._seeded))
        guess = detector.updated_guess(self._check.guess, frozenset(self._seeded), names, is_new_epoch)
        self._check = self._check._replace(guess=guess)
        # Mix in the loaded states, or every restart of a job would move from `manual_seed(42)` to the same state.
        salt = derive_seed(*checksums_of(self.own).values())
        self._move_program_away(names, salt)
        # `not_taken_over` names the generators that the saved loader had yet to copy from the script. If an epoch had
        # begun by then, assume that the script had just seeded them, and record that seeding as the saved run would.
        if notes.epoch_seed is not None:
            self._seeded = self._seeded | {
                name: now[name] for name in self._to_take_over.intersection(notes.not_taken_over)
            }
        self.program.note_seed()
        self.notes = notes._replace(not_taken_over=())
        self._at_load = None

    # Epochs and steps:

    def begin_epoch(self, is_first: bool, is_nested: bool) -> None:
        """Record how the script has seeded before this epoch. Call it after `take_up_seeding` and before any draw.

        `is_nested` says that the previous iterator is still open, and may go on.
        """
        # A generator that is in the same state at the start of two epochs is taken to have been seeded, so note the
        # states now. Leave out any that the script has not changed since the last batch. It is where the loader left
        # it, and would be there again after any restore, so a match would be no sign of seeding.
        last_seen = self._as_in_saved_run(self.program.last_seen)
        found = {
            name: last_seen[name]
            for name in _sorted_union(self._seeded, self._at_last_batch, self.notes.not_taken_over)
        }
        self._check = self._check.at_epoch(self._seeded, is_nested)
        self._finish_load(is_new_epoch=True)
        self.notes = self.notes._replace(
            epoch_seed=self.notes.seed,
            checksums_at_first_epoch=self.notes.checksums_at_first_epoch
            or (checksums_of(self.own) if is_first else {}),
            checksums_at_epoch=checksums_of(found),
            checksums_at_last_batch=checksums_of(self._at_last_batch),
            seeded_before_epoch=None if is_first else _sorted_union(self._seeded),
        )
        self._drawn_by_program = _NONE
        self._seeded, self._at_last_batch = {}, {}
        # Loaders that run side by side, as in `zip(a, b)`, are made to draw different numbers. One that ran only in
        # earlier epochs must not count: a resumed run may never start it, and would then differ from this run.
        if not is_first:
            self.program.ignore_earlier_loaders()

    def take_over_again(self) -> None:
        """Make the coming epoch copy the script's global generators into `own` afresh, as a run's first epoch does.

        This is for a loader whose only use so far was `next(iter(loader))`, to look at one batch before training. A
        copy that the sampler or the dataset has already drawn from is kept.
        """
        self._to_take_over = GLOBAL_NAMES.difference(self.notes.drawn)

    def diverge_from_fork(self) -> None:
        """Move `own` to unrelated states, because a newer iterator copied it before this one had made a batch.

        Otherwise both sides of `zip(loader, loader)` would draw the same numbers.
        """
        self.own = self.own | {name: elsewhere(name, self.own[name], 1) for name in self.notes.drawn}

    def stop_taking_over(self) -> None:
        """Stop the script's draws between `iter()` and the first batch from reaching `own`. Seeding still counts."""
        self._to_take_over = _NONE

    def end_step(self, batches_before: int, state: EpochState) -> None:
        """After a batch, record how the script has seeded, and report if a resume had expected otherwise.

        `batches_before` counts the epoch's earlier batches, and `state` is the epoch's state after this one.
        """
        self._finish_load()
        self._check = self._check.after_batch(self._seeded, batches_before, self.notes.seeded_before_epoch or ())
        if self._check.has_doubts:
            self._report_doubts(state)
        self._diverge_from_zipped_loaders()
        notes = self.notes
        # Record when the script seeds. Seeding before an epoch's first batch counts as seeding before the epoch.
        if batches_before and (self._seeded or notes.seeded_steps):
            # `seeded_steps` counts the batches in a row before which the script seeded, and `HABIT_STREAK` means "every
            # batch". At the run's second batch there has been only one chance to seed, so one seeding counts as that.
            is_only_step = batches_before == 1 and notes.seeded_before_epoch is None
            seeded = {
                name: HABIT_STREAK if is_only_step or notes.seeded_steps.get(name) else 1 for name in self._seeded
            }
            streaks = {name: seeded.get(name, 0) for name in _sorted_union(notes.seeded_steps, seeded)}
            self.notes = notes._replace(seeded_steps=streaks)
        elif not batches_before and notes.seeded_before_epoch is not None:
            self.notes = notes._replace(seeded_before_epoch=_sorted_union(notes.seeded_before_epoch, self._seeded))
        self._to_take_over = _NONE
        self._seeded, self._at_last_batch = {}, {}
        self._to_share = ()
        # On a prefetcher's thread, batches draw from the script's own global generators, which `shared` names. This
        # batch ran on the loader's thread and used its copies, so a checkpoint no longer needs the script's.
        if self.notes.shared and self.program.may_swap:
            self.notes = self.notes._replace(shared=())
        self._uses_stand_ins = False
        self.is_steady = not any(self.notes.seeded_steps.values())

    def _report_doubts(self, state: EpochState) -> None:
        """Tell the user if the resume may have misjudged the seeding of a generator that the batches depend on."""
        uses_torch = state.config.num_workers or (state.sampler and state.sampler.generator)
        used = (*self.notes.drawn, "torch") if uses_torch else self.notes.drawn
        problem = self._check.problem(used, self.program.stand_in_states())
        self._check = self._check._replace(stale=_NONE)
        if problem is not None and not self.program.is_copy:
            self._check = GuessCheck()
            report(problem)

    def _diverge_from_zipped_loaders(self) -> None:
        """Keep the loaders in `zip(a, b)` from drawing the same random numbers.

        Both may have copied the same state from the script's generators. So each state that this loader has just copied
        is replaced by an unrelated one, if another loader in mid-epoch is at that state or only a few draws from it.
        """
        program = self.program
        others = alive(_RUNNING) if self._to_take_over else ()
        beside = [each.own for each in others if each.program is not program and each.ran_at > program.zipped_since]
        for name in sorted(self._to_take_over):
            while any(is_close(name, own[name], self.own[name]) for own in beside if name in own):
                if name == "torch":  # Shuffles go on from the old state, so that zipping does not change the order.
                    self.notes = self.notes._replace(order_generator=self.notes.order_generator or self.own[name])
                self.own = self.own | {name: elsewhere(name, self.own[name], 2)}
        self.ran_at = next(clock)
        _RUNNING[id(self)] = self

    def leave_epoch(self) -> None:
        """Stop counting this iterator as running beside others, as in `zip(a, b)`. It has ended or was dropped."""
        if _RUNNING.pop(id(self), None):
            # Loaders that were saved together share the checkpoint's global generator states (`StandIn`s), which this
            # iterator's draws have advanced. Reset them, since a loader that begins later does not run beside this one.
            self.program.reset_stand_ins()

    def end_epoch(self) -> None:
        """Update the record of the script's seeding when the iterator is exhausted."""
        if self._at_load is not None:  # The loaded epoch had no batch left.
            self._at_last_batch = {}
        self._finish_load()
        # If the script seeded between the last batch and the `next()` that ends the epoch, as a loop over `cycle()`
        # can, record it as seeding between batches. Otherwise a resume would expect seeding before every epoch.
        if self._seeded:
            streaks = {
                name: self.notes.seeded_steps.get(name, 0)
                for name in _sorted_union(self.notes.seeded_steps, self._seeded)
            }
            self.notes = self.notes._replace(seeded_steps=streaks)
        self._to_take_over, self._seeded = _NONE, {}
        self._uses_stand_ins = False
        self.leave_epoch()

    # Checkpoints:

    def saved(self, is_new_epoch: bool) -> tuple[States, SeedingNotes]:
        """Return this iterator's generator states and the notes for a checkpoint, without changing anything.

        If the script has seeded since the last batch, the result records that, so that a resume goes on from the seeded
        state too. `is_new_epoch` says that the next batch will begin an epoch.
        """
        if self.program.is_swapped_out:  # In mid-fetch, the global generators hold `own` and not the script's states.
            return self.own, self.notes_to_save()
        real = self.program.generators.read()
        if self.is_steady and real == self.program.last_seen and not self.notes.shared:
            return self.own, self.notes
        now = self._as_in_saved_run(real)
        # This branch is for a save between a load and its first batch. Seeding since the load is probably just the
        # script's start-up code, and a resume would apply it if it were saved. So leave it out, unless it is a
        # `torch.manual_seed` with a number that the run has not used before.
        if self._at_load is not None and len(self.own) == 3:
            own = self.own | {name: now[name] for name in self._to_take_over.intersection(self.notes.not_taken_over)}
            notes = self.notes_to_save()._replace(just_seeded=self._still_seeded(now, is_new_epoch))
            if "torch" not in self._to_take_over and self._detector(real).counts_new_seed(self._at_load, is_new_epoch):
                seeded_torch = notes.just_seeded | {"torch": real["torch"]}
                notes = notes._replace(
                    not_taken_over=_sorted_union(notes.not_taken_over, seeded_torch), just_seeded=seeded_torch
                )
            return own, notes
        seeded = self._detector(real).seeded_names(is_new_epoch)
        own, notes = self._after_takeover(now, seeded & self._to_take_over)
        own = own | {name: now[name] for name in notes.shared if name not in self._to_share}
        just_seeded = {name: real[name] for name in sorted(seeded - self._to_take_over)}
        return own, notes._replace(not_taken_over=_sorted_union(seeded, self._to_take_over), just_seeded=just_seeded)

    def notes_to_save(self) -> SeedingNotes:
        """Return `notes`, marking the generators seeded since the last batch, so that a resume copies them again."""
        return (
            self.notes._replace(not_taken_over=_sorted_union(self._seeded, self.notes.not_taken_over))
            if self._seeded
            else self.notes
        )

    def load(self, states: States, notes: SeedingNotes | None, state_dict: object) -> None:
        """Continue from a checkpoint's `states` and `notes`. The real global generators are not changed.

        A generator that `states` lacks is copied from the real one at its first use. Without `notes`, seeding is
        treated as in a new loader. `state_dict` is the dict that the user has loaded, or None if the loader itself is
        going back to an earlier state.
        """
        self.own = {name: state for name, state in states.items() if name in GLOBAL_NAMES}
        self.notes = notes or SeedingNotes()
        pending = self.own.keys() & self.notes.not_taken_over
        self._to_take_over = frozenset(pending - self.notes.just_seeded.keys())
        self._drawn_by_program = _NONE
        self._seeded, self._at_last_batch = {}, {}
        self._check = GuessCheck(Guess.of(self.notes), is_first_batch=True)
        self._to_share = _sorted_union(self.notes.shared, self.notes.drawn)
        self._at_load = None
        self._uses_stand_ins = bool(pending)
        self.is_steady = False
        self.program.make_stand_ins(
            {name: self.notes.just_seeded.get(name) or self.own[name] for name in pending}, state_dict
        )
        if notes is not None:
            self._at_load = self.program.generators.read()
            self.program.note_load(self._at_load, notes.last_seed)


def _drawn_from(state: bytes, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
    """Call `make` on a scratch generator at `state`. Return its result and the generator's new state."""
    generator = generator_at(state)
    return make(generator), TorchGenerator(generator).read()


def _sorted_union(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*groups)))
