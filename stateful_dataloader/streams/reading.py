"""Reads one shard, and finds its place in it again."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..engine.worker_info import get_worker_info, running
from ..errors import ResumeWarning, StateError
from ..state.fingerprint import fingerprint
from ..state.generators import GeneratorSet, WorkerGenerators
from ..state.protocol import is_stateful
from ..state.shares import Bookmark
from .shards import Shards

END: Any = object()


def lane_generators() -> GeneratorSet:
    """Those that `read` may draw from: the global ones, or a thread worker's own."""
    info = get_worker_info()
    return WorkerGenerators(None if info is None or info.generator is torch.default_generator else info.generator)


@contextlib.contextmanager
def rehearsal() -> Iterator[GeneratorSet]:
    """Going over old ground leaves the generators as they were."""
    generators = lane_generators()
    states = generators.read()
    try:
        yield generators
    finally:
        generators.write(states)


def mismatch(what: str) -> None:
    if running.lane is None or not running.lane.best_effort:
        raise StateError(
            f"cannot resume exactly: {what}. Restore the data, or make `read` repeatable, or give its iterator "
            'state_dict() and load_state_dict(), or pass resume="best_effort" to go on regardless'
        )
    warnings.warn(f"This resume is not exact: {what}.", ResumeWarning, stacklevel=2)


def start_of(position: int) -> Bookmark:
    return Bookmark(position=position, taken=0, reader=None, first=None, drawn={})


class Reading:
    """The shard is opened when a sample is first asked for."""

    def __init__(self, shards: Shards, index: int, bookmark: Bookmark) -> None:
        self.is_spent = False  # an error has ended it
        self._shards, self._index, self._bookmark = shards, index, bookmark.copy()
        self._taken = bookmark["taken"]
        self._samples: Any = None

    def next(self) -> Any:
        """The next sample, or `END`."""
        if self._samples is None and (self._taken or self._bookmark["reader"] is not None):
            self._samples = self._reopen()  # If this fails, the place is kept for another try.
        try:
            sample = self._begin() if self._samples is None else next(self._samples, END)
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
        return bookmark

    def _begin(self) -> Any:
        # A reader that shuffles its shard does so by its first sample, and must do it alike on resume.
        generators = lane_generators()
        before = generators.read()
        try:
            self._samples = iter(self._shards.read(self._index))
            sample = next(self._samples, END)
        finally:
            after = generators.read()
            self._bookmark["drawn"] = {name: state for name, state in before.items() if state != after[name]}
        if sample is not END and not is_stateful(self._samples):
            self._bookmark["first"] = fingerprint(sample)
        return sample

    def _reopen(self) -> Iterator[Any]:
        with rehearsal() as generators:
            generators.write(self._bookmark["drawn"])
            samples: Any = iter(self._shards.read(self._index))
            if self._bookmark["reader"] is not None and is_stateful(samples):
                samples.load_state_dict(self._bookmark["reader"])
            else:
                self._skip(samples)
        return samples  # type: ignore[no-any-return]

    def _skip(self, samples: Iterator[Any]) -> None:
        shard = self._shards.describe(self._index)
        if self._bookmark["reader"] is not None:
            mismatch(f"the state has a position for the reader of {shard}, which has no load_state_dict() now")
        for found in range(self._taken):
            if (sample := next(samples, END)) is END:
                return mismatch(f"{shard} has {found} samples, and {self._taken} had been read when it was saved")
            if not found and self._bookmark["first"] not in (None, fingerprint(sample)):
                mismatch(f"{shard} begins with another sample than it did when the state was saved")
