"""What the Linux pool and the portable pool share: starting processes, noticing their deaths, and stopping them.

Stopping is gentle, because killing a worker in mid-sample could leave a lock held or a cache file half written. Suppose
that the trainer leaves its loop while a worker is 1 s into a 3 s sample:

- `close` hangs up on the worker, and waits 0.4 s for it.
- The worker is still busy, so it *lingers*: a background thread waits for it, and would kill it after 5 s.
- The trainer goes on. If it starts new workers on the same dataset, it first waits for the lingering one.
"""

from __future__ import annotations

import functools
import math
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

from ...transport.codec import Parcel
from ..messages import Reply, Request, join_reply, split_request
from .child import Child
from .pool import GRACE_SECONDS, LINGER_SECONDS, WAS_CLOSED, HandlerFactory, Pool, ProcessDied
from .serve import Stage
from .spawning import FactoryPickler

# Seconds between checks that an awaited process is alive. Waiting for its socket or pipe to close is not enough,
# because a child of the worker can keep that open.
_CHECK_EVERY = 0.2
# The most background threads that may be waiting for stopped workers to exit. Without a limit, many short epochs could
# pile up processes that are still exiting.
_MAX_REAPERS = 8

ProcessT = TypeVar("ProcessT", bound="WorkerProcess")

_reapers: deque[_Reaper] = deque()  # the latest threads that wait for stopped workers to exit, oldest first


class ProcessPool(Pool, Generic[ProcessT]):
    """A pool of processes. A subclass decides how messages travel, through `_make_process` and `_next_message`."""

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        _close_descriptors_in_forks()
        # A closed pool's workers may still be finishing a sample of this dataset. Wait for them, or the new workers
        # could read a file, such as a cache, that the old ones have only half written.
        await_busy_workers(factory.subject)
        super().__init__(factory.size, count)
        self._factory = FactoryPickler(factory)
        self._context = context or multiprocessing.get_context()
        # Keyed by the process's number in the pool. Each is added before it starts, so that `close` finds it even if
        # Ctrl-C interrupts the start.
        self._processes: dict[int, ProcessT] = {}
        self._is_closed = False
        self._transport_seconds: defaultdict[int, float] = defaultdict(float)
        # Unlike `weakref.finalize`, `Finalize` does nothing in a forked child. At exit it also runs before
        # `multiprocessing`'s own clean-up, which would send our workers SIGTERM, which they ignore, and wait for ever.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._processes, id(factory.subject)), exitpriority=10)
        try:
            self.launch(range(count))
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _make_process(self, host: int, workers: range) -> ProcessT: ...

    @abstractmethod
    def _next_message(self, process: ProcessT | None, seconds: float) -> tuple[ProcessT, Parcel | None] | None:
        """Wait up to `seconds` for a message from `process`, or from any process if that is None.

        Return the sender and the message, or None if the time ran out. The message is None if the sender's socket or
        pipe has closed.
        """

    def launch(self, hosts: Sequence[int]) -> None:
        try:
            for host in hosts:
                process = self._make_process(host, self.workers_of(host))
                self._processes[host] = process
                WorkerProcess.live.add(process)
                process.start(self._factory)
        finally:
            self._factory.forget()

    def retire(self, hosts: Sequence[int]) -> None:
        retiring = [self._processes.pop(host) for host in hosts if host in self._processes]
        for process in retiring:
            process.hang_up()
        _linger(retiring, id(self._factory.factory.subject))

    def give_up(self, host: int, how: str) -> ProcessDied:
        process = self._process_of(host)
        pid = process.child.pid
        process.end()
        return ProcessDied(host, process.workers, f"(pid {pid}) {how}", is_stalled=True)

    def stack_of(self, host: int) -> str:
        return self._process_of(host).child.stacks()

    def is_up(self, host: int) -> bool:
        return self._process_of(host).child.is_up()

    def take_heartbeats(self) -> list[int]:
        return [host for host, process in list(self._processes.items()) if process.child.take_heartbeat()]

    def pids(self) -> list[int]:
        return [process.child.pid for process in list(self._processes.values())]

    def send(self, request: Request) -> None:
        process = self._process_of(request.worker)
        process.send(*split_request(request))
        process.unanswered.append(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        left = math.inf if timeout is None else timeout
        while True:
            process = self._process_of(worker) if worker is not None or self._is_closed else None
            arrival = self._next_message(process, left if left < _CHECK_EVERY else _CHECK_EVERY)
            if arrival is not None:
                return self._to_reply(*arrival)
            left -= _CHECK_EVERY
            if left < 0:
                return None
            awaited = list(self._processes.values()) if process is None else [process]
            for silent in awaited:
                if not self._is_closed and not silent.child.is_alive():
                    raise self._reap(silent)

    def receive_now(self) -> Reply | None:
        arrival = self._next_message(None, 0.0)
        return None if arrival is None else self._to_reply(*arrival)

    def transport_seconds(self) -> dict[int, float]:
        spent = self._transport_seconds
        self._transport_seconds = defaultdict(float)
        return dict(spent)

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _process_of(self, worker: int | None) -> ProcessT:
        """Return the process that runs `worker`. Raises `RuntimeError` if the pool has been closed."""
        process = None if self._is_closed or worker is None else self._processes.get(self.host_of(worker))
        if process is None:
            raise RuntimeError(WAS_CLOSED)
        return process

    def _to_reply(self, process: ProcessT, parcel: Parcel | None) -> Reply:
        """Unpickle a message as the reply to the process's oldest request. Raises `ProcessDied` if it has died."""
        if parcel is None:
            raise self._reap(process)
        reply, seconds, is_readable = join_reply(parcel, process.unanswered.popleft())
        # Some objects, such as CUDA tensors, can be unpickled only while their sender lives. So if unpickling failed
        # and the sender is dead, report the death, and a restarted worker can make the batch again.
        if not (is_readable or process.child.is_alive()):
            raise self._reap(process)
        self._transport_seconds[reply.worker] += seconds
        return reply

    def _reap(self, process: ProcessT) -> ProcessDied:
        """Clean up after a process that has died, and return the error that says how it ended."""
        # Raise `RuntimeError` instead if the process ended because a signal handler or another thread closed the pool.
        self._process_of(process.host)
        pid = process.child.pid
        process.child.await_exit(monotonic() + GRACE_SECONDS)
        return ProcessDied(process.host, process.workers, f"(pid {pid}) {process.end()}")


class WorkerProcess(ABC):
    """One worker process, with the trainer's end of the link that carries its requests and replies."""

    # The worker processes of all pools, so that a forked child can close its inherited copies of their pipes.
    live: ClassVar[weakref.WeakSet[WorkerProcess]] = weakref.WeakSet()

    def __init__(self, host: int, workers: range, context: Any) -> None:
        self.host = host
        self.workers = workers
        self.child = Child(context)
        self.unanswered: deque[Request] = deque()  # oldest first; each gets one reply, in this order

    @abstractmethod
    def start(self, factory: FactoryPickler) -> None: ...

    @abstractmethod
    def send(self, content: object, label: bytes) -> None:
        """Pickle `content` and queue it with `label` for the worker, without blocking."""

    @abstractmethod
    def hang_up(self) -> None:
        """Tell the worker to stop. A busy worker stops after its current sample."""

    def close_descriptors(self, keep_worker_ends: bool) -> None:
        """In a forked child, close the inherited copies of the pipes between the trainer and this worker.

        Each side notices the other's death by a pipe closing, which a stray copy would prevent. `keep_worker_ends` is
        true if the child is this very worker, which needs its own ends.
        """
        self.child.close_descriptors(keep_worker_ends)

    def end(self) -> str:
        """Kill the process if it still runs, and return how it ended."""
        # Leave the set `live` before closing any pipe. If another thread forks meanwhile, its child closes the pipes of
        # every process in that set, and must not find this one's half closed.
        WorkerProcess.live.discard(self)
        self.hang_up()
        return self.child.end()


def _stop(processes: dict[int, WorkerProcess], subject_id: int) -> None:
    """Tell all processes to stop, and wait a moment for them to exit.

    A process that needs longer is left to finish in the background. One that is still starting has no work to finish,
    and is killed. `subject_id` is the `id` of their dataset.
    """
    stopping = [processes.pop(host) for host in list(processes)]
    lingering: list[WorkerProcess] = []
    try:
        for process in stopping:
            process.child.read_all_status()
            process.hang_up()
        deadline = monotonic() + GRACE_SECONDS
        for process in stopping:
            process.child.await_exit(deadline)
        lingering = [process for process in stopping if process.child.is_alive() and process.child.stage is not None]
    finally:
        for process in stopping:
            if process not in lingering:
                process.end()
    busy = [process for process in lingering if process.unanswered and process.child.stage is Stage.WORKING]
    _linger(busy, subject_id)
    _linger([process for process in lingering if process not in busy])


def _linger(workers: Sequence[WorkerProcess], busy_with: int | None = None) -> None:
    """Let stopped workers finish in a background thread, which kills any that take too long.

    `busy_with` is the `id` of their dataset (the factory's `subject`), if they may still be loading a sample from it.
    """
    if not workers:
        return
    reaper = _Reaper(workers, busy_with)
    try:
        reaper.start()
    except RuntimeError:  # The interpreter is exiting, and starts no more threads.
        reaper.run()
        return
    _reapers.append(reaper)
    if len(_reapers) > _MAX_REAPERS:
        oldest = _reapers.popleft()
        if oldest is not threading.current_thread():
            oldest.join()


def await_busy_workers(subject: object, kill: bool = False) -> None:
    """Wait for workers that were told to stop but are still loading from the dataset `subject`, or `kill` them."""
    for reaper in list(_reapers):
        # A reaper is a thread that waits for such workers. In a forked child, the parent's reapers are not alive.
        if reaper.busy_with == id(subject) and reaper.is_alive():
            if kill:
                for worker in reaper.workers:
                    worker.child.kill()
            reaper.join()


class _Reaper(threading.Thread):
    """A thread that waits for stopped workers to exit, and kills those that have not after `LINGER_SECONDS` seconds."""

    def __init__(self, workers: Sequence[WorkerProcess], busy_with: int | None) -> None:
        # Even as a daemon, this thread can kill stuck workers at exit: it runs while `multiprocessing` waits for them.
        super().__init__(name="stateful_dataloader-reaper", daemon=True)
        self.workers = workers
        self.busy_with = busy_with
        self._deadline = monotonic() + LINGER_SECONDS

    def run(self) -> None:
        for worker in self.workers:
            worker.child.await_exit(self._deadline, wait_for_threads=True)
            worker.end()
        self.workers = ()


@functools.cache
def _close_descriptors_in_forks() -> None:
    """Make every forked child close its copies of the workers' descriptors. The cache registers the handler once."""

    def close_all() -> None:
        for process in list(WorkerProcess.live):
            process.close_descriptors(keep_worker_ends=process.child.starting_thread == threading.get_ident())

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=close_all)
