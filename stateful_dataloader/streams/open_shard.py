"""Reads one shard of a `ShardedStream`, and finds the place in it again after a resume.

The place is a `Bookmark`. If the iterator that `read` returns is `Stateful`, the bookmark holds its state. Otherwise it
holds a count and a checksum: to resume after 300 samples, we call `read` again, drop 300, and compare the checksums.

Counting finds the same place only if `read` draws the same random numbers, as in:

    def read(path):
        return (row for row in rows_of(path) if random.random() < 0.5)

Other code may draw from `random` between two samples, but does not in such a replay. So each shard has generator
states of its own, seeded from the bookmark, which are swapped into the global generators while `read` runs. That costs
time at every sample, so after the first sample it is done only for the generators that `read` has used by then.

Generators that the dataset itself holds (*private* generators) are not reseeded, but run on from shard to shard. The
bookmark notes their states as the shard began, and the replay starts from those.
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
from ..engine.worker.shard_context import OldRulesShardContext, ShardContext
from ..errors import DATA_ERRORS, ShardUnavailable, StateError, warn_of_resume
from ..protocols import is_stateful
from .faults import UnreadableShard
from .lines import JsonLines, TextLines
from .parquet import ParquetRows
from .ranked import refuse_split_inside_iterator, refuse_split_of_shard
from .shards import Shards

# While a user's `read` runs, `get_worker_info()` is made to report worker 0 of 1, so that `read` does not split its
# shard among workers again. These built-in readers never split a shard, so they are spared the cost of doing that.
_FILE_READERS = (JsonLines, TextLines, ParquetRows)

_ROWS_MAY_DIFFER = (
    "Documents may be repeated and lost: a stream has fewer shards than readers, so its rows are dealt, but `read` "
    "is not repeatable. Have it give the same rows everywhere, or split the data further."
)


class OpenShard:
    """One shard that is being read. `read` is called only when the first sample is asked for.

    Args:
        index: The shard's index in `shards`.
        bookmark: Where in the shard to go on: the count of samples read, and any state of the iterator from `read`.
        hides_ranks: Whether the shards are already divided among the ranks, so `read` must not split one by rank.
        is_shared: Whether other workers read this shard too, and so must get its samples in the same order.
    """

    def __init__(self, shards: Shards, index: int, bookmark: Bookmark, hides_ranks: bool, is_shared: bool) -> None:
        self._is_shared = is_shared
        self.has_failed = False  # An error has ended the shard, so the rest of it is to be skipped.
        self._shards = shards
        self.index = index
        self._bookmark = bookmark.copy()
        self.taken = bookmark["taken"]  # samples read so far
        # This shard's own states of the random generators that `read` uses. They are swapped in while `read` runs.
        self._own_states = bookmark["generators"]
        self._checksum = bookmark.get("checksum")  # of the samples read so far, or None if they cannot be checked
        self._samples: Any = None  # the iterator from `read`, once it is open
        self._has_state = False  # `is_stateful(self._samples)`, which is too slow to ask for each sample
        self._generators = _worker_generators()
        seed = bookmark["seed"] if is_shared else None
        # Inside `_one_reader.run`, `get_worker_info()` reports worker 0 of 1, so that `read` does not split the shard.
        # A bookmark from format 3 or earlier has no `is_whole`. Its shard was begun with `read` seeing the real worker,
        # and must be finished that way.
        self._one_reader = ShardContext(hides_ranks, seed) if bookmark.get("is_whole") else OldRulesShardContext()

    def next(self) -> Any:
        """Return the next sample, or `END`."""
        return self._next() if type(self._samples) in _FILE_READERS else self._one_reader.run(self._next)

    def _next(self) -> Any:
        if self._samples is None and (self.taken or self._bookmark["reader"] is not None):
            # Getting back to the saved sample can be slow, and must not trigger `stall_timeout`. The block covers the
            # next sample too, since a `Stateful` iterator may put off its skipping until then.
            with busy_is_progress():
                self._find_place()
                return self._next()
        try:
            if self._samples is None:
                sample = self._begin_shared() if self._is_shared else self._with_shard_seed(self._begin)
            elif self._own_states:
                sample = self._next_with_own_generators()
            else:
                sample = next(self._samples, END)
        except ShardUnavailable:
            if not is_stateful(self._samples):
                self._samples = None  # The next try reopens the shard, and skips the samples already taken.
            raise
        except DATA_ERRORS as error:
            # Give up on the shard unless its iterator has a `state_dict()`. A Python generator is finished once it has
            # raised. Another iterator might go on, but a resume that skips the samples taken would hit the error again.
            self.has_failed = not is_stateful(self._samples)
            # An `UnreadableShard` says in its own message that the rest is skipped.
            if self.has_failed and not isinstance(error, UnreadableShard):
                note = f"Reading on passes over the rest of {self._shards.describe(self.index)}."
                vars(error).setdefault("__notes__", []).append(note)
            raise
        self.taken += 1
        if not (self._has_state or self._checksum is None or sample is END):
            self._checksum = fingerprint(sample, self._checksum)
        return sample

    def bookmark(self) -> Bookmark:
        """Return this shard's saved state, from which a resume gets the next sample."""
        bookmark = self._bookmark.copy()
        bookmark["taken"] = self.taken
        bookmark["checksum"] = self._checksum
        if is_stateful(self._samples):
            bookmark["reader"] = self._samples.state_dict()
            bookmark["generators"] = self._own_states
        return bookmark

    def _open(self) -> Iterator[Any]:
        samples = self._shards.read(self.index)
        if type(samples) in _FILE_READERS:
            self._one_reader.close()
        elif self._one_reader.hides_ranks and isinstance(samples, IterableDataset):
            refuse_split_of_shard(samples)
        return iter(samples)

    def _find_place(self) -> None:
        """Reopen the shard at its next sample, by loading its iterator's state or skipping the samples already read."""
        try:
            with _private_generators_at(self._bookmark.get("private", {})):
                self._with_shard_seed(self._reopen)
        except (FileNotFoundError, UnreadableShard):
            self.has_failed = True  # The rest of the shard is skipped. Other errors leave it to be tried again.
            raise

    def _with_shard_seed(self, action: Callable[[States], Any]) -> Any:
        """Seed the worker's random generators for this shard, call `action(seeded_states)`, and undo the seeding."""
        # Look the generators up again: `__init__` may have run in another thread, which uses different ones.
        self._generators = _worker_generators()
        generators = self._generators
        outside = generators.read()
        try:
            generators.seed(self._bookmark["seed"])
            return action(generators.read())
        finally:
            generators.write(outside)

    def _next_with_own_generators(self) -> Any:
        """Return the next sample, with the shard's generator states swapped in while it is read."""
        generators = self._generators
        outside = generators.read(self._own_states)
        try:
            generators.write(self._own_states)
            return next(self._samples, END)
        finally:
            self._own_states = generators.read(self._own_states)
            generators.write(outside)

    def _changed_generators(self, seeded: States) -> States:
        """Return the present states of the generators that have been drawn from since they were `seeded`."""
        return {name: state for name, state in self._generators.read().items() if state != seeded[name]}

    def _begin_shared(self) -> Any:
        """Begin a shard that several workers read, and warn if `read` is not repeatable.

        Each worker keeps every n-th sample, so all must see the same order. To test that, an iterator without state is
        opened a second time, and the two first samples are compared.
        """
        sample = self._with_shard_seed(self._begin)
        if not self._has_state:
            private = _private_generators()
            with private.kept() if private else contextlib.nullcontext():
                again = self._with_shard_seed(lambda _: next(self._open(), END))
            if fingerprint(again) != fingerprint(sample):
                (running.context.say if running.context else warn_of_resume)(_ROWS_MAY_DIFFER)
        return sample

    def _begin(self, seeded: States) -> Any:
        """Open the shard and return its first sample. Record the generator states and checksum that a resume needs."""
        if (private := _private_generators()) is not None:
            self._bookmark["private"] = private.read()
        self._samples = self._open()
        self._has_state = is_stateful(self._samples)
        try:
            sample = next(self._samples, END)
        finally:
            self._own_states = self._changed_generators(seeded)
        if self._one_reader.hides_ranks:
            refuse_split_inside_iterator(self._samples)
        if sample is not END and not is_stateful(self._samples):
            self._bookmark["first"] = widened(fingerprint(sample), 1)  # A resume compares it, in `is_first_sample`.
        return sample

    def _reopen(self, seeded: States) -> None:
        """Open the shard, and load its iterator's saved state. If there is none, skip the samples already taken."""
        samples: Any = self._open()
        if self._bookmark["reader"] is not None and is_stateful(samples):
            samples.load_state_dict(self._bookmark["reader"])
            self._own_states = {name: state for name, state in self._own_states.items() if name in seeded}
        else:
            self._skip(samples, seeded)
        self._samples = samples
        self._has_state = is_stateful(samples)

    def _skip(self, samples: Any, seeded: States) -> None:
        """Read and drop the `self.taken` samples that were read before, and check that they come out the same."""
        shard = self._shards.describe(self.index)
        if self._bookmark["reader"] is not None:
            report_mismatch(f"the state has a position for the reader of {shard}, which has no load_state_dict() now")
        own: States = {}  # the generators that `read` has used by its first sample
        private = _read_private()

        def make(step: int) -> Any:
            sample = next(samples, END)
            if not step and sample is not END:
                own.update(self._changed_generators(seeded))
                if (first := self._bookmark["first"]) is not None and not is_first_sample(first, sample):
                    report_mismatch(f"{shard} begins with another sample than it did when the state was saved")
            return sample

        found = replay(make, self.taken, f"samples of {shard}")
        # The replay repeats the draws only of the generators in `own`. If `read` has also used another, such as an
        # attribute of the dataset, other code may have drawn from that one between samples when they were first read.
        # The replayed samples may then differ although the data has not changed, so the checksum is not compared.
        is_repeatable = self._changed_generators(seeded).keys() <= own.keys() and private == _read_private()
        saved = self._checksum if is_repeatable else None
        if problem := found.problem(saved):
            report_mismatch(problem)
        if (gap := found.gap()) and running.context is not None:
            running.context.say(gap)
        self._checksum = None if saved is None else found.checksum
        self._own_states = self._generators.read(own)


def new_bookmark(position: int, seed: int) -> Bookmark:
    """Return the saved place for a shard that has not been begun. `position` is its place in the order of shards."""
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
    if running.context is not None and running.context.has_old_read_rules:
        # This epoch was resumed from checkpoint format 3 or earlier, whose bookmarks have no `is_whole`. Leave the key
        # out, so that making the saved batches again leads to exactly the state that was saved.
        del bookmark["is_whole"]  # type: ignore[misc]
    return bookmark


def report_mismatch(what: str) -> None:
    """Raise `StateError`, since the resume is not exact. Under `resume="best_effort"`, only warn."""
    if running.context is None or not running.context.best_effort:
        raise StateError(
            f"cannot resume exactly: {what}. Restore the data, or make `read` repeatable, or give its iterator "
            'state_dict() and load_state_dict(), or pass resume="best_effort" to go on regardless'
        )
    warn_of_resume(f"This resume is not exact: {what}.")


def _private_generators() -> PrivateGenerators | None:
    """Return the generators in the dataset's attributes, or None outside our loader and in a `Prefetcher`'s thread."""
    context = running.context
    return None if context is None or running.reads_ahead else context.private


def _read_private() -> States:
    private = _private_generators()
    return {} if private is None else private.read()


@contextlib.contextmanager
def _private_generators_at(states: States) -> Iterator[None]:
    """Set the generators in the dataset's attributes to `states` for the block, and put them back afterwards."""
    private = _private_generators()
    if private is None or not states:
        yield
        return
    with private.kept():
        private.write(states)
        yield


def _worker_generators() -> WorkerGenerators:
    """Return the random generators that the user's `read` draws from: the global ones, or a thread worker's own."""
    # A `Prefetcher`'s thread must not seed or swap generators that another thread is drawing from. So it gets a
    # throwaway generator that nothing else uses.
    if running.reads_ahead:
        return WorkerGenerators(torch.Generator())
    context = running.context
    if context is None and (reader := current_sample.get()) is not None:
        context = reader.context
    return WorkerGenerators() if context is None else context.generators_for_shard()
