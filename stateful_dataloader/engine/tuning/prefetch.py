"""How many batches are asked for before the trainer wants them."""

from __future__ import annotations

import math

from ...introspection.probing import call_or_default
from ...transport.codec import size_of_batch
from ..messages import Reply
from ..pools import Supervisor
from ..settings import Settings

_FULLY_PREFETCHED = 4  # copies in a process. More of them share that many batches, or memory would grow with them.
QUICK_AFTER = 256  # batches of an epoch
_QUICK_BYTES = 1 << 19
_QUICK_DEPTH = 8
MAX_BYTES_AHEAD = 256 << 20  # beyond the batches that are prefetched anyway
MAX_BATCHES_AHEAD = 32  # likewise, for each worker
_JITTER = 0.02  # seconds
_STRAGGLER = 2  # times another worker's batch
_MEASURED = 8  # batches of an epoch, where no transport gives their size


class PrefetchPolicy:
    """`depth` for each worker is torch's. Anything further is asked for only if the sampler allows it."""

    def __init__(self, settings: Settings, workers: int, is_inline: bool, has_state: bool, is_dispatched: bool) -> None:
        self.depth = 0 if is_inline else settings.prefetch_factor or 2
        if settings.partitions is not None and workers > _FULLY_PREFETCHED * settings.pool_size:
            self.depth = math.ceil(self.depth * _FULLY_PREFETCHED * settings.pool_size / workers)
        self.threads = 1 if has_state else settings.threads_per_worker
        self.adds_places = settings.threads_per_worker > 1 and settings.seed is None
        self.keeps_check_batches = settings.checks_itself
        self.in_order = settings.in_order or is_inline
        self.is_dispatched = is_dispatched and not is_inline
        # After a `break`, persistent workers finish what they were asked, and threads may share a stateful part.
        leaves_trace = settings.persistent_workers or (has_state and settings.worker_method == "thread")
        self.may_deepen = (
            settings.may_prefetch_more and self.in_order and not is_inline and (self.is_dispatched or not leaves_trace)
        )
        self._may_hurry = self.may_deepen and not (has_state or self.is_dispatched)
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
        workers = self._most_workers if self.is_dispatched and not is_seekable else self.workers
        return workers * self.depth_for(batch_size)


def is_straggling(supervisor: Supervisor, waited: float) -> bool:
    """Whether the trainer has waited much longer than the other workers' batches took. Less is only jitter."""
    replies = filter(None, map(supervisor.newest_reply, range(supervisor.size)))
    seconds = min((reply.cost[0] + reply.cost[1] for reply in replies), default=math.inf)
    return waited > max(_JITTER, _STRAGGLER * seconds)


class RunAhead:
    """How many more batches the other workers may make while the trainer waits for a slow one."""

    def __init__(self) -> None:
        self._largest = 0  # of the batches that were seen waiting with their states, in bytes
        self._unmeasured = _MEASURED

    def batches(self, supervisor: Supervisor) -> int:
        """0 until a reply has shown how large a batch is."""
        for reply in filter(None, map(supervisor.newest_reply, range(supervisor.size))):
            size = reply.size
            if not size and self._unmeasured:  # It is from a thread, and measuring it is slow.
                self._unmeasured -= 1
                size = call_or_default(MAX_BYTES_AHEAD, size_of_batch, reply.batch)
            self._largest = max(self._largest, size + reply.cost[3], 1)
        return self._largest and min(MAX_BATCHES_AHEAD * supervisor.size, MAX_BYTES_AHEAD // self._largest)
