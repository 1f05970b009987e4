"""Turns a task into a batch, in the same way for a step and for its replay."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from ...transport.collate import quickened
from ..failure import describe_indices
from ..messages import Task
from ..pools import Cancellation
from .caveats import Caveats
from .config import WorkerConfig
from .context import WorkerContext
from .fetch import MapFetcher, StreamFetcher
from .user_state import UserState


class BatchMaker:
    """The only owner of the dataset's iterator. It has a `fetcher` from `iterate` on."""

    fetcher: MapFetcher | StreamFetcher

    def __init__(
        self,
        config: WorkerConfig,
        user: UserState,
        context: WorkerContext,
        cancellation: Cancellation,
        caveats: Caveats,
        in_own_process: bool,
    ) -> None:
        self.fetched_at = 0.0  # when the last batch's samples were all there
        self._config = config
        self._user = user
        self._context = context
        self._cancellation = cancellation
        self._caveats = caveats
        self._in_own_process = in_own_process
        self._collate = config.collate_fn
        self._collating: str | None = None

    @property
    def where(self) -> str:
        """Of the last failure."""
        return self._collating or self.fetcher.where or "while starting a batch"

    def iterate(self, steps: int = 0) -> None:
        """Call `iter()`, if the dataset is a stream. `steps` of this epoch have been made before."""
        config = self._config
        target = self._user.target
        self._user.note_iterated()
        self._collate = quickened(config.collate_fn, is_sent=self._in_own_process)
        if config.is_stream:
            self.fetcher = StreamFetcher(iter(target), config.batch_size, config.drop_last, self._cancellation, steps)
        else:
            seed = self._context.seed_for
            self.fetcher = MapFetcher(target, config.batched, config.skip_errors, self._cancellation, seed)

    def drop_iterator(self) -> None:
        """Lets a generator's `finally` run, as leaving a loop does."""
        del self.fetcher

    def make(self, task: Task) -> tuple[Any, int]:
        """The batch and how many samples it has, or None and 0."""
        self._collating = None
        try:
            samples, count = self._fetch_after_load(task) if self._user.waiting else self.fetcher.fetch(task)
        finally:
            self.fetched_at = perf_counter()
        if not count and (self._config.is_stream or self.fetcher.skipped):
            return None, 0
        if task.places:
            self._context.seed_for("collate", task.places[0])
        try:
            batch = self._collate(samples if self._config.batched else samples[0])
        except Exception:
            self._collating = f"while collating {describe_indices(task.indices)}"
            raise
        return batch, count or 1  # A batch sampler may ask for an empty batch.

    def _fetch_after_load(self, task: Task) -> tuple[Any, int]:
        user = self._user
        may_be_spent = user.waiting is not None and user.waiting.after_end
        before = user.try_capture() if may_be_spent else None
        user.note_moved()
        fetched = self.fetcher.fetch(task)
        if not (may_be_spent and isinstance(self.fetcher, StreamFetcher) and self.fetcher.was_empty):
            return fetched
        # It took the loaded state as a place to carry on from, so that was the end of the old epoch.
        if before is not None and not before.matches(user.try_capture()):
            self._caveats.mismatch(f"the {user.role}, loaded at the end of an epoch, ended that epoch again")
        self.iterate()
        return self.fetcher.fetch(task)
