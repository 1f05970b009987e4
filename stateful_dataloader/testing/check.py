"""Runs a loader unbroken, then resumes a new one from many points of that run, and compares."""

from __future__ import annotations

import io
import itertools
import logging
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ..checkpoint.codec import decode, encode
from ..checkpoint.generators import WorkerGenerators
from ..checkpoint.records import Saved
from ..errors import StateError, check_integer, logger
from ..loader import StatefulDataLoader
from ..protocols import is_stateful
from .batches import Batch, record
from .causes import Evidence, likely_cause

Loader = StatefulDataLoader[Any]


class Cut(NamedTuple):
    """A point at which a state is saved."""

    epoch: int
    batches: int  # delivered in that epoch
    after_loop: bool = False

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
    """What `check_resume` checked, when all of it was exact.

    Attributes:
        cuts: The points that it resumed from.
        batches: Those of the unbroken run.
        reached_end: Whether no epoch was longer than `max_batches`.
        longest_replay: The most batches that a resume loaded again.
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
    """The check cannot be run as asked."""


class _Run(NamedTuple):
    """What one run of a loader gave, in order. Its states are bytes, so nothing later can change them."""

    batches: list[Batch]
    states: dict[Cut, bytes]
    ended: set[int]  # the epochs that were read to their end


def check_resume(
    make_loader: Callable[[], Loader], *, epochs: int = 2, cuts: int = 8, max_batches: int = 200, set_epoch: bool = True
) -> ResumeReport:
    """Check that a loader resumes exactly: run it unbroken, resume it from many points, and compare every batch.

    Each resume runs to the end, so use a small sample of your data. Resumed runs start under other global seeds, so if
    your dataset depends on one, set it in `make_loader`. The caller's generators are left as they were.

    It checks the state alone, so it also reports a lossy stream that a real resume would mend by a long replay.

    All runs share one process. So state that is kept in a module or a class, or an order that depends on string
    hashing, can get through here and fail in a real restart.

    Args:
        make_loader: Builds the loader, its dataset and its sampler anew, as a restarted program would.
        epochs: How many to run.
        cuts: How many points in each epoch to resume from, besides its end and the start of the run.
        max_batches: The run stops if an epoch is longer than this, so an endless stream can be checked.
        set_epoch: Whether the loop calls `loader.set_epoch` before each epoch.

    Raises:
        ResumeMismatch: A resumed run differed.
    """
    try:
        epochs = check_integer("epochs", epochs, least=1)
        cuts = check_integer("cuts", cuts, least=1)
        max_batches = check_integer("max_batches", max_batches, least=1)
    except ValueError as error:
        raise SetupError(str(error)) from None
    generators = WorkerGenerators()
    states = generators.read()
    logger.addFilter(_is_news)
    try:
        return _Check(make_loader, epochs, max_batches, set_epoch).run(cuts)
    finally:
        logger.removeFilter(_is_news)
        generators.write(states)


def _is_news(entry: logging.LogRecord) -> bool:
    return "has no batch left" not in str(entry.msg)  # The check saves on an epoch's last batch on purpose.


class _Check:
    """Every run gets a newly built loader, so only a saved state can carry anything from one to the next."""

    def __init__(self, make_loader: Callable[[], Loader], epochs: int, max_batches: int, set_epoch: bool) -> None:
        self._make_loader = make_loader
        self._set_epoch = set_epoch
        self._epochs = epochs
        self._max_batches = max_batches
        self._seeds = itertools.count(1)
        self._last_dataset: object = None

    def run(self, cuts_per_epoch: int) -> ResumeReport:
        trial = self._train(self._build(seed=0), _START, ())
        if not trial.batches:
            raise SetupError("the loader gave no batch, so there is nothing to check")
        cuts = _choose_cuts(trial, cuts_per_epoch)
        unbroken = self._train(self._build(seed=0), _START, cuts)
        self._unbroken = unbroken
        self._is_repeatable = trial.batches == unbroken.batches
        checked = 0
        for cut, state in unbroken.states.items():
            if cut == _START and not self._is_repeatable:
                continue  # What has yet to be drawn cannot be in a state.
            # Some states are right once and wrong after that, such as a count that starts again at a load.
            save_at = [Cut(cut.epoch, cut.batches + 1)] if cut.batches % 2 else []
            again = self._resume(cut, state, str(cut), save_at)
            for later, later_state in again.states.items():
                self._resume(later, later_state, f"{later}, in a run that had itself resumed {cut}", save_at=())
            checked += 1 + len(again.states)
        replay = max(map(_replayed, unbroken.states.values()))
        return ResumeReport(checked, len(unbroken.batches), len(unbroken.ended) == self._epochs, replay)

    def _build(self, seed: int) -> Loader:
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

    def _train(self, loader: Loader, start: Cut, save_at: Collection[Cut]) -> _Run:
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
        # Another seed, since a restarted program need not set one.
        loader = self._build(0 if cut == _START else next(self._seeds))
        try:
            loader.load_state_dict(_without_witnesses(_read(state)))
            resumed = self._train(loader, cut, save_at)
        except Exception as error:
            what = f"The resumed run raised {type(error).__name__}: {error}".splitlines()[0]
            raise self._mismatch(where, what, None) from error
        for epoch in range(cut.epoch + cut.after_loop, self._epochs):
            unbroken = _of_epoch(self._unbroken, epoch)
            done = cut.batches if epoch == cut.epoch else 0
            expected = unbroken[done:]
            found = _of_epoch(resumed, epoch)
            if expected != found:
                evidence = Evidence(unbroken[:done], expected, found, epoch > cut.epoch, epoch in self._unbroken.ended)
                raise self._mismatch(where, _first_difference(expected, found), evidence)
        return resumed

    def _mismatch(self, where: str, what: str, evidence: Evidence | None) -> ResumeMismatch:
        cause = likely_cause(evidence, self._build(seed=0), self._is_repeatable)
        return ResumeMismatch(f"Resume is not exact from a state saved {where}.\n{what}\nLikely cause: {cause}")


def _choose_cuts(run: _Run, per_epoch: int) -> set[Cut]:
    """An epoch's first and last batches, its end, and points spread between."""
    cuts = {_START} | {Cut(epoch, 0, after_loop=True) for epoch in run.ended}
    for epoch, last in {batch.epoch: batch.number for batch in run.batches}.items():
        steps = min(per_epoch, last)
        cuts.update(Cut(epoch, 1 + (last - 1) * step // max(1, steps - 1)) for step in range(steps))
    return cuts


def _without_witnesses(state: Any) -> Any:
    """A resume's own check would mend a lossy stream by a long replay, and so hide the flaw that is looked for."""
    [checkpoint] = decode(state).checkpoints
    return encode(Saved((checkpoint.without_check_batches(),)))


def _read(state: bytes) -> Any:
    return torch.load(io.BytesIO(state), weights_only=False)  # It was written here, and may hold the user's classes.


def _replayed(state: bytes) -> int:
    try:
        (checkpoint,) = decode(_read(state)).checkpoints
    except StateError:
        return 0  # A subclass has wrapped it.
    return checkpoint.state.steps_to_replay


def _of_epoch(run: _Run, epoch: int) -> list[Batch]:
    return [batch for batch in run.batches if batch.epoch == epoch]


def _first_difference(expected: list[Batch], found: list[Batch]) -> str:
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
