"""Turns a task into a batch, in the same way for a step and for its replay."""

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
from ...transport.collate import quickened
from ..failure import describe_indices
from ..messages import Task
from ..pools import Cancellation, Queued
from ..pools.heartbeat import busy_is_progress
from ..user_state.parts import ENDED_TWICE, REWIND
from ..user_state.state import UserState
from .awaiting import runs_coroutines
from .config import WorkerConfig
from .context import WorkerContext, WorkerWarnings
from .fetch import MapFetcher, StreamFetcher
from .first_use import FirstUse, Make

NOBODY = -1  # as a task's worker, so that no queued task is read along with it
_CANCELLED = "a read was cancelled: it raised asyncio.CancelledError"


class BatchMaker:
    """The only owner of the dataset's iterator. It has a `fetcher` from `iterate` on."""

    fetcher: MapFetcher | StreamFetcher

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        caveats: WorkerWarnings,
        in_own_process: bool,
    ) -> None:
        self.fetched_at = 0.0  # when the last batch's samples were all there
        self._queued: Queued = list  # the requests that wait behind the one in hand
        self._config = config
        self._user = user
        self._context = context
        self._cancellation = cancellation
        self._caveats = caveats
        self._in_own_process = in_own_process
        self._collate = config.collate_fn
        self._collate_awaits = functools.cache(functools.partial(_collate_awaits, config, context))
        self._collating: str | None = None
        self._seeds_private = config.seeds_each_sample and config.seeds_private
        self._seeds = _SampleSeeds(context)
        self._first_use = FirstUse(user, context, self._seeds_private, in_own_process)
        self._has_made = False

    @property
    def where(self) -> str:
        """Of the last failure."""
        return self._collating or self.fetcher.where or "while starting a batch"

    @property
    def is_overlapping(self) -> bool:
        """Whether several samples are being loaded at once."""
        return False

    def see_queue(self, queued: Queued) -> None:
        self._queued = queued

    def stop_reading(self) -> None:
        """Drop any samples that were loaded ahead, before the worker starts again."""

    def iterate(self, steps: int = 0) -> None:
        """Call `iter()`, if the dataset is a stream. `steps` of this epoch have been made before."""
        config = self._config
        target = self._user.target
        self._user.note_iterated()
        self._first_use.begin()
        self._collate = quickened(config.collate_fn, is_sent=self._in_own_process)
        if config.is_stream:
            self.fetcher = StreamFetcher(iter(target), config.batch_size, config.drop_last, self._cancellation, steps)
        else:
            self.fetcher = self._map_fetcher(target)

    def _map_fetcher(self, dataset: Any) -> MapFetcher:
        seed = self._seeds.seed if self._config.seeded else None
        return MapFetcher(dataset, self._config, self._cancellation, seed, self._context, self._collate_awaits)

    def _guarded(self, make: Make) -> Make:
        """`make` with whatever a subclass has to do around each batch of a map-style dataset."""
        return make

    def drop_iterator(self) -> None:
        """Lets a generator's `finally` run, as leaving a loop does."""
        vars(self).pop("fetcher", None)

    def make(self, task: Task) -> tuple[Any, int]:
        """The batch and how many samples it has, or None and 0."""
        if not self._config.is_stream:
            make = self._make_seeded if self._seeds_private else self._make
            return self._first_use.make(self._guarded(make), task)
        user = self._user
        if user.private.awaited:  # A stream cannot make a batch twice, so they start as it makes them.
            user.private.forget_awaited()
        made = self._make(task)
        if self._has_made:
            user.search.poll()
        else:
            self._has_made = True
            user.search.refresh()
        return made

    def repeat_first_uses(self, tasks: list[Any]) -> None:
        """Before a map-style dataset is restored: have it make the generators and the parts that it had made."""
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
        user.made_at_first_use |= user.search.findings.generators.keys() - known.generators.keys()
        user.first_uses = tasks
        self._context.write(generators)

    def make_generators(self) -> None:
        """Before `iter()`: have a stream that starts afresh make the generators that a saved state is waiting for."""
        user = self._user
        if self._config.is_stream and user.private.awaited and (not user.has_state() or user.starts_afresh()):
            self.use_once()

    def use_once(self) -> None:
        """Make a stream's first batch and drop it, for the generators that this brings into being."""
        config = self._config
        user = self._user
        generators = self._context.read_everything()
        epochs = read_epoch(user.target), user.parts.read_epochs()  # Some streams count their iterations in these.
        counts = user.adapters.read_epochs()
        with contextlib.suppress(Exception):  # The epoch itself will raise it again.
            fetcher = StreamFetcher(iter(user.target), config.batch_size, False, self._cancellation, 0)
            samples, _ = fetcher.fetch(Task(0))
            config.collate_fn(samples if config.batched else samples[0])
        user.search.run()
        user.put_epoch(*epochs)
        user.adapters.write_epochs(counts)
        self._context.write(generators)

    def _make_seeded(self, task: Task) -> tuple[Any, int]:
        """The private generators are put back afterwards, since `set_epoch` or a sampler may draw from them too."""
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
        except CancelledError as error:  # It is no `Exception`, and would end the worker.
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
        return batch, count or 1  # A batch sampler may ask for an empty batch.

    def _fetch_after_load(self, task: Task) -> tuple[Any, int]:
        user = self._user
        may_be_spent = user.waiting is not None and user.waiting.after_end
        before = user.try_capture() if may_be_spent else None
        user.note_moved()
        with busy_is_progress():
            fetched = self.fetcher.fetch(task)
        if not (may_be_spent and isinstance(self.fetcher, StreamFetcher) and self.fetcher.was_empty):
            return fetched
        # It took the loaded state as a place to carry on from, so that was the end of the old epoch.
        if before is not None and not before.matches(user.try_capture()):
            remedies = (
                f'{REWIND}, or save with snapshot_every_n_steps="auto". '
                'To go on from this state regardless, pass resume="best_effort"'
            )
            self._caveats.mismatch(ENDED_TWICE.format(f"the {user.role}"), remedies)
        self.iterate()
        return self.fetcher.fetch(task)


class _SampleSeeds:
    """Seeds all the generators for one sample or one batch, under `seed=`."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._seed_private: Callable[[int], None] | None = None

    def include_private(self, seed_private: Callable[[int], None] | None) -> None:
        self._seed_private = seed_private

    def seed(self, purpose: str, place: int) -> None:
        seed = self._context.seed_for(purpose, place)
        if self._seed_private is not None:
            self._seed_private(seed)


def _collate_awaits(config: WorkerConfig, context: WorkerContext) -> bool:
    """Asked at the first coroutine. The trial call must leave no trace in a generator or a counter."""
    generators = context.read_everything()
    try:
        return runs_coroutines(copy.copy(config.collate_fn), config.batched)
    finally:
        context.write(generators)
