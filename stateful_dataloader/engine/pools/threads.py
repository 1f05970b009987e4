"""Runs handlers in threads, for work that waits or that releases the GIL."""

from __future__ import annotations

import contextvars
import functools
import queue
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic

from ...checkpoint.generators import States, WorkerGenerators
from ..failure import Failure
from ..messages import Reply, Request, Start
from .heartbeat import send_heartbeats_through
from .pool import GRACE, Cancellation, Cancelled, Handler, HandlerFactory, Pool, ProcessDied, Where, show_queue
from .stacks import NO_STACK

Shared = tuple[Callable[[], States], Callable[[], None]]  # reads generators that threads share, and reports a draw
_Replies = queue.SimpleQueue[tuple["_Host | None", Reply | BaseException]]


class _Host:
    """One thread, its handlers and its requests. Once it `is_given_up`, whatever it still says is not heard."""

    def __init__(self, number: int, handlers: dict[int, Handler], replies: _Replies) -> None:
        self.is_given_up = False
        self._heartbeat = threading.Event()
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._queued: deque[Request] = deque()  # the same, where a handler can see them
        for handler in handlers.values():
            show_queue(handler, functools.partial(list, self._queued))
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,  # as a forked worker inherits it
            args=(self._serve, handlers, replies),
            name=f"stateful_dataloader-worker-{number}",
            daemon=True,  # a sample that never returns must not hold up the interpreter's exit
        )

    def send(self, request: Request) -> None:
        self._queued.append(request)
        self._requests.put(request)

    def dismiss(self) -> None:
        self._requests.put(None)

    def take_heartbeat(self) -> bool:
        has_heartbeat = self._heartbeat.is_set()
        self._heartbeat.clear()
        return has_heartbeat

    def _serve(self, handlers: dict[int, Handler], replies: _Replies) -> None:
        send_heartbeats_through(self._heartbeat.set)
        while (request := self._requests.get()) is not None and not self.is_given_up:
            self._queued.popleft()
            try:
                replies.put((self, handlers[request.worker].handle(request)))
            except Cancelled:
                return
            except BaseException as error:  # such as SystemExit, which would end the thread in silence
                where = "while starting" if isinstance(request, Start) else "while making a batch"
                replies.put((self, Failure(error, where, request.worker).take()))


class ThreadPool(Pool):
    """The threads start when the first reply is asked for, and end when the pool is closed or dropped.

    So the first batch is made while the caller waits, and any draw from a global generator by then is a handler's.
    """

    def __init__(
        self, factory: HandlerFactory, count: int, on_global_draw: Callable[[], None], others: Sequence[Shared] = ()
    ) -> None:
        super().__init__(factory.size, count)
        self._factory = factory
        self._cancellation = Cancellation()
        self._replies = _Replies()
        handlers = factory.make(range(factory.size), Where.THREAD, self._cancellation)
        self._hosts = {
            number: _Host(number, {worker: handlers[worker] for worker in self.workers_of(number)}, self._replies)
            for number in range(count)
        }
        self._has_started = False
        self._shared = [(WorkerGenerators().read, on_global_draw), *others]
        self._shared_at_start: list[States] = []  # until the first batch
        self._stop = weakref.finalize(self, _stop, self._hosts, self._replies, self._cancellation)

    def send(self, request: Request) -> None:
        self._hosts[self.host_of(request.worker)].send(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        if not self._has_started:
            self._start()
        try:
            host, reply = self._replies.get(timeout=timeout)
            while host is not None and host.is_given_up:
                host, reply = self._replies.get(timeout=timeout)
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

    def receive_now(self, worker: int | None) -> Reply | None:
        return self.receive(worker, 0.0) if self._has_started else None

    def close(self) -> None:
        self._stop()

    def launch(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            workers = self.workers_of(number)
            handlers = self._factory.make(workers, Where.THREAD, self._cancellation)
            host = self._hosts[number] = _Host(number, dict(zip(workers, handlers, strict=True)), self._replies)
            host.thread.start()

    def retire(self, numbers: Sequence[int]) -> None:
        for number in self._hosts.keys() & set(numbers):
            host = self._hosts.pop(number)
            host.is_given_up = True
            host.dismiss()

    def give_up(self, number: int, how: str) -> ProcessDied:
        """No thread can be killed, so it is left to end by itself."""
        self.retire([number])
        return ProcessDied(number, self.workers_of(number), how, is_stalled=True)

    def take_heartbeats(self) -> list[int]:
        return [number for number, host in self._hosts.items() if host.take_heartbeat()]

    def stack_of(self, number: int, may_disturb: bool) -> str:
        name = self._hosts[number].thread.name
        frames = sys._current_frames()
        own = [thread.ident for thread in threading.enumerate() if f"{thread.name}-".startswith(f"{name}-")]
        stacks = ["".join(traceback.format_stack(frames[ident])) for ident in own if ident in frames]
        return "\n".join(dict.fromkeys(stacks)).rstrip() or NO_STACK

    def _start(self) -> None:
        self._shared_at_start = [read() for read, _ in self._shared]
        self._has_started = True
        for host in self._hosts.values():
            host.thread.start()


def _stop(hosts: dict[int, _Host], replies: _Replies, cancellation: Cancellation) -> None:
    cancellation.request()
    replies.put((None, RuntimeError("the loader was closed while a batch was awaited")))
    stopping = list(hosts.values())
    for host in stopping:
        host.dismiss()
    deadline = monotonic() + GRACE
    for host in stopping:
        if host.thread.is_alive() and host.thread is not threading.current_thread():
            host.thread.join(max(0.0, deadline - monotonic()))
