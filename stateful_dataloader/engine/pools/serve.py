"""Runs handlers in processes: the worker's side."""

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
from ..messages import Reply, Request
from . import signals, wire
from .factory_pickle import load_factory
from .heartbeat import send_heartbeats_through
from .pool import Cancellation, Cancelled, HandlerFactory, Where, show_queue
from .stacks import write_stacks_on_request

HEARTBEAT = b"heartbeat"  # on the `status` pipe, between the stages
_until_exit: list[object] = []  # pipes that must stay open while the process finishes its background work


class Stage(enum.Enum):
    """What a worker says of itself on its `status` pipe, whose end means that it has gone."""

    WORKING = b"working"
    LEAVING = b"leaving"
    FINISHING_THREADS = b"finishing threads"
    EXITING = b"exiting"  # only the interpreter's own clean-up is left, which takes a spawned process a while


class Link(Protocol):
    """The worker's end of its connection to the trainer."""

    def open(self, lifeline: Connection, cancellation: Cancellation) -> None:
        """See to it that the process dies when `lifeline` closes, and that a hang-up requests `cancellation`."""

    def receive(self) -> Parcel:
        """Raises `EOFError` after a hang-up."""

    def receive_now(self) -> Parcel | None:
        """The same, if a message is there already."""

    def pack(self, content: object, label: bytes) -> Parcel: ...

    def send(self, parcel: Parcel) -> None: ...

    def disown(self) -> None:
        """In a forked child of the worker, which must neither use the link nor keep it open."""


class _Inbox:
    """The requests that a handler has looked ahead at are `taken_in`, and come before those that are in the link."""

    def __init__(self, link: Link) -> None:
        self.taken_in: deque[Request | Reply] = deque()
        self._link = link

    def queued(self) -> list[Request]:
        try:
            while (parcel := self._link.receive_now()) is not None:
                self.taken_in.append(wire.join_request(parcel))
        except EOFError:
            raise Cancelled from None
        return [request for request in self.taken_in if not isinstance(request, Reply)]


def serve(
    link: Link,
    lifeline: Connection,
    status: Connection,
    stacks: Connection,
    factory: HandlerFactory | None,
    numbers: range,
) -> None:
    """Without a `factory`, the first message is one."""
    gc.freeze()  # The collector writes to every object that it visits, which would copy the trainer's pages.
    cancellation = Cancellation()
    write_stacks_on_request(stacks, lambda: link.open(lifeline, cancellation))
    _settle_in()
    _until_exit.extend((link, lifeline, status, stacks))
    inbox = _Inbox(link)
    _keep_from_children(link, status)
    with contextlib.suppress(EOFError, Cancelled):
        handle = _prepare(link, inbox, factory, numbers, cancellation)
        _report(status, Stage.WORKING.value)
        send_heartbeats_through(lambda: _report(status, HEARTBEAT))
        _answer(link, inbox, handle, cancellation)
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    can_leave = all(thread.daemon for thread in others)
    _report(status, (Stage.LEAVING if can_leave else Stage.FINISHING_THREADS).value)
    atexit.register(_report, status, Stage.EXITING.value)


def _report(status: Connection, message: bytes) -> None:
    with contextlib.suppress(OSError):
        status.send_bytes(message)


def _settle_in() -> None:
    torch.set_num_threads(1)
    signals.ignore_trainer_signals()


def _keep_from_children(link: Link, status: Connection) -> None:
    if hasattr(os, "register_at_fork"):
        os.set_inheritable(status.fileno(), False)
        os.register_at_fork(after_in_child=link.disown)
        os.register_at_fork(after_in_child=status.close)


def _prepare(
    link: Link, inbox: _Inbox, factory: HandlerFactory | None, numbers: range, cancellation: Cancellation
) -> Callable[[Request], Reply]:
    """What answers each request: the handlers, or else the reason why there are none."""
    first_message = None if factory else link.receive()
    try:
        if factory is None:
            assert first_message is not None
            factory = _load(first_message)
            _settle_in()  # again, since that has imported the dataset's modules, which may do anything
        handlers = dict(zip(numbers, factory.make(numbers, Where.PROCESS, cancellation), strict=True))
    except Exception as error:
        refusal = error
        return lambda request: Reply(request.worker, failure=Failure(refusal, "while starting", request.worker))
    for handler in handlers.values():
        show_queue(handler, inbox.queued)
    return lambda request: handlers[request.worker].handle(request)


def _load(message: Parcel) -> HandlerFactory:
    """The collector has been off since the process began. It would go through the dataset again and again."""
    try:
        return load_factory(message.open())
    finally:
        gc.freeze()
        gc.enable()


def _answer(link: Link, inbox: _Inbox, handle: Callable[[Request], Reply], cancellation: Cancellation) -> None:
    sending = 0.0  # reported with the next reply
    while not cancellation.requested:
        request = inbox.taken_in.popleft() if inbox.taken_in else wire.join_request(link.receive())
        reply = request if isinstance(request, Reply) else handle(request)
        started = perf_counter()
        parcel = _pack(link, reply, sending, getattr(request, "indices", None))
        del request, reply  # Whatever still holds the batch now belongs to the user's code.
        link.send(parcel)
        del parcel
        sending = perf_counter() - started


def _pack(link: Link, reply: Reply, sending: float, indices: Any) -> Parcel:
    try:
        return link.pack(*wire.split_reply(reply, sending))
    except Exception as cause:
        path = find_unpicklable(reply.batch, "batch")
        error = TypeError(f"{path} cannot be pickled, so it cannot leave its worker: {cause}")
        failure = Failure(error, f"while sending {describe_indices(indices)}", reply.worker)
        return link.pack(*wire.split_reply(reply._replace(batch=None, samples=0, failure=failure), sending))
