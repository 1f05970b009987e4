"""What `loader.stats()` returns. Times are in seconds."""

from __future__ import annotations

import multiprocessing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..limits import usable_cores
from ..order import batching_of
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
    may_run_ahead: bool = False  # of a slow worker, if `prefetch_factor` allows it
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
        may_run_ahead=not (settings.is_stream or settings.persistent_workers) and bool(batching_of(settings).seekable),
        is_persistent=settings.persistent_workers,
        is_spawned=settings.pool_size > 0 and settings.worker_method != "thread" and not is_forked,
        prefetch_factor=None if settings.may_prefetch_more else settings.prefetch_factor,
        threads_per_worker=settings.threads_per_worker,
        max_workers=settings.max_workers,
        cores=usable_cores(),
    )


@dataclass(frozen=True)
class Stats:
    """A loader's totals since it was made, from `loader.stats()`, in seconds. `str()` of it is a one-line verdict.

    Attributes:
        batches: Those delivered.
        waited: Time inside `next()`. An accelerator may still be busy meanwhile.
        elapsed: Time from each epoch's first `next()` to its last.
        workers: For each, its `batches`, the `delta_bytes` of state that they carried, and its time in `fetch`,
            `collate`, `snapshot` and `transport`. `waiting` and `collate_waiting` are parts of the first two.
        restarts: Dead or stalled workers that were replaced.
        skipped_samples: Those that `on_error="skip"` dropped.
        num_workers: The loader's argument.
        opening: Time inside `iter()`.
        starting: That, and the part of `waited` in which workers were getting ready.
        latency: The `p50`, `p90`, `p99` and `max` of one sample's time, over the last 1,024 batches.
        straggler_share: Of those batches' fetch time, that in samples of over 10 ms and ten times the median.
        slowest: The 8 slowest samples, each with its `seconds` and its `index`, or its batch's indices.
        sampling: Time in a sampler of your own.
        reading: Time in overlapped reads, added up.
        setup: The settings that the verdict goes by. Its `pool_size` is the number of workers now.

    Clocks would slow quick samples. So a worker times single samples only in its first 64 batches, in the 64 after
    one that took over 10 ms, and in one of 16 that take over 1 ms. Any other sample, and those of a stream or of
    `__getitems__`, counts as its batch's average. On Linux, time in the queue for a core is neither waiting nor work.
    """

    batches: int
    waited: float
    elapsed: float
    workers: tuple[WorkerStats, ...]
    restarts: int
    skipped_samples: int
    num_workers: int
    opening: float = 0.0
    starting: float = 0.0
    latency: Latency = Latency()  # noqa: RUF009
    straggler_share: float = 0.0
    slowest: tuple[SlowSample, ...] = ()
    sampling: float = 0.0
    reading: float = 0.0
    setup: Setup = field(default=Setup(), repr=False)

    @property
    def waiting_share(self) -> float:
        """Of the fetch time, that which was spent waiting and not computing."""
        return sum(worker.waiting for worker in self.workers) / (sum(worker.fetch for worker in self.workers) or 1)

    def __str__(self) -> str:
        return verdict_on(self)
