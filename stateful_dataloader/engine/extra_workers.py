"""The workers beyond `num_workers`: measures the need for them, starts them and retires them."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter

from ..errors import Advice, logger
from . import limits
from .messages import Reply, Start
from .pools import Pool, Supervisor
from .sizing import Sizer, Usage

_CHANGED = (
    "The pool no longer grows towards max_workers, because the dataset in the main process has changed since its "
    "workers started: new ones would copy that, and could give other batches. It can grow again with the next workers."
)


class ExtraWorkers:
    """They hold no state, so no checkpoint knows of them. Only the first `usable` workers may be given tasks."""

    def __init__(
        self,
        pool: Pool,
        supervisor: Supervisor,
        sizer: Sizer,
        start_request: Callable[[int], Start],
        has_dataset_changed: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        self.usable = supervisor.size
        self._least = supervisor.size
        self._pool = pool
        self._supervisor = supervisor
        self._sizer = sizer
        self._start_request = start_request
        self._has_dataset_changed = has_dataset_changed
        self._warn = warn
        self._cores = limits.usable_cores()
        self._usage = Usage()
        self._unsettled = self._least  # batches to come that say nothing of the pool as it now is
        self._last: float | None = None  # when a batch was last collected in this epoch

    def begin_epoch(self) -> None:
        self._last = None

    def count(self, reply: Reply, asked_at: float, in_flight: int) -> None:
        """A batch has been collected, and `in_flight` more have been sent."""
        now = perf_counter()
        last = self._last or asked_at
        self._last = now
        if self._unsettled:
            self._unsettled -= 1
        elif self.usable == self._sizer.size:
            self._add_to_usage(reply, now - last, now - asked_at)
        if not self.usable == self._sizer.size == self._supervisor.size:
            self._resize(in_flight)

    def _add_to_usage(self, reply: Reply, elapsed: float, waited: float) -> None:
        usage = self._usage
        busy = reply.cost[0] + reply.cost[1]
        usage.batches += 1
        usage.elapsed += elapsed
        usage.waited += waited
        usage.busy += busy
        usage.computing += reply.timing.computing if reply.timing else busy
        usage.waiting += reply.timing.waiting if reply.timing else 0.0
        if self._sizer.is_enough(usage):
            self._usage = Usage()
            self._sizer.decide(usage, self._cores, are_threads=not self._pool.pids())
            self._heed_memory()

    def _heed_memory(self) -> None:
        """New workers take at most half of what is free. With less free than one takes, one goes."""
        size = self._sizer.size
        free = limits.free_memory() if size > self._least else None
        if free is None:
            return
        # Reading every worker's memory map is slow, and the oldest have grown the most.
        each = limits.private_memory(self._pool.pids()[:1]) or 1
        most = self._supervisor.size + free // (2 * each) - (free < each)
        if size > most:
            self._sizer.hold_at(most)

    def _resize(self, in_flight: int) -> None:
        supervisor = self._supervisor
        before = self.usable
        try:
            if self._sizer.size > supervisor.size:
                self._grow()
            self.usable = min(self.usable, self._sizer.size)
            while self.usable < self._sizer.size and supervisor.has_started(self.usable):
                self.usable += 1
        except Exception as error:  # Training can go on without them.
            logger.warning("The pool stays at %d workers, because another could not start: %r", self.usable, error)
            self._sizer.hold_at(self.usable)
        size = self._sizer.size
        if size < supervisor.size and all(map(supervisor.is_idle, range(size, supervisor.size))):
            supervisor.resize(size)
        if self.usable != before:
            logger.info("The loader now has %d workers.", self.usable)
            self._usage = Usage()
            self._unsettled = in_flight + self.usable

    def _grow(self) -> None:
        supervisor = self._supervisor
        if self._has_dataset_changed():
            self._warn(Advice(_CHANGED))
            self._sizer.hold_at(supervisor.size)
            return
        self._heed_memory()
        added = range(supervisor.size, self._sizer.size)
        if not added:
            return
        try:
            supervisor.resize(added.stop)
        except BaseException:
            supervisor.resize(added.start)
            raise
        for worker in added:
            supervisor.start(self._start_request(worker))
