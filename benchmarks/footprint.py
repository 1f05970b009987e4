"""Memory, bytes of state, and the main process's share of the work. Each function returns a table."""

from __future__ import annotations

import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import psutil

from stateful_dataloader.checkpoint.frozen import freeze

from . import workloads
from .contenders import LOADERS, OURS, TORCH, build
from .speed import seconds_to_resume, state_near_the_end
from .timing import interleave, number, spread, table

MB = 1 << 20


def _workers() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def _pss() -> float:
    return sum(process.memory_full_info().pss for process in (psutil.Process(), *_workers())) / MB


def _arena() -> float:
    """Every slot is mapped once in its worker, and nothing else there is a file in memory."""
    regions = [region for worker in _workers() for region in worker.memory_maps(grouped=False)]
    return sum(region.size for region in regions if "memfd:" in region.path) / MB


def _consume(batches: Any, count: int) -> None:
    for batch in itertools.islice(batches, count):
        workloads.touch(batch)


def _scaled(work: type, times: int) -> Any:
    dataset = work(length=100_000_000)
    dataset.batch_size *= times
    return dataset


def memory(rounds: int) -> str:
    rows = []
    for work, times, early in [
        (workloads.Tokens, 1, 2000),
        (workloads.Tokens, 10, 500),
        (workloads.Images, 1, 40),
        (workloads.Images, 10, 10),
    ]:
        dataset = _scaled(work, times)
        base = _pss()
        with build(OURS, dataset) as loader:
            batches = iter(loader)
            size = workloads.touch(next(batches)) * workloads.PAGE / MB
            _consume(batches, early)
            first = _pss() - base
            _consume(batches, 9 * early)
            last, arena = _pss() - base, _arena()
        figures = map(number, (first, last, arena / size))
        rows.append([f"{work.__name__.lower()} x {times}", number(size), f"{early:,}", *figures])
    header = ["batch", "its MB", "n", "PSS after n batches", "after 10 n", "arena, in batches"]
    return table(header, rows)


def deltas(rounds: int) -> str:
    rows = []
    for buffer_rows, interval in itertools.product((2000, 20_000), (1, "auto")):
        dataset = workloads.ShuffleBuffer(buffer_rows)
        with build(OURS, dataset, snapshot_every_n_steps=interval) as loader:
            batches, count = iter(loader), 40 if interval == 1 else 1024
            _consume(batches, 4)
            before = sum(worker.delta_bytes for worker in loader.stats().workers)
            _consume(batches, count)
            sent = (sum(worker.delta_bytes for worker in loader.stats().workers) - before) / count
        size = len(freeze(dataset.state_dict()).data)
        rows.append([f"{buffer_rows:,}", str(interval), f"{size:,}", f"{sent:,.0f}", f"{sent / size:.2%}"])
    return table(
        ["rows in the buffer", "snapshot_every_n_steps", "state, bytes", "delta, bytes a batch", "share"], rows
    )


def _cpu_per_batch(name: str, dataset: Any, workers: int, count: int) -> Callable[[], float]:
    def measure() -> float:
        batches = iter(build(name, dataset, workers))
        _consume(batches, 8 * workers)
        started = time.process_time()
        _consume(batches, count)
        return 1e6 * (time.process_time() - started) / count

    return measure


def main_process(rounds: int) -> str:
    rows, counts = [], (2, 8, 16)
    for name, times in [(OURS, 1), (OURS, 10), (TORCH, 1)]:
        dataset, count = _scaled(workloads.Tokens, times), 3000 // times if name == OURS else 200
        costs = interleave({str(n): _cpu_per_batch(name, dataset, n, count) for n in counts}, rounds)
        rows.append([f"{name}, tokens x {times}", *map(spread, costs.values())])
    return table(["microseconds of CPU a batch", *(f"{n} workers" for n in counts)], rows)


def copy_on_write(rounds: int) -> str:
    rows = []
    for length in (200_000, 2_000_000):
        dataset, cells = workloads.Records(length), []
        for name, read in itertools.product((OURS, TORCH), (40_000, length)):
            batches = iter(LOADERS[name](dataset, 500, num_workers=2, persistent_workers=True, collate_fn=len))
            _consume(batches, read // 500)
            cells.append(number(sum(worker.memory_full_info().uss for worker in _workers()) / MB))
            del batches
        rows.append([f"{length:,}", cells[0], cells[2], cells[1], cells[3]])
    return table(["records", "ours, 40,000 read", "torch", "ours, all read", "torch"], rows)


def seeded_resume(rounds: int) -> str:
    datasets = {f"{length:,}": range(length) for length in (10**6, 10**9)}
    states = {name: state_near_the_end(OURS, dataset, seed=0) for name, dataset in datasets.items()}

    def timer(name: str) -> Callable[[], float]:
        return lambda: 1000 * seconds_to_resume(OURS, datasets[name], states[name], seed=0)

    def peak(name: str) -> float:
        tracemalloc.start()
        timer(name)()
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size / 1024

    times = interleave({name: timer(name) for name in datasets}, 3 * rounds)
    rows = [[name, spread(times[name]), number(statistics.median(peak(name) for _ in range(3)))] for name in datasets]
    return table(["samples", "ms to the first batch", "peak allocation, KB"], rows)


TABLES: dict[str, tuple[str, Callable[[int], str]]] = {
    "seeded": ("Resuming at 90% with `seed=`", seeded_resume),
    "memory": ("Memory of all processes, in MB above the idle trainer", memory),
    "deltas": ("Bytes of state sent", deltas),
    "main-cpu": ("CPU time of the main process", main_process),
    "copy-on-write": ("Private memory of two forked workers, in MB", copy_on_write),
}
