"""Where a loader's time goes, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from time import perf_counter

from .messages import Reply

_BOTTLENECK_SHARE = 0.1


@dataclass(slots=True)
class WorkerStats:
    """One worker's totals. Times are in seconds."""

    batches: int = 0
    fetch: float = 0.0
    collate: float = 0.0
    snapshot: float = 0.0
    transport: float = 0.0
    delta_bytes: int = 0


@dataclass(frozen=True)
class Stats:
    """A loader's totals since it was made. `str()` of it is a one-line verdict."""

    batches: int
    waited: float  # seconds that the trainer spent inside `next()`
    elapsed: float  # seconds of its epochs, the trainer's own work included
    workers: tuple[WorkerStats, ...]  # one entry with `num_workers=0`
    restarts: int
    skipped_samples: int
    num_workers: int

    def __str__(self) -> str:
        if not self.batches:
            return "The loader has delivered no batch yet."
        share = min(1.0, self.waited / self.elapsed)
        waited = f"the trainer waited {share:.0%} of the time ({1000 * self.waited / self.batches:.2f} ms a batch)"
        faults = f" Restarts: {self.restarts}, skipped samples: {self.skipped_samples}."
        tail = faults if self.restarts or self.skipped_samples else ""
        if share < _BOTTLENECK_SHARE:
            return f"The loader is not the bottleneck: {waited}.{tail}"
        return f"The loader is the bottleneck: {waited}; {self._advice()}.{tail}"

    def _advice(self) -> str:
        more = "raise num_workers" if self.num_workers else "set num_workers above 0"
        remedies = {
            "fetch": f"{more} or make samples cheaper",
            "collate": f"{more} or make collate_fn cheaper",
            "snapshot": "raise snapshot_every_n_steps or make the dataset's state smaller",
            "transport": "return a few large tensors, not many Python objects",
        }
        spent = {stage: sum(getattr(worker, stage) for worker in self.workers) for stage in remedies}
        stage = max(spent, key=spent.__getitem__)
        total = sum(spent.values())
        if self.num_workers and total < 0.5 * self.waited:
            return "workers are mostly idle or starting, so use persistent_workers=True or larger batches"
        return f"{spent[stage] / (total or 1):.0%} of its work is {stage}, so {remedies[stage]}"


class Meter:
    """The running totals behind `Stats`. Nothing reads them but `read`, so they never steer the loader."""

    def __init__(self) -> None:
        self._batches = 0
        self._waited = 0.0
        self._elapsed = 0.0
        self._restarts = 0
        self._skipped_samples = 0
        self._workers: defaultdict[int, WorkerStats] = defaultdict(WorkerStats)

    def count_delivery(self, asked_at: float, last_delivery: float | None) -> float:
        """Returns the time of this one."""
        now = perf_counter()
        self._batches += 1
        self._waited += now - asked_at
        self._elapsed += now - (last_delivery or asked_at)
        return now

    def count_reply(self, reply: Reply) -> None:
        totals = self._workers[reply.worker]
        fetch, collate, snapshot, delta_bytes = reply.cost
        totals.batches += reply.samples > 0
        totals.fetch += fetch
        totals.collate += collate
        totals.snapshot += snapshot
        totals.delta_bytes += delta_bytes

    def count_transport(self, seconds_by_worker: dict[int, float]) -> None:
        for worker, seconds in seconds_by_worker.items():
            self._workers[worker].transport += seconds

    def count_restart(self) -> None:
        self._restarts += 1

    def count_skipped_sample(self) -> None:
        self._skipped_samples += 1

    def read(self, num_workers: int) -> Stats:
        workers = tuple(replace(self._workers[worker]) for worker in sorted(self._workers))
        return Stats(
            self._batches, self._waited, self._elapsed, workers, self._restarts, self._skipped_samples, num_workers
        )
