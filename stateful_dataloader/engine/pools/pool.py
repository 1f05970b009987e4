"""What every pool does, and what it runs."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from ..messages import Reply, Request

GRACE = 0.4  # seconds that a closing pool gives its workers to finish the sample in hand
LINGER = 5.0  # seconds after which a stopped process is killed, as under torch


class Cancelled(BaseException):
    """The pool is closing. It is no `Exception`, so that nothing mistakes it for a bad sample."""


class Cancellation:
    """A handler looks at `requested` between two samples, and raises `Cancelled` once it is set."""

    __slots__ = ("requested",)

    def __init__(self) -> None:
        self.requested = False

    def request(self) -> None:
        self.requested = True


class Where(enum.Enum):
    """What a handler will run in."""

    INLINE = enum.auto()
    THREAD = enum.auto()
    PROCESS = enum.auto()


class Handler(Protocol):
    """One logical worker. An error in the user's code is part of the reply, and is not raised."""

    def handle(self, request: Request) -> Reply: ...


Queued = Callable[[], list[Request]]


class LooksAhead(ABC):
    """A handler that can begin on requests before their turn."""

    @abstractmethod
    def see_queue(self, queued: Queued) -> None:
        """While it handles one, `queued` gives those that wait behind it. They may be for other handlers too."""


def show_queue(handler: Handler, queued: Queued) -> None:
    if isinstance(handler, LooksAhead):
        handler.see_queue(queued)


class HandlerFactory(Protocol):
    """Makes handlers where they will run, so it is pickled for a process that is not forked."""

    @property
    def size(self) -> int:
        """The number of logical workers."""

    @property
    def subject(self) -> object:
        """What they work on. New processes wait for stopped ones that are still at work on the same object."""

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        """One for each of `numbers`, which are all that run in this process."""


class ProcessDied(Exception):
    """A process has gone, or a stalled process or thread was given up, and with it these logical workers."""

    def __init__(self, number: int, workers: range, how: str, is_stalled: bool = False) -> None:
        super().__init__(how)
        self.is_stalled = is_stalled
        self.number = number
        self.workers = workers


class Pool(ABC):
    """Each worker answers its requests in the order that they were sent. Its *host* is a process or a thread."""

    is_inline = False  # Nothing is done before a reply is asked for, so there is no prefetching.

    def __init__(self, size: int, count: int) -> None:
        """It begins with `size` workers on `count` hosts. A worker that is added later has a host to itself."""
        self._size = size
        self._count = count

    def host_of(self, worker: int) -> int:
        return worker % self._count if worker < self._size else worker

    def workers_of(self, number: int) -> range:
        return range(number, max(self._size, number + 1), self._count)

    @abstractmethod
    def send(self, request: Request) -> None:
        """Never blocks."""

    @abstractmethod
    def receive(self, worker: int | None, timeout: float | None) -> Reply | None:
        """A reply, perhaps another worker's, or None after `timeout` seconds. Raises `ProcessDied`."""

    @abstractmethod
    def close(self) -> None: ...

    def receive_now(self, worker: int | None) -> Reply | None:
        """A reply that is there already, perhaps another worker's. It sets no work going."""
        return None

    def launch(self, numbers: Sequence[int]) -> None:
        """Start hosts with new handlers: in place of dead ones, or beside those that there are."""
        raise NotImplementedError

    def retire(self, numbers: Sequence[int]) -> None:
        """Stop hosts that are no longer needed, without waiting for them."""
        raise NotImplementedError

    def give_up(self, number: int, how: str) -> ProcessDied:
        """Have done with a host that has stalled."""
        raise NotImplementedError

    def stack_of(self, number: int, may_disturb: bool) -> str:
        raise NotImplementedError

    def is_up(self, number: int) -> bool:
        """Whether the host has got as far as having handlers."""
        return True

    def take_heartbeats(self) -> list[int]:
        """The hosts that have reported progress since this was last asked."""
        return []

    def pids(self) -> list[int]:
        return []

    def rest(self) -> None:  # noqa: B027 - most pools hold nothing
        """Give back the memory that only work in progress needs."""

    def transport_seconds(self) -> dict[int, float]:
        """The time that each worker has spent sending since this was last asked."""
        return {}
