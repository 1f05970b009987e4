"""Reads one shard, and finds its place in it again.

A reader may let the global generators decide which sample comes next, by shuffling or by filtering. Counting
samples finds the same place only if it draws the same numbers, whatever else has drawn meanwhile. So each shard
has generators of its own, which stand in for the global ones while its reader runs. That costs time at every
sample, so it is kept up only for those that the reader has drawn from by its first.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.generators import States, WorkerGenerators
from ..checkpoint.shards import Bookmark
from ..engine.worker.context import get_worker_info, running
from ..errors import ResumeWarning, StateError
from ..protocols import is_stateful
from .shards import Shards

END: Any = object()


def mismatch(what: str) -> None:
    if running.context is None or not running.context.best_effort:
        raise StateError(
            f"cannot resume exactly: {what}. Restore the data, or make `read` repeatable, or give its iterator "
            'state_dict() and load_state_dict(), or pass resume="best_effort" to go on regardless'
        )
    warnings.warn(f"This resume is not exact: {what}.", ResumeWarning, stacklevel=2)


class Reading:
    """One shard, whose `bookmark` always leads to the next sample. It is opened when a sample is first asked for."""

    def __init__(self, shards: Shards, index: int, bookmark: Bookmark) -> None:
        self.is_spent = False  # an error has ended it
        self._shards = shards
        self._index = index
        self._bookmark = bookmark.copy()
        self._taken = bookmark["taken"]
        self._parked = bookmark["generators"]
        self._samples: Any = None
        self._generators = _worker_generators()

    def next(self) -> Any:
        """The next sample, or `END`."""
        if self._samples is None and (self._taken or self._bookmark["reader"] is not None):
            self._from_seed(self._reopen)  # If this fails, the place is kept for another try.
        try:
            if self._samples is None:
                sample = self._from_seed(self._begin)
            elif self._parked:
                sample = self._draw_next()
            else:
                sample = next(self._samples, END)
        except Exception:
            # A generator that has raised is finished, and counting cannot lead any other reader past an error.
            self.is_spent = not is_stateful(self._samples)
            raise
        self._taken += 1
        return sample

    def bookmark(self) -> Bookmark:
        bookmark = self._bookmark.copy()
        bookmark["taken"] = self._taken
        if is_stateful(self._samples):
            bookmark["reader"] = self._samples.state_dict()
            bookmark["generators"] = self._parked
        return bookmark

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

    def _begin(self, seeded: States) -> Any:
        self._samples = iter(self._shards.read(self._index))
        try:
            sample = next(self._samples, END)
        finally:
            self._parked = self._moved_from(seeded)
        if sample is not END and not is_stateful(self._samples):
            self._bookmark["first"] = fingerprint(sample)
        return sample

    def _reopen(self, seeded: States) -> None:
        samples: Any = iter(self._shards.read(self._index))
        if self._bookmark["reader"] is not None and is_stateful(samples):
            samples.load_state_dict(self._bookmark["reader"])
            self._parked = {name: state for name, state in self._parked.items() if name in seeded}
        else:
            self._skip(samples, seeded)
        self._samples = samples

    def _skip(self, samples: Any, seeded: States) -> None:
        shard = self._shards.describe(self._index)
        if self._bookmark["reader"] is not None:
            mismatch(f"the state has a position for the reader of {shard}, which has no load_state_dict() now")
        own: States = {}
        for found in range(self._taken):
            sample = next(samples, END)
            if sample is END:
                mismatch(f"{shard} has {found} samples, and {self._taken} had been read when it was saved")
                break
            if not found:
                own = self._moved_from(seeded)
                if self._bookmark["first"] not in (None, fingerprint(sample)):
                    mismatch(f"{shard} begins with another sample than it did when the state was saved")
        self._parked = self._generators.read(own)


def _worker_generators() -> WorkerGenerators:
    """The global ones, or a thread worker's own."""
    if running.reads_ahead:  # Borrowing them would disturb their owner.
        return WorkerGenerators(torch.Generator())
    info = get_worker_info()
    if info is None or info.generator is torch.default_generator:
        return WorkerGenerators()
    return WorkerGenerators(info.generator)
