"""Turns a `Task`, a request for one batch, into that batch. A resume that makes a batch again uses the same code.

    maker.iterate()                                 # once for each epoch; for a stream, this calls iter(dataset)
    batch, samples = maker.make(Task(0, [4, 9]))    # collate_fn([dataset[4], dataset[9]]), and 2

`fetch.py` loads the samples. This file adds seeding and collating, and the extra reads that a restore needs.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from asyncio import CancelledError
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ...errors import DATA_ERRORS
from ...protocols import read_epoch
from ...transport.collate import fast_collate
from ..failure import describe_indices
from ..messages import Task
from ..pools import Cancellation, Queued
from ..pools.heartbeat import busy_is_progress
from ..user_state.parts import ENDED_TWICE, REWIND
from ..user_state.state import UserState
from .awaiting import runs_coroutines
from .config import WorkerConfig
from .context import WorkerContext
from .fetch import MapFetcher, StreamFetcher
from .first_use import FirstUse, Make
from .reporting import WorkerWarnings

# A dummy `Task.worker`, for a batch that a resume makes again. Under `threads_per_worker`, a worker reads ahead the
# queued tasks with the same `worker` as the current task. No queued task has this value, so nothing is read ahead.
NOBODY = -1
_CANCELLED = "a read was cancelled: it raised asyncio.CancelledError"


class BatchMaker:
    """Fetches and collates one worker's batches. It owns the dataset's iterator, in `fetcher`, which `iterate` sets.

    `tuning/overlap.py` has a subclass for `threads_per_worker`.
    """

    fetcher: MapFetcher | StreamFetcher

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        warnings: WorkerWarnings,
        in_own_process: bool,
    ) -> None:
        self.fetched_at = 0.0  # the `perf_counter()` at which the last fetch ended and collating began
        self._queued: Queued = list  # returns the requests that are queued for the worker, after the current one
        self._config = config
        self._user = user
        self._context = context
        self._cancellation = cancellation
        self._warnings = warnings
        self._in_own_process = in_own_process
        self._collate = config.collate_fn
        self._collate_awaits = functools.cache(functools.partial(_collate_awaits, config, context))
        self._collating: str | None = None  # "while collating ..." if `collate_fn` has just raised, or else None
        self._seeds_private = config.seeds_each_sample and config.seeds_private
        self._seeds = _SampleSeeds(context)
        self._first_use = FirstUse(user, context, self._seeds_private, in_own_process)
        # Whether a stream has made its first batch. That batch is followed by a full search for new random generators.
        self._has_made = False

    @property
    def where(self) -> str:
        """Where the last failure happened, as in "while loading index 3"."""
        return self._collating or self.fetcher.where or "while starting a batch"

    @property
    def is_overlapping(self) -> bool:
        """Whether several samples are being loaded at once."""
        return False

    def set_queue(self, queued: Queued) -> None:
        self._queued = queued

    def stop_reading(self) -> None:
        """Discard any samples that were read ahead. Only the subclass for `threads_per_worker` has any."""

    def iterate(self, steps: int = 0) -> None:
        """Make a new fetcher, which for a stream calls `iter()`. `steps` counts the epoch's earlier batches."""
        config = self._config
        target = self._user.target
        self._user.note_iterated()
        self._first_use.begin()
        self._collate = fast_collate(config.collate_fn, is_sent=self._in_own_process)
        if config.is_stream:
            self.fetcher = StreamFetcher(iter(target), config.batch_size, config.drop_last, self._cancellation, steps)
        else:
            self.fetcher = self._map_fetcher(target)

    def _map_fetcher(self, dataset: Any) -> MapFetcher:
        seed = self._seeds.seed if self._config.seeded else None
        return MapFetcher(dataset, self._config, self._cancellation, seed, self._context, self._collate_awaits)

    def _guarded(self, make: Make) -> Make:
        """Return `make`, wrapped in whatever a subclass must do around each batch of a map-style dataset."""
        return make

    def drop_iterator(self) -> None:
        """Release the stream's iterator, so that an `__iter__` that uses `yield` runs its `finally` blocks."""
        vars(self).pop("fetcher", None)

    def make(self, task: Task) -> tuple[Any, int]:
        """Return the batch and its number of samples, or `(None, 0)` if the task gives no batch."""
        if not self._config.is_stream:
            make = self._make_seeded if self._seeds_private else self._make
            return self._first_use.make(self._guarded(make), task)
        user = self._user
        if user.private.awaited:
            # The checkpoint has states for random generators that the stream has not created yet. Applying them would
            # take one batch to create the generators, and then that same batch again. A stream cannot go back like
            # that, so drop the states and let those generators start afresh.
            user.private.forget_awaited()
        made = self._make(task)
        if self._has_made:
            user.search.poll()
        else:
            self._has_made = True
            user.search.refresh()
        return made

    def repeat_first_uses(self, tasks: list[Any]) -> None:
        """Load `tasks` again, so that a map-style dataset lazily creates the objects that a checkpoint has states for.

        The batches are discarded, and their random draws are undone. See `first_use.py`.
        """
        user = self._user
        generators = self._context.read_everything()
        self.iterate()
        make = self._guarded(self._make)
        for task in tasks:
            with contextlib.suppress(Exception):
                make(Task(NOBODY, *task))
        self.stop_reading()
        known = user.search.findings
        user.search.run()
        user.note_first_use(user.search.findings.generators.keys() - known.generators.keys(), tasks)
        self._context.write(generators)

    def make_generators(self) -> None:
        """Before `iter()`, create the random generators that a checkpoint has states for but the stream makes lazily.

        This reads and discards a batch. So it is done only for a stream whose next `iter()` starts from the beginning,
        since any other would lose that batch.
        """
        user = self._user
        if self._config.is_stream and user.private.awaited and (not user.has_state() or user.starts_afresh()):
            self.discard_first_batch()

    def discard_first_batch(self) -> None:
        """Make a stream's first batch and discard it, so that the generators it creates on first use exist."""
        config = self._config
        user = self._user
        generators = self._context.read_everything()
        # Some streams increment an epoch counter in each `__iter__`, so the counters are restored afterwards.
        epochs = read_epoch(user.target), user.parts.read_epochs()
        counts = user.adapters.read_epochs()
        with contextlib.suppress(Exception):  # Any error will come again when this batch is made for training.
            fetcher = StreamFetcher(iter(user.target), config.batch_size, False, self._cancellation, 0)
            samples, _ = fetcher.fetch(Task(0))
            config.collate_fn(samples if config.batched else samples[0])
        user.search.run()
        user.write_epoch(*epochs)
        user.adapters.write_epochs(counts)
        self._context.write(generators)

    def _make_seeded(self, task: Task) -> tuple[Any, int]:
        """Make a batch under `seed=`, seeding the dataset's own generators for each sample too.

        Those generators get their old states back afterwards, since `set_epoch` or a sampler may draw from them too.
        """
        private = self._user.private
        if private.is_empty:
            self._seeds.include_private(None)
            return self._make(task)
        with private.kept() as states:
            self._seeds.include_private(private.seeder(states, self._user.made_at_first_use))
            return self._make(task)

    def _make(self, task: Task) -> tuple[Any, int]:
        self._collating = None
        try:
            samples, count = self._fetch_after_load(task) if self._user.waiting else self.fetcher.fetch(task)
        except CancelledError as error:  # `CancelledError` is not an `Exception`, so it would kill the worker.
            raise RuntimeError(_CANCELLED) from error
        finally:
            self.fetched_at = perf_counter()
        if not count and (self._config.is_stream or self.fetcher.skipped):
            return None, 0
        if task.places:
            self.fetcher.seed_collation(task)
        try:
            batch = self._collate(samples if self._config.batched else samples[0])
        except DATA_ERRORS as error:
            self._collating = f"while collating {describe_indices(task.indices)}"
            if isinstance(error, CancelledError):
                raise RuntimeError(_CANCELLED) from error
            raise
        return batch, count or 1  # A count of 0 would mean "no batch", but a batch sampler may ask for an empty one.

    def _fetch_after_load(self, task: Task) -> tuple[Any, int]:
        """Fetch the first samples after a `load_state_dict`.

        Given a state from the end of an epoch, some streams begin afresh, and others carry on at the end and yield
        nothing. The second kind needs another `iter()`.
        """
        user = self._user
        may_be_spent = user.waiting is not None and user.waiting.after_end
        before = user.try_capture() if may_be_spent else None
        user.note_moved()
        with busy_is_progress():
            fetched = self.fetcher.fetch(task)
        if not (may_be_spent and isinstance(self.fetcher, StreamFetcher) and self.fetcher.was_empty):
            return fetched
        # The fetch was empty: the stream was still at the end of the saved epoch, and has just run its end-of-epoch
        # code a second time. If that changed its state, say by incrementing an epoch counter, the resume is not exact.
        if before is not None and not before.matches(user.try_capture()):
            remedies = (
                f'{REWIND}, or save with snapshot_every_n_steps="auto". '
                'To go on from this state regardless, pass resume="best_effort"'
            )
            self._warnings.mismatch(ENDED_TWICE.format(f"the {user.role}"), remedies)
        self.iterate()
        return self.fetcher.fetch(task)


class _SampleSeeds:
    """Seeds all of a worker's generators for one sample or one batch, under `seed=`."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._seed_private: Callable[[int], None] | None = None

    def include_private(self, seed_private: Callable[[int], None] | None) -> None:
        """Set the function that seeds the dataset's own generators, or None if it holds none."""
        self._seed_private = seed_private

    def seed(self, purpose: str, place: int) -> None:
        seed = self._context.seed_for(purpose, place)
        if self._seed_private is not None:
            self._seed_private(seed)


def _collate_awaits(config: WorkerConfig, context: WorkerContext) -> bool:
    """Whether `collate_fn` awaits its samples itself. This is asked once, when a sample first is a coroutine.

    Finding out takes a call of `collate_fn`. To leave no trace, a copy is called, and its random draws are undone.
    """
    generators = context.read_everything()
    try:
        return runs_coroutines(copy.copy(config.collate_fn), config.batched)
    finally:
        context.write(generators)
