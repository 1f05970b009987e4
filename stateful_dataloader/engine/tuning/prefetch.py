"""Decides how many batches to ask for before the trainer wants them. `control/prefetcher.py` does the asking.

The default is torch's: with four workers, two batches each, so eight tasks are in flight. More are asked for in three
cases, provided that this changes no batch and no state:

- `threads_per_worker` needs more reads than two batches have (`depth_for`).
- Batches are so quick that workers would keep going to sleep (`in_flight_after`).
- One worker is slow, and the others would stand idle (`is_straggling` and `RunAhead`).
"""

from __future__ import annotations

import math

from ...introspection.probing import call_or_default
from ...transport.codec import size_of_batch
from ..messages import Reply
from ..pools import Supervisor
from ..settings import Settings

# A `Partitioned` stream runs several copies of itself in each process. Up to this many copies each prefetch
# `prefetch_factor` batches. If a process has more, they share that many batches, so that memory does not grow.
_FULLY_PREFETCHED = 4
QUICK_AFTER = 256  # batches between two checks of whether batches are quick enough for deeper prefetching
_QUICK_BYTES = 1 << 19  # a quickly made batch leads to deeper prefetching only if it is at most this size
_QUICK_DEPTH = 8  # tasks in flight for each worker, if batches are quick
MAX_BYTES_AHEAD = 256 << 20  # the most bytes of extra batches that other workers may make while one is slow
MAX_BATCHES_AHEAD = 32  # the most extra batches that each other worker may make while one is slow
_JITTER = 0.02  # seconds. A shorter wait for a worker is noise, and never marks that worker as slow.
# A worker counts as slow once the trainer has waited for it this many times as long as another took for a batch.
_STRAGGLER = 2
# A thread worker's batch is not pickled, so its size is unknown. To apply `MAX_BYTES_AHEAD`, this many such batches are
# measured in each epoch.
_MEASURED = 8


def may_run_ahead(settings: Settings, has_state: bool, is_dispatched: bool) -> bool:
    """Whether workers can go beyond the usual depth of prefetching without changing a later batch.

    After a `break`, extra prefetched batches would have advanced any state that outlives the epoch: that of persistent
    workers, or of a stateful object that thread workers share. `is_dispatched` means that any worker may make any batch
    (`max_workers`), so that no batch depends on such state.
    """
    leaves_trace = settings.persistent_workers or (has_state and settings.worker_method == "thread")
    return settings.in_order and (is_dispatched or not leaves_trace)


class PrefetchPolicy:
    """How many batches one epoch asks for ahead of the trainer.

    `depth` is the usual number for each worker. `IndexPrefetcher` may ask for more if both this policy and the sampler
    allow it.
    """

    def __init__(self, settings: Settings, workers: int, is_inline: bool, has_state: bool, is_dispatched: bool) -> None:
        self.depth = 0 if is_inline else settings.prefetch_factor or 2  # tasks in flight for each worker, as in torch
        if settings.partitions is not None and workers > _FULLY_PREFETCHED * settings.pool_size:
            self.depth = math.ceil(self.depth * _FULLY_PREFETCHED * settings.pool_size / workers)
        self.threads = 1 if has_state else settings.threads_per_worker
        # Under `threads_per_worker`, each sample's generator is seeded by the sample's position in the epoch, so tasks
        # must carry those positions (`Task.places`). Under `seed=`, they already do.
        self.adds_sample_places = settings.threads_per_worker > 1 and settings.seed is None
        self.keeps_check_batches = settings.checks_itself
        self.in_order = settings.in_order or is_inline
        self.is_dispatched = is_dispatched and not is_inline  # whether any worker may make any batch (`max_workers`)
        self.may_deepen = (
            settings.may_prefetch_more and not is_inline and may_run_ahead(settings, has_state, is_dispatched)
        )
        self._may_deepen_if_quick = self.may_deepen and not (has_state or self.is_dispatched)
        self.workers = workers
        self._most_workers = max(workers, settings.max_workers or 0)

    def depth_for(self, batch_size: int) -> int:
        """Return how many tasks one worker needs in flight, so that its `threads_per_worker` threads never run idle."""
        if self.threads == 1:
            return self.depth
        batches = math.ceil(self.threads / max(1, batch_size))
        return max(self.depth, 2 * batches + 1) if self.depth else batches

    def in_flight_after(self, reply: Reply) -> int:
        """Return how many tasks to keep in flight over all workers if `reply`'s batch was quick and small, or else 0.

        With only a few such batches queued, a worker spends more time falling asleep and waking than making batches.
        """
        is_quick = reply.timing is None and 0 < reply.size <= _QUICK_BYTES
        return _QUICK_DEPTH * self.workers if is_quick and self._may_deepen_if_quick else 0

    def reach(self, batch_size: int, is_seekable: bool) -> int:
        """Return how many batches to have requested ahead of the trainer, over all workers.

        Under `max_workers` the pool's size depends on timing, but a user's sampler must be read equally far ahead in
        every run, since it may adapt to training. So the number is for the largest pool allowed, unless the loader
        computes the order without iterating the sampler (`is_seekable`).
        """
        workers = self._most_workers if self.is_dispatched and not is_seekable else self.workers
        return workers * self.depth_for(batch_size)


def is_straggling(supervisor: Supervisor, waited: float) -> bool:
    """Whether the trainer has `waited` much longer than the quickest other worker took for its latest batch."""
    replies = filter(None, map(supervisor.newest_reply, range(supervisor.size)))
    seconds = min((reply.cost[0] + reply.cost[1] for reply in replies), default=math.inf)
    return waited > max(_JITTER, _STRAGGLER * seconds)


class RunAhead:
    """Limits how many more batches the other workers may make while the trainer waits for a slow one."""

    def __init__(self) -> None:
        self._largest = 0  # the bytes of the largest reply seen so far, counting both its batch and its state
        self._unmeasured = _MEASURED

    def batches(self, supervisor: Supervisor) -> int:
        """Return the number of extra batches allowed over all workers. It is 0 until a batch's size is known."""
        for reply in filter(None, map(supervisor.newest_reply, range(supervisor.size))):
            size = reply.size
            if not size and self._unmeasured:  # A thread worker reports no size. Measuring is slow, so do only a few.
                self._unmeasured -= 1
                size = call_or_default(MAX_BYTES_AHEAD, size_of_batch, reply.batch)
            self._largest = max(self._largest, size + reply.cost[3], 1)
        return self._largest and min(MAX_BATCHES_AHEAD * supervisor.size, MAX_BYTES_AHEAD // self._largest)
