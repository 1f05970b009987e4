"""The pool of processes for every system but Linux: pickles through `multiprocessing` pipes, and no shared memory.

A pipe can only block, so each has a thread. No lock is shared between processes, so a killed worker blocks nobody.
"""

from __future__ import annotations

import _thread
import contextlib
import multiprocessing
import os
import pickle
import queue
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import monotonic
from typing import Any

from ...transport.codec import Parcel, dumps_for_process
from ...transport.collate import collate_into
from . import signals
from .factory_pickle import FactoryPickle
from .pool import GRACE, Cancellation, HandlerFactory
from .processes import ProcessPool, WorkerProcess

_CHUNK_BYTES = 1 << 18  # `recv_bytes` is several times slower on one large message than on its pieces
_MIN_APART_BYTES = 1 << 16


class _PipeLink:
    """The worker's side. A thread reads requests as they come, so a hang-up is seen even in mid-task."""

    def __init__(self, requests: Connection, replies: Connection) -> None:
        self._requests = requests
        self._replies = replies

    def open(self, lifeline: Connection, cancellation: Cancellation) -> None:
        self._inbox: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()

        def deliver(parcel: Parcel | None) -> None:
            if parcel is None:
                cancellation.request()
            self._inbox.put(parcel)

        collate_into(None)
        # Bare threads, since any that `threading` counts would make `memory_of` copy each tensor.
        _thread.start_new_thread(_exit_when_cut, (lifeline,))
        _thread.start_new_thread(_read_all, (self._requests, deliver))

    def receive(self) -> Parcel:
        parcel = self._inbox.get()
        if parcel is None:
            raise EOFError
        return parcel

    def receive_now(self) -> Parcel | None:
        return None if self._inbox.empty() else self.receive()

    def pack(self, content: object, label: bytes) -> Parcel:
        """Large buffers are not copied, but written from where they lie before the next task begins."""
        buffers: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < _MIN_APART_BYTES or raw.readonly:
                return True
            buffers.append(raw.cast("B"))
            return False

        pickled = b"" if content is None else dumps_for_process(content, in_band)
        return Parcel(label, pickled, buffers)

    def send(self, parcel: Parcel) -> None:
        with contextlib.suppress(OSError):  # The trainer has gone, and the lifeline sees to the rest.
            _write(self._replies, parcel)

    def disown(self) -> None:
        self._requests.close()
        self._replies.close()


class _PipeProcess(WorkerProcess):
    """Once it has started, each of the trainer's two ends belongs to its thread, which also closes it."""

    def __init__(self, number: int, workers: range, context: Any, arrivals: queue.SimpleQueue[Any]) -> None:
        super().__init__(number, workers, context)
        self.inbox: deque[Parcel | None] = deque()
        self._arrivals = arrivals
        self._outbox: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        far_requests, self._requests = multiprocessing.Pipe(duplex=False)
        self._replies, far_replies = multiprocessing.Pipe(duplex=False)
        self._link = _PipeLink(far_requests, far_replies)

    def start(self, factory: FactoryPickle) -> None:
        pickled = self.child.start(self._link, factory, self.workers)
        self.child.watched.close()
        self._link.disown()
        if pickled is not None:
            self.send(pickled, b"")
        self._threads.append(_start_thread(_write_all, self._requests, self._outbox))
        self._threads.append(_start_thread(_read_all, self._replies, lambda parcel: self._arrivals.put((self, parcel))))

    def send(self, content: object, label: bytes) -> None:
        pickled = b"" if content is None else dumps_for_process(content)
        self._outbox.put(Parcel(label, pickled, ()))

    def hang_up(self) -> None:
        self._outbox.put(None)

    def end(self) -> str:
        self._link.disown()
        how = super().end()
        deadline = monotonic() + GRACE
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - monotonic()))
        self.inbox.clear()
        return how

    def disown(self, is_its_worker: bool) -> None:
        super().disown(is_its_worker)
        self._requests.close()
        self._replies.close()
        if not is_its_worker:
            self._link.disown()


class PortablePool(ProcessPool[_PipeProcess]):
    """All messages come through one queue, and wait in their own process's inbox until they are asked for."""

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        self._arrivals: queue.SimpleQueue[tuple[_PipeProcess, Parcel | None]] = queue.SimpleQueue()
        super().__init__(factory, count, context)

    def close(self) -> None:
        super().close()
        self._arrivals = queue.SimpleQueue()  # drops what was prefetched

    def _make_process(self, number: int, workers: range) -> _PipeProcess:
        return _PipeProcess(number, workers, self._context, self._arrivals)

    def _await(self, process: _PipeProcess | None, seconds: float) -> tuple[_PipeProcess, Parcel | None] | None:
        deadline = monotonic() + seconds
        while True:
            awaited = list(self._processes.values()) if process is None else [process]
            for ready in awaited:
                if ready.inbox:
                    return ready, ready.inbox.popleft()
            try:
                sender, parcel = self._arrivals.get(timeout=max(0.0, deadline - monotonic()))
            except queue.Empty:
                return None
            sender.inbox.append(parcel)


def _write(pipe: Connection, parcel: Parcel) -> None:
    parts = [parcel.pickled, *parcel.buffers]
    pipe.send((parcel.label, list(map(len, parts))))
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            pipe.send_bytes(part, start, min(_CHUNK_BYTES, len(part) - start))


def _read(pipe: Connection) -> Parcel:
    label, sizes = pipe.recv()
    parts = list(map(bytearray, sizes))
    for part in parts:
        for start in range(0, len(part), _CHUNK_BYTES):
            pipe.recv_bytes_into(part, start)
    return Parcel(label, parts[0], parts[1:])


def _write_all(pipe: Connection, outbox: queue.SimpleQueue[Parcel | None]) -> None:
    signals.block_broken_pipe(pipe)
    with pipe, contextlib.suppress(OSError):  # The worker has died, and the reading thread will say so.
        while (parcel := outbox.get()) is not None:
            _write(pipe, parcel)
            del parcel


def _read_all(pipe: Connection, deliver: Callable[[Parcel | None], None]) -> None:
    try:
        with pipe, contextlib.suppress(EOFError, OSError):
            while True:
                deliver(_read(pipe))
    finally:
        deliver(None)


def _exit_when_cut(lifeline: Connection) -> None:
    with contextlib.suppress(OSError):  # which is how Windows reports the end of a pipe
        lifeline.poll(None)
    os._exit(1)


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="stateful_dataloader-pipe", daemon=True)
    thread.start()
    return thread
