"""How many batches are asked for before the trainer wants them."""

from __future__ import annotations

import math

from .messages import Reply
from .settings import Settings

_FULLY_PREFETCHED = 4  # copies in a process. More of them share that many batches, or memory would grow with them.
QUICK_AFTER = 256  # batches of an epoch
_QUICK_BYTES = 1 << 19
_QUICK_DEPTH = 8


class Lookahead:
    """`depth` for each worker is torch's. Anything further is asked for only if the sampler allows it."""

    def __init__(self, settings: Settings, workers: int, is_inline: bool, has_state: bool, shares_work: bool) -> None:
        self.depth = 0 if is_inline else settings.prefetch_factor or 2
        if settings.partitions is not None and workers > _FULLY_PREFETCHED * settings.pool_size:
            self.depth = math.ceil(self.depth * _FULLY_PREFETCHED * settings.pool_size / workers)
        self.threads = 1 if has_state else settings.threads_per_worker
        self.adds_places = settings.threads_per_worker > 1 and settings.seed is None
        self.in_order = settings.in_order or is_inline
        # Out of order, each task goes to the worker that has just delivered, which shares the work out already.
        has_choice = settings.max_workers is not None or (workers > 1 and settings.in_order)
        self.is_balanced = shares_work and has_choice and not is_inline
        self.may_deepen = settings.may_prefetch_more
        # A persistent worker finishes what it was asked after a `break`, and so would draw more.
        leaves_no_trace = not (has_state or settings.persistent_workers)
        self._may_hurry = self.may_deepen and leaves_no_trace and settings.in_order and not self.is_balanced
        self.workers = workers
        self._most_workers = max(workers, settings.max_workers or 0)

    def depth_for(self, batch_size: int) -> int:
        """One that keeps a worker's threads busy while its replies travel."""
        if self.threads == 1:
            return self.depth
        batches = math.ceil(self.threads / max(1, batch_size))
        return max(self.depth, 2 * batches + 1) if self.depth else batches

    def reach_after(self, reply: Reply) -> int:
        """If batches are this quick and small, a worker spends more on going to sleep and waking than on making one."""
        is_quick = reply.timing is None and 0 < reply.size <= _QUICK_BYTES
        return _QUICK_DEPTH * self.workers if is_quick and self._may_hurry else 0

    def reach(self, batch_size: int, is_seekable: bool) -> int:
        """Over all workers. When a user's sampler is asked must not depend on timing, so it is for the largest pool."""
        workers = self._most_workers if self.is_balanced and not is_seekable else self.workers
        return workers * self.depth_for(batch_size)
