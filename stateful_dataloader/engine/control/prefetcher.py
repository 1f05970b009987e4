"""Pulls a map-style epoch's indices from its sampler ahead of the trainer, and sends them to the workers as tasks.

A *task* is a request for one batch. As in torch, each worker has `prefetch_factor` tasks in flight. More may be pulled,
for instance to keep the other workers busy while one is slow, but only if pulling early cannot change the order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter

from ...checkpoint.batch_sizes import size_at
from ...checkpoint.check_batches import next_check_batch
from ...checkpoint.records import EpochConfig, EpochState, new_record
from ..messages import Reply, Task
from ..order import SamplerReader
from ..tuning.elastic import Dispatcher
from ..tuning.prefetch import QUICK_AFTER, PrefetchPolicy, RunAhead, is_straggling
from .worker_group import WorkerGroup


class IndexPrefetcher:
    """Holds the *tasks*, or requests for one batch each, whose indices are taken from the sampler but not delivered."""

    def __init__(self, reader: SamplerReader, policy: PrefetchPolicy, workers: WorkerGroup, state: EpochState) -> None:
        turn = state.turn
        self._config = state.config
        self.tasks: list[Task] = []  # in the sampler's order
        self._pulled = state.batches  # batches pulled in this epoch, including those delivered or skipped
        self.usual = policy.depth * policy.workers  # how many tasks torch would have in flight
        self.dispatcher: Dispatcher | None = None  # set under `max_workers`, where a task goes to any free worker
        self._next_check_batch = 0 if policy.keeps_check_batches else math.inf
        self._sampling = 0.0
        self._reader = reader
        self._policy = policy
        self._is_seekable = reader.batching.seekable is not None
        self._is_dispatched = policy.is_dispatched
        self._run_ahead = RunAhead() if policy.may_deepen and self._is_seekable else None
        self.runs_ahead = self._run_ahead is not None and policy.workers > 1
        self._depth = policy.depth  # tasks in flight for one worker
        # How many tasks to keep in flight if that is more than `usual`, or else 0. None until a batch size is known.
        self._reach: int | None = None
        self._next_turn = turn  # the worker that gets the next task, as the workers take turns
        self._sampler_error: Exception | None = None
        self.move_to(workers, [], turn)

    def move_to(self, workers: WorkerGroup, tasks: list[Task], turn: int) -> None:
        """Switch to `workers`, which must have no tasks, and send them `tasks`.

        `turn` is the worker for the first of `tasks`, or for the next task to be pulled if `tasks` is empty.
        """
        self.tasks = tasks
        self._next_turn = (turn + len(tasks)) % self._policy.workers
        self._supervisor = workers.supervisor
        self._send = workers.supervisor.submit
        if self._is_dispatched:
            self.dispatcher = Dispatcher(
                workers.supervisor, workers.extra, self._policy.in_order, self._depth, self._run_ahead
            )
            self._send = self.dispatcher.submit
        for task in tasks:
            self._send(task)

    def stop_dispatching(self) -> None:
        """From the next `move_to` on, send tasks to the workers in rotation, and no longer to whichever is free."""
        self.dispatcher = None
        self._is_dispatched = self.runs_ahead = False

    def collect(self, turn: int | None, timeout: float | None) -> tuple[Task, Reply]:
        """Wait for the next reply of the worker `turn`, or of any if that is None. Keep the others busy meanwhile."""
        supervisor = self._supervisor
        if self.dispatcher is not None:
            return self._collect_dispatched(self.dispatcher, timeout)
        if self.runs_ahead and (turn is None or supervisor.newest_reply(turn) is None):
            for waited in supervisor.waiting(turn, timeout):
                self._use_wait(waited)
        return supervisor.collect(turn, timeout)

    def _collect_dispatched(self, dispatcher: Dispatcher, timeout: float | None) -> tuple[Task, Reply]:
        asked_at = perf_counter()
        if dispatcher.is_idle:
            self._dispatch(dispatcher)
        if self._policy.in_order:
            for _ in self._supervisor.waiting(dispatcher.awaited_worker, timeout):
                window = dispatcher.window_while_waiting()
                self._dispatch(dispatcher, window)
                dispatcher.keep_window(window)
        return dispatcher.collect(timeout, asked_at)

    def _dispatch(self, dispatcher: Dispatcher, window: int = 0) -> None:
        """Give tasks to free workers. If they need more, pull those early, but only from torch's samplers or ours.

        A user's own sampler is never pulled here, since the workers' timing would then decide when its code runs.
        """
        while dispatcher.dispatch(window) and self._is_seekable and self._pull_early():
            pass

    def _use_wait(self, waited: float) -> None:
        """While the trainer waits for a slow worker, pull extra tasks so that the other workers do not run out."""
        assert self._run_ahead is not None
        supervisor = self._supervisor
        if len(self.tasks) <= max(self.usual, self._reach or 0) and not is_straggling(supervisor, waited):
            return
        limit = self._depth * supervisor.size + self._run_ahead.batches(supervisor)
        while len(self.tasks) < limit and min(map(supervisor.unanswered, range(supervisor.size))) < self._depth:
            if not self._pull_early():
                break

    def fill(self) -> None:
        """Request batches until enough are in flight. Without workers or threads, one is enough."""
        if self.usual:
            for _ in range(len(self.tasks), self.usual):
                self._pull(self._next_turn)
        elif not self.tasks:
            self._pull(self._next_turn)
        if self._reach != 0 or self.dispatcher is not None:
            self._reach_further()

    def skip_unpulled(self, batches: int) -> tuple[int, int]:
        """Skip the sampler's next `batches` batches. Return how many batches and samples were in fact skipped."""
        start, stop = self._pulled, self._pulled + batches
        samples = 0
        for end in (*(first for first, _ in self._config.resizes if start < first < stop), stop):
            self._set_size()
            skipped, more = self._reader.skip(end - self._pulled)
            self._pulled += skipped
            samples += more
        return self._pulled - start, samples

    def resize(self, config: EpochConfig) -> bool:
        """Go by the batch sizes in `config`. Return False if a task has already been pulled with another size."""
        self._config = config
        return self._pulled <= config.resizes[-1].first

    def upcoming(self, offset: int) -> Task | None:
        """Return the task `offset` places after the next to be delivered, pulling it if need be. None past the end."""
        while len(self.tasks) <= offset:
            if not self._pull(self._next_turn):
                return None
        return self.tasks[offset]

    def forget_tasks(self) -> None:
        self.tasks = []

    def remove(self, task: Task) -> None:
        if self.tasks[0] is task:
            del self.tasks[0]
        else:  # Compare by identity, since a user's indices may not support `==`.
            self.tasks = [other for other in self.tasks if other is not task]

    def refill(self, task: Task, reply: Reply, batches: int) -> None:
        """Request another batch, now that a worker has finished `task`. `batches` counts the epoch's batches so far."""
        if not (batches % QUICK_AFTER or self._reach) and self._is_seekable:
            self._reach = self._policy.in_flight_after(reply)
        count = len(self.tasks)
        if count < self.usual or (self._reach and count < self._reach and self._reader.may_run_ahead()):
            self._pull(self._next_turn if self._policy.in_order else task.worker)
        if self.dispatcher is not None or (self._reach and count + 1 < self._reach):
            self._reach_further()

    def sampling_seconds(self) -> float:
        """Return the seconds spent in a user's own sampler since the last call."""
        seconds = self._sampling
        self._sampling = 0.0
        return seconds

    def raise_sampler_error(self) -> None:
        if self._sampler_error is not None:
            try:
                raise self._sampler_error
            finally:
                self._sampler_error = None

    def _reach_further(self) -> None:
        if self._reach is None and self.tasks:
            self._size_up(len(self.tasks[0].indices) if self._policy.threads > 1 else 1)
        while self._reach and len(self.tasks) < self._reach and self._pull_early():
            pass
        if self.dispatcher is not None:
            self._dispatch(self.dispatcher)

    def _size_up(self, batch_size: int) -> None:
        """Work out how many batches must be in flight to keep every worker's threads busy, given the batch size."""
        reach = self._policy.reach(batch_size, self._is_seekable)
        self._reach = reach if reach > max(1, self.usual) else 0
        self._depth = self._policy.depth_for(batch_size)
        if self.dispatcher is not None:
            self.dispatcher.set_depth(self._depth)

    def _set_size(self) -> None:
        """Have the reader give the next batch the size that the script has set for it, if any."""
        if resizes := self._config.resizes:
            self._reader.batching.size = size_at(resizes, self._pulled, self._config.batch_size or 1)

    def _pull_timed(self, worker: int) -> Task | None:
        started = perf_counter()
        task = self._reader.pull(worker)
        self._sampling += perf_counter() - started
        return task

    def _pull_early(self) -> bool:
        return self._reader.may_run_ahead() and self._pull(self._next_turn)

    def _pull(self, worker: int) -> bool:
        """Send the sampler's next batch of indices to `worker`. Return False if there is none."""
        if self._sampler_error is not None:
            return False
        if self._config.resizes:
            self._set_size()
        try:
            task = self._reader.pull(worker) if self._is_seekable else self._pull_timed(worker)
        except Exception as error:
            self._sampler_error = error  # It is raised once the batches before it have been delivered.
            return False
        if task is None:
            return False
        if self._policy.adds_sample_places:
            task = task._replace(places=_places_of(task))
        if self._pulled >= self._next_check_batch:
            self._next_check_batch = next_check_batch(self._pulled, self._policy.workers)
            if self._pulled == self._next_check_batch:
                task = new_record(Task, (*task[:-1], True))  # a quick `_replace(is_check_batch=True)`
        self._pulled += 1
        self._next_turn = (worker + 1) % self._policy.workers
        self.tasks.append(task)
        self._send(task)
        return True


def _places_of(task: Task) -> Sequence[int]:
    """Return a distinct number for each sample of `task`, to seed that sample's generator under `threads_per_worker`.

    The numbers are the samples' positions in the sampler's order. If the task has only one position for the whole
    batch, the numbers are derived from that position.
    """
    if len(task.positions) == len(task.indices):
        return task.positions
    first = task.positions[0] << 32
    return range(first, first + len(task.indices))
