"""Runs a loader unbroken, then resumes a new loader from many points of that run, and compares the batches.

A point at which a state is saved is a *cut*. For an epoch of 10 batches and `cuts=4`, the cuts are after batches 1, 4,
7 and 10, and after the loop. One more is before the run's first batch.
"""

from __future__ import annotations

import io
import itertools
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ..checkpoint.codec import decode, encode, is_state
from ..checkpoint.generators import WorkerGenerators
from ..checkpoint.records import Saved
from ..errors import check_integer, logger
from ..loader import StatefulDataLoader
from ..protocols import is_stateful
from .batches import Batch, record
from .causes import Divergence, likely_cause

Loader = StatefulDataLoader[Any]


class Cut(NamedTuple):
    """A point in a run at which a state is saved, to be resumed from."""

    epoch: int
    batches: int  # how many the loader had delivered in that epoch
    after_loop: bool = False  # The state is saved after the epoch's loop has ended, and `batches` is 0.

    def __str__(self) -> str:
        if self.after_loop:
            return f"after the end of epoch {self.epoch}"
        if self.batches:
            return f"after batch {self.batches} of epoch {self.epoch}"
        return "before the first batch"


_START = Cut(0, 0)


class ResumeMismatch(AssertionError):
    """A resumed run differed from the unbroken one. The message shows the first difference, and its likely cause."""


class ResumeReport(NamedTuple):
    """What `check_resume` checked. It is returned only if every resume was exact.

    Attributes:
        cuts: The number of points that were resumed from.
        batches: The number of batches in the unbroken run.
        reached_end: Whether every epoch was read to its end, which is so unless one was longer than `max_batches`.
        longest_replay: The most batches that one resume had to load again to find its position.
    """

    cuts: int
    batches: int
    reached_end: bool
    longest_replay: int

    def __str__(self) -> str:
        text = f"Resume is exact at all {self.cuts} cuts of a run of {self.batches} batches."
        if not self.reached_end:
            text += " The run was stopped there, so the end of an epoch was not checked."
        if self.longest_replay:
            text += f" A resume replayed up to {self.longest_replay} of them."
        return text


class SetupError(ValueError):
    """The arguments or the loader would make the check meaningless, so it was not run."""


class _Run(NamedTuple):
    """The batches that one run of a loader gave, and the states that were saved on the way."""

    batches: list[Batch]
    states: dict[Cut, bytes]  # as `torch.save` wrote them, so that the rest of the run cannot change them
    ended: set[int]  # the epochs that were read to their end


def check_resume(
    make_loader: Callable[[], Loader], *, epochs: int = 2, cuts: int = 8, max_batches: int = 200, set_epoch: bool = True
) -> ResumeReport:
    """Check that a loader resumes exactly: run it unbroken, resume it from many points, and compare every batch.

    Each resumed run goes on to the end, so use a small sample of your data. Resumed runs start under different global
    seeds, so if your dataset depends on one, set it in `make_loader`. The caller's random generators are left as they
    were.

    This checks the saved state alone. If a stream's `state_dict()` leaves something out, a real resume may notice that
    and recover by replaying the epoch, which is slow. Here it is reported as a mismatch.

    All runs share one process. So state that is kept in a module or a class, or an order that depends on string
    hashing, can pass here and fail in a real restart.

    Args:
        make_loader: A function that builds the loader, its dataset and its sampler anew, as a restarted script would.
        epochs: How many epochs to run.
        cuts: How many points in each epoch to resume from, besides its end and the start of the run.
        max_batches: The run stops if an epoch has more batches than this, so an endless stream can be checked.
        set_epoch: Whether the loop calls `loader.set_epoch` before each epoch.

    Raises:
        ResumeMismatch: If a resumed run differed from the unbroken one.
    """
    try:
        epochs = check_integer("epochs", epochs, least=1)
        cuts = check_integer("cuts", cuts, least=1)
        max_batches = check_integer("max_batches", max_batches, least=1)
    except ValueError as error:
        raise SetupError(str(error)) from None
    generators = WorkerGenerators()
    states = generators.read()
    logger.addFilter(_is_unexpected)
    try:
        return _Check(make_loader, epochs, max_batches, set_epoch).run(cuts)
    finally:
        logger.removeFilter(_is_unexpected)
        generators.write(states)


def _is_unexpected(entry: logging.LogRecord) -> bool:
    """A logging filter that drops the warning that a resumed epoch is empty.

    `check_resume` saves at each epoch's last batch on purpose, so that warning is expected.
    """
    return "has no batch left" not in str(entry.msg)


class _Check:
    """One call of `check_resume`. Each run gets a new loader, so that only a saved state can carry anything over."""

    def __init__(self, make_loader: Callable[[], Loader], epochs: int, max_batches: int, set_epoch: bool) -> None:
        self._make_loader = make_loader
        self._set_epoch = set_epoch
        self._epochs = epochs
        self._max_batches = max_batches
        self._seeds = itertools.count(1)
        self._last_dataset: object = None
        self._unbroken = _Run([], {}, set())  # what every resumed run is compared with
        self._is_repeatable = True  # whether two unbroken runs gave the same batches

    def run(self, cuts_per_epoch: int) -> ResumeReport:
        # A first run shows how long the epochs are, so that the points to save at (the cuts) can be spread over them.
        trial = self._iterate(self._build(seed=0), _START, ())
        if not trial.batches:
            raise SetupError("the loader gave no batch, so there is nothing to check")
        cuts = _choose_cuts(trial, cuts_per_epoch)
        unbroken = self._iterate(self._build(seed=0), _START, cuts)
        self._unbroken = unbroken
        self._is_repeatable = trial.batches == unbroken.batches
        checked = 0
        for cut, state in unbroken.states.items():
            if cut == _START and not self._is_repeatable:
                # Two unbroken runs differ, so the data is unseeded. A state from before the first batch cannot fix
                # random choices that are made only later, so resuming from it could not match.
                continue
            # Some bugs show only at a second resume, as when a dataset saves a count that it restarts from 0 at a load.
            # So every run that resumes at an odd batch number saves one batch later, and that state is resumed too.
            save_at = [Cut(cut.epoch, cut.batches + 1)] if cut.batches % 2 else []
            again = self._resume(cut, state, str(cut), save_at)
            for later, later_state in again.states.items():
                self._resume(later, later_state, f"{later}, in a run that had itself resumed {cut}", save_at=())
            checked += 1 + len(again.states)
        replay = max(_batches_replayed(_read(state)) for state in unbroken.states.values())
        return ResumeReport(checked, len(unbroken.batches), len(unbroken.ended) == self._epochs, replay)

    def _build(self, seed: int) -> Loader:
        """Seed the global generators, call `make_loader`, and refuse a loader that cannot be checked."""
        WorkerGenerators().seed(seed)
        loader = self._make_loader()
        if not isinstance(loader, StatefulDataLoader):
            kind = f"{type(loader).__module__}.{type(loader).__qualname__}"
            raise SetupError(f"expected the function to return a stateful_dataloader.StatefulDataLoader, got {kind}")
        dataset = loader.dataset
        can_change = is_stateful(dataset) or isinstance(dataset, torch.utils.data.IterableDataset)
        if dataset is self._last_dataset and can_change:
            raise SetupError("the function must build its dataset anew, or a resume would profit from the run before")
        if loader.num_workers and not loader.in_order:
            raise SetupError("with in_order=False no two runs have the same order; check with in_order=True")
        self._last_dataset = dataset
        return loader

    def _iterate(self, loader: Loader, start: Cut, save_at: Collection[Cut]) -> _Run:
        """Run `loader` from `start`, its present position. Record each batch, and a state at each of `save_at`."""
        run = _Run([], {}, set())

        def reach(cut: Cut) -> None:
            if cut in save_at:
                file = io.BytesIO()
                torch.save(loader.state_dict(), file)
                run.states[cut] = file.getvalue()

        with loader:
            reach(start)
            for epoch in range(start.epoch + start.after_loop, self._epochs):
                if self._set_epoch:
                    loader.set_epoch(epoch)
                number = start.batches if epoch == start.epoch else 0
                for batch in loader:
                    if number == self._max_batches:
                        return run
                    number += 1
                    run.batches.append(record(batch, epoch, number))
                    reach(Cut(epoch, number))
                run.ended.add(epoch)
                reach(Cut(epoch, 0, after_loop=True))
        return run

    def _resume(self, cut: Cut, state: bytes, where: str, save_at: Collection[Cut]) -> _Run:
        """Resume a new loader from the `state` saved at `cut`, and raise `ResumeMismatch` if any batch differs.

        `where` describes the point of the save, for that error's message.
        """
        # Seed the global generators differently from the unbroken run, since a restarted script need not seed them.
        # The exception is a state from before the first batch, where the order still depends on the script's seed, 0.
        loader = self._build(0 if cut == _START else next(self._seeds))
        try:
            loader.load_state_dict(_without_check_batches(_read(state)))
            resumed = self._iterate(loader, cut, save_at)
        except Exception as error:
            what = f"The resumed run raised {type(error).__name__}: {error}".splitlines()[0]
            raise self._mismatch(where, what, None) from error
        for epoch in range(cut.epoch + cut.after_loop, self._epochs):
            unbroken = _batches_of_epoch(self._unbroken, epoch)
            done = cut.batches if epoch == cut.epoch else 0
            expected = unbroken[done:]
            found = _batches_of_epoch(resumed, epoch)
            if expected != found:
                divergence = Divergence(
                    unbroken[:done], expected, found, epoch > cut.epoch, epoch in self._unbroken.ended
                )
                raise self._mismatch(where, _first_difference(expected, found), divergence)
        return resumed

    def _mismatch(self, where: str, what: str, divergence: Divergence | None) -> ResumeMismatch:
        cause = likely_cause(divergence, self._is_repeatable)
        return ResumeMismatch(f"Resume is not exact from a state saved {where}.\n{what}\nLikely cause: {cause}")


def _choose_cuts(run: _Run, per_epoch: int) -> set[Cut]:
    """Return the points to save at: the run's start, each epoch's end, and `per_epoch` spread over each epoch."""
    cuts = {_START} | {Cut(epoch, 0, after_loop=True) for epoch in run.ended}
    for epoch, last in {batch.epoch: batch.number for batch in run.batches}.items():
        steps = min(per_epoch, last)
        cuts.update(Cut(epoch, 1 + (last - 1) * step // max(1, steps - 1)) for step in range(steps))
    return cuts


def _without_check_batches(state: Any) -> Any:
    """Return `state` without its checksums of delivered batches, which a resume verifies by making the batches again.

    With those checksums, the loader would notice a stream's incomplete state and recover by reading the epoch again.
    That would hide the very flaw that `check_resume` looks for.
    """
    # A subclass of the loader may add keys to the state, or nest it in a dict of its own.
    if is_state(state):
        [checkpoint] = decode(state).checkpoints
        return {**state, **encode(Saved((checkpoint.without_check_batches(),)))}
    if type(state) is dict:
        return {key: _without_check_batches(value) for key, value in state.items()}
    return state


def _read(state: bytes) -> Any:
    return torch.load(io.BytesIO(state), weights_only=False)  # Our own bytes, which may hold users' classes.


def _batches_replayed(state: Any) -> int:
    """Return how many batches a resume from `state` makes again to find its position."""
    if is_state(state):
        return decode(state).checkpoints[0].state.steps_to_replay
    return sum(map(_batches_replayed, state.values())) if type(state) is dict else 0


def _batches_of_epoch(run: _Run, epoch: int) -> list[Batch]:
    return [batch for batch in run.batches if batch.epoch == epoch]


def _first_difference(expected: list[Batch], found: list[Batch]) -> str:
    """Describe the first batch at which two lists differ, with the values of the first field that differs in it."""
    for ours, theirs in zip(expected, found, strict=False):
        paths = ours.differing_fields(theirs)
        if not paths:
            continue
        lines = [f"Batch {ours.number} of epoch {ours.epoch} is the first that differs, in {paths[0]}:"]
        for name, batch in (("unbroken", ours), ("resumed ", theirs)):
            field = batch.fields.get(paths[0])
            shown = f"{field.shown} ({field.layout})" if field else "missing"
            lines.append(f"  {name}  {shown}")
        return "\n".join(lines)
    if len(expected) > len(found):
        odd = expected[len(found)]
        how = "is missing from"
    else:
        odd = found[len(expected)]
        how = "comes only in"
    return f"Batch {odd.number} of epoch {odd.epoch} {how} the resumed run."
