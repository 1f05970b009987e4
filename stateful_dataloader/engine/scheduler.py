"""Keeps the workers busy, and hands out their batches in torch's order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..checkpoint.partitions import next_turn
from ..checkpoint.records import EpochState, Waiting, of_fields
from ..errors import Advice, logger
from ..transport.staging import Stager
from .balancer import Balancer
from .failure import describe_indices
from .lookahead import Lookahead
from .messages import EpochStart, Reply, Task
from .order import SamplerReader
from .pools import TimedOut
from .resume_check import ResumeCheck, WaitingBatches
from .settings import Settings
from .staging_thread import StagingThread
from .stats import Meter
from .worker_group import WorkerGroup

MAX_FAILURES_IN_A_ROW = 100
_PERSONAL = (
    "max_workers is not used, because a batch may depend on the worker that makes it: the dataset has a state, or "
    "reads the id, seed or num_workers of get_worker_info() as it loads a sample. Raise num_workers instead."
)


class Delivery(NamedTuple):
    """A batch, and the state to commit if the trainer gets it."""

    batch: Any
    indices: Any  # None for a stream
    state: EpochState


class Setback(NamedTuple):
    """An error that costs one `next()` and leaves the scheduler sound: a dataset's, or a timeout."""

    error: BaseException


class Scheduler:
    """Owns all that is ahead of the committed state, and so can be thrown away at any moment.

    A new one, started from that state, goes on as this one would have. After it has *raised*, it must be thrown away.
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
        check: ResumeCheck,
        ahead: Lookahead,
    ) -> None:
        """A stream has no `reader`. `new_workers` makes a group to take the place of `workers`."""
        self.config = state.config
        self.reader = reader
        self._workers = workers
        self._epoch_start = epoch_start
        self._new_workers = new_workers
        self._meter = meter
        self._check = check
        self._evidence = WaitingBatches()
        self._has_glanced = False

        self._turn = state.turn
        self._batches = state.batches
        self._samples = state.samples
        self._failures = state.failures
        self._prefetched: list[Task] = []
        self._sampler_error: Exception | None = None

        is_inline = workers.pool.is_inline
        self._count = len(state.workers)
        self._ahead = ahead
        self._depth = ahead.depth
        self._usual = ahead.depth * self._count  # tasks in flight, as under torch
        self._reach: int | None = None  # and as many as are wanted, once a batch's size is known
        self._is_seekable = reader is not None and reader.batching.seekable is not None
        self._is_partitioned = settings.partitions is not None
        self._adds_places = reader is not None and settings.threads_per_worker > 1 and settings.seed is None
        self._counts_batches = reader is not None and reader.batching.counts_batches
        self._in_order = settings.in_order or is_inline
        self._timeout = settings.timeout or None
        self._stager = stager if stager.has_work else None
        self._staging = StagingThread(stager) if stager.has_work and not is_inline else None
        self._first_states = state.workers
        self._balancer = self._new_balancer() if ahead.is_balanced else None

    @property
    def has_lost_workers(self) -> bool:
        """They stayed with the parent when this process was forked."""
        return self._depth > 0 and self._workers.supervisor.is_inherited

    def state(self) -> EpochState:
        fields = (
            self.config,
            self.reader.state if self.reader else None,
            tuple(self._workers.states.all),
            self._turn,
            self._batches,
            self._samples,
            self._failures,
            False,
            tuple(self._prefetched),
            (),
        )
        return of_fields(EpochState, fields)

    def refreshed(self, state: EpochState, waiting: tuple[Waiting, ...]) -> EpochState:
        """`state` with fresh snapshots of whatever lives in this process, which saves replaying it."""
        sampler = self.reader.refreshed() if self.reader else None
        return state._replace(sampler=sampler, workers=self._workers.refreshed(state.workers), waiting=waiting)

    def waiting(self) -> tuple[Waiting, ...]:
        """The batches that are ready and have not been asked for. If it raises, the scheduler must be thrown away."""
        if not self._depth or not self._in_order:  # Who makes which batch is then left to chance.
            return ()
        staging = self._staging
        if self._evidence.is_due() and not (staging and staging.is_waiting()):
            self._has_glanced = True
            self._evidence.gather(self._sound_replies())
        return self._evidence.waiting()

    def _sound_replies(self) -> Iterator[tuple[int, Reply]]:
        staging = self._staging
        faulty = set()  # A fault need not recur, and what comes after it may then differ.
        for ahead, task, reply in self._workers.supervisor.glance():
            if reply.failure or reply.skipped:
                faulty.add(reply.worker)
            if ahead >= self._depth or (reply.is_personal and self._balancer and self._balancer.has_strayed):
                continue
            if reply.samples and reply.worker not in faulty and not (staging and staging.has_in_hand(reply)):
                yield self._place_of(task, ahead + 1), reply

    def _place_of(self, task: Task, steps_ahead: int) -> int:
        if self.reader is not None:
            return task.positions[0]
        return self._workers.states.all[task.worker].steps + steps_ahead

    def _take_supervisor_back(self) -> None:
        if self._staging:
            self._staging.recall()
        if self._has_glanced:
            self._has_glanced = False
            self._workers.supervisor.recover_from_glance()

    def set_object_epochs(self, epochs: dict[str, int]) -> None:
        self.config = self.config._replace(object_epochs=epochs)

    def prefetch(self) -> None:
        for ahead in range(len(self._prefetched), self._usual):
            self._submit((self._turn + ahead) % self._count)
        if self._depth:
            self._reach_further()

    def next(self, stage: bool = True) -> Delivery | Setback | None:
        """None at the end of the epoch."""
        if self._staging or self._has_glanced:
            self._take_supervisor_back()
        while True:
            if not (self._depth or self._prefetched):
                self._submit(self._turn)
                if self._reach != 0:
                    self._reach_further()
            if not (self._prefetched or self._has_work()):
                self._raise_sampler_error()
                return None
            try:
                if self._balancer is None:
                    task, reply = self._workers.supervisor.collect(
                        self._turn if self._in_order else None, self._timeout
                    )
                else:
                    task, reply = self._collect_balanced(self._balancer)
            except TimedOut as error:
                return Setback(error)
            if self._check.expected:
                self._check_resume(task, reply)
            if self._evidence.known:
                self._evidence.known.pop((reply.worker, self._place_of(task, 0)), None)
            self._count_reply(task, reply)
            if self._reach or self._balancer:
                self._refill(task.worker)
            elif self._depth:
                self._submit(reply.worker)
            if reply.failure:
                return Setback(reply.failure.take())
            if reply.skipped or self._failures:
                self._count_skipped(task, reply)
                task = task._replace(indices=_without_skipped(task, reply))
            if reply.samples and self._stager and stage:
                return self._staged(task, reply)
            if reply.samples:
                return of_fields(Delivery, (reply.batch, task.indices, self.state()))

    def skip_tasks(self, batches: int) -> None:
        """Pass over batches of a map-style dataset without loading them."""
        assert self.reader is not None
        self._take_supervisor_back()
        self._check.expected.clear()
        self._evidence.known.clear()
        dropped = self._prefetched[:batches]
        skipped = len(dropped)
        self._samples += sum(len(task.indices if self._counts_batches else task.positions) for task in dropped)
        if batches > skipped:
            more_batches, more_samples = self.reader.skip(batches - skipped)
            skipped += more_batches
            self._samples += more_samples
        self._batches += skipped
        self._turn = (self._turn + skipped) % self._count
        if dropped:
            self._restart_workers(self._prefetched[batches:])
        self.prefetch()

    def finish(self, keep_workers: bool) -> None:
        """At the end of the data, leave the workers with nothing to do and with no memory to hold."""
        self._workers.supervisor.collect_all(self._timeout)  # those sent to a stream before it was known to have ended
        self._workers.pool.rest()
        self.close(keep_workers)

    def hand_over(self) -> WorkerGroup:
        """Give up the workers, once they have finished what they were asked, as torch's persistent workers do."""
        self._take_supervisor_back()
        self._workers.supervisor.await_start(self._timeout)
        if self._adds_places and self._depth:
            self._forget_further_tasks()
        self._workers.supervisor.collect_all(self._timeout)
        self.close(keep_workers=True)
        return self._workers

    def count_transport(self) -> None:
        self._meter.count_transport(self._workers.pool.transport_seconds())
        self._meter.pool_size = self._workers.extra.usable if self._workers.extra else 0

    def close(self, keep_workers: bool = False) -> None:
        self.count_transport()
        try:
            if self._staging:
                self._staging.close()
        finally:
            if not keep_workers:
                self._workers.close()

    def _submit(self, worker: int) -> None:
        if self.reader is None:
            if not self._workers.states.all[worker].ended:
                self._workers.supervisor.submit(Task(worker))
            return
        if self._sampler_error is not None:
            return
        try:
            task = self.reader.pull(worker)
        except Exception as error:
            self._sampler_error = error  # raised in its turn, after the batches before it
            return
        if task is None:
            return
        if self._adds_places:
            task = task._replace(places=_places_of(task))
        self._prefetched.append(task)
        (self._balancer or self._workers.supervisor).submit(task)

    # Beyond torch's prefetching:

    def _refill(self, freed: int) -> None:
        """After a batch from the worker `freed`."""
        if not self._depth:
            return
        if len(self._prefetched) < self._usual:
            self._submit(self._next_home() if self._in_order else freed)
        elif not self._in_order and self._reach and self.reader and self.reader.may_run_ahead():
            self._submit(freed)
        self._reach_further()

    def _reach_further(self) -> None:
        if self._reach is None and self._prefetched:
            size = len(self._prefetched[0].indices)
            reach = self._ahead.reach(size, self._is_seekable)
            self._reach = reach if reach > max(1, self._usual) else 0
            if self._balancer is not None:
                self._balancer.depth = self._ahead.depth_for(size)
        while self._reach and len(self._prefetched) < self._reach and self._pull_early():
            pass
        if self._balancer is not None:
            self._balancer.deal(self._pull_at_any_time)

    def _pull_early(self) -> bool:
        assert self.reader is not None
        before = len(self._prefetched)
        if self.reader.may_run_ahead():
            self._submit(self._next_home())
        return len(self._prefetched) > before

    def _pull_at_any_time(self) -> bool:
        return self._is_seekable and self._pull_early()

    def _next_home(self) -> int:
        return (self._turn + len(self._prefetched)) % self._count

    def _new_balancer(self) -> Balancer:
        return Balancer(self._workers, self._in_order, self._ahead.depth, self._ahead.may_deepen)

    def _collect_balanced(self, balancer: Balancer) -> tuple[Task, Reply]:
        task, reply = balancer.collect(self._timeout, self._pull_at_any_time)
        if not reply.is_personal:
            return task, reply
        self._balancer = None
        if self._workers.extra is not None:
            self._workers.states.warn(Advice(_PERSONAL))
        if not balancer.has_strayed:
            balancer.send_all_home()
            return task, reply
        self._evidence.known.clear()
        self._workers.states.reset(self._first_states, self._epoch_start)
        self._restart_workers(self._prefetched)
        return self._workers.supervisor.collect(self._awaited_worker(), self._timeout)

    def _forget_further_tasks(self) -> None:
        """Their draws must not reach the next epoch of a persistent worker."""
        supervisor = self._workers.supervisor
        for task in self._prefetched[: self._usual]:
            supervisor.collect(task.worker, self._timeout)
        states = list(self._workers.states.all)
        supervisor.collect_all(self._timeout)
        self._prefetched = []
        if self._workers.states.all != states:
            self._workers.states.reset(states, self._epoch_start)
            self._restart_workers([])
            self._workers.supervisor.await_start(self._timeout)

    # Parts:

    def _has_work(self) -> bool:
        if self.reader is None:
            return not self._workers.states.all[self._turn].ended
        return bool(self._prefetched)

    def _awaited_worker(self) -> int | None:
        if self._balancer is not None:
            return self._balancer.awaited_worker
        return self._turn if self._in_order else None

    def _raise_sampler_error(self) -> None:
        if self._sampler_error is not None:
            try:
                raise self._sampler_error
            finally:
                self._sampler_error = None

    def _check_resume(self, task: Task, reply: Reply) -> None:
        place = self._place_of(task, 0)
        self._check.check(reply, place, f"its batch {place}" if self.reader is None else describe_indices(task.indices))

    def _count_reply(self, task: Task, reply: Reply) -> None:
        self._meter.count_reply(task, reply)
        if self.reader is None:
            self._batches += bool(reply.samples or reply.failure)
            self._samples += reply.samples
            self._turn_to_live_worker()
            return
        self._batches += 1
        if reply.samples:
            self._samples += len(task.indices if self._counts_batches else task.positions) - len(reply.skipped)
        self._turn = (self._turn + 1) % self._count
        if self._prefetched[0] is task:
            del self._prefetched[0]
        else:  # By identity, since a user's indices may not compare.
            self._prefetched = [other for other in self._prefetched if other is not task]

    def _turn_to_live_worker(self) -> None:
        if self._is_partitioned:  # Ranks that were not in step may have left some copies behind the others.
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

    def _restart_workers(self, tasks: list[Task]) -> None:
        """They have run ahead. Going back to their states makes it as if they had been given only `tasks`."""
        states = self._workers.states.all
        self.close()
        self._workers = self._new_workers()
        self._workers.start(states, self._epoch_start)
        self._prefetched = tasks
        if self._balancer is not None:
            depth = self._balancer.depth
            self._balancer = self._new_balancer()
            self._balancer.depth = depth
        for task in tasks:
            (self._balancer or self._workers.supervisor).submit(task)

    def _staged(self, task: Task, reply: Reply) -> Delivery | Setback:
        assert self._stager is not None
        if self._staging is None:
            staged = self._stager.stage(reply.batch)
        else:
            staged = self._staging.staged(reply)
            if self._has_work() and not self._check.expected:  # Staging may change a batch in place.
                self._staging.watch(self._workers.supervisor, self._awaited_worker())
        if staged.pin_error is not None:  # It costs one batch, as under torch.
            return Setback(staged.take_error())
        return Delivery(self._stager.deliver(staged), task.indices, self.state())


def _places_of(task: Task) -> Sequence[int]:
    """Without `seed=`, they seed only each sample's own generator. A position may stand for a whole batch."""
    if len(task.positions) == len(task.indices):
        return task.positions
    first = task.positions[0] << 32
    return range(first, first + len(task.indices))


def _without_skipped(task: Task, reply: Reply) -> Any:
    skipped = {sample.offset for sample in reply.skipped}
    return [index for offset, index in enumerate(task.indices) if offset not in skipped] if skipped else task.indices
