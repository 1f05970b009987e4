"""The data's own continuation of the three global generators.

Samplers, and datasets without workers, run in the trainer's process and draw from `random`, NumPy and torch. So does
the model. If they shared those generators, every batch would depend on all that the model has drawn. So the loader
keeps a state of its own for each, and swaps it in around each call of the data's code:

    torch.manual_seed(0)
    batches = iter(loader)   # The data takes the generators over, as they stand.
    next(batches)            # It draws from torch's, so the program's side of that one moves elsewhere.
    model(x)                 # This draws from the program's side, and changes no batch.
    next(batches)            # The data goes on from its own state, as it would under torch if nothing else drew.
    torch.manual_seed(1)
    next(batches)            # The program has seeded, so the data takes torch's over anew.

`seeding.py` says what counts as seeding, and `program_side.py` keeps track of the program's side. Three things
complicate the picture.

- torch's loader draws a seed and a shuffle for each epoch. Here they come from the data's state, and the program's
  generator is advanced alike, so that it moves as under torch.
- Zipped loaders would take over the same states. So the later one sets apart those that it has not drawn from.
- Only the thread that made the loader may swap. On any other, the data's code uses the program's generators.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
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
from ...errors import logger, warn_of_resume
from .program import ProgramSide, alive, clock
from .seeding import HABIT, Guess, Seeding

T = TypeVar("T")
U = TypeVar("U")

_NONE: Names = frozenset()
_NO_GUESS = Guess()
_DRAWN_SINCE_LOAD = (
    "This state was saved before the loader's first batch, or just after seeding, and the program or another loader "
    "has drawn random numbers since the load. If the saved run drew there too, the batches now differ from its own. "
    "Save after a batch, and before you seed."
)
_TAKEN_FOR_START_UP = (
    "This resume was probably not exact. Its state is from the end of the first epoch, where the run's first seed is "
    "taken for the script's start-up, and the program has since seeded an epoch with it. Give each epoch a number of "
    "its own, or pass seed= to the loader."
)
_NO_HABIT = (
    "This resume may not have been exact. The program seeds before some epochs or steps and not others, or with one "
    "number again and again, so the loader cannot tell where the saved run would have. Do the start-up's seeding "
    "before the load, put any that is not meant for the data inside torch.random.fork_rng(), or pass seed=."
)

_RUNNING: weakref.WeakValueDictionary[int, DataGenerators] = weakref.WeakValueDictionary()  # in mid-epoch, by id


class DataGenerators:
    """Those of one iterator. Every field but `program` is a value that is replaced whole, so `fork` is cheap."""

    def __init__(self, program: ProgramSide) -> None:
        self.program = program
        self.own: States = {}
        self.notes = SeedingNotes()
        self.is_steady = False  # Until the program seeds, a step changes nothing here but `own`.
        self.ran_at = 0  # by `clock`
        self._taking = GLOBAL_NAMES  # They follow the program's until the batch is made, or the data draws from them.
        self._seeded: States = {}  # by the program since the last batch, as it left them
        self._guess = _NO_GUESS  # since the last load
        self._follows_load = False  # until the first batch after it
        self._doubts: dict[str, str] = {}  # what to say of each generator that this guess has proved wrong for
        self._used = _NONE  # by the data, since the last load
        self._came_from: States = {}  # where those that the program has moved since the last batch stood
        self._at_load: States | None = None  # the program's, until the first batch after a load
        self._uses_stand_ins = False  # until the first batch after a load
        self._doubted = _NONE  # They have stand-ins, and the program has drawn from the real ones since the load.
        # Written into the program's if the first batch after a load is fetched on a thread that may not swap.
        self._to_share: tuple[str, ...] = ()
        self._contested = _NONE  # The program draws from them between two batches.

    @property
    def raced_for(self) -> Names:
        """Those that the program draws from while the data's code shares them, in a thread that may not swap."""
        return _NONE if self.program.may_swap else self._contested

    def fork(self) -> DataGenerators:
        twin = object.__new__(DataGenerators)
        vars(twin).update(vars(self))
        return twin

    def imitate(self, other: DataGenerators) -> None:
        """Become like another loader's, and judge the program's seeding as that would."""
        program = self.program
        program.imitate(other.program)
        vars(self).update(vars(other), program=program)

    def set_apart(self, salt: int) -> None:
        """For a pass that is no epoch, and must not repeat the numbers of one."""
        self.own = {name: elsewhere(name, state, salt) for name, state in self.own.items()}
        self.notes = self.notes._replace(order_generator=None, drawn=tuple(sorted(GLOBAL_NAMES)))
        self._taking = _NONE

    # Running the data's code:

    def run(self, action: Callable[[T], U], argument: T) -> U:
        program = self.program
        if threading.get_ident() != program.thread:
            return self._run_shared(action, argument)
        if program.is_swapped_out:
            return action(argument)
        generators = program.generators
        programs = generators.read()
        own = self.own if len(self.own) == 3 else programs | self.own
        try:
            program.is_swapped_out = True
            if programs != own:
                generators.change(programs, own)
            return action(argument)
        finally:
            program.is_swapped_out = False
            try:
                after = generators.read()
                if after is not programs:
                    generators.change(after, programs)
            except BaseException:  # Ctrl-C must not leave the program with the data's.
                generators.write(programs)
                raise
            if after != own:
                self.advance_to(after, own)

    @contextlib.contextmanager
    def showing(self, states: States | None) -> Iterator[None]:
        program = self.program
        if program.is_swapped_out or not program.may_swap:
            yield
            return
        programs = program.generators.read()
        try:
            program.is_swapped_out = True
            program.generators.write(states or self.own)
            yield
        finally:
            program.is_swapped_out = False
            try:
                program.generators.write(programs)
            except BaseException:  # as in `run`
                program.generators.write(programs)
                raise

    def advance_to(self, after: States, before: States) -> None:
        """The data's code has drawn. If that is its first draw from a generator, the program's side moves elsewhere."""
        self.own = after
        if len(self.notes.drawn) < 3 and (first := differing(after, before).difference(self.notes.drawn)):
            self.notes = self.notes._replace(drawn=_joined(self.notes.drawn, first))
            self._taking -= first
            self._used |= first
            self.is_steady &= not self._doubts
            self._move_programs(first)
            for name in first:
                self.program.move_stand_in(name, functools.partial(elsewhere, name))

    def _run_shared(self, action: Callable[[T], U], argument: T) -> U:
        program = self.program
        if self._to_share:
            program.write({name: self.own[name] for name in self._to_share})
            self._to_share = ()
        # The model may draw meanwhile, which must not reach the next epoch's shuffle.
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
            self.notes = self.notes._replace(shared=_joined({*self.notes.shared, *drawn} - self._contested))

    def draw(self, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
        """One of torch's own draws. Returns what `make` gives, and the state of the generator that it was given."""
        programs = TorchGenerator(torch.default_generator)
        order = self.notes.order_generator
        before = order or self.own["torch"]
        is_alike = before == programs.read() and self.program.may_swap
        made = make(torch.default_generator)
        after = programs.read()
        self.program.note({"torch": after})
        if not is_alike:
            made, after = _drawn_from(before, make)
        if order is not None:
            self.notes = self.notes._replace(order_generator=after)
            _, after = _drawn_from(self.own["torch"], make)
        self.program.move_stand_in("torch", lambda state: _drawn_from(state, make)[1])
        self.own = self.own | {"torch": after}
        return made, before

    # The program's seeding:

    def take_up_seeding_at_step(self) -> None:
        """`take_up_seeding`, with short cuts for a program that has not touched the generators, or has only drawn."""
        program = self.program
        if not self.is_steady and (self._taking or self._at_load or len(self.own) < 3 or not program.may_swap):
            self.take_up_seeding(is_new_epoch=False)
            return
        stamp = program.generators.stamp()
        if stamp == program.stamp:
            return
        now = program.generators.read()
        changed = differing(now, program.left)
        if torch.initial_seed() != program.seed or any(is_freshly_seeded(name, now[name]) for name in changed):
            self.take_up_seeding(is_new_epoch=False)
            return
        self._contested |= changed
        for name in changed:
            program.changes[name] += 1
        program.left, program.stamp = now, stamp

    def take_up_seeding(self, is_new_epoch: bool) -> None:
        """Before the loader runs any of the data's code: take over each generator that the program has seeded."""
        program = self.program
        now = program.generators.read()
        changed = _NONE if now == program.left else differing(now, program.left)
        seeded = self._seeding(now).counted(is_new_epoch) if changed or self._at_load else _NONE
        # A program that restores a generator which it had just seeded gives the data no state that it lacks.
        if self._at_load is not None and now["torch"] == self.own.get("torch"):
            seeded -= {"torch"}
        if self._at_load is None or "torch" in seeded:
            program.seed = torch.initial_seed()
        if self._at_load is not None:
            seeded |= self._heed_stand_ins(now, seeded, self._at_load, is_new_epoch)
        self.own, self.notes = self._taken_over(self._as_in_saved_run(now), seeded)
        self._taking |= seeded
        self._seeded = self._seeded | {name: now[name] for name in seeded}
        if changed:
            self._came_from = {name: program.left.get(name, b"") for name in changed} | self._came_from
        if not (is_new_epoch or self._taking or self._at_load):
            self._contested |= changed
        for name in changed:
            program.changes[name] += 1
        program.note(now)
        self.is_steady = False

    def _heed_stand_ins(self, now: States, seeded: Names, at_load: States, is_new_epoch: bool) -> Names:
        """After a load. Returns those that the saved run had seeded just before its save."""
        program = self.program
        program.join_stand_ins(self.own)
        program.dismiss_stand_ins(now, seeded)
        unmoved = {each.name for each in program.stand_ins if each.state == each.saved}
        self._doubted |= {name for name in differing(now, at_load) & unmoved if not is_freshly_seeded(name, now[name])}
        still_seeded = frozenset(self._still_seeded(self._as_in_saved_run(now), is_new_epoch))
        self.notes = self.notes._replace(just_seeded={})
        return still_seeded

    def _still_seeded(self, now: States, is_new_epoch: bool) -> States:
        """Those of `notes.just_seeded` that count as seeded now. Another loader may have moved them meanwhile."""
        notes = self.notes
        names = {name for name, state in notes.just_seeded.items() if now[name] == state}
        names |= {"torch"} if initial_seed_of(now["torch"]) != notes.seed else set()
        if notes.just_seeded and is_new_epoch:
            names |= {name for name, _ in checksums_of(now).items() & notes.checksums_at_epoch.items()}
        return {name: now[name] for name in notes.just_seeded if name in names}

    def _as_in_saved_run(self, now: States) -> States:
        return now | self.program.standing_in() if self._uses_stand_ins else now

    def _seeding(self, now: States) -> Seeding:
        return Seeding(now, self.program, self.notes, self._came_from, self._at_load)

    def _taken_over(self, now: States, seeded: Names) -> tuple[States, SeedingNotes]:
        taken = seeded | (self._taking & differing(now, self.own)) | (GLOBAL_NAMES - self.own.keys())
        if not taken:
            return self.own, self.notes
        notes = self.notes._replace(drawn=_joined(set(self.notes.drawn) - taken))
        if "torch" in taken:
            notes = notes._replace(seed=initial_seed_of(now["torch"]))
        if "torch" in seeded or ("torch" in taken and "torch" in self.own):
            notes = notes._replace(order_generator=None)
        if notes.first_seed is None or (notes.epoch_seed is None and "torch" in taken):
            notes = notes._replace(first_seed=initial_seed_of(now["torch"]), built_seed=self.program.built_seed)
        return self.own | {name: now[name] for name in taken}, notes

    def _move_programs(self, names: Iterable[str], salt: int = 0) -> None:
        now = self.program.generators.read()
        self.program.write({name: elsewhere(name, now[name], salt) for name in names})

    def _use_up_seeding(self, is_new_epoch: bool = False) -> None:
        """Seeding that has not counted since a load. If it stayed, the same call an epoch later would not show."""
        if self._at_load is None:
            return
        now = self.program.generators.read()
        notes = self.notes
        seeding = self._seeding(now)
        names = seeding.of_start_up(differing(now, self.own).difference(self._seeded))
        self._guess = seeding.guessed(self._guess, frozenset(self._seeded), names, is_new_epoch)
        salt = derive_seed(*checksums_of(self.own).values())  # No earlier job has gone to the same place.
        self._move_programs(names, salt)
        if notes.epoch_seed is not None:  # The saved run's did count.
            self._seeded = self._seeded | {name: now[name] for name in self._taking.intersection(notes.not_taken_over)}
        self.program.seed = torch.initial_seed()
        self.notes = notes._replace(not_taken_over=())
        self._at_load = None

    # What the loader tells it:

    def begin_epoch(self, is_first: bool, is_nested: bool) -> None:
        """After `take_up_seeding`, and before the epoch's first draw. It `is_nested` if the last one may yet go on."""
        # One that the program has not moved stands where the loader left it, as it will after any restore.
        left = self._as_in_saved_run(self.program.left)
        found = {name: left[name] for name in _joined(self._seeded, self._came_from, self.notes.not_taken_over)}
        guess = self._guess = _NO_GUESS if is_nested else self._guess
        self._doubt(guess.repeated_by(self._seeded, True), _TAKEN_FOR_START_UP if guess.was_at_first_end else _NO_HABIT)
        self._use_up_seeding(is_new_epoch=True)
        self.notes = self.notes._replace(
            epoch_seed=self.notes.seed,
            checksums_at_first_epoch=self.notes.checksums_at_first_epoch
            or (checksums_of(self.own) if is_first else {}),
            checksums_at_epoch=checksums_of(found),
            checksums_at_last_batch=checksums_of(self._came_from),
            seeded_before_epoch=None if is_first else _joined(self._seeded),
        )
        self._contested = _NONE
        self._seeded, self._came_from = {}, {}
        if not is_first:  # A resumed run may not have started the loaders that ran in earlier epochs.
            self.program.since = next(clock)

    def take_over_again(self) -> None:
        """After the first look at a new loader, the real first epoch takes the generators over as the look did."""
        self._taking = GLOBAL_NAMES.difference(self.notes.drawn)

    def part_from_fork(self) -> None:
        """A newer pass began from here before this one had drawn, as in `zip(loader, loader)`."""
        self.own = self.own | {name: elsewhere(name, self.own[name], 1) for name in self.notes.drawn}

    def stop_taking(self) -> None:
        self._taking = _NONE

    def end_step(self, batches_before: int, state: EpochState) -> None:
        """A batch of an epoch has been made, which leads to `state`."""
        self._use_up_seeding()
        if self._guess is not _NO_GUESS:
            self._test_habits(batches_before, self._follows_load)
        self._follows_load = False
        if self._doubted or self._doubts:
            self._report_doubts(state)
        self._part_from_other_loaders()
        notes = self.notes
        if batches_before and (self._seeded or notes.seeded_steps):
            # At the run's second batch there is only one step to judge by, so one seeding counts as a habit.
            is_only_step = batches_before == 1 and notes.seeded_before_epoch is None
            seeded = {name: HABIT if is_only_step or notes.seeded_steps.get(name) else 1 for name in self._seeded}
            streaks = {name: seeded.get(name, 0) for name in _joined(notes.seeded_steps, seeded)}
            self.notes = notes._replace(seeded_steps=streaks)
        elif not batches_before and notes.seeded_before_epoch is not None:
            self.notes = notes._replace(seeded_before_epoch=_joined(notes.seeded_before_epoch, self._seeded))
        self._taking = _NONE
        self._seeded, self._came_from = {}, {}
        self._to_share = ()
        if self.notes.shared and self.program.may_swap:  # This batch has drawn from the data's own.
            self.notes = self.notes._replace(shared=())
        self._uses_stand_ins = False
        self.is_steady = not any(self.notes.seeded_steps.values())

    def _doubt(self, names: Iterable[str], message: str = _NO_HABIT) -> None:
        self._doubts = dict.fromkeys(names, message) | self._doubts

    def _test_habits(self, batches_before: int, follows_load: bool) -> None:
        """The first batch after a load is tested, and so is the next of its kind, which no start-up can reach."""
        guess = self._guess
        if batches_before:
            self._doubt(guess.before_step.difference(self._seeded) | guess.repeated_by(self._seeded, False))
            self._guess = guess if follows_load else guess._replace(before_step=_NONE)
        else:
            self._doubt(guess.before_epoch.difference(self._seeded, self.notes.seeded_before_epoch or ()))
            self._guess = guess if follows_load else guess._replace(before_epoch=_NONE)

    def _report_doubts(self, state: EpochState) -> None:
        """Once the data has used the generator. What may be harmless is logged, and is no `ResumeWarning`."""
        uses_torch = state.config.num_workers or (state.sampler and state.sampler.generator)
        used = self._used.union(self.notes.drawn, ["torch"] if uses_torch else [])
        messages = [self._doubts[name] for name in sorted(used.intersection(self._doubts))]
        if self._doubted.intersection(used, self.program.standing_in()):
            messages.append(_DRAWN_SINCE_LOAD)
        self._doubted = _NONE
        if not messages or self.program.is_copy:
            return
        self._guess, self._doubts = _NO_GUESS, {}
        if _TAKEN_FOR_START_UP in messages:
            warn_of_resume(_TAKEN_FOR_START_UP)
        else:
            logger.warning(messages[0])

    def _part_from_other_loaders(self) -> None:
        """Sets apart each generator that is yet to be drawn from, if a loader in mid-epoch has the same numbers."""
        program = self.program
        others = alive(_RUNNING) if self._taking else ()
        beside = [each.own for each in others if each.program is not program and each.ran_at > program.since]
        for name in sorted(self._taking):
            while any(is_close(name, own[name], self.own[name]) for own in beside if name in own):
                if name == "torch":  # The shuffles stay as they would be.
                    self.notes = self.notes._replace(order_generator=self.notes.order_generator or self.own[name])
                self.own = self.own | {name: elsewhere(name, self.own[name], 2)}
        self.ran_at = next(clock)
        _RUNNING[id(self)] = self

    def leave_epoch(self) -> None:
        if _RUNNING.pop(id(self), None):
            for each in self.program.stand_ins:  # A loader that begins after this is not zipped with this one.
                each.state = each.saved

    def end_epoch(self) -> None:
        if self._at_load is not None:  # It was loaded with no batch left.
            self._came_from = {}
        self._use_up_seeding()
        if self._seeded:  # after the last batch, as in a loop that takes its batches from `cycle()`
            streaks = {
                name: self.notes.seeded_steps.get(name, 0) for name in _joined(self.notes.seeded_steps, self._seeded)
            }
            self.notes = self.notes._replace(seeded_steps=streaks)
        self._taking, self._seeded = _NONE, {}
        self._uses_stand_ins = False
        self.leave_epoch()

    # Checkpoints:

    def saved(self, is_new_epoch: bool) -> tuple[States, SeedingNotes]:
        """With any seeding that the next call would find. It changes nothing."""
        if self.program.is_swapped_out:
            return self.own, self.notes_to_save()
        real = self.program.generators.read()
        if self.is_steady and real == self.program.left and not self.notes.shared:
            return self.own, self.notes
        now = self._as_in_saved_run(real)
        if self._at_load is not None and len(self.own) == 3:  # Most seeding since the load may be only the start-up.
            own = self.own | {name: now[name] for name in self._taking.intersection(self.notes.not_taken_over)}
            notes = self.notes_to_save()._replace(just_seeded=self._still_seeded(now, is_new_epoch))
            if "torch" not in self._taking and self._seeding(real).counts_new_seed(self._at_load, is_new_epoch):
                seeded_torch = notes.just_seeded | {"torch": real["torch"]}
                notes = notes._replace(
                    not_taken_over=_joined(notes.not_taken_over, seeded_torch), just_seeded=seeded_torch
                )
            return own, notes
        seeded = self._seeding(real).counted(is_new_epoch)
        own, notes = self._taken_over(now, seeded & self._taking)
        own = own | {name: now[name] for name in notes.shared if name not in self._to_share}
        unheeded = {name: real[name] for name in sorted(seeded - self._taking)}
        return own, notes._replace(not_taken_over=_joined(seeded, self._taking), just_seeded=unheeded)

    def notes_to_save(self) -> SeedingNotes:
        return (
            self.notes._replace(not_taken_over=_joined(self._seeded, self.notes.not_taken_over))
            if self._seeded
            else self.notes
        )

    def load(self, states: States, notes: SeedingNotes | None, origin: object) -> None:
        """A generator that `states` lacks is taken over. Without `notes`, this is as in a new loader."""
        self.own = {name: state for name, state in states.items() if name in GLOBAL_NAMES}
        self.notes = notes or SeedingNotes()
        pending = self.own.keys() & self.notes.not_taken_over
        self._taking = frozenset(pending - self.notes.just_seeded.keys())
        self._contested = self._doubted = self._used = _NONE
        self._seeded, self._came_from = {}, {}
        self._guess, self._doubts, self._follows_load = Guess.of(self.notes), {}, True
        self._to_share = _joined(self.notes.shared, self.notes.drawn)
        self._at_load = None
        self._uses_stand_ins = bool(pending)
        self.is_steady = False
        self.program.stand_in_for(
            {name: self.notes.just_seeded.get(name) or self.own[name] for name in pending}, origin
        )
        if notes is not None:
            self._at_load = self.program.generators.read()
            self.program.seed = notes.last_seed
            self.program.note(self._at_load)


def _drawn_from(state: bytes, make: Callable[[torch.Generator], T]) -> tuple[T, bytes]:
    generator = generator_at(state)
    return make(generator), TorchGenerator(generator).read()


def _joined(*groups: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set().union(*groups)))
