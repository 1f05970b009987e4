"""Runs handlers in threads, for work that waits or that releases the GIL."""

from __future__ import annotations

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from time import monotonic

from ...checkpoint.generators import States, WorkerGenerators
from ..failure import Failure
from ..messages import Reply, Request, Start
from .pool import GRACE, Cancellation, Cancelled, Handler, HandlerFactory, Pool, Where

Shared = tuple[Callable[[], States], Callable[[], None]]  # reads generators that threads share, and reports a draw
_Requests = queue.SimpleQueue[Request | None]
_Replies = queue.SimpleQueue[Reply | BaseException]


class ThreadPool(Pool):
    """The threads start when the first reply is asked for, and end when the pool is closed or dropped.

    So the first batch is made while the caller waits, and any draw from a global generator by then is a handler's.
    """

    def __init__(
        self, factory: HandlerFactory, count: int, on_global_draw: Callable[[], None], others: Sequence[Shared] = ()
    ) -> None:
        cancellation = Cancellation()
        handlers = factory.make(range(factory.size), Where.THREAD, cancellation)
        self._requests = [_Requests() for _ in range(count)]
        self._replies = _Replies()
        self._threads = [
            threading.Thread(
                target=contextvars.copy_context().run,  # as a forked worker inherits it
                args=(_serve, handlers, requests, self._replies),
                name=f"stateful_dataloader-worker-{number}",
                daemon=True,  # a sample that never returns must not hold up the interpreter's exit
            )
            for number, requests in enumerate(self._requests)
        ]
        self._has_started = False
        self._shared = [(WorkerGenerators().read, on_global_draw), *others]
        self._shared_at_start: list[States] = []  # until the first batch
        self._stop = weakref.finalize(self, _stop, self._threads, self._requests, self._replies, cancellation)

    def send(self, request: Request) -> None:
        self._requests[request.worker % len(self._requests)].put(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        if not self._has_started:
            self._start()
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(reply, BaseException):
            raise reply
        if reply.samples and self._shared_at_start:
            at_start = self._shared_at_start
            self._shared_at_start = []
            for (read, on_draw), states in zip(self._shared, at_start, strict=True):
                if read() != states:
                    on_draw()
        return reply

    def receive_now(self, worker: int) -> Reply | None:
        return self.receive(worker, 0.0) if self._has_started else None

    def close(self) -> None:
        self._stop()

    def _start(self) -> None:
        self._shared_at_start = [read() for read, _ in self._shared]
        self._has_started = True
        for thread in self._threads:
            thread.start()


def _serve(handlers: list[Handler], requests: _Requests, replies: _Replies) -> None:
    while (request := requests.get()) is not None:
        try:
            replies.put(handlers[request.worker].handle(request))
        except Cancelled:
            return
        except BaseException as error:  # such as SystemExit, which would end the thread in silence
            where = "while starting" if isinstance(request, Start) else "while making a batch"
            replies.put(Failure(error, where, request.worker).take())


def _stop(
    threads: list[threading.Thread], requests: list[_Requests], replies: _Replies, cancellation: Cancellation
) -> None:
    cancellation.request()
    replies.put(RuntimeError("the loader was closed while a batch was awaited"))
    for inbox in requests:
        inbox.put(None)
    deadline = monotonic() + GRACE
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(max(0.0, deadline - monotonic()))
