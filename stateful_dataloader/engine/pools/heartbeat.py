"""Lets a worker that is going over old ground show that it is not stuck.

A resume deep in a shard may read for minutes before its first batch. Each loop that does so calls `report_progress`,
and `stall_timeout` and `timeout` then count from there. A loop in the user's code cannot, so `busy_is_progress` does.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from time import monotonic

_SHORTEST_GAP = 0.05  # seconds


class _Heartbeat:
    """Passes reports on to the trainer, at most 20 a second."""

    def __init__(self, send: Callable[[], None]) -> None:
        self._send = send
        self._sent_at = monotonic()
        self._outer = _heartbeat.get()  # A `Prefetcher`'s thread reads for the worker that has started it.

    def beat(self) -> None:
        if (now := monotonic()) - self._sent_at >= _SHORTEST_GAP:
            self._sent_at = now
            self._send()
        if self._outer is not None:
            self._outer.beat()


_heartbeat: ContextVar[_Heartbeat | None] = ContextVar("heartbeat", default=None)


def send_heartbeats_through(send: Callable[[], None]) -> None:
    """For the worker that runs in this thread."""
    _heartbeat.set(_Heartbeat(send))


def report_progress() -> None:
    """It does nothing outside a worker."""
    if (heartbeat := _heartbeat.get()) is not None:
        heartbeat.beat()


@contextlib.contextmanager
def busy_is_progress() -> Iterator[None]:
    """Around code that finds a loaded place. It reports while this thread uses any CPU, as a stuck read does not."""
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
