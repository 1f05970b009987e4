"""`loader.stats()`: measures where the time goes, and says in one line whether the loader is the bottleneck.

`Meter` keeps the running totals, `Stats` is a copy of them for the user, and `verdict_on` turns that into advice. If
the trainer spent 6 of 10 seconds in `next()`, and the workers' fetches were mostly blocked on a network, the verdict is
that the loader is the bottleneck, and that `threads_per_worker=16` would help. All times are in seconds.
"""

from __future__ import annotations

import array
import multiprocessing
import reprlib
import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ..messages import Reply, Task, Timing
from ..order import batching_of
from ..settings import Settings
from .prefetch import may_run_ahead
from .sizing import usable_cores

_RECENT_BATCHES = 1024  # how many batches the percentiles cover
_SLOWEST = 8  # how many of the slowest samples are kept
_LEAST_STRAGGLER = 0.01  # seconds. A quicker sample is never a straggler: the OS alone can cause so short a delay.
STRAGGLER = 10  # a straggler is a sample that takes over this many times the median

_BOTTLENECK_SHARE = 0.1  # the loader is the bottleneck if the trainer waits for this share of its time
# The constants below tune the *verdict*: the one-line diagnosis that `print(loader.stats())` gives.
_STRAGGLER_SHARE = 0.3  # the verdict blames unusually slow samples if they take this share of the fetch time
_MOST = 0.5  # the verdict names a cause as the main one if it takes over this share of the time
_NAMED_SAMPLES = 3  # how many slow samples the verdict names
_MANY_THREADS = 256  # the verdict advises no more threads once `threads_per_worker` is this high
_BUSY_THREADS = 0.3  # reader threads count as busy if they read for this share of the fetch time


@dataclass(slots=True)
class WorkerStats:
    """One worker's totals. All but `batches` and `delta_bytes` are seconds."""

    batches: int = 0
    fetch: float = 0.0
    collate: float = 0.0
    snapshot: float = 0.0
    transport: float = 0.0
    delta_bytes: int = 0  # the bytes of checkpoint state that it sent along with its batches
    waiting: float = 0.0  # the part of `fetch` in which it was blocked, as on a disk or a network
    collate_waiting: float = 0.0  # the part of `collate` in which it was blocked


class Latency(NamedTuple):
    """Percentiles of the time that one sample takes to load."""

    p50: float = 0.0
    p90: float = 0.0
    p99: float = 0.0
    max: float = 0.0


class SlowSample(NamedTuple):
    """One of the samples that took longest to load. If only its batch was timed, both fields are the whole batch's."""

    index: Any
    seconds: float


class Setup(NamedTuple):
    """The facts about a loader that decide which advice applies to it."""

    is_stream: bool = False
    has_state: bool = False
    is_seeded: bool = False
    is_persistent: bool = False
    is_spawned: bool = False
    prefetch_factor: int | None = None  # None unless the user has set it
    threads_per_worker: int = 1
    is_overlapping: bool = False  # whether samples are actually being read concurrently, under `threads_per_worker`
    # Whether, with `prefetch_factor` unset, idle workers can take on further batches while a slow batch is awaited.
    may_run_ahead: bool = False
    keeps_turns: bool = False  # whether each batch must come from one particular worker, which rules out `max_workers`
    max_workers: int | None = None
    pool_size: int = 0  # the number of workers at present
    cores: float = 1.0


def setup_of(settings: Settings, has_state: bool) -> Setup:
    """Return the part of `Setup` that the settings give. `Meter.read` adds what was seen at run time."""
    context = settings.multiprocessing_context or multiprocessing
    is_forked = (context.get_start_method(allow_none=True) or "fork") == "fork"
    is_seekable = not settings.is_stream and batching_of(settings).seekable is not None
    return Setup(
        is_stream=settings.is_stream,
        has_state=has_state,
        is_seeded=settings.seed is not None,
        may_run_ahead=is_seekable and may_run_ahead(settings, has_state, bool(settings.max_workers) and not has_state),
        is_persistent=settings.persistent_workers,
        is_spawned=settings.pool_size > 0 and settings.worker_method != "thread" and not is_forked,
        prefetch_factor=None if settings.may_prefetch_more else settings.prefetch_factor,
        threads_per_worker=settings.threads_per_worker,
        max_workers=settings.max_workers,
        cores=usable_cores(),
    )


@dataclass(frozen=True)
class Stats:
    """Where a loader's time has gone since it was made. Get it from `loader.stats()`, and print it for a verdict.

    All times are in seconds.

    Attributes:
        batches: The number of batches delivered.
        waited: The time that the trainer spent inside `next()`. An accelerator may still be busy meanwhile.
        elapsed: The time from each epoch's first `next()` to its last, added up.
        workers: Each worker's totals: its `batches`, the `delta_bytes` of state that they carried, and its time in
            `fetch`, `collate`, `snapshot` and `transport`. `waiting` is the part of `fetch` in which it was blocked
            and not computing, and `collate_waiting` is that part of `collate`.
        restarts: The number of dead or stalled workers that were replaced.
        skipped_samples: The number of samples that `on_error="skip"` dropped.
        num_workers: The loader's `num_workers` argument.
        opening: The time spent inside `iter()`.
        starting: `opening`, plus the part of `waited` in which workers were getting ready.
        latency: The `p50`, `p90`, `p99` and `max` of the time to load one sample, over the last 1,024 batches.
        straggler_share: The share of those batches' fetch time that went on samples which took over 10 ms and over
            ten times the median.
        slowest: The 8 slowest samples, each with its `seconds` and its `index`. For a sample that was not timed by
            itself, these are its whole batch's time and indices.
        sampling: The time spent in a sampler of your own.
        reading: The time spent in concurrent reads of samples under `threads_per_worker`, added up over all threads.
        setup: The settings that the verdict takes into account. `setup.pool_size` is the present number of workers.

    Timing every sample would slow quick ones down. So a worker times single samples only in its first 64 batches, in
    the 64 after a batch that took over 10 ms, and in one of every 16 batches that take over 1 ms. Every other sample
    counts as its batch's average, as do all samples of a stream or of `__getitems__`. On Linux, time in the queue for a
    core counts as neither waiting nor computing.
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
        """The share of the workers' fetch time that was spent waiting and not computing."""
        return sum(worker.waiting for worker in self.workers) / (sum(worker.fetch for worker in self.workers) or 1)

    def __str__(self) -> str:
        return verdict_on(self)


class Meter:
    """The running totals behind `Stats`. They are only reported, and never affect what the loader does."""

    def __init__(self) -> None:
        self._pool_size = 0
        self._sampling = 0.0
        self._reading = 0.0  # the seconds in concurrent reads under `threads_per_worker`, added up over the threads
        self._keeps_turns = False
        self._batches = 0
        self._waited = 0.0
        self._elapsed = 0.0
        self._opening = 0.0
        self._starting = 0.0
        self._restarts = 0
        self._skipped_samples = 0
        self._workers: defaultdict[int, WorkerStats] = defaultdict(WorkerStats)
        # For each recent batch: its fetch time, its number of samples, and each sample's time as float32, if measured.
        self._recent: deque[tuple[float, int, bytes]] = deque(maxlen=_RECENT_BATCHES)
        self._slowest: list[SlowSample] = []
        self._last_cost = (0.0, 0.0, 0.0, 0)  # the latest batch's fetch, collate and snapshot seconds, and state bytes
        self._setting_up = 0.0  # the seconds of a new worker's slow first sample, which count as start-up
        self._is_overlapping = False

    @property
    def batches(self) -> int:
        """How many batches the loader has delivered in this process."""
        return self._batches

    def count_opening(self, seconds: float) -> None:
        self._opening += seconds

    def count_delivery(self, asked_at: float, last_delivery: float | None) -> float:
        """Count a batch that the trainer asked for at `asked_at`, and return the time now.

        `last_delivery` is the previous call's result, or None for an epoch's first batch. Any wait for that first batch
        beyond the time to make it counts as start-up.
        """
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
        latency, straggler_share = _latency_of(list(self._recent))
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
        """Record the samples' times for a batch that was slow enough for its worker to time it in detail."""
        self._is_overlapping = timing.was_overlapped
        self._keeps_turns = reply.depends_on_worker
        self._setting_up = 0.0
        if not reply.samples:
            return
        if not timing.durations:
            self._recent.append((reply.cost[0], reply.samples, b""))
            if task.indices is not None and reply.cost[0] >= _LEAST_STRAGGLER:
                # The samples were not timed singly, so the whole batch is listed.
                self._rank([task.indices], [reply.cost[0]])
            return
        durations = array.array("f", timing.durations)
        if timing.was_overlapped:
            self._reading += sum(durations)
        if len(self._slowest) < _SLOWEST or max(durations) > self._slowest[-1].seconds:
            self._rank(task.indices, durations)
        # A new worker's slow first sample is start-up, such as opening files, and must not skew the percentiles.
        if timing.is_first and len(durations) > 1 and _is_straggler(durations[0], statistics.median(durations[1:])):
            self._setting_up = durations.pop(0)
        self._recent.append((reply.cost[0], reply.samples, durations.tobytes()))

    def _rank(self, indices: Any, durations: Sequence[float]) -> None:
        """Merge these samples into the list of the slowest. An index that is slow in every epoch is listed once."""
        least = self._slowest[-1].seconds if len(self._slowest) == _SLOWEST else 0.0
        slow = [SlowSample(*sample) for sample in zip(indices, durations, strict=False) if sample[1] > least]
        ranked: dict[object, SlowSample] = {}
        for sample in sorted(self._slowest + slow, key=lambda sample: -sample.seconds):
            ranked.setdefault(sample.index if type(sample.index) in (int, str) else object(), sample)
        self._slowest = list(ranked.values())[:_SLOWEST]


def _is_straggler(seconds: Any, median: float) -> Any:
    """Whether a sample's time is far above the median. Given an array of times, return a mask."""
    return seconds > max(STRAGGLER * median, _LEAST_STRAGGLER)


def _latency_of(batches: list[tuple[float, int, bytes]]) -> tuple[Latency, float]:
    """Return the percentiles of the samples' times, and the share of their total that stragglers took.

    A sample that was not timed by itself counts as its batch's average.
    """
    if not batches:
        return Latency(), 0.0
    each = [
        np.frombuffer(timed, np.float32) if timed else np.full(count, total / count) for total, count, timed in batches
    ]
    seconds = np.concatenate(each)
    latency = Latency(*map(float, np.percentile(seconds, [50, 90, 99, 100])))
    return latency, float(seconds[_is_straggler(seconds, latency.p50)].sum() / (seconds.sum() or 1))


# The verdict. Each `_for_...` function returns the advice for one cause.


def verdict_on(stats: Stats) -> str:
    """Say in one line whether the loader is the bottleneck, why, and which setting would help."""
    if not stats.batches:
        return "The loader has delivered no batch yet."
    lost = stats.waited + stats.opening
    share = min(1.0, lost / (stats.elapsed + stats.opening))
    waited = f"the trainer waited {share:.0%} of the time ({1000 * lost / stats.batches:.2f} ms a batch)"
    faults = f" Restarts: {stats.restarts}, skipped samples: {stats.skipped_samples}."
    tail = faults if stats.restarts or stats.skipped_samples else ""
    if share < _BOTTLENECK_SHARE:
        return f"The loader is not the bottleneck: {waited}.{tail}"
    return f"The loader is the bottleneck: {waited}; {_advice(stats, lost)}.{tail}"


def _advice(stats: Stats, lost: float) -> str:
    """Say why the trainer had to wait for the loader, `lost` seconds in all, and what would help."""
    if stats.sampling > _MOST * lost:
        return (
            f"{min(1.0, stats.sampling / lost):.0%} of that was the sampler, which no worker runs, so make it cheaper"
        )
    if stats.starting > _MOST * lost:
        return f"{min(1.0, stats.starting / lost):.0%} of that was start-up, so {_for_start_up(stats)}"
    stages = ("fetch", "collate", "snapshot", "transport")
    spent = {stage: sum(getattr(worker, stage) for worker in stats.workers) for stage in stages}
    stage = max(spent, key=spent.__getitem__)
    total = sum(spent.values())
    if stats.num_workers and total < _MOST * (lost - stats.starting):
        return "the workers are mostly idle, so raise batch_size, or try num_workers=0"
    if stage == "fetch":
        return _for_fetch(stats, spent[stage] / (total or 1))
    collate_waits = sum(worker.collate_waiting for worker in stats.workers) > _MOST * spent["collate"]
    remedies = {
        "collate": _more_workers(stats) if collate_waits else _for_computing(stats, "make collate_fn cheaper"),
        "snapshot": "raise snapshot_every_n_steps or make the dataset's state smaller",
        "transport": "return a few large tensors, not many Python objects",
    }
    return f"{spent[stage] / total:.0%} of its work is {stage}, so {remedies[stage]}"


def _for_start_up(stats: Stats) -> str:
    if stats.num_workers and not stats.setup.is_persistent:
        return "set persistent_workers=True"
    if stats.setup.is_spawned:
        return "keep the dataset's records in a views.SharedList, and import less in the main module"
    return "do less in worker_init_fn, in iter() and at the first sample, or train for longer"


def _for_fetch(stats: Stats, share: float) -> str:
    if stats.straggler_share >= _STRAGGLER_SHARE:
        return f"{stats.straggler_share:.0%} of the fetch time is {_stragglers(stats)}, so {_for_stragglers(stats)}"
    if stats.waiting_share >= _MOST:
        return f"{stats.waiting_share:.0%} of the fetch time is waiting and not computing, so {_for_waiting(stats)}"
    return f"{share:.0%} of its work is fetch, which computes, so {_for_computing(stats, 'make samples cheaper')}"


def _stragglers(stats: Stats) -> str:
    latency = stats.latency
    slow = [sample for sample in stats.slowest[:_NAMED_SAMPLES] if _is_straggler(sample.seconds, latency.p50)]
    named = f"indices {', '.join(reprlib.repr(sample.index) for sample in slow)}; " if slow else ""
    return f"a few slow samples ({named}up to {1000 * latency.max:.0f} ms, against {1000 * latency.p50:.2g} as a rule)"


def _for_stragglers(stats: Stats) -> str:
    setup = stats.setup
    remedies = []
    if stats.num_workers > 1 and not setup.may_run_ahead:
        remedies.append(f"set prefetch_factor={8 * (setup.prefetch_factor or 2)}")
    elif stats.num_workers > 1 and setup.prefetch_factor:
        remedies.append("leave prefetch_factor unset, which lets idle workers go on meanwhile")
    if stats.waiting_share >= _MOST and _may_overlap(stats):
        remedies.append(f"set threads_per_worker={_more_threads(stats)} if reads are thread-safe")
    return ", or ".join([*remedies, "make those samples cheaper"])


def _for_waiting(stats: Stats) -> str:
    setup = stats.setup
    if _may_overlap(stats):
        return f"set threads_per_worker={_more_threads(stats)}, or {_more_workers(stats)} if reads are not thread-safe"
    if setup.is_overlapping and not _are_threads_busy(stats):
        return f"{_more_workers(stats)}; the threads are mostly idle, and overlap only prefetched reads, not a map"
    if setup.keeps_turns or not stats.num_workers or setup.max_workers:
        return _more_workers(stats)
    return f"{'set' if setup.is_seeded else 'pass seed= and'} max_workers={8 * stats.num_workers}"


def _for_computing(stats: Stats, cheaper: str) -> str:
    cores = int(stats.setup.cores)
    if cores > max(1, stats.setup.pool_size):
        return f"set {'max_workers' if stats.setup.max_workers else 'num_workers'}={cores}, or {cheaper}"
    return f"{cheaper}; every core already has a worker"


def _may_overlap(stats: Stats) -> bool:
    """Whether a higher `threads_per_worker` could help."""
    setup = stats.setup
    if setup.is_stream or setup.has_state or setup.threads_per_worker >= _MANY_THREADS:
        return False
    return setup.threads_per_worker == 1 or (setup.is_overlapping and _are_threads_busy(stats))


def _are_threads_busy(stats: Stats) -> bool:
    fetch = sum(worker.fetch for worker in stats.workers)
    return stats.reading > _BUSY_THREADS * stats.setup.threads_per_worker * fetch


def _more_threads(stats: Stats) -> int:
    return max(16, 2 * stats.setup.threads_per_worker)


def _more_workers(stats: Stats) -> str:
    if stats.setup.max_workers and stats.setup.pool_size >= stats.setup.max_workers:
        return "raise max_workers"
    return "raise num_workers" if stats.num_workers else "set num_workers above 0"
