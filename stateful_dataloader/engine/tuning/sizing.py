"""Decides how many workers `max_workers` runs. `elastic.py` supplies the measurements, and acts on the result.

The aim is just enough workers to keep up with the trainer. Say that two workers are always busy, a batch takes one of
them 300 ms of mostly waiting, and a training step takes 30 ms. Ten workers would keep up, so 13 are wanted, with 30% to
spare. The pool grows at most fourfold at a time: from 2 to 8, and then to 13. If batches get slower as it grows, as
when all workers queue for one server, it goes back and tries again later.

The end of the file reads the cores and the memory that the process may use.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..messages import Reply

_WINDOW = 0.25  # the fewest seconds of measurements for one decision
_NOTICEABLE_WAIT = 0.05  # the pool grows only if the trainer waits for this share of its time
_BUSY = 0.6  # the pool grows only if its workers are busy for at least this share of the time
# If at least this share of a batch's time is CPU time, the pool is limited to one worker for each core. The rest of the
# time may look like I/O, which extra workers could overlap, yet be only delays caused by other jobs.
_MOSTLY_COMPUTING = 0.6
_MAX_GROWTH = 4  # the largest factor by which one decision grows the pool
_SPARE = 1.3  # the pool aims for this many times the number of workers that would just keep up with the trainer
_SURPLUS = 0.75  # the pool shrinks only if the trainer needs at most this share of its workers
_SURPLUS_SECONDS = 2.0  # how long a smaller pool must have been enough before the pool shrinks
_FIRST_PAUSE = 10.0  # seconds to wait before growing again if more workers did not help; it doubles each time
_LONGEST_PAUSE = 600.0
_ROOT = Path("/")


@dataclass(slots=True)
class Usage:
    """The time that a run of batches has taken, in seconds."""

    batches: int = 0
    elapsed: float = 0.0  # the trainer's wall time
    waited: float = 0.0  # the part of `elapsed` in which the trainer waited for a batch
    busy: float = 0.0  # the workers' time in fetching and collating, added up
    computing: float = 0.0  # the part of `busy` that was CPU time
    waiting: float = 0.0  # the part of `busy` spent blocked, as on a disk; the remainder was spent queueing for a core

    def add(self, reply: Reply, elapsed: float, waited: float) -> None:
        """Count one batch. It came `elapsed` seconds after the one before, and the trainer waited `waited` for it."""
        busy = reply.cost[0] + reply.cost[1]
        self.batches += 1
        self.elapsed += elapsed
        self.waited += waited
        self.busy += busy
        self.computing += reply.timing.computing if reply.timing else busy
        self.waiting += reply.timing.waiting if reply.timing else 0.0

    @property
    def batch_seconds(self) -> float:
        return self.busy / self.batches


class PoolSizer:
    """Keeps `size`, the number of workers that the pool should have. It lasts from one epoch to the next."""

    def __init__(self) -> None:
        self.size = 0
        self._bounds = (0, 0)
        self._ceiling = 0  # the largest size allowed; lowered for a while if more workers did not start or help
        self._pause = _FIRST_PAUSE
        self._pause_left = 0.0
        self._before_growth: tuple[int, float] | None = None  # the size, and seconds per batch, before the last growth
        self._surplus: list[tuple[int, float]] = []  # (size, seconds) for recent spells when a smaller pool was enough

    def bound(self, least: int, most: int) -> None:
        """Set the least and most workers allowed. If these limits have changed, reset `size` to `least`."""
        if (least, most) != self._bounds:
            self._bounds = least, most
            self._ceiling = most
            self.size = least
            self._before_growth = None

    def is_enough(self, usage: Usage) -> bool:
        """Whether `usage` covers enough time and batches to decide by."""
        return usage.elapsed >= _WINDOW and usage.batches >= self.size

    def decide(self, usage: Usage, cores: float, are_threads: bool = False) -> None:
        """Update `size`, the wanted number of workers, from the timings that were taken at the present size."""
        least, most = self._bounds
        self._pause_left -= usage.elapsed
        if self._pause_left <= 0:
            self._ceiling = most
        if self._undo_useless_growth(usage):
            return
        wanted = max(least, min(self._needed(usage), _workers_to_fill_cores(usage, cores), self._ceiling))
        # Threads that together keep a core mostly busy may be queueing for the GIL. More of them would not help, so do
        # not grow beyond the number of cores.
        if are_threads and usage.computing > _BUSY * usage.elapsed:
            wanted = min(wanted, max(self.size, int(cores)))
        if wanted > self.size:
            self._before_growth = self.size, usage.batch_seconds
            self.size = wanted
        if wanted <= _SURPLUS * self.size:
            self._shrink_if_lasting(wanted, usage.elapsed)
        else:
            self._surplus = []

    def hold_at(self, size: int) -> None:
        """Set the pool to `size`, and block growth for a while. Call it if more workers cannot start or do not help."""
        self.size = self._ceiling = max(self._bounds[0], size)
        self._before_growth = None
        self._pause_left = self._pause
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause)

    def _needed(self, usage: Usage) -> int:
        """Return the number of workers that would keep up with the trainer, with some to spare."""
        at_work = usage.busy / usage.elapsed
        if usage.waited < _NOTICEABLE_WAIT * usage.elapsed or at_work < _BUSY * self.size:
            return min(self.size, math.ceil(_SPARE * at_work))
        trainers_own = max(usage.elapsed - usage.waited, 1e-9)
        return min(_MAX_GROWTH * self.size, max(self.size, math.ceil(_SPARE * usage.busy / trainers_own)))

    def _undo_useless_growth(self, usage: Usage) -> bool:
        """Shrink the pool if the workers last added gave under half the expected speed-up. Return whether it shrank.

        That happens when workers queue for one disk, lock or server: batches take longer, and throughput stays flat.
        """
        before = self._before_growth
        self._before_growth = None
        if before is None:
            return False
        size, batch_seconds = before
        # How many workers, each as fast as before the growth, it would take to match the pool's present throughput.
        worth = self.size * batch_seconds / usage.batch_seconds
        if worth - size >= (self.size - size) / 2:
            return False
        self.hold_at(size if worth < 1.2 * size else min(self.size, math.ceil(_SPARE * worth)))
        return True

    def _shrink_if_lasting(self, wanted: int, seconds: float) -> None:
        """Note that `wanted` workers would have been enough for the last `seconds`, and shrink if that has lasted.

        One call counts for at most half of the time required, so that one long pause in training, as for validation,
        does not shrink the pool.
        """
        self._surplus.append((wanted, min(seconds, _SURPLUS_SECONDS / 2)))
        if sum(seconds for _, seconds in self._surplus) >= _SURPLUS_SECONDS:
            self.size = max(size for size, _ in self._surplus)
            self._surplus = []


def _workers_to_fill_cores(usage: Usage, cores: float) -> int:
    """Return the number of workers that would fill the cores, given how much of a batch's time is computing."""
    share = usage.computing / max(usage.computing + usage.waiting, 1e-9)
    return int(cores if share >= _MOSTLY_COMPUTING else _SPARE * cores / max(share, 1e-6))


# The cores and the memory that this process may use, within its container's limits.


def usable_cores(root: Path = _ROOT) -> float:
    """Return the cores that this process may use, which is a fraction under some container quotas."""
    cores = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
    for group in _control_groups("cpu", root):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no limit
            cores.append(int(words[0]) / int(words[1]))
    return min(cores)


def free_memory(root: Path = _ROOT) -> int | None:
    """Return the free bytes, counting file caches that can be dropped, or None where the system is not Linux."""
    free = [1024 * kilobytes for kilobytes in _numbers_after(root / "proc/meminfo", "MemAvailable:")]
    for group in _control_groups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            cached = max(_numbers_after(group / "memory.stat", "inactive_file", "total_inactive_file"), default=0)
            free.append(int(limit[0]) - int(used[0]) + cached)
    return min(free, default=None)


def private_memory(pids: Sequence[int]) -> int:
    """Return the largest private memory, in bytes, among these processes: pages that only one has written to."""
    sizes = (sum(_numbers_after(Path(f"/proc/{pid}/smaps_rollup"), "Private_Dirty:")) for pid in pids)
    return 1024 * max(sizes, default=0)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, under cgroup version 1 or 2.

    The top folder is included, since that is where a container sees its own group.
    """
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _numbers_after(path: Path, *names: str) -> list[int]:
    """Return the number that follows each of `names` in the file."""
    words = _words(path)
    return [int(words[place + 1]) for place, word in enumerate(words) if word in names]


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
