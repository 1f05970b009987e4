"""Reads one shard, and finds its place in it again.

A reader may let the global generators decide which sample comes next, by shuffling or by filtering. Counting
samples finds the same place only if it draws the same numbers, whatever else has drawn meanwhile. So each shard
has generators of its own, which stand in for the global ones while its reader runs. That costs time at every
sample, so it is kept up only for those that the reader has drawn from by its first.

The dataset's private generators run on from shard to shard, so a bookmark notes where they stood as its shard began.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from ..checkpoint.fingerprint import fingerprint, widened
from ..checkpoint.generators import States, WorkerGenerators
from ..checkpoint.migrate import is_first_sample
from ..checkpoint.shards import Bookmark
from ..engine.messages import END
from ..engine.pools.heartbeat import busy_is_progress
from ..engine.user_state.private_generators import PrivateGenerators
from ..engine.worker.context import current_sample, running
from ..engine.worker.replay import replay
from ..engine.worker.shard_context import OneReader, UnguardedReader
from ..errors import DATA_ERRORS, ShardUnavailable, StateError, warn_of_resume
from ..protocols import is_stateful
from .faults import UnreadableShard
from .lines import JsonLines, TextLines
from .parquet import ParquetRows
from .shards import Shards
from .splitting import refuse_split_behind, refuse_split_of_shard

_NEVER_SPLIT = (JsonLines, TextLines, ParquetRows)  # Hiding the workers from them would only cost time.

_ROWS_MAY_DIFFER = (
    "Documents may be repeated and lost: a stream has fewer shards than readers, so its rows are dealt, but `read` "
    "is not repeatable. Have it give the same rows everywhere, or split the data further."
)


def mismatch(what: str) -> None:
    if running.context is None or not running.context.best_effort:
        raise StateError(
            f"cannot resume exactly: {what}. Restore the data, or make `read` repeatable, or give its iterator "
            'state_dict() and load_state_dict(), or pass resume="best_effort" to go on regardless'
        )
    warn_of_resume(f"This resume is not exact: {what}.")


def start_of(position: int, seed: int) -> Bookmark:
    bookmark = Bookmark(
        position=position,
        seed=seed,
        taken=0,
        reader=None,
        generators={},
        first=None,
        private={},
        checksum=0,
        is_whole=True,
    )
    if running.context is not None and running.context.reads_unguarded:
        del bookmark["is_whole"]  # type: ignore[misc]  # A replay must give the very state that was saved.
    return bookmark


class Reading:
    """One shard, whose `bookmark` always leads to the next sample. It is opened when a sample is first asked for."""

    def __init__(self, shards: Shards, index: int, bookmark: Bookmark, is_shared: bool = False) -> None:
        """One that `is_shared` has other readers, who must find its rows in the same order."""
        self._is_shared = is_shared
        self.is_spent = False  # an error has ended it
        self._shards = shards
        self.index = index
        self._bookmark = bookmark.copy()
        self.taken = bookmark["taken"]
        self._parked = bookmark["generators"]
        self._checksum = bookmark.get("checksum")
        self._samples: Any = None
        self._has_state = False
        self._generators = _worker_generators()
        seed = bookmark["seed"] if is_shared else None
        self._one_reader = OneReader(shards.are_dealt_to_ranks, seed) if bookmark.get("is_whole") else UnguardedReader()

    def next(self) -> Any:
        """The next sample, or `END`."""
        return self._next() if type(self._samples) in _NEVER_SPLIT else self._one_reader.run(self._next)

    def _next(self) -> Any:
        if self._samples is None and (self.taken or self._bookmark["reader"] is not None):
            with busy_is_progress():  # A reader may find its place only at the next sample.
                self._find_place()
                return self._next()
        try:
            if self._samples is None:
                sample = self._begin_shared() if self._is_shared else self._from_seed(self._begin)
            elif self._parked:
                sample = self._draw_next()
            else:
                sample = next(self._samples, END)
        except ShardUnavailable:
            if not is_stateful(self._samples):
                self._samples = None  # The next try opens the shard again, and counts its way back here.
            raise
        except DATA_ERRORS as error:
            # A generator that has raised is finished, and counting cannot lead any other reader past an error.
            self.is_spent = not is_stateful(self._samples)
            if self.is_spent and not isinstance(error, UnreadableShard):
                note = f"Reading on passes over the rest of {self._shards.describe(self.index)}."
                vars(error).setdefault("__notes__", []).append(note)
            raise
        self.taken += 1
        if not (self._has_state or self._checksum is None or sample is END):
            self._checksum = fingerprint(sample, self._checksum)
        return sample

    def bookmark(self) -> Bookmark:
        bookmark = self._bookmark.copy()
        bookmark["taken"] = self.taken
        bookmark["checksum"] = self._checksum
        if is_stateful(self._samples):
            bookmark["reader"] = self._samples.state_dict()
            bookmark["generators"] = self._parked
        return bookmark

    def _open(self) -> Iterator[Any]:
        samples = self._shards.read(self.index)
        if type(samples) in _NEVER_SPLIT:
            self._one_reader.close()
        elif self._one_reader.hides_ranks and isinstance(samples, IterableDataset):
            refuse_split_of_shard(samples)
        return iter(samples)

    def _find_place(self) -> None:
        try:
            with _private_generators_at(self._bookmark.get("private", {})):
                self._from_seed(self._reopen)
        except (FileNotFoundError, UnreadableShard):
            self.is_spent = True  # After any other error the place is kept for another try.
            raise

    def _from_seed(self, action: Callable[[States], Any]) -> Any:
        self._generators = _worker_generators()  # A state may have been loaded in another thread.
        generators = self._generators
        outside = generators.read()
        try:
            generators.seed(self._bookmark["seed"])
            return action(generators.read())
        finally:
            generators.write(outside)

    def _draw_next(self) -> Any:
        generators = self._generators
        outside = generators.read(self._parked)
        try:
            generators.write(self._parked)
            return next(self._samples, END)
        finally:
            self._parked = generators.read(self._parked)
            generators.write(outside)

    def _moved_from(self, seeded: States) -> States:
        return {name: state for name, state in self._generators.read().items() if state != seeded[name]}

    def _begin_shared(self) -> Any:
        sample = self._from_seed(self._begin)
        if not self._has_state:
            private = _private_generators()
            with private.kept() if private else contextlib.nullcontext():
                again = self._from_seed(lambda _: next(self._open(), END))
            if fingerprint(again) != fingerprint(sample):
                (running.context.say if running.context else warn_of_resume)(_ROWS_MAY_DIFFER)
        return sample

    def _begin(self, seeded: States) -> Any:
        if (private := _private_generators()) is not None:
            self._bookmark["private"] = private.read()
        self._samples = self._open()
        self._has_state = is_stateful(self._samples)
        try:
            sample = next(self._samples, END)
        finally:
            self._parked = self._moved_from(seeded)
        if self._one_reader.hides_ranks:
            refuse_split_behind(self._samples)
        if sample is not END and not is_stateful(self._samples):
            self._bookmark["first"] = widened(fingerprint(sample), 1)  # as `is_first_sample` reads it
        return sample

    def _reopen(self, seeded: States) -> None:
        samples: Any = self._open()
        if self._bookmark["reader"] is not None and is_stateful(samples):
            samples.load_state_dict(self._bookmark["reader"])
            self._parked = {name: state for name, state in self._parked.items() if name in seeded}
        else:
            self._skip(samples, seeded)
        self._samples = samples
        self._has_state = is_stateful(samples)

    def _skip(self, samples: Any, seeded: States) -> None:
        shard = self._shards.describe(self.index)
        if self._bookmark["reader"] is not None:
            mismatch(f"the state has a position for the reader of {shard}, which has no load_state_dict() now")
        own: States = {}
        private = _read_private()

        def make(step: int) -> Any:
            sample = next(samples, END)
            if not step and sample is not END:
                own.update(self._moved_from(seeded))
                if (first := self._bookmark["first"]) is not None and not is_first_sample(first, sample):
                    mismatch(f"{shard} begins with another sample than it did when the state was saved")
            return sample

        found = replay(make, self.taken, f"samples of {shard}")
        # Other code draws between samples from any generator but the shard's own, so what those gave cannot recur.
        is_repeatable = self._moved_from(seeded).keys() <= own.keys() and private == _read_private()
        saved = self._checksum if is_repeatable else None
        if problem := found.problem(saved):
            mismatch(problem)
        if (gap := found.gap()) and running.context is not None:
            running.context.say(gap)
        self._checksum = None if saved is None else found.checksum
        self._parked = self._generators.read(own)


def _private_generators() -> PrivateGenerators | None:
    context = running.context
    return None if context is None or running.reads_ahead else context.private


def _read_private() -> States:
    private = _private_generators()
    return {} if private is None else private.read()


@contextlib.contextmanager
def _private_generators_at(states: States) -> Iterator[None]:
    private = _private_generators()
    if private is None or not states:
        yield
        return
    with private.kept():
        private.write(states)
        yield


def _worker_generators() -> WorkerGenerators:
    """The global ones, or a thread worker's own."""
    if running.reads_ahead:  # Borrowing them would disturb their owner.
        return WorkerGenerators(torch.Generator())
    context = running.context
    if context is None and (reader := current_sample.get()) is not None:
        context = reader.context
    info = context.info if context else None
    if info is None or info.generator is torch.default_generator:
        return WorkerGenerators()
    return WorkerGenerators(info.generator)
