"""The fast pool of processes: one channel for each worker, and no thread in the trainer."""

from __future__ import annotations

import _socket
import select
import socket
from time import monotonic
from typing import Any

from ...transport.channel import Channel
from ...transport.codec import Parcel
from .factory_pickle import FactoryPickle
from .linux_link import LinuxLink, kill_when_cut
from .pool import HandlerFactory
from .processes import ProcessPool, WorkerProcess

_FLUSH_EVERY = 0.001  # seconds, while a worker's socket is full


class _LinuxProcess(WorkerProcess):
    """Sending never blocks: a channel whose socket was full stays in `backed_up` until it is flushed."""

    def __init__(self, number: int, workers: range, context: Any, backed_up: set[Channel]) -> None:
        super().__init__(number, workers, context)
        self._backed_up = backed_up
        # Not `socket.socketpair`, which holds each descriptor as a bare number for a moment that a Ctrl-C can hit.
        near, self._far = _socket.socketpair(socket.AF_UNIX)
        near.setblocking(False)
        self.channel = Channel(near)
        self.poller = select.poll()
        self.poller.register(near, select.POLLIN)

    def start(self, factory: FactoryPickle) -> None:
        pickled = self.child.start(LinuxLink(self._far), factory, self.workers)
        kill_when_cut(self.child.watched, self.child.pid)  # It may be a long time importing before it does so itself.
        self.child.watched.close()
        self._far.close()
        if pickled is not None:
            self.send(pickled, b"", release=True)

    def send(self, content: object, label: bytes, release: bool = False) -> None:
        channel = self.channel
        channel.send(channel.pack(content, label), release)
        if channel.outbox:
            self._backed_up.add(channel)

    def hang_up(self) -> None:
        self.channel.hang_up()
        self._far.close()

    def disown(self, is_its_worker: bool) -> None:
        super().disown(is_its_worker)
        self.channel.close()
        if not is_its_worker:
            self._far.close()


class LinuxPool(ProcessPool[_LinuxProcess]):
    """A message stays in its channel until it is asked for, so a slot's age tells how long its batch was held."""

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        self._backed_up: set[Channel] = set()  # whose sockets were full
        self._turn = 0
        super().__init__(factory, count, context)

    def rest(self) -> None:
        for process in list(self._processes.values()):
            if not process.unanswered and process.channel.holds_memory():
                process.send(None, b"", release=True)

    def _make_process(self, number: int, workers: range) -> _LinuxProcess:
        return _LinuxProcess(number, workers, self._context, self._backed_up)

    def _await(self, process: _LinuxProcess | None, seconds: float) -> tuple[_LinuxProcess, Parcel | None] | None:
        deadline = monotonic() + seconds
        while not self._is_closed:
            ready = self._with_message() if process is None else process
            if ready is not None and ready.channel.has_message():
                return ready, ready.channel.take()
            wait = seconds
            if self._backed_up and self._flush():
                wait = min(seconds, _FLUSH_EVERY)
            readable = self._poll(process, wait)
            for each in readable:
                if not self._read(each):
                    return each, None
            if not readable:
                seconds = deadline - monotonic()
                if seconds <= 0:
                    break
        return None

    def _with_message(self) -> _LinuxProcess | None:
        """The processes take turns, or a quick one could keep another's batch waiting for ever."""
        processes = list(self._processes.values())
        for _ in processes:
            self._turn = (self._turn + 1) % len(processes)
            if processes[self._turn].channel.has_message():
                return processes[self._turn]
        return None

    def _poll(self, only: _LinuxProcess | None, seconds: float) -> list[_LinuxProcess]:
        if only is not None:  # This keeps the cost of a batch the same however many processes there are.
            return [only] if only.poller.poll(1000 * seconds) else []
        processes = {process.channel.fileno(): process for process in list(self._processes.values())}
        poller = select.poll()
        for descriptor in processes.keys() - {-1}:
            poller.register(descriptor, select.POLLIN)
        return [processes[descriptor] for descriptor, _ in poller.poll(1000 * seconds)]

    def _flush(self) -> bool:
        """Returns whether anything is left to write."""
        for channel in list(self._backed_up):
            channel.flush()
            if not channel.outbox:
                self._backed_up.discard(channel)
        return bool(self._backed_up)

    def _read(self, process: _LinuxProcess) -> bool:
        """Returns whether the worker may still send more."""
        try:
            process.channel.read()
        except EOFError:
            return False
        except OSError:
            if not self._is_closed:  # by a signal handler or another thread
                raise
        return True
