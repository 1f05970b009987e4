"""Tells the time in which a worker computed from the time in which it waited."""

from __future__ import annotations

import array
import time
from collections.abc import Sequence

from ..messages import Timing

SLOW = 0.001  # seconds. A quicker step is not looked into, which would cost over a hundredth of it.
_VERY_SLOW = 0.01
_WARY_STEPS = 64  # that are timed closely at first, and after a very slow one
_SLOW_SAMPLE = 20e-6  # on average


class Stopwatch:
    """Time in which the worker was ready to run, but had no core, counts as neither.

    The clocks cost too much for quick steps, so a step is timed closely only if one before it was slow.
    """

    def __init__(self, shares_process: bool) -> None:
        """A worker with a process to itself also answers for the threads that its libraries start."""
        self._cpu_clock = time.thread_time if shares_process else time.process_time
        self._cpu = 0.0
        self._queued: float | None = None
        self._started = 0
        self._was_slow = True
        self.close_steps = _WARY_STEPS  # that are left, with the one in hand

    def start(self) -> None:
        """Only for a step that is timed closely."""
        self._started += 1
        self._queued = _seconds_queued() if self._was_slow else None
        self._was_slow = False
        self._cpu = self._cpu_clock()

    def pass_over(self) -> None:
        """That step was quick after all."""
        self.close_steps -= 1

    def read(self, fetch: float, collate: float, durations: Sequence[float], was_overlapped: bool) -> Timing:
        """After a slow step. One that was not timed closely counts as computing."""
        computing = fetch + collate
        waiting = 0.0
        if self.close_steps:
            computing = self._cpu_clock() - self._cpu
            queued = 0.0 if self._queued is None else _seconds_queued() - self._queued
            waiting = max(0.0, fetch + collate - computing - queued)
        is_telling = self.close_steps and sum(durations) > _SLOW_SAMPLE * len(durations)
        each = array.array("f", durations).tobytes() if is_telling else b""
        self._was_slow = True
        self.close_steps = _WARY_STEPS if fetch >= _VERY_SLOW or was_overlapped else max(1, self.close_steps)
        return Timing(computing, waiting, each, self._started == 1, was_overlapped)


def _seconds_queued() -> float:
    """For a core, by this thread. Only Linux says."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0
