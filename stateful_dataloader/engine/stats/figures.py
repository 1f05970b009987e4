"""What `loader.stats()` returns. Times are in seconds."""

from __future__ import annotations

import multiprocessing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..limits import usable_cores
from ..settings import Settings
from .verdict import verdict_on


@dataclass(slots=True)
class WorkerStats:
    """One worker's totals."""

    batches: int = 0
    fetch: float = 0.0
    collate: float = 0.0
    snapshot: float = 0.0
    transport: float = 0.0
    delta_bytes: int = 0
    waiting: float = 0.0  # of `fetch`, in which it had no use for a core
    collate_waiting: float = 0.0  # likewise of `collate`


class Latency(NamedTuple):
    """Percentiles of the time that one sample takes to load."""

    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    max: float = 0.0


class SlowSample(NamedTuple):
    """One of those that took longest."""

    index: Any
    seconds: float


class Setup(NamedTuple):
    """What the advice has to fit."""

    is_stream: bool = False
    has_state: bool = False
    is_seeded: bool = False
    is_persistent: bool = False
    is_spawned: bool = False
    prefetch_factor: int | None = None  # if the user has set it
    threads_per_worker: int = 1
    is_overlapping: bool = False
    keeps_turns: bool = False  # Each batch has to come from one worker.
    max_workers: int | None = None
    pool_size: int = 0  # now
    cores: float = 1.0


def setup_of(settings: Settings, has_state: bool) -> Setup:
    context = settings.multiprocessing_context or multiprocessing
    is_forked = (context.get_start_method(allow_none=True) or "fork") == "fork"
    return Setup(
        is_stream=settings.is_stream,
        has_state=has_state,
        is_seeded=settings.seed is not None,
        is_persistent=settings.persistent_workers,
        is_spawned=settings.pool_size > 0 and settings.worker_method != "thread" and not is_forked,
        prefetch_factor=None if settings.may_prefetch_more else settings.prefetch_factor,
        threads_per_worker=settings.threads_per_worker,
        max_workers=settings.max_workers,
        cores=usable_cores(),
    )


@dataclass(frozen=True)
class Stats:
    """A loader's totals since it was made. `str()` of it is a one-line verdict."""

    batches: int
    waited: float  # that the trainer spent inside `next()`
    elapsed: float  # of its epochs, the trainer's own work included
    workers: tuple[WorkerStats, ...]  # one entry with `num_workers=0`
    restarts: int
    skipped_samples: int
    num_workers: int
    opening: float = 0.0  # that the trainer spent inside `iter()`
    starting: float = 0.0  # that, and the part of `waited` in which workers were getting ready
    latency: Latency = Latency()  # noqa: RUF009 - over the last 1,024 batches
    straggler_share: float = 0.0  # of those batches' fetch time, in samples that took ten times the median
    slowest: tuple[SlowSample, ...] = ()  # the slowest first
    sampling: float = 0.0  # that the trainer spent in a user's own sampler
    reading: float = 0.0  # in overlapped reads, added up
    setup: Setup = field(default=Setup(), repr=False)

    @property
    def waiting_share(self) -> float:
        """Of the fetch time, that which was spent waiting and not computing."""
        return sum(worker.waiting for worker in self.workers) / (sum(worker.fetch for worker in self.workers) or 1)

    def __str__(self) -> str:
        return verdict_on(self)
