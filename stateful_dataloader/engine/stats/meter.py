"""The running totals behind `Stats`."""

from __future__ import annotations

import array
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from ..messages import Reply, Task, Timing
from .figures import Latency, Setup, SlowSample, Stats, WorkerStats
from .verdict import STRAGGLER

_RECENT_BATCHES = 1024
_SLOWEST = 8  # samples
_LEAST_STRAGGLER = 0.01  # seconds. A shorter delay may be the system's.


class Meter:
    """Nothing reads them but `read`, so they never steer the loader."""

    def __init__(self) -> None:
        self._pool_size = 0
        self._sampling = 0.0
        self._reading = 0.0  # in overlapped reads, added up
        self._keeps_turns = False
        self._batches = 0
        self._waited = 0.0
        self._elapsed = 0.0
        self._opening = 0.0
        self._starting = 0.0
        self._restarts = 0
        self._skipped_samples = 0
        self._workers: defaultdict[int, WorkerStats] = defaultdict(WorkerStats)
        self._recent: deque[tuple[float, int, bytes]] = deque(maxlen=_RECENT_BATCHES)  # seconds, samples, durations
        self._slowest: list[SlowSample] = []
        self._last_cost = (0.0, 0.0, 0.0, 0)
        self._setting_up = 0.0  # of that, in a new worker's first sample
        self._is_overlapping = False

    def count_opening(self, seconds: float) -> None:
        self._opening += seconds

    def count_delivery(self, asked_at: float, last_delivery: float | None) -> float:
        """Returns the time of this one."""
        now = perf_counter()
        self._batches += 1
        self._waited += now - asked_at
        self._elapsed += now - (last_delivery or asked_at)
        if last_delivery is None:
            self._starting += max(0.0, now - asked_at - sum(self._last_cost[:3]) + self._setting_up)
            self._setting_up = 0.0
        return now

    def count_reply(self, task: Task, reply: Reply) -> None:
        totals = self._workers[reply.worker]
        fetch, collate, snapshot, delta_bytes = self._last_cost = reply.cost
        totals.batches += reply.samples > 0
        totals.fetch += fetch
        totals.collate += collate
        totals.snapshot += snapshot
        if delta_bytes:
            totals.delta_bytes += delta_bytes
        if reply.timing is not None:
            totals.waiting += min(fetch, reply.timing.waiting)
            totals.collate_waiting += max(0.0, reply.timing.waiting - fetch)
            self._count_timing(task, reply, reply.timing)
        elif reply.samples:
            self._recent.append((fetch, reply.samples, b""))

    def count_transport(self, seconds_by_worker: dict[int, float]) -> None:
        for worker, seconds in seconds_by_worker.items():
            self._workers[worker].transport += seconds

    def count_epoch(self, sampling: float, pool_size: int) -> None:
        self._sampling += sampling
        self._pool_size = pool_size

    def count_restart(self) -> None:
        self._restarts += 1

    def count_skipped_sample(self) -> None:
        self._skipped_samples += 1

    def read(self, num_workers: int, setup: Setup) -> Stats:
        latency, straggler_share = _spread(list(self._recent))
        return Stats(
            self._batches,
            self._waited,
            self._elapsed,
            tuple(replace(self._workers[worker]) for worker in sorted(self._workers)),
            self._restarts,
            self._skipped_samples,
            num_workers,
            self._opening,
            self._opening + self._starting,
            latency,
            straggler_share,
            tuple(self._slowest),
            self._sampling,
            self._reading,
            setup._replace(
                is_overlapping=self._is_overlapping,
                keeps_turns=setup.is_stream or setup.has_state or (setup.is_seeded and self._keeps_turns),
                pool_size=self._pool_size or num_workers,
            ),
        )

    def _count_timing(self, task: Task, reply: Reply, timing: Timing) -> None:
        self._is_overlapping = timing.was_overlapped
        self._keeps_turns = reply.depends_on_worker
        self._setting_up = 0.0
        if not reply.samples:
            return
        if not timing.durations:
            self._recent.append((reply.cost[0], reply.samples, b""))
            if task.indices is not None and reply.cost[0] >= _LEAST_STRAGGLER:
                self._rank([task.indices], [reply.cost[0]])  # Which of them it was is not known.
            return
        durations = array.array("f", timing.durations)
        if timing.was_overlapped:
            self._reading += sum(durations)
        if len(self._slowest) < _SLOWEST or max(durations) > self._slowest[-1].seconds:
            self._rank(task.indices, durations)
        if timing.is_first and len(durations) > 1 and _is_straggler(durations[0], statistics.median(durations[1:])):
            self._setting_up = durations.pop(0)
        self._recent.append((reply.cost[0], reply.samples, durations.tobytes()))

    def _rank(self, indices: Any, durations: Sequence[float]) -> None:
        """An index that is slow in every epoch is listed once."""
        least = self._slowest[-1].seconds if len(self._slowest) == _SLOWEST else 0.0
        slow = [SlowSample(*sample) for sample in zip(indices, durations, strict=False) if sample[1] > least]
        ranked: dict[object, SlowSample] = {}
        for sample in sorted(self._slowest + slow, key=lambda sample: -sample.seconds):
            ranked.setdefault(sample.index if type(sample.index) in (int, str) else object(), sample)
        self._slowest = list(ranked.values())[:_SLOWEST]


def _is_straggler(seconds: Any, median: float) -> Any:
    return seconds > max(STRAGGLER * median, _LEAST_STRAGGLER)


def _spread(batches: list[tuple[float, int, bytes]]) -> tuple[Latency, float]:
    """A sample that was not timed by itself counts as its batch's average."""
    if not batches:
        return Latency(), 0.0
    each = [
        np.frombuffer(timed, np.float32) if timed else np.full(count, total / count) for total, count, timed in batches
    ]
    seconds = np.concatenate(each)
    latency = Latency(*map(float, np.percentile(seconds, [50, 90, 99, 100])))
    return latency, float(seconds[_is_straggler(seconds, latency.p50)].sum() / (seconds.sum() or 1))
