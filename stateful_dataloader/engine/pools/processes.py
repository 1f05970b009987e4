"""Runs handlers in processes: what the trainer does whichever way the messages travel."""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.util
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from time import monotonic
from typing import Any, ClassVar, Generic, TypeVar

from ...transport.codec import Parcel
from ..messages import Reply, Request
from . import wire
from .child import Child
from .lingering import await_busy_workers, linger
from .pool import GRACE, HandlerFactory, HostDied, Pool
from .serve import Stage

_CHECK_EVERY = 0.2  # seconds; a worker's own children can keep its end open after it has died


class Host(ABC):
    """One worker process and the link to it. Each request in `unanswered` gets one reply, in order."""

    live: ClassVar[weakref.WeakSet[Host]] = weakref.WeakSet()

    def __init__(self, number: int, workers: range, context: Any) -> None:
        self.number = number
        self.workers = workers
        self.child = Child(context)
        self.unanswered: deque[Request] = deque()

    @abstractmethod
    def start(self, factory: HandlerFactory) -> None: ...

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
        Host.live.discard(self)  # or a fork in another thread could find a descriptor half closed
        self.hang_up()
        return self.child.end()

    def finish(self, deadline: float) -> None:
        self.child.await_exit(deadline, patient=True)
        self.end()

    def kill(self) -> None:
        self.child.kill()


HostT = TypeVar("HostT", bound=Host)


class ProcessPool(Pool, Generic[HostT]):
    """Every process that it starts is in `_hosts` from before its start until it is ended or left to linger."""

    def __init__(self, factory: HandlerFactory, hosts: int, context: Any) -> None:
        _disown_hosts_in_forks()
        await_busy_workers(factory.subject)  # or the new ones could read what those have half written
        self._factory = factory
        self._count = hosts
        self._context = context or multiprocessing.get_context()
        self._hosts: dict[int, HostT] = {}
        self._is_closed = False
        self._transport: defaultdict[int, float] = defaultdict(float)
        # Unlike `weakref.finalize`, this does nothing in a forked child, and at exit it runs before
        # multiprocessing would send SIGTERM, which workers ignore, and wait for them for ever.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._hosts, id(factory.subject)), exitpriority=10)
        try:
            for host in range(hosts):
                self.replace(host)
        except BaseException:
            self.close()
            raise

    @abstractmethod
    def _make_host(self, number: int, workers: range) -> HostT: ...

    @abstractmethod
    def _await(self, host: HostT | None, seconds: float) -> tuple[HostT, Parcel | None] | None:
        """The next message of `host`, or of any, if one comes in time. None in its place means that none ever will."""

    def replace(self, host: int) -> None:
        made = self._make_host(host, range(host, self._factory.size, self._count))
        self._hosts[host] = made
        Host.live.add(made)
        made.start(self._factory)

    def send(self, request: Request) -> None:
        host = self._host_of(request.worker)
        host.send(*wire.split_request(request))
        host.unanswered.append(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        deadline = None if timeout is None else monotonic() + timeout
        while True:
            host = self._host_of(worker or 0)
            wait = _CHECK_EVERY
            if deadline is not None:
                wait = min(wait, max(0.0, deadline - monotonic()))
            arrival = self._await(None if worker is None else host, wait)
            if arrival is not None:
                return self._open(*arrival)
            if wait < _CHECK_EVERY:
                return None
            awaited = list(self._hosts.values()) if worker is None else [host]
            for silent in awaited:
                if not self._is_closed and not silent.child.is_alive():
                    raise self._bury(silent)

    def transport_seconds(self) -> dict[int, float]:
        spent = self._transport
        self._transport = defaultdict(float)
        return dict(spent)

    def close(self) -> None:
        self._is_closed = True
        self._stop()

    def _host_of(self, worker: int) -> HostT:
        host = None if self._is_closed else self._hosts.get(worker % self._count)
        if host is None:
            raise RuntimeError("the loader was closed while a batch was awaited")
        return host

    def _open(self, host: HostT, parcel: Parcel | None) -> Reply:
        if parcel is None:
            raise self._bury(host)
        reply, seconds, is_whole = wire.join_reply(parcel, host.unanswered.popleft())
        if not (is_whole or host.child.is_alive()):  # Some objects, such as CUDA tensors, need a living sender.
            raise self._bury(host)
        self._transport[reply.worker] += seconds
        return reply

    def _bury(self, host: HostT) -> HostDied:
        self._host_of(host.number)  # A signal handler or another thread may have closed the pool instead.
        pid = host.child.pid
        host.child.await_exit(monotonic() + GRACE)
        return HostDied(host.number, host.workers, f"(pid {pid}) {host.end()}")


def _stop(hosts: dict[int, Host], subject_id: int) -> None:
    """A worker that is slow to end may linger, unless it has not even started."""
    stopping = [hosts.pop(number) for number in list(hosts)]
    lingering: list[Host] = []
    try:
        for host in stopping:
            host.child.catch_up()
            host.hang_up()
        deadline = monotonic() + GRACE
        for host in stopping:
            host.child.await_exit(deadline)
        lingering = [host for host in stopping if host.child.is_alive() and host.child.stage is not None]
    finally:
        for host in stopping:
            if host not in lingering:
                host.end()
    busy = [host for host in lingering if host.unanswered and host.child.stage is Stage.WORKING]
    linger(busy, subject_id)
    linger([host for host in lingering if host not in busy])


@functools.cache
def _disown_hosts_in_forks() -> None:
    def disown_hosts() -> None:
        for host in list(Host.live):
            host.disown(is_its_worker=host.child.starting_thread == threading.get_ident())

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown_hosts)
