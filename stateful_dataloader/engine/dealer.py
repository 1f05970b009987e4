"""Under `max_workers`, gives each batch to the worker that has least to do. All other loaders keep their turns."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ..checkpoint.records import of_fields
from .lookahead import RunAhead
from .messages import Reply, Task
from .worker_group import WorkerGroup

Pull = Callable[[], bool]  # has one more task submitted, if there is one


class Dealer:
    """Tasks are sent in order, so each worker's oldest reply is still the first of its replies to be delivered."""

    def __init__(self, workers: WorkerGroup, in_order: bool, depth: int, run_ahead: RunAhead | None) -> None:
        self.depth = depth  # of tasks that one worker has in hand
        self._supervisor = workers.supervisor
        self._extra = workers.extra
        self._in_order = in_order
        self._run_ahead = run_ahead
        self._unsent: deque[Task] = deque()
        self._sent: deque[int] = deque()  # the worker of each task
        self._tasks: deque[Task] = deque()  # as they were submitted
        self._window = 0  # the most tasks that a wait has brought in flight, which are then kept there
        if self._extra is not None:
            self._extra.begin_epoch()

    @property
    def awaited_worker(self) -> int | None:
        return self._sent[0] if self._in_order and self._sent else None

    def submit(self, task: Task) -> None:
        self._unsent.append(task)

    def collect(self, timeout: float | None, pull: Pull) -> tuple[Task, Reply]:
        asked_at = perf_counter()
        if not self._sent:
            self.deal(pull)
        meanwhile = functools.partial(self._use_wait, pull) if self._in_order else None
        _, reply = self._supervisor.collect(self.awaited_worker, timeout, meanwhile)
        place = self._sent.index(reply.worker)
        task = self._tasks[place]
        del self._sent[place], self._tasks[place]
        if reply.timing is not None and self._in_order:  # Quick ones are best left to take turns.
            self._supervisor.take_in_all()
        if self._extra is not None and not reply.depends_on_worker:
            self._extra.count(reply, asked_at, len(self._sent))
        return task, reply

    def deal(self, pull: Pull, window: int = 0) -> None:
        """Send tasks to the workers that have room for them."""
        supervisor = self._supervisor
        usable = supervisor.size if self._extra is None else self._extra.usable
        window = max(window or self._window, self.depth * usable)
        while self._unsent or len(self._sent) < window:
            loads = list(map(supervisor.unanswered, range(usable)))
            least = min(loads)
            if least >= self.depth or not (self._unsent or pull()):
                return
            task = self._unsent.popleft()
            worker = task.worker if loads[task.worker] == least else loads.index(least)
            self._sent.append(worker)
            self._tasks.append(task)
            supervisor.submit(of_fields(Task, (worker, *task[1:])))

    def _use_wait(self, pull: Pull, waited: float) -> None:
        further = self._run_ahead.batches(self._supervisor) if self._run_ahead else 0
        limit = self.depth * self._supervisor.size + further
        self.deal(pull, limit)
        self._window = min(limit, max(self._window, len(self._sent)))
