"""Runs lanes in processes: the main process's side."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import multiprocessing.util
import os
import select
import signal
import socket
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from time import monotonic
from typing import Any, ClassVar

from ...transport.arena import Mirror
from ...transport.channel import Channel
from ..messages import Reply, Request
from ..settings import Recipe
from . import lifeline, wire, worker
from .pool import GRACE, HostDied, Pool

_CHECK_EVERY = 0.2  # seconds; a worker's own children can keep its socket open after it has died


class _Host:
    live: ClassVar[weakref.WeakSet[_Host]] = weakref.WeakSet()

    def __init__(self, number: int, lanes: range, recipe: Recipe, context: Any) -> None:
        self.number, self.lanes = number, lanes
        near, far = socket.socketpair()
        near.setblocking(False)
        self.channel = Channel(near)
        watched, self._lifeline = multiprocessing.Pipe(duplex=False)
        self.poller = select.poll()
        self.poller.register(near, select.POLLIN)
        self.process = context.Process(target=worker.serve, args=(far, watched, recipe, lanes), daemon=True)
        _Host.live.add(self)
        try:
            with far, watched, _trainer_signals_held(context):
                self.process.start()
        except BaseException:
            self.disown()
            raise

    def disown(self) -> None:
        self.channel.close()
        self._lifeline.close()

    def ask_to_stop(self) -> None:
        self.channel.close()
        if self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.process.pid, worker.CANCEL_SIGNAL)

    def reap(self, deadline: float) -> str:
        """Wait for the process, or kill it. Returns how it ended."""
        self.process.join(max(0.0, deadline - monotonic()))
        code = self.process.exitcode
        self.disown()
        if code is None:
            self.process.kill()
            self.process.join(GRACE)
            return "closed its channel"
        self.process.close()
        return f"exited with code {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"


class ProcessPool(Pool):
    def __init__(self, recipe: Recipe, hosts: int, context: Any) -> None:
        if os.name != "posix":
            raise OSError('process workers need a POSIX system; use worker_method="thread" or num_workers=0')
        _watch_forks()
        self._recipe, self._count, self._context = recipe, hosts, context or multiprocessing.get_context()
        self._hosts: dict[int, _Host] = {}
        self._by_descriptor: dict[int, _Host] = {}
        self._all = select.poll()
        self._backed_up: set[_Host] = set()
        self._replies: deque[Reply] = deque()
        self._transport: defaultdict[int, float] = defaultdict(float)
        # Unlike `weakref.finalize`, this does nothing in a forked child, and at exit it runs before
        # multiprocessing would send SIGTERM, which workers ignore, and wait for them for ever.
        self._stop = multiprocessing.util.Finalize(self, _stop, (self._hosts,), exitpriority=10)
        try:
            for host in range(hosts):
                self.replace(host)
        except BaseException:
            self.close()
            raise

    def replace(self, host: int) -> None:
        lanes = range(host, self._recipe.workers, self._count)
        started = self._hosts[host] = _Host(host, lanes, self._recipe, self._context)
        self._by_descriptor[started.channel.fileno()] = started
        self._all.register(started.channel, select.POLLIN)

    def send(self, request: Request) -> None:
        host = self._host_of(request.lane)
        host.channel.send(wire.pack_request(host.channel, request))
        if host.channel.outbox:
            self._backed_up.add(host)

    def receive(self, lane: int | None, timeout: float | None) -> Reply | None:
        deadline = None if timeout is None else monotonic() + timeout
        while not self._replies:
            wanted = self._host_of(lane or 0)
            wait = _CHECK_EVERY if deadline is None else min(_CHECK_EVERY, max(0.0, deadline - monotonic()))
            if self._backed_up:
                wait = self._flush(wait)
            # Waiting on one host keeps the cost of a batch the same however many there are.
            ready = (self._all if lane is None else wanted.poller).poll(1000 * wait)
            for descriptor, _ in ready:
                self._read(self._by_descriptor[descriptor])
            if not ready:
                for host in list(self._hosts.values()) if lane is None else [wanted]:
                    if timeout != 0 and not host.process.is_alive() and not host.poller.poll(0):
                        raise self._bury(host)
                if deadline is not None and monotonic() >= deadline:
                    return None
        return self._replies.popleft()

    def transport_seconds(self) -> dict[int, float]:
        spent, self._transport = self._transport, defaultdict(float)
        return dict(spent)

    def close(self) -> None:
        self._stop()

    def _host_of(self, lane: int) -> _Host:
        if not self._hosts:
            raise RuntimeError("the loader was closed while a batch was awaited")
        return self._hosts[lane % self._count]

    def _flush(self, wait: float) -> float:
        for host in list(self._backed_up):
            host.channel.flush()
            if not host.channel.outbox:
                self._backed_up.discard(host)
        return min(wait, 0.001) if self._backed_up else wait

    def _read(self, host: _Host) -> None:
        if host.channel.fileno() < 0:
            return  # closed by a signal handler or another thread; the next round says so
        try:
            host.channel.read()
        except EOFError:
            if self._replies:
                return  # deliver those first; the end of the stream will still be there
            raise self._bury(host) from None
        while host.channel.has_message():
            reply, seconds = wire.rebuild_reply(host.channel.pop())
            self._transport[reply.lane] += seconds
            self._replies.append(reply)

    def _bury(self, host: _Host) -> HostDied:
        self._all.unregister(host.channel)
        del self._by_descriptor[host.channel.fileno()], self._hosts[host.number]
        self._backed_up.discard(host)
        pid = host.process.pid
        return HostDied(host.number, host.lanes, f"(pid {pid}) {host.reap(monotonic() + GRACE)}")


def _stop(hosts: dict[int, _Host]) -> None:
    stopping = [hosts.pop(number) for number in list(hosts)]
    for host in stopping:
        host.ask_to_stop()
    deadline = monotonic() + GRACE
    for host in stopping:
        host.reap(deadline)


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


@contextlib.contextmanager
def _trainer_signals_held(context: Any) -> Iterator[None]:
    """A new worker inherits the mask, so no signal reaches it before it has its own handlers."""
    # A fork server would pass the mask on to processes that are not ours.
    held = () if context.get_start_method() == "forkserver" else lifeline.trainer_signals()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, held)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@functools.cache
def _watch_forks() -> None:
    def count_fork() -> None:
        Mirror.forks += 1

    def disown_hosts() -> None:
        # A child that kept our ends open would hide the trainer's death from the workers.
        for host in list(_Host.live):
            host.disown()

    os.register_at_fork(before=count_fork, after_in_child=disown_hosts)
