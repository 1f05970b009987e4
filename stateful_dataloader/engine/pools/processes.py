"""Runs handlers in processes: what the trainer does whichever way the messages travel."""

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
from ..messages import Reply, Request
from . import wire
from .child import Child
from .factory_pickle import FactoryPickle
from .lingering import await_busy_workers, linger
from .pool import GRACE, HandlerFactory, Pool, ProcessDied
from .serve import Stage

_CHECK_EVERY = 0.2  # seconds; a worker's own children can keep its end open after it has died


class WorkerProcess(ABC):
    """One worker process and the link to it. Each request in `unanswered` gets one reply, in order."""

    live: ClassVar[weakref.WeakSet[WorkerProcess]] = weakref.WeakSet()

    def __init__(self, number: int, workers: range, context: Any) -> None:
        self.number = number
        self.workers = workers
        self.child = Child(context)
        self.unanswered: deque[Request] = deque()

    @abstractmethod
    def start(self, factory: FactoryPickle) -> None: ...

    @abstractmethod
    def send(self, content: object, label: bytes) -> None:
        """Never blocks."""

    @abstractmethod
    def hang_up(self) -> None:
        """Tell the worker to stop, between two samples if it is busy."""

    def disown(self, is_its_worker: bool) -> None:
        """In a forked child, whose copies of either side's ends would hide that side's death from the other."""
        self.child.disown(is_its_worker)

    def end(self) -> str:
        WorkerProcess.live.discard(self)  # or a fork in another thread could find a descriptor half closed
        self.hang_up()
        return self.child.end()

    def finish(self, deadline: float) -> None:
        self.child.await_exit(deadline, patient=True)
        self.end()

    def kill(self) -> None:
        self.child.kill()


ProcessT = TypeVar("ProcessT", bound=WorkerProcess)


class ProcessPool(Pool, Generic[ProcessT]):
    """Every process that it starts is in `_processes` from before its start until it is ended or left to linger."""

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        _disown_processes_in_forks()
        await_busy_workers(factory.subject)  # or the new ones could read what those have half written
        super().__init__(factory.size, count)
        self._factory = FactoryPickle(factory)
        self._context = context or multiprocessing.get_context()
        self._processes: dict[int, ProcessT] = {}
        self._is_closed = False
        self._transport: defaultdict[int, float] = defaultdict(float)
        # Unlike `weakref.finalize`, this does nothing in a forked child, and at exit it runs before
        # multiprocessing would send SIGTERM, which workers ignore, and wait for them for ever.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._processes, id(factory.subject)), exitpriority=10)
        try:
            self.launch(range(count))
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _make_process(self, number: int, workers: range) -> ProcessT: ...

    @abstractmethod
    def _await(self, process: ProcessT | None, seconds: float) -> tuple[ProcessT, Parcel | None] | None:
        """The next message of `process`, or of any, if one comes in time. None in its place means none ever will."""

    def launch(self, numbers: Sequence[int]) -> None:
        try:
            for number in numbers:
                made = self._make_process(number, self.workers_of(number))
                self._processes[number] = made
                WorkerProcess.live.add(made)
                made.start(self._factory)
        finally:
            self._factory.forget()

    def retire(self, numbers: Sequence[int]) -> None:
        retiring = [self._processes.pop(number) for number in numbers if number in self._processes]
        for process in retiring:
            process.hang_up()
        linger(retiring, id(self._factory.factory.subject))

    def give_up(self, number: int, how: str) -> ProcessDied:
        process = self._process_of(number)
        pid = process.child.pid
        process.end()
        return ProcessDied(number, process.workers, f"(pid {pid}) {how}", is_stalled=True)

    def stack_of(self, number: int, may_disturb: bool) -> str:
        return self._process_of(number).child.stacks(may_disturb)

    def is_up(self, number: int) -> bool:
        return self._process_of(number).child.is_up()

    def take_heartbeats(self) -> list[int]:
        return [number for number, process in list(self._processes.items()) if process.child.take_heartbeat()]

    def pids(self) -> list[int]:
        return [process.child.pid for process in list(self._processes.values())]

    def send(self, request: Request) -> None:
        process = self._process_of(request.worker)
        process.send(*wire.split_request(request))
        process.unanswered.append(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        left = math.inf if timeout is None else timeout
        while True:
            process = self._process_of(worker) if worker is not None or self._is_closed else None
            arrival = self._await(process, left if left < _CHECK_EVERY else _CHECK_EVERY)
            if arrival is not None:
                return self._open(*arrival)
            left -= _CHECK_EVERY
            if left < 0:
                return None
            awaited = list(self._processes.values()) if process is None else [process]
            for silent in awaited:
                if not self._is_closed and not silent.child.is_alive():
                    raise self._bury(silent)

    def receive_now(self, worker: int | None) -> Reply | None:
        arrival = self._await(None if worker is None else self._process_of(worker), 0.0)
        return None if arrival is None else self._open(*arrival)

    def transport_seconds(self) -> dict[int, float]:
        spent = self._transport
        self._transport = defaultdict(float)
        return dict(spent)

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _process_of(self, worker: int | None) -> ProcessT:
        process = None if self._is_closed or worker is None else self._processes.get(self.host_of(worker))
        if process is None:
            raise RuntimeError("the loader was closed while a batch was awaited")
        return process

    def _open(self, process: ProcessT, parcel: Parcel | None) -> Reply:
        if parcel is None:
            raise self._bury(process)
        reply, seconds, is_whole = wire.join_reply(parcel, process.unanswered.popleft())
        if not (is_whole or process.child.is_alive()):  # Some objects, such as CUDA tensors, need a living sender.
            raise self._bury(process)
        self._transport[reply.worker] += seconds
        return reply

    def _bury(self, process: ProcessT) -> ProcessDied:
        self._process_of(process.number)  # A signal handler or another thread may have closed the pool instead.
        pid = process.child.pid
        process.child.await_exit(monotonic() + GRACE)
        return ProcessDied(process.number, process.workers, f"(pid {pid}) {process.end()}")


def _stop(processes: dict[int, WorkerProcess], subject_id: int) -> None:
    """A worker that is slow to end may linger, unless it has not even started."""
    stopping = [processes.pop(number) for number in list(processes)]
    lingering: list[WorkerProcess] = []
    try:
        for process in stopping:
            process.child.catch_up()
            process.hang_up()
        deadline = monotonic() + GRACE
        for process in stopping:
            process.child.await_exit(deadline)
        lingering = [process for process in stopping if process.child.is_alive() and process.child.stage is not None]
    finally:
        for process in stopping:
            if process not in lingering:
                process.end()
    busy = [process for process in lingering if process.unanswered and process.child.stage is Stage.WORKING]
    linger(busy, subject_id)
    linger([process for process in lingering if process not in busy])


@functools.cache
def _disown_processes_in_forks() -> None:
    def disown_processes() -> None:
        for process in list(WorkerProcess.live):
            process.disown(is_its_worker=process.child.starting_thread == threading.get_ident())

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown_processes)
