"""Says in one line whether the loader is the bottleneck, why, and which setting would help."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .figures import Stats

_BOTTLENECK_SHARE = 0.1  # of the trainer's time
_STRAGGLER_SHARE = 0.3  # of the fetch time
_MOST = 0.5
_NAMED_SAMPLES = 3
_MANY_THREADS = 256
_BUSY_THREADS = 0.3
STRAGGLER = 10  # times the median


def verdict_on(stats: Stats) -> str:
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
    slow = [sample for sample in stats.slowest[:_NAMED_SAMPLES] if sample.seconds > STRAGGLER * latency.p50]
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
