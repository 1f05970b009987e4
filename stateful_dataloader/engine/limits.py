"""The cores and the memory that this process may use, within its container's limits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

_ROOT = Path("/")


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
