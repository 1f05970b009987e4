"""Under `seed=`, gives each batch to the worker that has least to do, and runs further ahead while one is slow."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from time import perf_counter

from ..checkpoint.records import of_fields
from ..probing import unless_it_raises
from ..transport.codec import size_of_batch
from .messages import Reply, Task
from .worker_group import WorkerGroup

MAX_BYTES_AHEAD = 256 << 20  # beyond the batches that are prefetched anyway
MAX_BATCHES_AHEAD = 32  # likewise, for each worker
_MEASURED = 8  # batches of an epoch, where no transport gives their size

Pull = Callable[[], bool]  # has one more task submitted, if there is one


class Balancer:
    """A task's own `worker` is its home. It goes elsewhere only once a reply has shown that this makes no difference.

    Tasks are sent in order, so each worker's oldest reply is still the first of its replies to be delivered.
    """

    def __init__(self, workers: WorkerGroup, in_order: bool, depth: int, may_deepen: bool) -> None:
        self.has_strayed = False  # from home
        self.depth = depth  # of tasks that one worker has in hand
        self._supervisor = workers.supervisor
        self._extra = workers.extra
        self._in_order = in_order
        self._may_deepen = may_deepen
        self._unsent: deque[Task] = deque()
        self._sent: deque[tuple[int, Task]] = deque()  # with the worker that has it
        self._is_sharing = False
        self._window = 0  # the most tasks that a wait has brought in flight, which are then kept there
        self._largest = 0  # batch, in bytes
        self._unmeasured = _MEASURED
        if self._extra is not None:
            self._extra.begin_epoch()

    @property
    def awaited_worker(self) -> int | None:
        return self._sent[0][0] if self._in_order and self._sent else None

    def submit(self, task: Task) -> None:
        self._unsent.append(task)

    def collect(self, timeout: float | None, pull: Pull) -> tuple[Task, Reply]:
        asked_at = perf_counter()
        if not self._sent:
            self.deal(pull)
        meanwhile = functools.partial(self._use_wait, pull) if self._in_order else None
        _, reply = self._supervisor.collect(self.awaited_worker, timeout, meanwhile)
        place = 0 if self._in_order else [worker for worker, _ in self._sent].index(reply.worker)
        _, task = self._sent[place]
        del self._sent[place]
        if reply.is_personal:
            return task, reply
        self._is_sharing = True
        if reply.timing is not None and self._in_order:  # Quick ones are best left to take turns.
            self._supervisor.take_in_all()
        if self._extra is not None:
            self._extra.count(reply, asked_at, len(self._sent))
        return task, reply

    def deal(self, pull: Pull, window: int = 0) -> None:
        """Send tasks to the workers that have room for them."""
        supervisor = self._supervisor
        usable = supervisor.size if self._extra is None else self._extra.usable
        window = max(window or self._window, self.depth * usable)
        while self._unsent or len(self._sent) < window:
            worker = self._choose(usable)
            if worker is None or not (self._unsent or pull()):
                return
            task = self._unsent.popleft()
            self._sent.append((worker, task))
            if worker != task.worker:
                self.has_strayed = True
                task = of_fields(Task, (worker, *task[1:]))
            supervisor.submit(task)

    def send_all_home(self) -> None:
        """If none has strayed, the supervisor alone can go on from here."""
        while self._unsent:
            self._supervisor.submit(self._unsent.popleft())

    def _choose(self, usable: int) -> int | None:
        unanswered = self._supervisor.unanswered
        if not self._is_sharing:
            return self._unsent[0].worker if self._unsent else None
        loads = list(map(unanswered, range(usable)))
        least = min(loads)
        if least >= self.depth:
            return None
        home = self._unsent[0].worker if self._unsent else 0
        return home if loads[home] == least else loads.index(least)

    def _use_wait(self, pull: Pull) -> None:
        replies = [reply for reply in map(self._supervisor.newest_reply, range(self._supervisor.size)) if reply]
        if not replies or any(reply.is_personal for reply in replies):
            return
        self._is_sharing = True
        if not self._may_deepen:
            self.deal(pull)
            return
        self._largest = max(self._largest, *(reply.size for reply in replies))
        if self._unmeasured and not replies[0].size:  # It is from a thread, and measuring it is slow.
            self._unmeasured -= 1
            self._largest = max(self._largest, unless_it_raises(MAX_BYTES_AHEAD, size_of_batch, replies[0].batch))
        workers = self._supervisor.size
        further = min(MAX_BATCHES_AHEAD * workers, MAX_BYTES_AHEAD // max(1, self._largest))
        limit = self.depth * workers + further
        self.deal(pull, limit)
        self._window = min(limit, max(self._window, len(self._sent)))
