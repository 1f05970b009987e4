"""The interface of every pool, and of the handlers that a pool runs.

A *worker* is a numbered `Handler`. A *host* is the process or thread that runs it. Usually each worker has a host of
its own. But a checkpoint that was saved with 4 workers and resumed with `num_workers=2` still has 4 workers: host 0
runs workers 0 and 2, and host 1 runs workers 1 and 3.

    pool = start_processes(factory, 2, None)  # factory.size is 4
    pool.send(Task(worker=3, indices=[6, 7]))  # goes to host 1
    reply = pool.receive(3, timeout=None)
    pool.close()

A pool only carries messages and reports deaths. Most code uses it through a `Supervisor`.
"""

from __future__ import annotations

import enum
import functools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ..messages import Reply, Request

GRACE_SECONDS = 0.4  # how long a closing pool waits for its workers to finish their current sample
LINGER_SECONDS = 5.0  # how long a stopped process may go on in the background before it is killed, as in torch
WAS_CLOSED = "the loader was closed while a batch was awaited"

Queued = Callable[[], list[Request]]  # returns the requests that wait behind the one being handled


class Pool(ABC):
    """Runs workers on hosts (processes or threads). Each worker answers its requests in the order they were sent.

    Only the pools of processes and of threads implement `launch`, `retire`, `give_up` and `stack_of`.
    """

    # Whether workers run in the caller's thread, inside `receive`. Prefetching gains nothing with such a pool.
    is_inline = False

    def __init__(self, size: int, count: int) -> None:
        """Spread `size` workers over `count` hosts, which are processes or threads.

        If the pool grows later, each added worker gets a host of its own: worker `n` runs on host `n`.
        """
        self._size = size
        self._count = count

    def host_of(self, worker: int) -> int:
        return worker % self._count if worker < self._size else worker

    def workers_of(self, host: int) -> range:
        return range(host, max(self._size, host + 1), self._count)

    @abstractmethod
    def send(self, request: Request) -> None:
        """Queue a request for `request.worker`, without blocking."""

    @abstractmethod
    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        """Wait for a reply from `worker` (any worker if None), and return None after `timeout` seconds.

        The reply may be another worker's, so check `reply.worker`. Raises `ProcessDied` if an awaited process has died.
        """

    @abstractmethod
    def close(self) -> None:
        """Stop all the processes or threads. It is safe to call this again."""

    def receive_now(self) -> Reply | None:
        """Return any worker's reply that has already arrived, or None. This never waits, and starts no work."""
        return None

    def launch(self, hosts: Sequence[int]) -> None:
        """Start the processes or threads with these numbers, to replace dead ones or to grow the pool."""
        raise NotImplementedError

    def retire(self, hosts: Sequence[int]) -> None:
        """Stop processes or threads that are no longer needed, without waiting for them."""
        raise NotImplementedError

    def give_up(self, host: int, how: str) -> ProcessDied:
        """Abandon a stalled process or thread, and return the error to raise, with `how` in its message."""
        raise NotImplementedError

    def stack_of(self, host: int) -> str:
        """Return the Python stacks of the process or thread `host` as text, for the log."""
        raise NotImplementedError

    def is_up(self, host: int) -> bool:
        """Whether the process or thread has finished starting, which for a new process includes its imports."""
        return True

    def take_heartbeats(self) -> list[int]:
        """Return the processes or threads that have reported progress since the last call."""
        return []

    def pids(self) -> list[int]:
        return []

    def rest(self) -> None:  # noqa: B027 - most pools hold no memory
        """Free the shared memory of idle workers, as at the end of an epoch."""

    def transport_seconds(self) -> dict[int, float]:
        """Return the seconds that each worker has spent pickling and sending replies since the last call."""
        return {}


class ProcessDied(Exception):
    """The process or thread `host` has died, or has stalled and been abandoned. All its `workers` are gone with it.

    The message completes a sentence about the worker, such as "(pid 41) was killed by SIGKILL".
    """

    def __init__(self, host: int, workers: range, how: str, is_stalled: bool = False) -> None:
        super().__init__(how)
        self.is_stalled = is_stalled
        self.host = host
        self.workers = workers


class InlinePool(Pool):
    """Runs handlers in the calling thread, as for `num_workers=0`. A request is handled inside `receive`."""

    is_inline = True

    def __init__(self, handlers: Iterable[Handler]) -> None:
        self._handlers = list(handlers)
        self._requests: list[deque[Request]] = [deque() for _ in self._handlers]
        super().__init__(len(self._handlers), 1)
        for handler, requests in zip(self._handlers, self._requests, strict=True):
            show_queue(handler, functools.partial(list, requests))

    def send(self, request: Request) -> None:
        self._requests[request.worker].append(request)

    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        assert worker is not None
        return self._handlers[worker].handle(self._requests[worker].popleft())

    def close(self) -> None:
        self._handlers.clear()


class Handler(Protocol):
    """One worker, which turns requests into replies. It returns an error from the user's code in `Reply.failure`."""

    def handle(self, request: Request) -> Reply: ...


class HandlerFactory(Protocol):
    """Makes handlers in the process where they will run. It is pickled for a process that is not forked."""

    @property
    def size(self) -> int:
        """The number of workers, which may be more than the number of processes or threads."""

    @property
    def subject(self) -> object:
        """The object that the handlers work on, such as the dataset.

        A new pool of processes first waits for any closed pool's workers that are still loading from the same object.
        """

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        """Return a handler for each worker in `numbers`. A worker process makes all its handlers in one call."""


class Where(enum.Enum):
    """The kind of pool that a handler is made for."""

    INLINE = enum.auto()
    THREAD = enum.auto()
    PROCESS = enum.auto()


class QueueAware(ABC):
    """A handler that can start work on queued requests early, for example to overlap their reads."""

    @abstractmethod
    def set_queue(self, queued: Queued) -> None:
        """Store `queued`, a function that lists the waiting requests of all the workers in this process or thread."""


def show_queue(handler: Handler, queued: Queued) -> None:
    """Give the handler a function that lists the waiting requests, if it can start work on them early."""
    if isinstance(handler, QueueAware):
        handler.set_queue(queued)


class Cancellation:
    """A flag that is set when the pool closes. A handler checks it between samples, and raises `Cancelled` if set."""

    __slots__ = ("requested",)

    def __init__(self) -> None:
        self.requested = False

    def request(self) -> None:
        self.requested = True


class Cancelled(BaseException):
    """Raised in a handler when its pool is closing. It is not an `Exception`, so it never counts as a bad sample."""
