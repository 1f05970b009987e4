"""Splits the time of a step (making one batch) into computing and waiting, for `loader.stats()` and pool sizing.

A step of 10 ms that used 2 ms of CPU, and stood 3 ms in the queue for a core, has waited 5 ms for something else, such
as a disk. Only that kind of waiting is helped by more threads, or by more workers than there are cores.
"""

from __future__ import annotations

import array
import time
from collections.abc import Callable, Sequence

from ..messages import Timing

SLOW = 0.001  # seconds. A batch that is made faster gets no `Timing`, since measuring would add over 1% to it.
_VERY_SLOW = 0.01  # seconds. After a fetch this slow, the next `_TIMED_STEPS` batches are timed in detail.
_TIMED_STEPS = 64  # how many steps are timed in detail at the start, and after a very slow fetch
_ONE_IN = 16  # at other times, one in this many of the steps that are slower than `SLOW` is timed in detail
_SLOW_SAMPLE = 20e-6  # seconds. Samples' own times are reported only if their average is above this.
_NEGLIGIBLE_SHARE = 0.1  # if a step is off the CPU for less than this share of its time, queueing is ignored


class Stopwatch:
    """Splits the time of each of a worker's steps (one batch) into computing, and waiting such as for a disk.

    Queueing for a core counts as neither. Reading the CPU clocks would slow quick steps down, so they are read only
    while `timed_steps_left` is above 0. Such a step is called *timed*. Slow steps raise that count.
    """

    def __init__(self, shares_process: bool) -> None:
        """If `shares_process`, count only this thread's CPU time. Otherwise count all threads', such as a library's."""
        self._cpu_clock = time.thread_time if shares_process else time.process_time
        self._cpu = 0.0
        self._queued: float | None = None
        self._was_off_core = True  # whether the last timed step spent a notable share of its time off the CPU
        self._shares = (1.0, 0.0)  # the shares of the last timed step that were computing and waiting
        self._started = 0  # calls of `start` so far
        self._slow_steps = 0
        self.timed_steps_left = _TIMED_STEPS  # steps still to time in detail, including the current one

    def start(self) -> None:
        """Read the clocks before a step that is timed in detail."""
        self._started += 1
        self._queued = _seconds_queued() if self._was_off_core else None
        self._cpu = self._cpu_clock()

    def end_quick_step(self) -> None:
        """Call this instead of `read` if a batch for which `start` was called turns out too quick to report."""
        self._was_off_core = False
        self.timed_steps_left -= 1

    def read(self, fetch: float, collate: float, durations: Callable[[], Sequence[float]], overlaps: bool) -> Timing:
        """Return the `Timing` of a slow batch that has just been made, in `fetch` plus `collate` seconds.

        If `start` was not called for this batch, its time is split in the same proportions as the last measured one's.
        """
        seconds = fetch + collate
        each = b""
        if self.timed_steps_left:
            self.timed_steps_left -= 1
            self._measure(seconds)
            each = _packed(durations())
        self._slow_steps += 1
        if fetch >= _VERY_SLOW or overlaps:
            self.timed_steps_left = _TIMED_STEPS
        elif not (self.timed_steps_left or self._slow_steps % _ONE_IN):
            self.timed_steps_left = 1
        computing, waiting = self._shares
        return Timing(computing * seconds, waiting * seconds, each, self._started == 1, overlaps)

    def _measure(self, seconds: float) -> None:
        computing = self._cpu_clock() - self._cpu
        off_core = max(0.0, seconds - computing)
        self._was_off_core = off_core > _NEGLIGIBLE_SHARE * seconds
        queued = 0.0
        # Time off the CPU is either queueing for a core or waiting, as for a disk. If `start` took no reading of the
        # time queued (`_queued` is None), guess: under `_VERY_SLOW` it was all queueing, and otherwise all waiting.
        if self._was_off_core:
            unread = off_core if off_core < _VERY_SLOW else 0.0
            queued = unread if self._queued is None else _seconds_queued() - self._queued
        seconds = max(seconds, 1e-9)
        self._shares = computing / seconds, max(0.0, off_core - queued) / seconds


def _packed(durations: Sequence[float]) -> bytes:
    return array.array("f", durations).tobytes() if sum(durations) > _SLOW_SAMPLE * len(durations) else b""


def _seconds_queued() -> float:
    """Return the total time that this thread has waited for a core, or 0 where the system is not Linux."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as file:
            return int(file.read(128).split()[1]) / 1e9
    except (OSError, IndexError):
        return 0.0
