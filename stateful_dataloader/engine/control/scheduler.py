"""Keeps the workers busy, and hands out their batches in torch's order.

Workers take turns. With two workers and `prefetch_factor=2`:

    scheduler.prefetch()    # Asks worker 0 for batches 0 and 2, and worker 1 for batches 1 and 3.
    scheduler.next()        # Waits for worker 0, asks it for batch 4, and returns batch 0.
    scheduler.next()        # Waits for worker 1, asks it for batch 5, and returns batch 1.

Each batch comes with the epoch's state after it, which the `Epoch` adopts as the trainer gets the batch. For a
map-style dataset an `IndexPrefetcher` pulls the indices. A stream's worker is simply asked for its next batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...checkpoint.batch_sizes import size_at
from ...checkpoint.check_batches import CheckBatch, CheckBatches
from ...checkpoint.records import EpochConfig, EpochState, new_record
from ...checkpoint.sharing import next_turn
from ...checkpoint.worker_state import WorkerState
from ...errors import Advice, logger
from ...transport.staging import Stager
from ..messages import EpochStart, Evidence, Reply, Task
from ..order import SamplerReader
from ..pools import TimedOut
from ..settings import MAX_FAILURES_IN_A_ROW, Settings
from ..tuning.prefetch import PrefetchPolicy
from ..tuning.stats import Meter
from .prefetcher import IndexPrefetcher
from .staging_thread import StagingThread
from .stand_ins import StandIns
from .worker_group import WorkerGroup

_JUST_STARTED = WorkerState(started=True)
_DEPENDS_ON_WORKER = (
    "max_workers is not used, because a batch may depend on the worker that makes it: the dataset has a state, or "
    "reads the id, seed or num_workers of get_worker_info() as it loads a sample. Raise num_workers instead."
)


class Delivery(NamedTuple):
    """A batch, and the epoch's state once the trainer has received it."""

    batch: Any
    indices: Any  # None for a stream
    state: EpochState


class FetchError(NamedTuple):
    """A dataset's error or a timeout. It is returned and not raised, because the scheduler can go on after it."""

    error: BaseException


class Scheduler:
    """Prefetches batches and hands them out in order. It holds nothing that a resume needs, so it can be thrown away.

    A new scheduler, started from the state after the last delivered batch, goes on as this one would have. A scheduler
    that has raised an exception must not be used again.
    """

    def __init__(
        self,
        settings: Settings,
        state: EpochState,
        reader: SamplerReader | None,
        workers: WorkerGroup,
        epoch_start: EpochStart,
        new_workers: Callable[[], WorkerGroup],
        stager: Stager,
        meter: Meter,
        policy: PrefetchPolicy,
        needs_every_batch: Callable[[], bool],
    ) -> None:
        """`reader` is None for a stream. `new_workers` makes replacements for `workers`, to undo their prefetching.

        `needs_every_batch` says whether a framework or another rank relies on the epoch's number of batches.
        """
        self.config = state.config
        self.reader = reader
        self._workers = workers
        self._epoch_start = epoch_start
        self._new_workers = new_workers
        self._meter = meter
        self._check_batches = state.check_batches

        self._turn = state.turn
        self._batches = state.batches
        self._samples = state.samples
        self._failures = state.failures
        self._left_out = state.left_out
        self._needs_every_batch = needs_every_batch
        self._first_states = state.workers

        is_inline = workers.pool.is_inline
        self._count = len(state.workers)
        self._policy = policy
        self._depth = policy.depth
        self._prefetcher = None if reader is None else IndexPrefetcher(reader, policy, workers, state)
        self._stand_ins: StandIns | None = None  # set under `on_error="skip"`
        if settings.on_error == "skip" and reader and self._prefetcher:
            self._stand_ins = StandIns(reader, self._prefetcher, state.spare)
        self._is_partitioned = settings.partitions is not None
        self._counts_batches = reader is not None and reader.batching.counts_batches
        self._in_order = policy.in_order
        self._timeout = settings.timeout or None
        self._stager = stager if stager.has_work else None
        self._staging = StagingThread(stager) if stager.has_work and not is_inline else None

    @property
    def has_lost_workers(self) -> bool:
        """Whether this process has been forked since the workers started, so that they are its parent's."""
        return self._depth > 0 and self._workers.supervisor.is_inherited

    def state(self) -> EpochState:
        """Return the state after the last batch that `next` gave. It is built positionally, for speed."""
        fields = (
            self.config,
            self.reader.state if self.reader else None,
            tuple(self._workers.states.all),
            self._turn,
            self._batches,
            self._samples,
            self._failures,
            False,  # finished
            tuple(self._prefetcher.tasks) if self._prefetcher else (),
            self._check_batches,
            self._left_out,
            self._stand_ins and self._stand_ins.spare,
        )
        return new_record(EpochState, fields)

    def refreshed(self, state: EpochState) -> EpochState:
        """Return `state` with fresh snapshots of a dataset or sampler in this process, so a resume replays less."""
        sampler = self.reader.refreshed() if self.reader else None
        return state._replace(sampler=sampler, workers=self._workers.refreshed(state.workers))

    def _take_supervisor_back(self) -> None:
        """Stop the thread that pins batches from using the workers' `Supervisor`, which allows one thread at a time."""
        if self._staging:
            self._staging.recall()

    def set_object_epochs(self, epochs: dict[str, int]) -> None:
        self.config = self.config._replace(object_epochs=epochs)

    def resize(self, config: EpochConfig) -> bool:
        """Go by the batch sizes in `config`. Return False if it is too late for that, and a new scheduler is needed."""
        self.config = self.config._replace(resizes=config.resizes)
        return self._prefetcher is None or self._prefetcher.resize(config)

    def prefetch(self) -> None:
        if self._prefetcher is None:
            for offset in range(self._depth * self._count):
                self._ask_stream((self._turn + offset) % self._count, offset // self._count)
        elif self._depth:
            self._prefetcher.fill()

    def next(self, stage: bool = True) -> Delivery | FetchError | None:
        """Return the next batch or error, or None at the end. `stage=False` leaves out pinning and device copies."""
        if self._staging:
            self._take_supervisor_back()
        prefetcher = self._prefetcher
        while True:
            if not self._depth:
                if prefetcher is None:
                    self._ask_stream(self._turn, 0)
                elif not prefetcher.tasks:
                    prefetcher.fill()
            if not ((prefetcher and prefetcher.tasks) or self._has_work()):
                if prefetcher is not None:
                    prefetcher.raise_sampler_error()
                return None
            try:
                awaited = self._turn if self._in_order else None
                task, reply = (prefetcher or self._workers.supervisor).collect(awaited, self._timeout)
                if reply.depends_on_worker and prefetcher is not None and prefetcher.dispatcher is not None:
                    task, reply = self._go_back_to_turns(prefetcher)
            except TimedOut as error:
                return FetchError(error)
            failure = reply.failure
            if failure and failure.is_outage:
                # Storage was unreachable, and the error may have ended the stream's generator. Raise, so that the
                # `Epoch` drops this scheduler and restarts the workers from the last delivered batch.
                raise failure.take()
            is_stand_in = False  # A stand-in's samples are not counted as skipped. They have a batch of their own.
            if self._stand_ins:
                is_stand_in, is_lost = self._stand_ins.is_searching, not (reply.samples or failure)
                if is_lost and self._needs_every_batch():
                    if not is_stand_in:
                        self._count_skipped(task, reply)
                    self._ask_for_stand_in(task, self._stand_ins.next_for(task))
                    continue
                self._left_out += is_lost
                self._stand_ins.note_done(task, is_delivered=not (is_lost or failure))
            if reply.evidence is not None and not failure:
                self._note_check_batch(task, reply, reply.evidence)
            self._count_reply(task, reply)
            if self._depth:
                if prefetcher is None:
                    self._ask_stream(reply.worker, self._depth - 1)
                else:
                    prefetcher.refill(task, reply, self._batches)
            if failure:
                return FetchError(failure.take())
            if reply.skipped or self._failures:
                if not is_stand_in:
                    self._count_skipped(task, reply)
                task = task._replace(indices=_without_skipped(task, reply))
            if reply.samples:
                if self._stager and stage:
                    return self._staged(task, reply)
                return new_record(Delivery, (reply.batch, task.indices, self.state()))

    def skip_tasks(self, batches: int) -> None:
        """Leave out batches of a map-style dataset. If any were prefetched, restart the workers to undo that."""
        assert self._prefetcher is not None and self.reader is not None
        self._take_supervisor_back()
        dropped = self._prefetcher.tasks[:batches]
        kept = self._prefetcher.tasks[batches:]
        skipped = len(dropped)
        self._samples += sum(len(task.indices if self._counts_batches else task.positions) for task in dropped)
        if batches > skipped:
            more_batches, more_samples = self._prefetcher.skip_unpulled(batches - skipped)
            skipped += more_batches
            self._samples += more_samples
        self._batches += skipped
        self._turn = (self._turn + skipped) % self._count
        if dropped:
            self._restart_workers(self._workers.states.all)
        if dropped or not kept:
            self._prefetcher.move_to(self._workers, kept, self._turn)
        self.reader.keep_signals(len(kept))
        self.prefetch()

    def finish(self, keep_workers: bool) -> None:
        """At the epoch's end, collect the last replies, free the workers' idle memory, and stop them unless kept."""
        # A stream's worker may have been asked for more batches before it was known to have ended.
        self._workers.supervisor.collect_all(self._timeout)
        self._workers.drop_unusable()
        self._workers.pool.rest()
        self.close(keep_workers)

    def hand_over(self) -> WorkerGroup:
        """Return the workers for the next epoch to reuse. As under torch, they first finish their prefetched tasks."""
        self._take_supervisor_back()
        self._workers.supervisor.await_start(self._timeout)
        if self._prefetcher is not None and self._policy.adds_sample_places and self._depth:
            self._forget_further_tasks(self._prefetcher)
        self._workers.supervisor.collect_all(self._timeout)
        self._workers.drop_unusable()
        self.close(keep_workers=True)
        return self._workers

    def count_transport(self) -> None:
        """Add the seconds spent in sending batches between processes, and in the sampler, to the `stats()` totals."""
        self._meter.count_transport(self._workers.pool.transport_seconds())
        sampling = self._prefetcher.sampling_seconds() if self._prefetcher else 0.0
        self._meter.count_epoch(sampling, self._workers.extra.usable if self._workers.extra else 0)

    def close(self, keep_workers: bool = False) -> None:
        self.count_transport()
        try:
            if self._staging:
                self._staging.close()
        finally:
            if not keep_workers:
                self._workers.close()

    def _ask_stream(self, worker: int, in_flight: int) -> None:
        """Ask a stream's worker for a batch. `in_flight` counts those that it has been asked for and not delivered."""
        state = self._workers.states.all[worker]
        if state.ended:
            return
        task = Task(worker)
        if resizes := self.config.resizes:
            number = (state.steps + in_flight) * self._count + worker
            task = Task(worker, size=size_at(resizes, number, self.config.batch_size or 1))
        self._workers.supervisor.submit(task)

    def _go_back_to_turns(self, prefetcher: IndexPrefetcher) -> tuple[Task, Reply]:
        """Go back from `max_workers`, where any free worker makes the next batch, to workers that take turns.

        A batch has turned out to depend on which worker made it, so timing would change the data. The workers are
        restarted, and every undelivered batch is made again by the worker whose turn it is. Returns the first.
        """
        prefetcher.stop_dispatching()
        self._workers.states.warn(Advice(_DEPENDS_ON_WORKER))
        self._restart_workers(self._first_states)
        prefetcher.move_to(self._workers, prefetcher.tasks, self._turn)
        return self._workers.supervisor.collect(self._awaited_worker(), self._timeout)

    def _forget_further_tasks(self, prefetcher: IndexPrefetcher) -> None:
        """Undo any tasks that were prefetched beyond the `usual` number that torch keeps in flight.

        Otherwise their random draws would advance the persistent workers' generators, and change the next epoch.
        """
        supervisor = self._workers.supervisor
        for task in prefetcher.tasks[: prefetcher.usual]:
            supervisor.collect(task.worker, self._timeout)
        states = list(self._workers.states.all)
        supervisor.collect_all(self._timeout)
        prefetcher.forget_tasks()
        if self._workers.states.all != states:
            self._restart_workers(states)
            self._workers.supervisor.await_start(self._timeout)

    def _has_work(self) -> bool:
        if self._prefetcher is None:
            return not self._workers.states.all[self._turn].ended
        return bool(self._prefetcher.tasks)

    def _awaited_worker(self) -> int | None:
        if self._prefetcher is not None and self._prefetcher.dispatcher is not None:
            return self._prefetcher.dispatcher.awaited_worker
        return self._turn if self._in_order else None

    def _note_check_batch(self, task: Task, reply: Reply, evidence: Evidence) -> None:
        """Record this batch's checksum and its worker's prior state, so a resume can make it again and compare."""
        fingerprint, draws, has_passed_milestone = evidence
        number = reply.worker
        before = self._workers.states.before
        # Under `max_workers`, timing decides which worker makes a batch. Record it as if the workers had taken turns,
        # so that the saved state does not depend on timing.
        if self._policy.is_dispatched:
            number, before = self._batches % self._count, _JUST_STARTED
        is_stream = self._prefetcher is None
        logged = None if is_stream else [task.indices, task.places]
        check_batch = new_record(
            CheckBatch,
            (before, (before.steps if is_stream else self._batches // self._count) + 1, logged, draws, fingerprint),
        )
        all_workers = list(self._check_batches or [CheckBatches()] * self._count)
        is_first = not before.steps if is_stream else not (self._batches or self.config.workers_carry_over)
        # If this batch finished a shard, making it again would reopen that shard. `before=None` tells a resume not to.
        last = check_batch._replace(before=None) if has_passed_milestone else check_batch
        all_workers[number] = new_record(CheckBatches, (check_batch if is_first else all_workers[number].first, last))
        self._check_batches = tuple(all_workers)
        if is_stream:
            self._workers.states.set_check_batches(self._check_batches)

    def _count_reply(self, task: Task, reply: Reply) -> None:
        self._meter.count_reply(task, reply)
        if self._prefetcher is None:
            self._batches += bool(reply.samples or reply.failure)
            self._samples += reply.samples
            self._turn_to_live_worker()
            return
        self._batches += 1
        if reply.samples:
            self._samples += len(task.indices if self._counts_batches else task.positions) - len(reply.skipped)
        self._turn = (self._turn + 1) % self._count
        self._prefetcher.remove(task)

    def _turn_to_live_worker(self) -> None:
        # Each worker runs one copy of a `Partitioned` stream. If the state was merged from ranks that had delivered
        # unequal numbers of batches, some copies are behind. So the copy with the fewest batches goes next.
        if self._is_partitioned:
            self._turn = next_turn(self._workers.states.all)
            return
        for _ in range(self._count):
            self._turn = (self._turn + 1) % self._count
            if not self._workers.states.all[self._turn].ended:
                return

    def _count_skipped(self, task: Task, reply: Reply) -> None:
        skipped = {sample.offset: sample for sample in reply.skipped}
        for offset in range(len(task.indices)):
            sample = skipped.get(offset)
            if sample is None:
                self._failures = 0
                continue
            self._failures += 1
            if self._failures >= MAX_FAILURES_IN_A_ROW:
                raise RuntimeError(
                    f'{MAX_FAILURES_IN_A_ROW} samples in a row failed, too many for on_error="skip". '
                    f"The last, at {sample.where}, raised {sample.reason}"
                )
            self._meter.count_skipped_sample()
            logger.warning("Skipped the sample at %s, which raised %s", sample.where, sample.reason)

    def _ask_for_stand_in(self, task: Task, stand_in: Task) -> None:
        """Put `stand_in` in the place of `task`, so that all ranks stay at the same position."""
        assert self._prefetcher is not None
        tasks = [stand_in if each is task else each for each in self._prefetcher.tasks]
        if len(tasks) > 1:  # The workers have gone on to later batches. Undo that, so that the stand-in comes first.
            self._restart_workers(self._workers.states.all)
        self._prefetcher.move_to(self._workers, tasks, self._turn)

    def _restart_workers(self, states: Sequence[WorkerState]) -> None:
        """Replace the workers with new ones at `states`, which undoes whatever they had prefetched."""
        self.close()
        self._workers = self._new_workers()
        self._workers.start(states, self._epoch_start)

    def _staged(self, task: Task, reply: Reply) -> Delivery | FetchError:
        """Pin the batch and move it to the device, and have the background thread start doing so for the next batch."""
        assert self._stager is not None
        if self._staging is None:
            staged = self._stager.stage(reply.batch)
        else:
            staged = self._staging.staged(reply)
            if self._has_work():
                self._staging.watch(self._workers.supervisor, self._awaited_worker())
        if staged.pin_error is not None:  # A failure to pin costs one batch, as under torch.
            return FetchError(staged.take_error())
        return Delivery(self._stager.deliver(staged), task.indices, self.state())


def _without_skipped(task: Task, reply: Reply) -> Any:
    skipped = {sample.offset for sample in reply.skipped}
    return [index for offset, index in enumerate(task.indices) if offset not in skipped] if skipped else task.indices
