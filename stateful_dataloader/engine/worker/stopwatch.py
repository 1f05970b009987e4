"""Tells the time in which a worker computed from the time in which it waited."""

from __future__ import annotations

import array
import time
from collections.abc import Callable, Sequence

from ..messages import Timing

SLOW = 0.001  # seconds. A quicker step is not looked into, which would cost over a hundredth of it.
_VERY_SLOW = 0.01
_WARY_STEPS = 64  # that are timed closely at first, and after a very slow one
_ONE_IN = 16  # of the other slow ones
_SLOW_SAMPLE = 20e-6  # on average
_HARDLY = 0.1  # of a step


class Stopwatch:
    """Time in which the worker was ready to run, but had no core, counts as neither.

    The clocks cost too much for quick steps, so a step is timed closely only if those before it call for that.
    """

    def __init__(self, shares_process: bool) -> None:
        """A worker with a process to itself also answers for the threads that its libraries start."""
        self._cpu_clock = time.thread_time if shares_process else time.process_time
        self._cpu = 0.0
        self._queued: float | None = None
        self._was_off_core = True  # for a good part of the last step that was timed closely
        self._shares = (1.0, 0.0)  # of that step: computing, and waiting
        self._started = 0
        self._slow_steps = 0
        self.close_steps = _WARY_STEPS  # that are left, with the one in hand

    def start(self) -> None:
        """Only for a step that is timed closely."""
        self._started += 1
        self._queued = _seconds_queued() if self._was_off_core else None
        self._cpu = self._cpu_clock()

    def pass_over(self) -> None:
        """That step was quick after all."""
        self._was_off_core = False
        self.close_steps -= 1

    def read(self, fetch: float, collate: float, durations: Callable[[], Sequence[float]], overlaps: bool) -> Timing:
        """After a slow step. One that was not timed closely is taken to be like the last that was."""
        seconds = fetch + collate
        each = b""
        if self.close_steps:
            self.close_steps -= 1
            self._measure(seconds)
            each = _packed(durations())
        self._slow_steps += 1
        if fetch >= _VERY_SLOW or overlaps:
            self.close_steps = _WARY_STEPS
        elif not (self.close_steps or self._slow_steps % _ONE_IN):
            self.close_steps = 1
        computing, waiting = self._shares
        return Timing(computing * seconds, waiting * seconds, each, self._started == 1, overlaps)

    def _measure(self, seconds: float) -> None:
        computing = self._cpu_clock() - self._cpu
        off_core = max(0.0, seconds - computing)
        self._was_off_core = off_core > _HARDLY * seconds
        queued = 0.0
        if self._was_off_core:  # Without a reading from before, only a long wait is believed.
            unread = off_core if off_core < _VERY_SLOW else 0.0
            queued = unread if self._queued is None else _seconds_queued() - self._queued
        seconds = max(seconds, 1e-9)
        self._shares = computing / seconds, max(0.0, off_core - queued) / seconds


def _packed(durations: Sequence[float]) -> bytes:
    return array.array("f", durations).tobytes() if sum(durations) > _SLOW_SAMPLE * len(durations) else b""


def _seconds_queued() -> float:
    """For a core, by this thread. Only Linux says."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0
