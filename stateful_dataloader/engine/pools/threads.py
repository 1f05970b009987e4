"""The pool of threads, for `worker_method="thread"`: it suits work that waits for I/O or releases the GIL."""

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
from .pool import (
    GRACE_SECONDS,
    WAS_CLOSED,
    Cancellation,
    Cancelled,
    Handler,
    HandlerFactory,
    Pool,
    ProcessDied,
    Where,
    show_queue,
)
from .signals import NO_STACK

# Random generators that all threads share: a function that reads their states, and one to call if a worker drew.
SharedGenerators = tuple[Callable[[], States], Callable[[], None]]
# Each reply or error, with the thread that it came from. The error that `close` adds comes from no thread.
_Replies = queue.SimpleQueue[tuple["_Runner | None", Reply | BaseException]]

# A thread worker holds this while it changes the global random generators and then restores them, as around the
# dataset's `set_epoch`. Other threads must not compare the generators' states meanwhile.
GLOBAL_GENERATORS_LOCK = threading.RLock()


class ThreadPool(Pool):
    """Runs handlers on `count` threads, which end when the pool is closed or garbage collected.

    Threads share the global random generators, so their draws from those cannot be reproduced. To detect such draws,
    the threads start only when the first reply is asked for. The caller is blocked from then until the first batch, so
    any change to a generator in that time was made by a handler.
    """

    def __init__(
        self,
        factory: HandlerFactory,
        count: int,
        on_global_draw: Callable[[], None],
        others: Sequence[SharedGenerators] = (),
    ) -> None:
        """`on_global_draw` is called if a worker draws from a global generator. `others` adds generators to watch."""
        super().__init__(factory.size, count)
        self._factory = factory
        self._cancellation = Cancellation()
        self._replies = _Replies()
        handlers = factory.make(range(factory.size), Where.THREAD, self._cancellation)
        self._runners = {
            host: _Runner(host, {worker: handlers[worker] for worker in self.workers_of(host)}, self._replies)
            for host in range(count)
        }
        self._has_started = False
        self._shared = [(WorkerGenerators().read, on_global_draw), *others]
        self._shared_at_start: list[States] = []  # the generators' states at the start; emptied after the first batch
        self._stop = weakref.finalize(self, _stop, self._runners, self._replies, self._cancellation)

    def send(self, request: Request) -> None:
        self._runners[self.host_of(request.worker)].send(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        if not self._has_started:
            self._start()
        try:
            runner, reply = self._replies.get(timeout=timeout)
            while runner is not None and runner.is_given_up:
                runner, reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            return None
        if isinstance(reply, BaseException):
            raise reply
        if reply.samples and self._shared_at_start:
            at_start = self._shared_at_start
            self._shared_at_start = []
            with GLOBAL_GENERATORS_LOCK:
                now = [read() for read, _ in self._shared]
            for (_, on_draw), before, after in zip(self._shared, at_start, now, strict=True):
                if after != before:
                    on_draw()
        return reply

    def receive_now(self) -> Reply | None:
        return self.receive(None, 0.0) if self._has_started else None

    def close(self) -> None:
        self._stop()

    def rest(self) -> None:
        self._shared_at_start = []  # Stop watching the generators: after an epoch, the caller may draw from them.

    def launch(self, hosts: Sequence[int]) -> None:
        for host in hosts:
            workers = self.workers_of(host)
            handlers = self._factory.make(workers, Where.THREAD, self._cancellation)
            runner = self._runners[host] = _Runner(host, dict(zip(workers, handlers, strict=True)), self._replies)
            runner.thread.start()

    def retire(self, hosts: Sequence[int]) -> None:
        for host in self._runners.keys() & set(hosts):
            self._runners.pop(host).give_up()

    def give_up(self, host: int, how: str) -> ProcessDied:
        """Abandon a stalled thread. A thread cannot be killed, so it is left to end by itself."""
        self.retire([host])
        return ProcessDied(host, self.workers_of(host), how, is_stalled=True)

    def take_heartbeats(self) -> list[int]:
        return [host for host, runner in self._runners.items() if runner.take_heartbeat()]

    def stack_of(self, host: int) -> str:
        name = self._runners[host].thread.name
        frames = sys._current_frames()
        # Include the worker's reader threads (`threads_per_worker`), whose names begin with its own thread's name.
        own = [thread.ident for thread in threading.enumerate() if f"{thread.name}-".startswith(f"{name}-")]
        stacks = ["".join(traceback.format_stack(frames[ident])) for ident in own if ident in frames]
        return "\n".join(dict.fromkeys(stacks)).rstrip() or NO_STACK

    def _start(self) -> None:
        self._shared_at_start = [read() for read, _ in self._shared]
        self._has_started = True
        for runner in self._runners.values():
            runner.thread.start()


class _Runner:
    """One thread of the pool, with its handlers and its queue of requests."""

    def __init__(self, number: int, handlers: dict[int, Handler], replies: _Replies) -> None:
        self.is_given_up = False
        self._heartbeat = threading.Event()
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._queued: deque[Request] = deque()  # the same requests as `_requests`, in a form that can be listed
        for handler in handlers.values():
            show_queue(handler, functools.partial(list, self._queued))
        self.thread = threading.Thread(
            target=contextvars.copy_context().run,  # Inherit the caller's context variables, as a forked worker does.
            args=(self._serve, handlers, replies),
            name=f"stateful_dataloader-worker-{number}",
            daemon=True,  # A sample that never returns must not hold up the interpreter's exit.
        )

    def send(self, request: Request) -> None:
        self._queued.append(request)
        self._requests.put(request)

    def dismiss(self) -> None:
        """Tell the thread to end after the requests that are already queued."""
        self._requests.put(None)

    def give_up(self) -> None:
        """Tell the thread to end after its current request. The pool ignores any replies from it."""
        self.is_given_up = True
        self.dismiss()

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
            except BaseException as error:  # SystemExit, for example, would end the thread silently.
                where = "while starting" if isinstance(request, Start) else "while making a batch"
                replies.put((self, Failure(error, where, request.worker).take()))


def _stop(runners: dict[int, _Runner], replies: _Replies, cancellation: Cancellation) -> None:
    """Cancel the handlers, wake any caller that waits in `receive`, and give the threads a moment to end."""
    cancellation.request()
    replies.put((None, RuntimeError(WAS_CLOSED)))
    stopping = list(runners.values())
    for runner in stopping:
        runner.dismiss()
    deadline = monotonic() + GRACE_SECONDS
    for runner in stopping:
        if runner.thread.is_alive() and runner.thread is not threading.current_thread():
            runner.thread.join(max(0.0, deadline - monotonic()))
