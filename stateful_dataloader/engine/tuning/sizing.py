"""Decides how many workers `max_workers` runs. It is told what has happened, and does nothing itself."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..messages import Reply

_WINDOW = 0.25  # seconds, at least, behind each decision
_NOTICEABLE_WAIT = 0.05  # of the trainer's time
_BUSY = 0.6  # of the workers' time. Below it, more of them would be idle too.
_MOSTLY_COMPUTING = 0.6  # of a batch's time. The rest may be no more than the noise of a shared machine.
_MAX_GROWTH = 4  # times, in one step
_SPARE = 1.3  # times the workers that would just keep up
_SURPLUS = 0.75  # of the pool. It shrinks only if this many would do,
_SURPLUS_SECONDS = 2.0  # and has been so for this long.
_FIRST_PAUSE = 10.0  # seconds, before growth that did not help is tried again
_LONGEST_PAUSE = 600.0
_ROOT = Path("/")


@dataclass(slots=True)
class Usage:
    """What some batches have taken, in seconds."""

    batches: int = 0
    elapsed: float = 0.0  # for the trainer
    waited: float = 0.0  # of that
    busy: float = 0.0  # for the workers
    computing: float = 0.0  # of that
    waiting: float = 0.0  # likewise. What is left over went on waiting for a core.

    def add(self, reply: Reply, elapsed: float, waited: float) -> None:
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
    """`size` outlasts an epoch, so that the next need not find it again."""

    def __init__(self) -> None:
        self.size = 0
        self._bounds = (0, 0)
        self._ceiling = 0  # below the most, for a while after growth that did not help
        self._pause = _FIRST_PAUSE
        self._pause_left = 0.0
        self._before_growth: tuple[int, float] | None = None  # the size, and a batch's seconds
        self._surplus: list[tuple[int, float]] = []  # the size that would have done, and for how long

    def bound(self, least: int, most: int) -> None:
        if (least, most) != self._bounds:
            self._bounds = least, most
            self._ceiling = most
            self.size = least
            self._before_growth = None

    def is_enough(self, usage: Usage) -> bool:
        """To decide by."""
        return usage.elapsed >= _WINDOW and usage.batches >= self.size

    def decide(self, usage: Usage, cores: float, are_threads: bool = False) -> None:
        least, most = self._bounds
        self._pause_left -= usage.elapsed
        if self._pause_left <= 0:
            self._ceiling = most
        if self._undo_useless_growth(usage):
            return
        wanted = max(least, min(self._needed(usage), _fitting(usage, cores), self._ceiling))
        if are_threads and usage.computing > _BUSY * usage.elapsed:  # Their waiting may be for the GIL.
            wanted = min(wanted, max(self.size, int(cores)))
        if wanted > self.size:
            self._before_growth = self.size, usage.batch_seconds
            self.size = wanted
        if wanted <= _SURPLUS * self.size:
            self._shrink_if_lasting(wanted, usage.elapsed)
        else:
            self._surplus = []

    def hold_at(self, size: int) -> None:
        """No more can be had, or none would help."""
        self.size = self._ceiling = max(self._bounds[0], size)
        self._before_growth = None
        self._pause_left = self._pause
        self._pause = min(_LONGEST_PAUSE, 2 * self._pause)

    def _needed(self, usage: Usage) -> int:
        at_work = usage.busy / usage.elapsed
        if usage.waited < _NOTICEABLE_WAIT * usage.elapsed or at_work < _BUSY * self.size:
            return min(self.size, math.ceil(_SPARE * at_work))
        trainers_own = max(usage.elapsed - usage.waited, 1e-9)
        return min(_MAX_GROWTH * self.size, max(self.size, math.ceil(_SPARE * usage.busy / trainers_own)))

    def _undo_useless_growth(self, usage: Usage) -> bool:
        """Workers that queue for one disk, lock or server make each batch slower, and the whole no faster."""
        before = self._before_growth
        self._before_growth = None
        if before is None:
            return False
        size, batch_seconds = before
        worth = self.size * batch_seconds / usage.batch_seconds  # in workers that do not hinder each other
        if worth - size >= (self.size - size) / 2:
            return False
        self.hold_at(size if worth < 1.2 * size else min(self.size, math.ceil(_SPARE * worth)))
        return True

    def _shrink_if_lasting(self, wanted: int, seconds: float) -> None:
        """One long pause of the trainer's, as for validation, is not enough."""
        self._surplus.append((wanted, min(seconds, _SURPLUS_SECONDS / 2)))
        if sum(seconds for _, seconds in self._surplus) >= _SURPLUS_SECONDS:
            self.size = max(size for size, _ in self._surplus)
            self._surplus = []


def _fitting(usage: Usage, cores: float) -> int:
    """The workers that would use all the cores."""
    share = usage.computing / max(usage.computing + usage.waiting, 1e-9)
    return int(cores if share >= _MOSTLY_COMPUTING else _SPARE * cores / max(share, 1e-6))


# The cores and the memory that this process may use, within its container's limits.


def usable_cores(root: Path = _ROOT) -> float:
    cores = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
    for group in _control_groups("cpu", root):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 mean no limit
            cores.append(int(words[0]) / int(words[1]))
    return min(cores)


def free_memory(root: Path = _ROOT) -> int | None:
    """Bytes, counting cached files that can be dropped. Only Linux says."""
    free = [1024 * kilobytes for kilobytes in _figures(root / "proc/meminfo", "MemAvailable:")]
    for group in _control_groups("memory", root):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            cached = max(_figures(group / "memory.stat", "inactive_file", "total_inactive_file"), default=0)
            free.append(int(limit[0]) - int(used[0]) + cached)
    return min(free, default=None)


def private_memory(pids: Sequence[int]) -> int:
    """The bytes that the largest of these processes shares with no other."""
    sizes = (sum(_figures(Path(f"/proc/{pid}/smaps_rollup"), "Private_Dirty:")) for pid in pids)
    return 1024 * max(sizes, default=0)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's and those above it, under either version. A container sees its own at the top."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            top = root / "sys/fs/cgroup" / (controllers and controller)
            own = Path(path.lstrip("/"))
            yield from (top / part for part in (own, *own.parents))


def _figures(path: Path, *names: str) -> list[int]:
    words = _words(path)
    return [int(words[place + 1]) for place, word in enumerate(words) if word in names]


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []
