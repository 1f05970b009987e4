"""The main function of a worker process, in both the Linux pool and the portable pool.

`serve` makes the handlers, and then answers one request after another until the trainer hangs up. It reports its stages
on the status pipe, so that a trainer that stops it knows whether to wait. A spawned worker goes through:

    receive the factory, make the handlers    reports WORKING
    receive a request, send its reply, ...    until the trainer hangs up
    return from `serve`                       reports LEAVING, or FINISHING_THREADS
    run the exit handlers                     reports EXITING
"""

from __future__ import annotations

import atexit
import contextlib
import enum
import gc
import os
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Connection
from time import perf_counter
from typing import Any, Protocol

import torch

from ...transport.codec import Parcel, find_unpicklable
from ..failure import Failure, describe_indices
from ..messages import Reply, Request, join_request, split_reply
from . import signals
from .heartbeat import send_heartbeats_through
from .pool import Cancellation, Cancelled, HandlerFactory, Where, show_queue
from .spawning import load_factory

HEARTBEAT = b"heartbeat"  # the only message on the status pipe that is not a `Stage`
_open_until_exit: list[object] = []  # keeps the pipes open after `serve` returns, while other threads finish


class Stage(enum.Enum):
    """How far a worker process has got in its life, as it reports on its status pipe."""

    WORKING = b"working"  # Start-up is over, and requests are being answered.
    LEAVING = b"leaving"  # The main loop has ended, and no other thread holds up the exit.
    FINISHING_THREADS = b"finishing threads"  # The main loop has ended, but non-daemon threads still run.
    EXITING = b"exiting"  # Only the interpreter's own clean-up is left, which takes a spawned process a while.


class Link(Protocol):
    """The worker's end of its connection to the trainer."""

    def open(self, lifeline: Connection, cancellation: Cancellation) -> None:
        """Set the link up inside the worker.

        From then on the process dies when `lifeline` closes, and `cancellation` is set when the trainer disconnects.
        """

    def receive(self) -> Parcel:
        """Wait for the next message. Raises `EOFError` once the trainer has closed its end."""

    def receive_now(self) -> Parcel | None:
        """Return the next message if it has already arrived, or None. Raises `EOFError` as `receive` does."""

    def pack(self, content: object, label: bytes) -> Parcel: ...

    def send(self, parcel: Parcel) -> None: ...

    def close_descriptors(self) -> None:
        """Close the link in a forked child of the worker, which must neither use it nor keep it open."""


def serve(
    link: Link,
    lifeline: Connection,
    status: Connection,
    stacks: Connection,
    factory: HandlerFactory | None,
    numbers: range,
) -> None:
    """Run the workers in `numbers` in this process. If `factory` is None, the trainer sends it as the first message.

    The process dies when the pipe `lifeline` closes. It reports each `Stage` of its life on the pipe `status`, and
    writes its Python stacks to `stacks` when the trainer asks.
    """
    gc.freeze()  # Collecting inherited objects would write to them, and so copy pages shared with the trainer.
    cancellation = Cancellation()
    link.open(lifeline, cancellation)
    signals.write_stacks_on_request(stacks)
    _set_up_process()
    _open_until_exit.extend((link, lifeline, status, stacks))
    inbox = _Inbox(link)
    _close_in_children(link, status)
    with contextlib.suppress(EOFError, Cancelled):
        handle = _make_handlers(link, inbox, factory, numbers, cancellation)
        _report(status, Stage.WORKING.value)
        send_heartbeats_through(lambda: _report(status, HEARTBEAT))
        _answer_requests(link, inbox, handle, cancellation)
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    can_leave = all(thread.daemon for thread in others)
    _report(status, (Stage.LEAVING if can_leave else Stage.FINISHING_THREADS).value)
    atexit.register(_report, status, Stage.EXITING.value)


def _report(status: Connection, message: bytes) -> None:
    with contextlib.suppress(OSError):
        status.send_bytes(message)


def _set_up_process() -> None:
    torch.set_num_threads(1)
    signals.ignore_trainer_signals()


def _close_in_children(link: Link, status: Connection) -> None:
    """Keep the worker's own child processes from holding its pipes open, which would hide the worker's death."""
    if hasattr(os, "register_at_fork"):
        os.set_inheritable(status.fileno(), False)
        os.register_at_fork(after_in_child=link.close_descriptors)
        os.register_at_fork(after_in_child=status.close)


def _make_handlers(
    link: Link, inbox: _Inbox, factory: HandlerFactory | None, numbers: range, cancellation: Cancellation
) -> Callable[[Request], Reply]:
    """Make a handler (the object that loads batches) for each worker, and return a function that answers any request.

    If making them fails, that function answers every request with the error, so that the trainer can raise it.
    """
    first_message = None if factory else link.receive()
    try:
        if factory is None:
            assert first_message is not None
            factory = _load(first_message)
            # Unpickling imported the dataset's modules, which may have changed torch's thread count or signal handlers.
            _set_up_process()
        handlers = dict(zip(numbers, factory.make(numbers, Where.PROCESS, cancellation), strict=True))
    except Exception as error:
        start_error = error
        return lambda request: Reply(request.worker, failure=Failure(start_error, "while starting", request.worker))
    for handler in handlers.values():
        show_queue(handler, inbox.queued)
    return lambda request: handlers[request.worker].handle(request)


def _load(message: Parcel) -> HandlerFactory:
    """Unpickle the factory, and then enable the garbage collector.

    `Child.start` turned the collector off, because it would scan the dataset again and again during unpickling.
    """
    try:
        return load_factory(message.open())
    finally:
        gc.freeze()
        gc.enable()


def _answer_requests(link: Link, inbox: _Inbox, handle: Callable[[Request], Reply], cancellation: Cancellation) -> None:
    send_seconds = 0.0  # the time that the last reply took to send, which the next reply reports
    while not cancellation.requested:
        request = inbox.buffered.popleft() if inbox.buffered else join_request(link.receive())
        reply = request if isinstance(request, Reply) else handle(request)
        started = perf_counter()
        parcel = _pack(link, reply, send_seconds, getattr(request, "indices", None))
        # Drop our references to the batch, to save a copy: `send` copies a batch that is still referred to, in case the
        # user's code changes it later.
        del request, reply
        link.send(parcel)
        del parcel
        send_seconds = perf_counter() - started


def _pack(link: Link, reply: Reply, send_seconds: float, indices: Any) -> Parcel:
    """Pickle a reply. If its batch cannot be pickled, pickle a failure that names the offending part instead."""
    try:
        return link.pack(*split_reply(reply, send_seconds))
    except Exception as cause:
        path = find_unpicklable(reply.batch, "batch")
        error = TypeError(f"{path} cannot be pickled, so it cannot leave its worker: {cause}")
        failure = Failure(error, f"while sending {describe_indices(indices)}", reply.worker)
        return link.pack(*split_reply(reply._replace(batch=None, samples=0, failure=failure), send_seconds))


class _Inbox:
    """Requests that were received ahead of their turn, so that a worker could start their reads early.

    They are answered before any further request is received. For a request that could not be unpickled, `buffered`
    holds the failed `Reply` to send back.
    """

    def __init__(self, link: Link) -> None:
        self.buffered: deque[Request | Reply] = deque()
        self._link = link

    def queued(self) -> list[Request]:
        """Return every request that is waiting. Raises `Cancelled` if the trainer has closed its end."""
        try:
            while (parcel := self._link.receive_now()) is not None:
                self.buffered.append(join_request(parcel))
        except EOFError:
            raise Cancelled from None
        return [request for request in self.buffered if not isinstance(request, Reply)]
