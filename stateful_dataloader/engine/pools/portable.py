"""The pool of processes for systems other than Linux: pickles over `multiprocessing` pipes, with no shared memory.

These pipes always block, so helper threads use them. The trainer has a writer and a reader for each worker, and each
worker has a reader. No lock is shared between processes, so a killed worker cannot block the others.

    trainer's writer thread  -> requests pipe ->  worker's reader thread
    trainer's reader thread  <- replies pipe  <-  worker's main thread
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
from .pool import GRACE_SECONDS, Cancellation, HandlerFactory
from .processes import ProcessPool, WorkerProcess
from .spawning import FactoryPickler

_CHUNK_BYTES = 1 << 18  # `recv_bytes` is several times slower on one large message than on its pieces
_MIN_OUT_OF_BAND_BYTES = 1 << 16  # smaller buffers are copied into the pickle


class _PipeProcess(WorkerProcess):
    """A worker process and the trainer's ends of its two pipes. Each end has a thread that uses and closes it."""

    def __init__(self, host: int, workers: range, context: Any, arrivals: queue.SimpleQueue[Any]) -> None:
        super().__init__(host, workers, context)
        self.inbox: deque[Parcel | None] = deque()  # unread messages from this process; None once the pipe closes
        self._arrivals = arrivals
        self._outbox: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        worker_requests, self._requests = multiprocessing.Pipe(duplex=False)
        self._replies, worker_replies = multiprocessing.Pipe(duplex=False)
        self._link = _PipeLink(worker_requests, worker_replies)

    def start(self, factory: FactoryPickler) -> None:
        pickled = self.child.start(self._link, factory, self.workers)
        self.child.lifeline_reader.close()
        self._link.close_descriptors()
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
        self._link.close_descriptors()
        how = super().end()
        deadline = monotonic() + GRACE_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - monotonic()))
        self.inbox.clear()
        return how

    def close_descriptors(self, keep_worker_ends: bool) -> None:
        super().close_descriptors(keep_worker_ends)
        self._requests.close()
        self._replies.close()
        if not keep_worker_ends:
            self._link.close_descriptors()


class PortablePool(ProcessPool[_PipeProcess]):
    """A pool of processes that talk to the trainer over pipes.

    All reader threads put their messages on one queue. `_next_message` sorts them into each process's inbox, where they
    stay until they are asked for.
    """

    def __init__(self, factory: HandlerFactory, count: int, context: Any) -> None:
        self._arrivals: queue.SimpleQueue[tuple[_PipeProcess, Parcel | None]] = queue.SimpleQueue()
        super().__init__(factory, count, context)

    def close(self) -> None:
        super().close()
        self._arrivals = queue.SimpleQueue()  # Free the prefetched batches.

    def _make_process(self, host: int, workers: range) -> _PipeProcess:
        return _PipeProcess(host, workers, self._context, self._arrivals)

    def _next_message(self, process: _PipeProcess | None, seconds: float) -> tuple[_PipeProcess, Parcel | None] | None:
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


class _PipeLink:
    """The worker's ends of its two pipes. A thread reads requests, to notice a stop even in the middle of a batch."""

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
        # Start the helper threads with `_thread`, which `threading.active_count()` does not count. With a count above
        # 1, `tensors.memory_of` copies each tensor that is sent, in case another thread moves its storage.
        _thread.start_new_thread(_exit_when_closed, (lifeline,))
        _thread.start_new_thread(_read_all, (self._requests, deliver))

    def receive(self) -> Parcel:
        parcel = self._inbox.get()
        if parcel is None:
            raise EOFError
        return parcel

    def receive_now(self) -> Parcel | None:
        return None if self._inbox.empty() else self.receive()

    def pack(self, content: object, label: bytes) -> Parcel:
        """Pickle a reply without copying its large buffers.

        That is safe because `send` writes them out before the next task can change them.
        """
        buffers: list[memoryview] = []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes < _MIN_OUT_OF_BAND_BYTES or raw.readonly:
                return True
            buffers.append(raw.cast("B"))
            return False

        pickled = b"" if content is None else dumps_for_process(content, in_band)
        return Parcel(label, pickled, buffers)

    def send(self, parcel: Parcel) -> None:
        with contextlib.suppress(OSError):  # The trainer has gone, so `_exit_when_closed` will end this process.
            _write(self._replies, parcel)

    def close_descriptors(self) -> None:
        self._requests.close()
        self._replies.close()


def _write(pipe: Connection, parcel: Parcel) -> None:
    """Write a message: its label and the sizes of its pickle and buffers, and then their bytes in chunks."""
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
    """Write each message from `outbox` until it gives None, and then close the pipe."""
    signals.block_broken_pipe(pipe)
    with pipe, contextlib.suppress(OSError):  # The worker has died, which the reading thread reports.
        while (parcel := outbox.get()) is not None:
            _write(pipe, parcel)
            del parcel  # Do not hold this message's memory while waiting for the next one.


def _read_all(pipe: Connection, deliver: Callable[[Parcel | None], None]) -> None:
    """Call `deliver` with each message from the pipe, and finally with None when the pipe closes."""
    try:
        with pipe, contextlib.suppress(EOFError, OSError):
            while True:
                deliver(_read(pipe))
    finally:
        deliver(None)


def _exit_when_closed(lifeline: Connection) -> None:
    with contextlib.suppress(OSError):  # Windows reports the end of a pipe this way.
        lifeline.poll(None)
    os._exit(1)


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, name="stateful_dataloader-pipe", daemon=True)
    thread.start()
    return thread
