"""Sees every request on a pool through to its reply, whatever happens to the processes."""

from __future__ import annotations

import itertools
import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Protocol

from ...errors import logger
from ..failure import describe_indices
from ..messages import Reply, Start, Task
from .pool import Pool, ProcessDied


class TimedOut(RuntimeError):
    """No reply came in time. Nothing is lost, and the wait can be taken up again."""


class Journal(Protocol):
    """For handlers that have state. It is shown each reply as that is collected, and so can start a replacement."""

    def start_request(self, worker: int) -> Start: ...

    def record_start(self, reply: Reply) -> None: ...

    def record_step(self, task: Task, reply: Reply) -> None: ...


class Supervisor:
    """The only owner of a pool's outstanding requests, and of its restarts.

    A task stays outstanding until its reply is collected. So when a process dies, starting its workers from the
    journal and sending those tasks again gives the replies that it would have given.
    """

    def __init__(
        self,
        pool: Pool,
        size: int,
        max_restarts: int = 0,
        journal: Journal | None = None,
        on_restart: Callable[[], None] | None = None,
    ) -> None:
        """`size` is the number of logical workers."""
        self._pool = pool
        self._max_restarts = max_restarts
        self._journal = journal
        self._on_restart = on_restart
        self._outstanding: list[deque[Task]] = [deque() for _ in range(size)]
        self._arrived: list[deque[Reply]] = [deque() for _ in range(size)]
        self._starting: dict[int, Start] = {}  # by worker, until its reply is collected
        self._deaths: Counter[int] = Counter()  # of each worker's process since that worker last delivered
        self._death: ProcessDied | None = None  # that `glance` has met, and the next wait is to handle
        self._pid = os.getpid()

    @property
    def is_inherited(self) -> bool:
        """This is a forked child's copy, and the workers are its parent's."""
        return self._pid != os.getpid()

    def least_busy_worker(self) -> int:
        loads = list(map(len, self._outstanding))
        return loads.index(min(loads))

    def start(self, request: Start) -> None:
        self._starting[request.worker] = request
        self._pool.send(request)

    def submit(self, task: Task) -> None:
        self._outstanding[task.worker].append(task)
        self._pool.send(task)

    def collect(self, worker: int | None, timeout: float | None = None) -> tuple[Task, Reply]:
        """The oldest outstanding task of `worker` with its reply, or whichever is first if that is None."""
        deadline = self._deadline(worker, timeout) if timeout else None
        ready = self._await_reply(worker, deadline, timeout)
        while ready in self._starting:
            self._collect_start(ready)
            ready = self._await_reply(worker, deadline, timeout)
        task = self._outstanding[ready].popleft()
        reply = self._arrived[ready].popleft()
        if self._journal is not None:
            self._journal.record_step(task, reply)
        if self._deaths:
            self._deaths.pop(ready, None)
        return task, reply

    def peek(self, worker: int | None, timeout: float) -> Reply | None:
        """The next reply, if it comes in time, without collecting it. Raises `ProcessDied`, which is for `recover`."""
        if self._ready(worker) is None and (reply := self._pool.receive(worker, timeout)) is not None:
            self._arrived[reply.worker].append(reply)
        ready = self._ready(worker)
        return None if ready is None else self._arrived[ready][0]

    def glance(self) -> Iterator[tuple[int, Task, Reply]]:
        """The replies that have come, each with how many of its worker's are before it. It collects none, and never
        waits or starts a process.
        """
        for worker, tasks in enumerate(self._outstanding):
            arrived = self._arrived[worker]
            starts = worker in self._starting
            while len(arrived) < len(tasks) + starts and self._death is None and self._take_in(worker):
                pass
            for ahead, reply in enumerate(itertools.islice(arrived, starts, None)):
                yield ahead, tasks[ahead], reply

    def _take_in(self, worker: int) -> bool:
        try:
            reply = self._pool.receive_now(worker)
        except ProcessDied as death:
            self._death = death
            return False
        if reply is not None:
            self._arrived[reply.worker].append(reply)
        return reply is not None

    def recover_from_glance(self) -> None:
        death = self._death
        self._death = None
        if death is not None:
            self.recover(death)

    def await_start(self, timeout: float | None) -> None:
        for worker in range(len(self._outstanding)):
            if worker in self._starting:
                self._await_reply(worker, self._deadline(worker, timeout), timeout)
                self._collect_start(worker)

    def collect_all(self, timeout: float | None) -> None:
        for worker, tasks in enumerate(self._outstanding):
            while tasks:
                self.collect(worker, timeout)

    def recover(self, death: ProcessDied) -> None:
        self._deaths.update(death.workers)
        what = f"DataLoader worker {death.number} {death} while loading {self._in_hand(death.workers)}"
        if min(self._deaths[worker] for worker in death.workers) > self._max_restarts:
            raise RuntimeError(
                f"{what}, and has been restarted max_worker_restarts={self._max_restarts} times for that batch. "
                "SIGKILL usually means a lack of memory; other signals, a crash in native code"
            ) from None
        logger.warning("%s. Restarting it; no data is lost.", what)
        if self._on_restart is not None:
            self._on_restart()
        self._pool.replace(death.number)
        for worker in death.workers:
            self._arrived[worker].clear()
            if self._journal is not None:
                self.start(self._journal.start_request(worker))
        for worker in death.workers:
            for task in self._outstanding[worker]:
                self._pool.send(task)

    def close(self) -> None:
        self._pool.close()

    def _collect_start(self, worker: int) -> None:
        del self._starting[worker]
        reply = self._arrived[worker].popleft()
        if self._journal is not None:
            self._journal.record_start(reply)

    def _ready(self, worker: int | None) -> int | None:
        if worker is None:
            return next((number for number, replies in enumerate(self._arrived) if replies), None)
        return worker if self._arrived[worker] else None

    def _deadline(self, worker: int | None, timeout: float | None) -> float | None:
        if not timeout:
            return None
        # A worker that is starting has its replay to get through first.
        starts = [start for number, start in self._starting.items() if worker in (None, number)]
        replayed = max((start.state.steps_to_replay for start in starts if start.state), default=0)
        return monotonic() + timeout * (1 + replayed)

    def _await_reply(self, worker: int | None, deadline: float | None, timeout: float | None) -> int:
        """Returns the worker whose reply has arrived."""
        ready = self._ready(worker)
        while ready is None:
            seconds = None if deadline is None else max(1e-3, deadline - monotonic())
            try:
                reply = self._pool.receive(worker, seconds)
            except ProcessDied as death:
                self.recover(death)
                deadline = self._deadline(worker, timeout)
                continue
            if reply is None:
                raise self._timed_out(worker, timeout)
            self._arrived[reply.worker].append(reply)
            if worker is None or worker == reply.worker:
                ready = reply.worker
        return ready

    def _timed_out(self, worker: int | None, timeout: float | None) -> TimedOut:
        if worker is None:
            worker = next(number for number, tasks in enumerate(self._outstanding) if tasks)
        awaited = self._in_hand([worker])
        return TimedOut(f"DataLoader timed out after {timeout} seconds, waiting for worker {worker} to load {awaited}")

    def _in_hand(self, workers: Sequence[int]) -> str:
        queues = (self._outstanding[worker] for worker in workers)
        return " or ".join(describe_indices(tasks[0].indices) for tasks in queues if tasks) or "nothing"
