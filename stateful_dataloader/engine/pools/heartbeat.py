"""Lets a worker show that it is making progress, and is not stuck, while it has no batch to send.

A resume deep inside a shard may read for minutes before its first batch. Our loops that do such work call
`report_progress()`, which restarts the clocks of `stall_timeout` and `timeout`:

    for _ in range(rows_to_skip):
        next(rows)
        report_progress()

We cannot add that call to a loop in the user's code, so such code runs inside `busy_is_progress()`.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import monotonic

_SHORTEST_GAP = 0.05  # seconds between two heartbeats


class _Heartbeat:
    """Forwards one worker's progress reports to its pool, at most 20 times a second."""

    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._sent_at = monotonic()
        # The heartbeat of the worker that started this one, if any. A `Prefetcher` node inside a worker runs a thread
        # worker of its own, whose progress must count for the outer worker too.
        self._outer = _heartbeat.get()

    def beat(self) -> None:
        if (now := monotonic()) - self._sent_at >= _SHORTEST_GAP:
            self._sent_at = now
            self._send()
        if self._outer is not None:
            self._outer.beat()


_heartbeat: ContextVar[_Heartbeat | None] = ContextVar("heartbeat", default=None)


def send_heartbeats_through(send: Callable[[], None]) -> None:
    """Make `report_progress` call `send`, in this thread and in threads that copy its context variables."""
    _heartbeat.set(_Heartbeat(send))


def report_progress() -> None:
    """Tell the trainer that this worker is not stuck. Outside a worker this does nothing."""
    if (heartbeat := _heartbeat.get()) is not None:
        heartbeat.beat()


@contextlib.contextmanager
def busy_is_progress() -> Iterator[None]:
    """Report progress for as long as this thread keeps using CPU inside the block.

    Use it around user code that skips to a checkpoint's position. A read that hangs uses no CPU, so it still counts as
    a stall. This does nothing outside a worker, or on a system without per-thread CPU clocks.
    """
    heartbeat = _heartbeat.get()
    if heartbeat is None or not hasattr(time, "pthread_getcpuclockid"):
        yield
        return
    clock = time.pthread_getcpuclockid(threading.get_ident())
    is_over = threading.Event()

    def watch() -> None:
        used = time.clock_gettime_ns(clock)
        while not is_over.wait(_SHORTEST_GAP):
            if used != (used := time.clock_gettime_ns(clock)):
                heartbeat.beat()

    watcher = threading.Thread(target=watch, name="stateful_dataloader-heartbeat", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
