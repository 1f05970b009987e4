"""Keeps the lanes busy and hands out their batches in torch's order.

A scheduler works ahead of the ledger and can be thrown away at any moment: a new one, started from the
ledger, goes on as this one would have.
"""

from __future__ import annotations

from typing import Any

from ..errors import logger
from ..state.records import Ledger
from ..transport.staging import Stager
from . import assembly
from .commons import Commons
from .crew import Crew, TimedOut
from .hosts import InlinePool
from .lookout import Lookout
from .messages import Reply, Task
from .order import Order
from .settings import Settings

MAX_FAILURES_IN_A_ROW = 100
END = object()


class Scheduler:
    def __init__(self, settings: Settings, commons: Commons, ledger: Ledger, order: Order | None, crew: Crew) -> None:
        self.plan, self.order, self.crew = ledger.plan, order, crew
        self.failed_cleanly = False  # the last error left it whole: a dataset's, or a timeout
        self._settings, self._commons, self._meter = settings, commons, commons.meter
        self._turn, self._failures = ledger.turn, ledger.failures
        self._batches, self._samples = ledger.batches, ledger.samples
        self._lanes = len(crew.tracks)
        self._inline = isinstance(crew.pool, InlinePool)
        self._depth = 0 if self._inline else settings.prefetch_factor or 2
        self._in_order = settings.in_order or self._inline
        self._timeout = settings.timeout or None
        self._pending: list[Task] = []
        self._order_error: Exception | None = None
        stager = Stager(settings.pin_memory, settings.pin_memory_device, settings.device, commons.streams)
        self._stager = stager if stager.has_work else None
        self._lookout = Lookout(stager) if stager.has_work and not self._inline else None

    @property
    def has_lost_workers(self) -> bool:
        """They stayed with the parent when this process was forked."""
        return not self._inline and self.crew.is_inherited

    def ledger(self, finished: bool = False) -> Ledger:
        return Ledger(
            self.plan,
            self.order.place if self.order else None,
            tuple(self.crew.tracks),
            self._turn,
            self._batches,
            self._samples,
            self._failures,
            finished,
            tuple(self._pending),
        )

    def live(self, ledger: Ledger) -> Ledger:
        """`ledger` with fresh snapshots of whatever lives in this process, which saves replaying it."""
        pool = self.crew.pool
        if not self.plan.workers and isinstance(pool, InlinePool) and pool.lanes:
            ledger = ledger._replace(tracks=(pool.lanes[0].refreshed(ledger.tracks[0]),))
        return ledger._replace(place=self.order.live_place() if self.order else None)

    def prefetch(self) -> None:
        for ahead in range(len(self._pending), self._depth * self._lanes):
            self._submit((self._turn + ahead) % self._lanes)

    def next(self, deliver: bool = True) -> Any:
        """The next batch, or `END`. After a dataset's error or a timeout it can simply be called again."""
        self._recall_lookout()
        while True:
            if not self._depth:
                self._submit(self._turn)
            if not self._has_work():
                return self._end()
            try:
                task, reply = self.crew.collect(self._turn if self._in_order else None, self._timeout)
            except TimedOut:
                self.failed_cleanly = True
                raise
            self._account(task, reply)
            if reply.samples:
                return self._stage(reply) if self._stager and deliver else reply.batch

    def skip_tasks(self, batches: int) -> None:
        """Pass over batches of a map-style dataset without loading them."""
        assert self.order is not None
        self._recall_lookout()
        dropped, kept = self._pending[:batches], self._pending[batches:]
        skipped, samples = self.order.skip(batches - len(dropped)) if batches > len(dropped) else (0, 0)
        self._batches += len(dropped) + skipped
        self._samples += samples + sum(len(task.positions) for task in dropped)
        self._turn = (self._turn + len(dropped) + skipped) % self._lanes
        if dropped:  # The lanes have run ahead; going back to their tracks makes it as if they had not.
            tracks = self.crew.tracks
            self.close()
            self.crew = assembly.make_crew(self._settings, self._commons, self.plan)
            self.crew.open(tracks, assembly.opening_for(self._settings, self.plan))
            self._pending = kept
            for task in kept:
                self.crew.submit(task)
        self.prefetch()

    def drain(self) -> None:
        self._recall_lookout()
        self.crew.drain(self._timeout)

    def rest(self) -> None:
        """At the end of the data, leave the workers with nothing to do and with no memory to hold."""
        self.crew.collect_all(self._timeout)  # tasks that were sent to a stream before it was known to have ended
        self.crew.pool.rest()

    def read_transport(self) -> None:
        for lane, seconds in self.crew.pool.transport_seconds().items():
            self._meter.workers[lane].transport += seconds

    def close(self, keep_crew: bool = False) -> None:
        self.read_transport()
        try:
            if self._lookout:
                self._lookout.close()
        finally:
            if not keep_crew:
                self.crew.pool.close()

    def _recall_lookout(self) -> None:
        if self._lookout:
            self._lookout.recall()

    def _submit(self, lane: int) -> None:
        if self.order is None:
            if not self.crew.tracks[lane].ended:
                self.crew.submit(Task(lane))
        elif self._order_error is None:
            try:
                task = self.order.pull(lane)
            except Exception as error:
                self._order_error = error  # raised in its turn, after the batches before it
                return
            if task is not None:
                self._pending.append(task)
                self.crew.submit(task)

    def _has_work(self) -> bool:
        if self.order is not None:
            return bool(self._pending)
        return not self.crew.tracks[self._turn].ended

    def _end(self) -> object:
        if self._order_error is None:
            return END
        try:
            raise self._order_error  # not cleanly, so that the next call starts again from the ledger
        finally:
            self._order_error = None

    def _account(self, task: Task, reply: Reply) -> None:
        lane, cost, totals = reply.lane, reply.cost, self._meter.workers[reply.lane]
        totals.batches += reply.samples > 0
        totals.fetch += cost.fetch
        totals.collate += cost.collate
        totals.snapshot += cost.snapshot
        totals.delta_bytes += cost.delta_bytes
        if self.order is None:
            self._batches += bool(reply.samples or reply.failure)
            self._samples += reply.samples
            self._pass_turn()
        else:
            self._batches += 1
            self._samples += len(task.positions) - len(reply.skipped) if reply.samples else 0
            self._turn = (self._turn + 1) % self._lanes
            pending = self._pending
            del pending[0 if pending[0] is task else [other is task for other in pending].index(True)]
        if self._depth:
            self._submit(lane)
        if reply.failure:
            self.failed_cleanly = True
            raise reply.failure.take()
        if reply.skipped or self._failures:
            self._count_skipped(task, reply)

    def _pass_turn(self) -> None:
        for _ in range(self._lanes):
            self._turn = (self._turn + 1) % self._lanes
            if not self.crew.tracks[self._turn].ended:
                return

    def _count_skipped(self, task: Task, reply: Reply) -> None:
        skipped = {sample.offset: sample for sample in reply.skipped}
        for offset in range(len(task.indices)):
            sample = skipped.get(offset)
            self._failures = self._failures + 1 if sample else 0
            if sample and self._failures >= MAX_FAILURES_IN_A_ROW:
                raise RuntimeError(
                    f'{MAX_FAILURES_IN_A_ROW} samples in a row failed, too many for on_error="skip". '
                    f"The last, at {sample.where}, raised {sample.reason}"
                )
            if sample:
                self._meter.skipped_samples += 1
                logger.warning("Skipped the sample at %s, which raised %s", sample.where, sample.reason)

    def _stage(self, reply: Reply) -> Any:
        assert self._stager is not None
        if self._lookout is None:
            staged = self._stager.stage(reply.batch)
        else:
            staged = self._lookout.staged(reply)
            if self._has_work():
                self._lookout.watch(self.crew, self._turn if self._in_order else None)
        self.failed_cleanly = staged.pin_error is not None  # It costs one batch, as under torch.
        return self._stager.deliver(staged)
