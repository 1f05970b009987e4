"""`max_workers`: sends each batch to the least busy worker, and adds or retires workers while an epoch runs.

Workers normally take turns, so that timing never decides which copy of the dataset makes a batch. With `max_workers`,
the user says that any worker may make any batch. With `num_workers=2, max_workers=8` and slow samples:

    `Dispatcher` sends tasks to workers 0 and 1, and reports each reply to `ExtraWorkers`
    `ExtraWorkers` shows `PoolSizer` that the trainer is waiting, and starts the six more that it asks for
    `Dispatcher` sends tasks to each of workers 2 to 7 as soon as it has started

The order of the batches is unchanged, and a checkpoint still describes two workers.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from time import perf_counter

from ...checkpoint.records import new_record
from ...errors import Advice, logger
from ..messages import Reply, Start, Task
from ..pools import Pool, Supervisor
from .prefetch import RunAhead
from .sizing import PoolSizer, Usage, free_memory, private_memory, usable_cores

_CHANGED = (
    "The pool no longer grows towards max_workers, because the dataset in the main process has changed since its "
    "workers started: new ones would copy that, and could give other batches. It can grow again with the next workers."
)


class Dispatcher:
    """Gives each task to the worker with the fewest unanswered tasks, and collects the replies.

    A task is a request for one batch. Each worker answers in order, so a reply is always for its worker's oldest task.
    """

    def __init__(
        self, supervisor: Supervisor, extra: ExtraWorkers | None, in_order: bool, depth: int, run_ahead: RunAhead | None
    ) -> None:
        self.depth = depth  # the most unanswered tasks that one worker may have
        self._supervisor = supervisor
        self._extra = extra
        self._in_order = in_order
        self._run_ahead = run_ahead
        self._unsent: deque[Task] = deque()
        self._sent: deque[int] = deque()  # the worker of each task that is sent and not collected, oldest first
        # The tasks themselves, in the same order as `_sent`. A task's `worker` field names the worker that round-robin
        # would have chosen, which may not be the one that it was sent to.
        self._tasks: deque[Task] = deque()
        # How many tasks to keep in flight. It rises during a wait for a slow batch, so that work is already queued when
        # the next slow one comes.
        self._window = 0
        if self._extra is not None:
            self._extra.begin_epoch()

    @property
    def awaited_worker(self) -> int | None:
        """The worker that has the next batch in order, or None if any worker's reply will do."""
        return self._sent[0] if self._in_order and self._sent else None

    def set_depth(self, depth: int) -> None:
        self.depth = depth

    def submit(self, task: Task) -> None:
        self._unsent.append(task)

    @property
    def is_idle(self) -> bool:
        return not self._sent

    def collect(self, timeout: float | None, asked_at: float) -> tuple[Task, Reply]:
        """Wait for the next reply, and return it with its task. `asked_at` is when the trainer began to wait."""
        _, reply = self._supervisor.collect(self.awaited_worker, timeout)
        place = self._sent.index(reply.worker)
        task = self._tasks[place]
        del self._sent[place], self._tasks[place]
        # If the batch was slow to make (only those have a `timing`), receive all waiting replies, so that `dispatch`
        # knows how busy each worker is. For quick batches it is faster to skip this and use the workers in turn.
        if reply.timing is not None and self._in_order:
            self._supervisor.receive_ready()
        if self._extra is not None and not reply.depends_on_worker:
            self._extra.count(reply, asked_at, len(self._sent))
        return task, reply

    def dispatch(self, window: int = 0) -> bool:
        """Send waiting tasks to the workers that have room, and return whether there is room for another task.

        Pass `window` to keep more tasks in flight than the usual `depth` for each worker.
        """
        supervisor = self._supervisor
        usable = supervisor.size if self._extra is None else self._extra.usable
        window = max(window or self._window, self.depth * usable)
        while self._unsent or len(self._sent) < window:
            loads = list(map(supervisor.unanswered, range(usable)))
            least = min(loads)
            if least >= self.depth or not self._unsent:
                return least < self.depth
            task = self._unsent.popleft()
            worker = task.worker if loads[task.worker] == least else loads.index(least)
            self._sent.append(worker)
            self._tasks.append(task)
            supervisor.submit(new_record(Task, (worker, *task[1:])))
        return False

    def window_while_waiting(self) -> int:
        """Return the most tasks to have in flight while the trainer waits for a slow batch."""
        further = self._run_ahead.batches(self._supervisor) if self._run_ahead else 0
        return self.depth * self._supervisor.size + further

    def keep_window(self, limit: int) -> None:
        """After a wait for a slow batch, go on keeping as many tasks in flight as there are now, up to `limit`."""
        self._window = min(limit, max(self._window, len(self._sent)))


class ExtraWorkers:
    """Starts and retires the workers beyond `num_workers`, as the `PoolSizer` decides.

    These workers hold no state, so checkpoints leave them out.
    """

    def __init__(
        self,
        pool: Pool,
        supervisor: Supervisor,
        sizer: PoolSizer,
        start_request: Callable[[int], Start],
        has_dataset_changed: Callable[[], bool],
        warn: Callable[[str], None],
    ) -> None:
        # Only workers below this number may get tasks. The rest are starting or retiring.
        self.usable = supervisor.size
        self._least = supervisor.size
        self._pool = pool
        self._supervisor = supervisor
        self._sizer = sizer
        self._start_request = start_request
        self._has_dataset_changed = has_dataset_changed
        self._warn = warn
        self._cores = usable_cores()
        self._usage = Usage()
        # How many more batches to leave out of the timings, because they include start-up or predate the last resize.
        self._batches_to_ignore = self._least
        self._last: float | None = None  # when a batch was last collected in this epoch

    def begin_epoch(self) -> None:
        self._last = None

    def count(self, reply: Reply, asked_at: float, in_flight: int) -> None:
        """Record a batch's timings, and resize the pool if needed. `in_flight` counts the uncollected batches."""
        now = perf_counter()
        last = self._last or asked_at
        self._last = now
        if self._batches_to_ignore:
            self._batches_to_ignore -= 1
        elif self.usable == self._sizer.size:
            self._add_to_usage(reply, now - last, now - asked_at)
        if not self.usable == self._sizer.size == self._supervisor.size:
            self._resize(in_flight)

    def _add_to_usage(self, reply: Reply, elapsed: float, waited: float) -> None:
        usage = self._usage
        usage.add(reply, elapsed, waited)
        if self._sizer.is_enough(usage):
            self._usage = Usage()
            self._sizer.decide(usage, self._cores, are_threads=not self._pool.pids())
            self._limit_to_memory()

    def _limit_to_memory(self) -> None:
        """Limit the pool so that new workers take at most half of the free memory.

        If less memory is free than one worker uses, shrink the pool by one worker.
        """
        size = self._sizer.size
        free = free_memory() if size > self._least else None
        if free is None:
            return
        # Only the first worker is measured: reading memory maps is slow, and the oldest worker has grown the most.
        each = private_memory(self._pool.pids()[:1]) or 1
        most = self._supervisor.size + free // (2 * each) - (free < each)
        if size > most:
            self._sizer.hold_at(most)

    def _resize(self, in_flight: int) -> None:
        """Grow or shrink the pool without blocking: use new workers once started, and stop spare ones once idle."""
        supervisor = self._supervisor
        before = self.usable
        try:
            if self._sizer.size > supervisor.size:
                self._grow()
            self.usable = min(self.usable, self._sizer.size)
            while self.usable < self._sizer.size and supervisor.has_started(self.usable):
                self.usable += 1
        except Exception as error:  # Training can go on without the new workers.
            logger.warning("The pool stays at %d workers, because another could not start: %r", self.usable, error)
            self._sizer.hold_at(self.usable)
        size = self._sizer.size
        if size < supervisor.size and all(map(supervisor.is_idle, range(size, supervisor.size))):
            supervisor.resize(size)
        if self.usable != before:
            logger.info("The loader now has %d workers.", self.usable)
            self._usage = Usage()
            self._batches_to_ignore = in_flight + self.usable

    def _grow(self) -> None:
        supervisor = self._supervisor
        if self._has_dataset_changed():
            self._warn(Advice(_CHANGED))
            self._sizer.hold_at(supervisor.size)
            return
        self._limit_to_memory()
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
