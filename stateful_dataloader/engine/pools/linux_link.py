"""The worker's side of the fast pool."""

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
from typing import Any

from ... import torch_private
from ...transport.channel import Channel
from ...transport.codec import Parcel
from ...transport.collate import collate_into
from .pool import Cancellation

_IDLE_SECONDS = 1  # without a task, after which a worker frees its idle slots
_F_SETSIG = 10
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class LinuxLink:
    """Until `open` it is only a socket, which can be passed to a new process."""

    _channel: Channel

    def __init__(self, connection: socket.SocketType) -> None:
        self._socket = connection

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (DupFd(self._socket.fileno()),)

    def open(self, lifeline: Connection, cancellation: Cancellation) -> None:
        torch_private.report_fatal_signals()
        kill_when_cut(lifeline, os.getpid())
        if lifeline.poll(0):
            os._exit(1)
        _tune_process()
        os.set_inheritable(self._socket.fileno(), False)
        self._socket.setblocking(True)
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self._channel = Channel(self._socket)
        collate_into(self._channel.arena)
        # A thread and not a signal, because libraries send themselves signals and replace their handlers.
        _thread.start_new_thread(_cancel_on_hang_up, (self._socket.fileno(), cancellation))

    def receive(self) -> Parcel:
        channel = self._channel
        while True:
            while not channel.has_message():
                # A thread that waits inside the read is also woken, for nothing, whenever the trainer reads.
                if self._poller.poll(1000 * _IDLE_SECONDS):
                    channel.read()
                else:
                    channel.arena.free_idle()
            parcel = channel.take()
            if parcel.label or parcel.pickled:  # and not only news of slots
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

    def disown(self) -> None:
        self._channel.close()


def kill_when_cut(lifeline: Connection, pid: int) -> None:
    """The kernel sends the signal, so it works even while a sample holds the GIL."""
    fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, pid)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)


def _inherit(descriptor: Any) -> LinuxLink:
    return LinuxLink(_socket.socket(fileno=descriptor.detach()))


def _cancel_on_hang_up(descriptor: int, cancellation: Cancellation) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLHUP)
    poller.poll()
    cancellation.request()


def _tune_process() -> None:
    with contextlib.suppress(OSError):
        # The same share of the CPU, but a worker that is woken with a task does not preempt the trainer.
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # glibc would give each batch's samples back to the kernel, and fault every page in again for the next.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
