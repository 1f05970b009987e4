"""Sees every request on a pool through to its reply, whatever happens to the processes."""

from __future__ import annotations

import functools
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
from .stalls import Stalls

_SHORT_WAIT = 0.002  # seconds, for which nobody but the awaited worker is listened to
_WHY_KILLED = "SIGKILL usually means a lack of memory; other signals, a crash in native code"
_WHY_STALLED = "Its stack is in the log. If a batch can rightly take that long, raise stall_timeout"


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
        stall_timeout: float | None = None,
        threads: int = 1,
    ) -> None:
        """`size` is the number of logical workers. One with several `threads` is at work on all of its tasks."""
        self._threads = threads
        self._pool = pool
        self._max_restarts = max_restarts
        self._journal = journal
        self._on_restart = on_restart
        self._outstanding: list[deque[Task]] = [deque() for _ in range(size)]
        self._arrived: list[deque[Reply]] = [deque() for _ in range(size)]
        self._starting: dict[int, Start] = {}  # by worker, until its reply is collected
        self._deaths: Counter[int] = Counter()  # of each worker's process, until its task in hand is delivered
        self._death: ProcessDied | None = None  # that was met without waiting, and is yet to be handled
        self._killers: dict[int, Task | None] = {}  # the task in hand at each worker's last death
        self._saved: dict[int, list[Reply]] = {}  # a dead worker's replies, until its replacement has started
        self._lost: dict[int, RuntimeError] = {}  # workers that are not replaced, and the error for their next task
        self._on_trial: set[int] = set()  # They were added, and have not been seen to start.
        self._stalls = Stalls(pool, stall_timeout)
        self._pid = os.getpid()

    @property
    def size(self) -> int:
        return len(self._outstanding)

    @property
    def is_inherited(self) -> bool:
        """This is a forked child's copy, and the workers are its parent's."""
        return self._pid != os.getpid()

    def least_busy_worker(self) -> int:
        loads = list(map(len, self._outstanding))
        return loads.index(min(loads))

    def unanswered(self, worker: int) -> int:
        """Its tasks whose replies have not been taken in."""
        arrived = len(self._arrived[worker])
        answered = arrived - (worker in self._starting) if arrived else len(self._saved.get(worker, ()))
        return len(self._outstanding[worker]) - answered

    def is_idle(self, worker: int) -> bool:
        return not self._outstanding[worker]

    def newest_reply(self, worker: int) -> Reply | None:
        """To a task, if one has been taken in and not collected."""
        arrived = self._arrived[worker]
        return arrived[-1] if len(arrived) > (worker in self._starting) else None

    def has_started(self, worker: int) -> bool:
        """It never waits. Raises the error that the worker started with."""
        if worker in self._lost:
            raise self._lost[worker]
        if worker in self._starting and self._arrived[worker]:
            self._collect_start(worker)
            self._on_trial.discard(worker)
        return worker not in self._starting

    def resize(self, size: int) -> None:
        """Add workers, which are yet to be started, or drop the last ones, which must be idle."""
        added = range(self.size, size)
        dropped = range(size, self.size)
        self._outstanding[size:] = [deque() for _ in added]
        self._arrived[size:] = [deque() for _ in added]
        for worker in dropped:
            for record in (self._starting, self._killers, self._saved, self._lost, self._deaths):
                record.pop(worker, None)
            self._stalls.end(worker)
        self._on_trial = self._on_trial.difference(dropped).union(added)
        self._pool.retire(dropped)
        self._pool.launch(added)

    def start(self, request: Start) -> None:
        self._starting[request.worker] = request
        self._pool.send(request)

    def submit(self, task: Task) -> None:
        self._outstanding[task.worker].append(task)
        if not (self._lost and task.worker in self._lost):
            self._pool.send(task)

    def waiting(self, worker: int | None, timeout: float | None) -> Iterator[float]:
        """Wait until `collect(worker)` has a reply to give, and let the caller use a wait that is not short.

        The other workers' replies are taken in too. After each, this yields the seconds that it has waited.
        """
        deadline = self._deadline(worker, timeout) if timeout else None
        while True:
            yield from self._wait(worker, deadline, timeout, hears_all=True)
            if (ready := self._ready(worker)) is None or ready not in self._starting:
                return
            self._collect_start(ready)

    def collect(self, worker: int | None, timeout: float | None = None) -> tuple[Task, Reply]:
        """The oldest outstanding task of `worker` with its reply, or whichever is first if that is None."""
        if self._pool.is_inline and not self._starting:  # Nothing can die, stall or come early.
            assert worker is not None
            self._arrived[worker].append(self._pool.receive(worker, None))  # type: ignore[arg-type]
            ready = worker
        else:
            deadline = self._deadline(worker, timeout) if timeout else None
            while (ready := self._await_reply(worker, deadline, timeout)) in self._starting:
                self._collect_start(ready)
        task = self._outstanding[ready].popleft()
        reply = self._arrived[ready].popleft()
        if self._journal is not None:
            self._journal.record_step(task, reply)
        if self._deaths and not any(each is self._killers.get(ready) for each in self._outstanding[ready]):
            self._deaths.pop(ready, None)
        return task, reply

    def peek(self, worker: int | None, timeout: float) -> Reply | None:
        """The next reply, if it comes in time, without collecting it. Raises `ProcessDied`, which is for `recover`."""
        if self._ready(worker) is None and (reply := self._pool.receive(worker, timeout)) is not None:
            self._keep(reply)
        ready = self._ready(worker)
        return None if ready is None else self._arrived[ready][0]

    def take_in_all(self) -> None:
        """The replies that have come. It never waits."""
        while self._take_in(None):
            pass
        self.catch_up_on_deaths(may_put_off=True)

    def _take_in(self, worker: int | None) -> bool:
        try:
            reply = self._pool.receive_now(worker)
        except ProcessDied as death:
            self._death = death
            return False
        if reply is not None:
            self._keep(reply)
        return reply is not None

    def _keep(self, reply: Reply) -> None:
        self._arrived[reply.worker].append(reply)
        if self._saved:
            self._arrived[reply.worker] += self._saved.pop(reply.worker, ())
        if self._stalls.silent:
            self._stalls.end(reply.worker)

    def catch_up_on_deaths(self, may_put_off: bool = False) -> None:
        death = self._death
        self._death = None
        if death is not None:
            self.recover(death, may_put_off)

    def await_start(self, timeout: float | None) -> None:
        for worker in range(len(self._outstanding)):
            if worker in self._starting and worker not in self._on_trial:
                self._await_reply(worker, self._deadline(worker, timeout), timeout)
                self._collect_start(worker)

    def collect_all(self, timeout: float | None) -> None:
        for worker, tasks in enumerate(self._outstanding):
            while tasks:
                self.collect(worker, timeout)

    def recover(self, death: ProcessDied, may_put_off: bool = False) -> None:
        """With `may_put_off`, a batch that keeps killing its worker is an error only when its turn comes."""
        if may_put_off:
            self._save_replies(death.number)
        self._killers[death.number] = self._first_unanswered(death.number)
        self._deaths.update(death.workers)
        self._stalls.end(death.number)
        what = f"DataLoader worker {death.number} {death} while loading {self._in_hand(death.workers)}"
        if death.number in self._on_trial:
            self._lose(death.number, RuntimeError(what))
            return
        if min(self._deaths[worker] for worker in death.workers) > self._max_restarts:
            error = RuntimeError(
                f"{what}, and has been restarted max_worker_restarts={self._max_restarts} times for that batch. "
                + (_WHY_STALLED if death.is_stalled else _WHY_KILLED)
            )
            if not (may_put_off and len(death.workers) == 1 and self.unanswered(death.number)):
                raise error from None
            self._lose(death.number, error)
            return
        logger.warning("%s. Restarting it; no data is lost.", what)
        if self._on_restart is not None:
            self._on_restart()
        self._pool.launch([death.number])
        for worker in death.workers:
            self._arrived[worker].clear()
            if self._journal is not None:
                self.start(self._journal.start_request(worker))
        for worker in death.workers:
            for task in itertools.islice(self._outstanding[worker], len(self._saved.get(worker, ())), None):
                self._pool.send(task)

    def _save_replies(self, worker: int) -> None:
        """If none has changed a state, they need not be made again."""
        replies = list(itertools.islice(self._arrived[worker], worker in self._starting, None))
        if any(reply.depends_on_worker for reply in replies):
            return
        if replies:
            self._saved[worker] = replies
            self._arrived[worker].clear()
        if self._killers.get(worker) is not self._first_unanswered(worker):
            self._deaths.pop(worker, None)

    def _first_unanswered(self, worker: int) -> Task | None:
        left = self.unanswered(worker)
        return self._outstanding[worker][-left] if left else None

    def _lose(self, worker: int, error: RuntimeError) -> None:
        self._pool.retire([worker])
        if worker in self._starting and self._arrived[worker]:
            self._collect_start(worker)
        self._starting.pop(worker, None)
        self._arrived[worker] += self._saved.pop(worker, ())
        self._lost[worker] = error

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
        return monotonic() + timeout * self._batches_due(range(self.size) if worker is None else [worker])

    def _batches_due(self, workers: Sequence[int]) -> int:
        """Before a reply. A worker may have a whole wave of reads to get through first."""
        wave = max(map(self.unanswered, workers)) // self._threads if self._threads > 1 else 0
        return max(1, wave)

    def _await_reply(self, worker: int | None, deadline: float | None, timeout: float | None) -> int:
        """Returns the worker whose reply has arrived."""
        while (ready := self._ready(worker)) is None:
            for _ in self._wait(worker, deadline, timeout, hears_all=False):
                pass
        return ready

    def _wait(
        self, worker: int | None, deadline: float | None, timeout: float | None, hears_all: bool
    ) -> Iterator[float]:
        heard = worker
        waited = 0.0
        seconds = _SHORT_WAIT if hears_all else self._stalls.look_every
        while self._ready(worker) is None:
            if self._lost and worker in self._lost:
                raise self._lost.pop(worker)
            began = monotonic()
            wait = seconds if deadline is None else min(seconds, max(1e-3, deadline - began))
            try:
                reply = self._pool.receive(heard, wait)
                if reply is not None:
                    self._keep(reply)
                    if worker is None or worker == reply.worker:
                        return
                self._count_silence(worker, monotonic() - began)
            except ProcessDied as death:
                self.recover(death, may_put_off=hears_all)
                deadline = self._deadline(worker, timeout)
                continue
            if reply is None and deadline is not None and monotonic() >= deadline:
                deadline = self._stalls.last_heartbeat(range(self.size) if worker is None else [worker]) + (
                    timeout or 0
                )
                if monotonic() >= deadline:
                    raise self._timed_out(worker, timeout)
            if hears_all:
                waited += monotonic() - began
                yield waited
                heard = None
                seconds = min(self._stalls.look_every, max(_SHORT_WAIT, waited))

    def _count_silence(self, worker: int | None, seconds: float) -> None:
        awaited = [worker] if worker is not None else filter(self.unanswered, range(self.size))
        for host, number in {self._pool.host_of(number): number for number in awaited}.items():
            workers = self._pool.workers_of(host)
            self._stalls.count(number, seconds, self._batches_due(workers), functools.partial(self._in_hand, workers))

    def _timed_out(self, worker: int | None, timeout: float | None) -> TimedOut:
        if worker is None:
            worker = next(number for number, tasks in enumerate(self._outstanding) if tasks)
        awaited = self._in_hand([worker])
        return TimedOut(f"DataLoader timed out after {timeout} seconds, waiting for worker {worker} to load {awaited}")

    def _in_hand(self, workers: Sequence[int]) -> str:
        tasks: list[Task] = []
        for worker in workers:
            first = len(self._outstanding[worker]) - self.unanswered(worker)
            tasks += itertools.islice(self._outstanding[worker], first, None if self._threads > 1 else first + 1)
        return " or ".join(describe_indices(task.indices) for task in tasks) or "nothing"
