"""Where a loader's time goes, and what to do about it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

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
    elapsed: float  # seconds of its passes, the trainer's own work included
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
        stage, total = max(spent, key=spent.__getitem__), sum(spent.values())
        if self.num_workers and total < 0.5 * self.waited:
            return "workers are mostly idle or starting, so use persistent_workers=True or larger batches"
        return f"{spent[stage] / (total or 1):.0%} of its work is {stage}, so {remedies[stage]}"


@dataclass(slots=True)
class Meter:
    """The running totals behind `Stats`."""

    batches: int = 0
    waited: float = 0.0
    elapsed: float = 0.0
    restarts: int = 0
    skipped_samples: int = 0
    workers: defaultdict[int, WorkerStats] = field(default_factory=lambda: defaultdict(WorkerStats))

    def count_restart(self) -> None:
        self.restarts += 1

    def read(self, num_workers: int) -> Stats:
        workers = tuple(replace(self.workers[lane]) for lane in sorted(self.workers))
        return Stats(self.batches, self.waited, self.elapsed, workers, self.restarts, self.skipped_samples, num_workers)
