"""The fast pool of processes, for Linux: one socket for each worker, and shared memory for large tensors.

The trainer needs no helper thread. It writes to non-blocking sockets, and polls them while it waits for a batch. One
batch makes this round trip, over a `Channel` at each end:

    trainer: _LinuxProcess.send       ->  worker: _LinuxLink.receive
    trainer: LinuxPool._next_message  <-  worker: _LinuxLink.pack, _LinuxLink.send
"""

from __future__ import annotations

import _socket
import _thread
import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
from multiprocessing.connection import Connection
from multiprocessing.reduction import DupFd
from time import monotonic
from typing import Any

from ...transport.channel import Channel
from ...transport.codec import Parcel
from ...transport.collate import collate_into
from .pool import Cancellation, HandlerFactory
from .processes import ProcessPool, WorkerProcess
from .spawning import FactoryPickler

_FLUSH_EVERY = 0.001  # seconds between attempts to write to a worker whose socket is full
_IDLE_SECONDS = 1  # a worker that gets no task for this long frees its unused shared memory

# From Linux's <fcntl.h> and glibc's <malloc.h>.
_F_SETSIG = 10
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class _LinuxProcess(WorkerProcess):
    """A worker process and the trainer's end of its channel.

    Sending never blocks. If the socket is full, the channel is added to the pool's `backed_up` set, and the pool writes
    the rest while it waits for a reply.
    """

    def __init__(self, host: int, workers: range, context: Any, backed_up: set[Channel]) -> None:
        super().__init__(host, workers, context)
        self._backed_up = backed_up
        # Not `socket.socketpair`: that holds the descriptors as plain integers for a moment, so Ctrl-C could leak them.
        trainer_end, self._worker_end = _socket.socketpair(socket.AF_UNIX)
        trainer_end.setblocking(False)
        self.channel = Channel(trainer_end)
        self.poller = select.poll()
        self.poller.register(trainer_end, select.POLLIN)

    def start(self, factory: FactoryPickler) -> None:
        pickled = self.child.start(_LinuxLink(self._worker_end), factory, self.workers)
        # Have the kernel kill the worker if the trainer dies. The worker asks too, but only after its slow imports.
        _kill_when_closed(self.child.lifeline_reader, self.child.pid)
        self.child.lifeline_reader.close()
        self._worker_end.close()
        if pickled is not None:
            self.send(pickled, b"", release=True)

    def send(self, content: object, label: bytes, release: bool = False) -> None:
        """Queue a message. With `release`, both ends then give up their shared memory (see `Channel.send`)."""
        channel = self.channel
        channel.send(channel.pack(content, label), release)
        if channel.outbox:
            self._backed_up.add(channel)

    def hang_up(self) -> None:
        self.channel.hang_up()
        self._worker_end.close()

    def close_descriptors(self, keep_worker_ends: bool) -> None:
        super().close_descriptors(keep_worker_ends)
        self.channel.close()
        if not keep_worker_ends:
            self._worker_end.close()


class LinuxPool(ProcessPool[_LinuxProcess]):
    """A pool of processes that each have a `Channel` to the trainer.

    A reply stays in its channel until the trainer asks for it. The reason: if a batch is still alive several messages
    after it was taken, the channel assumes that the user has stored it, and stops reusing its shared memory. Taking
    replies early would make every batch look stored.
    """

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        self._backed_up: set[Channel] = set()  # channels with data still to write, because their socket was full
        self._turn = 0  # the index of the process that `_next_with_message` checked last
        super().__init__(factory, count, context)

    def rest(self) -> None:
        for process in list(self._processes.values()):
            if not process.unanswered and process.channel.holds_memory():
                process.send(None, b"", release=True)

    def _make_process(self, host: int, workers: range) -> _LinuxProcess:
        return _LinuxProcess(host, workers, self._context, self._backed_up)

    def _next_message(
        self, process: _LinuxProcess | None, seconds: float
    ) -> tuple[_LinuxProcess, Parcel | None] | None:
        deadline = monotonic() + seconds
        while not self._is_closed:
            ready = self._next_with_message() if process is None else process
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

    def _next_with_message(self) -> _LinuxProcess | None:
        """Return a process that has a complete message. They take turns, so that a fast one cannot starve another."""
        processes = list(self._processes.values())
        for _ in processes:
            self._turn = (self._turn + 1) % len(processes)
            if processes[self._turn].channel.has_message():
                return processes[self._turn]
        return None

    def _poll(self, only: _LinuxProcess | None, seconds: float) -> list[_LinuxProcess]:
        """Wait up to `seconds` for data from `only`, or from any process, and return the processes that can be read."""
        if only is not None:  # Use the process's own poller, so that a larger pool does not slow each batch.
            return [only] if only.poller.poll(1000 * seconds) else []
        processes = {process.channel.fileno(): process for process in list(self._processes.values())}
        poller = select.poll()
        for descriptor in processes.keys() - {-1}:
            poller.register(descriptor, select.POLLIN)
        return [processes[descriptor] for descriptor, _ in poller.poll(1000 * seconds)]

    def _flush(self) -> bool:
        """Write as much as the full sockets accept, and return whether anything is left to write."""
        for channel in list(self._backed_up):
            channel.flush()
            if not channel.outbox:
                self._backed_up.discard(channel)
        return bool(self._backed_up)

    def _read(self, process: _LinuxProcess) -> bool:
        """Read what the process has sent. Return False if it has closed its socket."""
        try:
            process.channel.read()
        except EOFError:
            return False
        except OSError:
            if not self._is_closed:  # A signal handler or another thread may close the pool during the read.
                raise
        return True


class _LinuxLink:
    """The worker's end of its channel. Until `open` is called, it is only a socket, so it can be pickled."""

    _channel: Channel

    def __init__(self, connection: socket.SocketType) -> None:
        self._socket = connection

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self._socket.fileno()),)

    def open(self, lifeline: Connection, cancellation: Cancellation) -> None:
        _kill_when_closed(lifeline, os.getpid())
        if lifeline.poll(0):  # The trainer closed its end before `_kill_when_closed` could take effect.
            os._exit(1)
        _tune_process()
        os.set_inheritable(self._socket.fileno(), False)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._channel = Channel(self._socket)
        collate_into(self._channel.arena)
        # A thread watches for the trainer to close the socket, which means "stop". A signal would be unreliable,
        # because libraries send themselves signals and replace handlers.
        _thread.start_new_thread(_cancel_on_hang_up, (self._socket.fileno(), cancellation))

    def receive(self) -> Parcel:
        channel = self._channel
        while True:
            while not channel.has_message():
                # Wait in `poll`, since Linux would wake a blocking read each time the trainer reads one of our replies.
                if self._poller.poll(1000 * _IDLE_SECONDS):
                    channel.read()
                else:
                    channel.arena.free_idle()
            parcel = channel.take()
            if parcel.label or parcel.pickled:  # An empty message is no request, but says to free shared memory.
                return parcel
            channel.arena.free_idle()

    def receive_now(self) -> Parcel | None:
        channel = self._channel
        while channel.has_message() or self._poller.poll(0):
            if not channel.has_message():
                channel.read()
            elif (parcel := channel.take()).label or parcel.pickled:
                return parcel
        return None

    def pack(self, content: object, label: bytes) -> Parcel:
        return self._channel.pack(content, label)

    def send(self, parcel: Parcel) -> None:
        self._channel.send(parcel)

    def close_descriptors(self) -> None:
        self._channel.close()


def _inherit(descriptor: Any) -> _LinuxLink:
    return _LinuxLink(_socket.socket(fileno=descriptor.detach()))


def _kill_when_closed(lifeline: Connection, pid: int) -> None:
    """Have the kernel send SIGKILL to `pid` when the trainer closes its end of the pipe `lifeline`, or dies.

    This needs no code to run in the worker, so it works even while a sample holds the GIL.
    """
    fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def _cancel_on_hang_up(descriptor: int, cancellation: Cancellation) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    cancellation.request()


def _tune_process() -> None:
    """Set this worker's scheduling policy and `malloc` thresholds for speed, unless the user has chosen their own."""
    with contextlib.suppress(OSError):
        # SCHED_BATCH keeps the same share of the CPU, but a worker woken by a task does not preempt the trainer.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # By default glibc returns a freed batch's memory to the kernel, so the next batch must fault every page in again.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
