"""Lets a worker that is going over old ground show that it is not stuck.

A resume deep in a shard may read for minutes before its first batch. Each loop that does so calls `report_progress`,
and `stall_timeout` and `timeout` then count from there.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from time import monotonic

_SHORTEST_GAP = 0.05  # seconds


class _Heartbeat:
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
