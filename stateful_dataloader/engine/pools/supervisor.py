"""Makes sure that every request to a pool gets its reply, even if a worker process dies meanwhile.

A task (a request for one batch) is *outstanding* from `submit` until `collect` returns it. Its reply may *arrive*
earlier, and then waits here. Only collected replies reach the `Journal`, which keeps each worker's state. So a new
process that starts from the journal, and is sent the outstanding tasks again, gives the replies that the dead one would
have given.

    supervisor = Supervisor(pool, size=1, max_restarts=1)
    supervisor.submit(Task(0, [0, 1]))
    supervisor.submit(Task(0, [2, 3]))
    task, reply = supervisor.collect(0)  # the batch for [0, 1]; suppose that the process is killed now
    task, reply = supervisor.collect(0)  # starts a new process, sends [2, 3] again, and returns that batch

`restarts.py` decides when a worker has stalled, and whether it is restarted.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import Protocol

from ..failure import describe_indices
from ..messages import Reply, Start, Task
from .pool import Pool, ProcessDied
from .restarts import RestartPolicy, StallWatch

# Seconds that `Supervisor.waiting` listens to one worker, which is cheaper, before listening to all.
_SHORT_WAIT = 0.002


class TimedOut(RuntimeError):
    """No reply came within the timeout. The task is still outstanding, so the caller can wait for it again."""


class Journal(Protocol):
    """Tracks each worker's state from its collected replies, so that a restarted worker can go on from that state."""

    def start_request(self, worker: int) -> Start:
        """Return the request that brings a restarted `worker` to its state after its last collected reply."""

    def record_start(self, reply: Reply) -> None:
        """Record the reply to a `Start`, and raise its failure if it has one."""

    def record_step(self, task: Task, reply: Reply) -> None: ...


class Supervisor:
    """Matches a pool's replies with the requests that were sent, and sends requests again after a restart.

    `worker=None` in a call means whichever worker replies first. Only one thread may use a supervisor at a time.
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
        """Supervise `size` workers. `journal` tracks their states for restarts, and may be None if they have no state.

        `threads` is `threads_per_worker`: with more than one, a worker loads all of its tasks at the same time.
        """
        self._threads = threads
        self._pool = pool
        self._is_inline = pool.is_inline
        self._journal = journal
        self._outstanding: list[deque[Task]] = [deque() for _ in range(size)]  # each worker's tasks, oldest first
        # Each worker's replies that `collect` has not yet returned, oldest first. For a worker in `_starting`, the
        # first is the reply to its `Start` (the request to begin an epoch), and not a batch.
        self._arrived: list[deque[Reply]] = [deque() for _ in range(size)]
        self._starting: set[int] = set()  # workers that were sent a `Start` whose reply is not yet collected
        # Replies that a worker sent before it died. They are queued again once its replacement has answered `Start`, so
        # that those batches are not made twice.
        self._set_aside: dict[int, list[Reply]] = {}
        self._abandoned: dict[int, RuntimeError] = {}  # dead workers that get no replacement, and the error to raise
        self._on_trial: set[int] = set()  # workers added under `max_workers` that have not yet finished starting
        self._restarts = RestartPolicy(max_restarts, on_restart)
        self._stalls = StallWatch(pool, stall_timeout)
        self._pid = os.getpid()

    # Sending and collecting:

    def start(self, request: Start) -> None:
        """Tell a worker to begin or resume an epoch. Its reply goes to the `Journal`; `collect` never returns it."""
        self._starting.add(request.worker)
        self._pool.send(request)

    def submit(self, task: Task) -> None:
        """Send a task to `task.worker`, without blocking."""
        self._outstanding[task.worker].append(task)
        if not (self._abandoned and task.worker in self._abandoned):
            self._pool.send(task)

    def collect(self, worker: int | None, timeout: float | None = None) -> tuple[Task, Reply]:
        """Wait for the reply to the worker's oldest uncollected task, and return both. May raise `TimedOut`."""
        # Fast path: an inline worker runs in this thread, so it cannot die, stall or reply before it is asked.
        if self._is_inline and not self._starting:
            assert worker is not None
            ready, reply = worker, self._pool.receive(worker, None)
            assert reply is not None
        else:
            deadline = self._deadline(worker, timeout) if timeout else None
            while (ready := self._await_reply(worker, deadline, timeout)) in self._starting:
                self._collect_start(ready)
            reply = self._arrived[ready].popleft()
        task = self._outstanding[ready].popleft()
        if self._journal is not None:
            self._journal.record_step(task, reply)
        if self._restarts.deaths:
            self._restarts.reset_unless_pending(ready, self._outstanding[ready])
        return task, reply

    def collect_all(self, timeout: float | None) -> None:
        """Wait for every submitted task. The workers' states are updated from the replies, and the batches dropped."""
        for worker, tasks in enumerate(self._outstanding):
            while tasks:
                self.collect(worker, timeout)

    def await_start(self, timeout: float | None) -> None:
        """Wait until every worker has begun its epoch, except those that `max_workers` is still adding."""
        for worker in range(len(self._outstanding)):
            if worker in self._starting and worker not in self._on_trial:
                self._await_reply(worker, self._deadline(worker, timeout), timeout)
                self._collect_start(worker)

    def waiting(self, worker: int | None, timeout: float | None) -> Iterator[float]:
        """Wait until `collect(worker)` would not block, yielding the seconds waited so far from time to time.

        A short wait yields nothing. A longer one also receives the other workers' replies, and yields after each, so
        that the caller can give those workers more tasks.
        """
        deadline = self._deadline(worker, timeout) if timeout else None
        while True:
            yield from self._wait(worker, deadline, timeout, from_all=True)
            if (ready := self._ready(worker)) is None or ready not in self._starting:
                return
            self._collect_start(ready)

    def peek(self, worker: int | None, timeout: float) -> Reply | None:
        """Return the worker's next reply but leave it for `collect`. Wait at most `timeout` seconds for one message.

        Return None if that brings no reply from `worker`. This restarts no process, so a helper thread may call it. If
        a worker has died, it raises `ProcessDied`, which the trainer's thread must pass to `recover`.
        """
        if self._ready(worker) is None and (reply := self._pool.receive(worker, timeout)) is not None:
            self._add_reply(reply)
        ready = self._ready(worker)
        return None if ready is None else self._arrived[ready][0]

    def receive_ready(self) -> None:
        """Receive every reply that the pool has ready, without waiting, so that `unanswered` is up to date."""
        try:
            while (reply := self._pool.receive_now()) is not None:
                self._add_reply(reply)
        except ProcessDied as death:
            self.recover(death, may_put_off=True)

    def close(self) -> None:
        self._pool.close()

    # Questions about the workers:

    @property
    def size(self) -> int:
        return len(self._outstanding)

    @property
    def is_inherited(self) -> bool:
        """Whether this process was forked since the supervisor was made, so that the workers belong to its parent."""
        return self._pid != os.getpid()

    def least_busy_worker(self) -> int:
        loads = list(map(len, self._outstanding))
        return loads.index(min(loads))

    def unanswered(self, worker: int) -> int:
        """Return how many of the tasks submitted to the worker have had no reply yet."""
        arrived = len(self._arrived[worker])
        answered = arrived - (worker in self._starting) if arrived else len(self._set_aside.get(worker, ()))
        return len(self._outstanding[worker]) - answered

    def is_idle(self, worker: int) -> bool:
        """Whether all of the worker's tasks have been collected."""
        return not self._outstanding[worker]

    def newest_reply(self, worker: int) -> Reply | None:
        """Return the worker's latest answer to a task, if that answer has arrived and is not yet collected."""
        arrived = self._arrived[worker]
        return arrived[-1] if len(arrived) > (worker in self._starting) else None

    # Growing and shrinking, for `max_workers`:

    def resize(self, size: int) -> None:
        """Add workers, which the caller must then `start`, or drop the last workers, which must be idle."""
        added = range(self.size, size)
        dropped = range(size, self.size)
        self._outstanding[size:] = [deque() for _ in added]
        self._arrived[size:] = [deque() for _ in added]
        for worker in dropped:
            self._starting.discard(worker)
            self._set_aside.pop(worker, None)
            self._abandoned.pop(worker, None)
            self._restarts.forget(worker)
            self._stalls.reset(worker)
        self._on_trial = self._on_trial.difference(dropped).union(added)
        self._pool.retire(dropped)
        self._pool.launch(added)

    def has_started(self, worker: int) -> bool:
        """Whether the worker has begun its epoch. Raises if it failed to start. This never waits."""
        if worker in self._abandoned:
            raise self._abandoned[worker]
        if worker in self._starting and self._arrived[worker]:
            self._collect_start(worker)
            self._on_trial.discard(worker)
        return worker not in self._starting

    # After a death:

    def recover(self, death: ProcessDied, may_put_off: bool = False) -> None:
        """Restart a dead process or thread and send its tasks again, or raise `RuntimeError` if it died too often.

        Pass `may_put_off` if the worker may have died on a later batch than the one that the trainer needs now. The
        error is then raised only when the trainer waits for that later batch, so those before it are still delivered.
        """
        host = death.host  # the number of the process or thread, and also of the first worker that it runs
        if may_put_off:
            self._set_replies_aside(host)
        self._stalls.reset(host)
        is_optional = host in self._on_trial
        work = self._describe_work(death.workers)
        error = self._restarts.judge(death, self._first_unanswered(host), work, is_optional)
        if error is None:
            self._restart(host, death.workers)
        elif is_optional or (may_put_off and len(death.workers) == 1 and self.unanswered(host)):
            self._abandon(host, error)
        else:
            raise error from None

    def _restart(self, host: int, workers: range) -> None:
        self._pool.launch([host])
        for worker in workers:
            self._arrived[worker].clear()
            if self._journal is not None:
                self.start(self._journal.start_request(worker))
        for worker in workers:
            for task in itertools.islice(self._outstanding[worker], len(self._set_aside.get(worker, ())), None):
                self._pool.send(task)

    def _abandon(self, worker: int, error: RuntimeError) -> None:
        """Do not restart a dead worker. The replies that it sent can be collected; waiting for more raises `error`."""
        self._pool.retire([worker])
        if worker in self._starting and self._arrived[worker]:
            self._collect_start(worker)
        self._starting.discard(worker)
        self._arrived[worker] += self._set_aside.pop(worker, ())
        self._abandoned[worker] = error

    def _set_replies_aside(self, worker: int) -> None:
        """Keep a dead worker's uncollected replies, so that its replacement need not make them again.

        Nothing is kept for a worker with state: its replacement must make those batches again to reach the same state.
        """
        replies = list(itertools.islice(self._arrived[worker], worker in self._starting, None))
        if any(reply.depends_on_worker for reply in replies):
            return
        if replies:
            self._set_aside[worker] = replies
            self._arrived[worker].clear()
        self._restarts.reset_unless_pending(worker, [self._first_unanswered(worker)])

    def _first_unanswered(self, worker: int) -> Task | None:
        left = self.unanswered(worker)
        return self._outstanding[worker][-left] if left else None

    # Waiting:

    def _await_reply(self, worker: int | None, deadline: float | None, timeout: float | None) -> int:
        """Wait until a reply from `worker` has arrived, and return the number of the worker that sent it."""
        while (ready := self._ready(worker)) is None:
            for _ in self._wait(worker, deadline, timeout, from_all=False):
                pass
        return ready

    def _wait(
        self, worker: int | None, deadline: float | None, timeout: float | None, from_all: bool
    ) -> Iterator[float]:
        """Receive replies until `worker` has one, and deal with deaths, stalls and the timeout meanwhile.

        With `from_all`, listen to every worker after a short wait. Yield the total seconds waited each time another
        worker replies or a poll of the pool times out.
        """
        source = worker
        waited = 0.0
        seconds = _SHORT_WAIT if from_all else self._stalls.check_interval
        while self._ready(worker) is None:
            if self._abandoned and worker in self._abandoned:
                raise self._abandoned.pop(worker)
            began = monotonic()
            wait = seconds if deadline is None else min(seconds, max(1e-3, deadline - began))
            try:
                reply = self._pool.receive(source, wait)
                if reply is not None:
                    self._add_reply(reply)
                    if worker is None or worker == reply.worker:
                        return
                self._count_silence(worker, monotonic() - began)
            except ProcessDied as death:
                self.recover(death, may_put_off=from_all)
                deadline = self._deadline(worker, timeout)
                continue
            if reply is None and deadline is not None and monotonic() >= deadline:
                # A progress report restarts the timeout, so that a long resume does not time out.
                last_heartbeat = self._stalls.last_heartbeat(range(self.size) if worker is None else [worker])
                deadline = last_heartbeat + (timeout or 0)
                if monotonic() >= deadline:
                    raise self._timed_out(worker, timeout)
            if from_all:
                waited += monotonic() - began
                yield waited
                source = None
                seconds = min(self._stalls.check_interval, max(_SHORT_WAIT, waited))

    def _ready(self, worker: int | None) -> int | None:
        """Return `worker` if it has an uncollected reply. For None, return the first worker that has one."""
        if worker is None:
            return next((number for number, replies in enumerate(self._arrived) if replies), None)
        return worker if self._arrived[worker] else None

    def _add_reply(self, reply: Reply) -> None:
        self._arrived[reply.worker].append(reply)
        if self._set_aside:
            self._arrived[reply.worker] += self._set_aside.pop(reply.worker, ())
        if self._stalls.silent:
            self._stalls.reset(reply.worker)

    def _collect_start(self, worker: int) -> None:
        self._starting.remove(worker)
        reply = self._arrived[worker].popleft()
        if self._journal is not None:
            self._journal.record_start(reply)

    def _count_silence(self, worker: int | None, seconds: float) -> None:
        """Add `seconds` to the time that each process or thread we are waiting for has gone without replying.

        Raises `ProcessDied` if one has been silent for so long that it counts as stalled.
        """
        awaited = [worker] if worker is not None else filter(self.unanswered, range(self.size))
        for host, number in {self._pool.host_of(number): number for number in awaited}.items():
            workers = self._pool.workers_of(host)
            if stall := self._stalls.add_silence(host, seconds, self._batches_due(workers)):
                self._stalls.handle(stall, number, self._describe_work(workers))

    def _deadline(self, worker: int | None, timeout: float | None) -> float | None:
        if not timeout:
            return None
        return monotonic() + timeout * self._batches_due(range(self.size) if worker is None else [worker])

    def _batches_due(self, workers: Sequence[int]) -> int:
        """Return how many batches' worth of time to allow these workers for their next reply.

        That is usually 1. Under `threads_per_worker`, a worker loads all its unanswered tasks at once, so the first may
        finish no sooner than the last. It is then allowed the number of those tasks divided by the number of threads.
        """
        rounds = max(map(self.unanswered, workers)) // self._threads if self._threads > 1 else 0
        return max(1, rounds)

    def _timed_out(self, worker: int | None, timeout: float | None) -> TimedOut:
        if worker is None:
            worker = next(number for number, tasks in enumerate(self._outstanding) if tasks)
        work = self._describe_work([worker])
        return TimedOut(f"DataLoader timed out after {timeout} seconds, waiting for worker {worker} to load {work}")

    def _describe_work(self, workers: Sequence[int]) -> str:
        """Return what these workers are loading, for a message: "indices [4, 5] or indices [8, 9]", for example."""
        tasks: list[Task] = []
        for worker in workers:
            first = len(self._outstanding[worker]) - self.unanswered(worker)
            tasks += itertools.islice(self._outstanding[worker], first, None if self._threads > 1 else first + 1)
        return " or ".join(describe_indices(task.indices) for task in tasks) or "nothing"
