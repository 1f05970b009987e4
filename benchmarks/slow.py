"""Slow, remote and uneven samples, beside torch, Grain and SPDL: `python -m benchmarks.slow`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import itertools
import math
import multiprocessing
import statistics
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

from stateful_dataloader.engine.tuning.stats import Meter
from stateful_dataloader.engine.worker import worker
from stateful_dataloader.views import SharedList, View

from . import slow_work, workloads
from .contenders import LOADERS, OURS, TORCH, build, installed_peers
from .report import describe_machine
from .timing import interleave, number, spread, table

MB = 1 << 20
BATCH = 16

Start = Callable[[], Iterator[Any]]


class Trial(NamedTuple):
    rate: float  # samples a second
    memory: float  # MB above the idle trainer
    processes: int


def loader(name: str, dataset: Any, workers: int, **options: Any) -> Start:
    def batches() -> Iterator[Any]:
        yield from LOADERS[name](dataset, BATCH, num_workers=workers, **options)

    return batches


def grain(dataset: Any, threads: int, workers: int = 0) -> Start:
    def batches() -> Iterator[Any]:
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        reading = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=4 * threads)
        pipeline = grain.MapDataset.source(dataset).to_iter_dataset(reading).batch(BATCH)
        if workers:
            pipeline = pipeline.mp_prefetch(grain.MultiprocessingOptions(workers, per_worker_buffer_size=4))
        with contextlib.closing(iter(pipeline)) as iterator:
            yield from iterator

    return batches


def spdl(dataset: Any, threads: int) -> Start:
    """Each call makes a whole batch. With a call for each sample it is half as fast."""

    def load(first: int) -> Any:
        return torch.utils.data.default_collate([dataset[index] for index in range(first, first + BATCH)])

    def batches() -> Iterator[Any]:
        from spdl.pipeline import PipelineBuilder

        builder = PipelineBuilder().add_source(range(0, len(dataset), BATCH))
        pipeline = builder.pipe(load, concurrency=threads, output_order="input").add_sink(4).build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return batches


def _memory() -> float:
    """The proportional set size of this process and of those under it."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # The pool has shrunk.
            total += process.memory_full_info().pss
    return total / MB


def _rate(batches: Iterator[Any], seconds: float) -> float:
    started = perf_counter()
    count = 0
    while perf_counter() - started < seconds:
        workloads.touch(next(batches))
        count += 1
    return BATCH * count / (perf_counter() - started)


def _trial(start: Start, warm_up: float, seconds: float) -> Trial:
    idle = _memory()
    with contextlib.closing(start()) as batches:  # type: ignore[type-var]
        next(batches)
        _rate(batches, warm_up)
        rate = _rate(batches, seconds)
        return Trial(rate, _memory() - idle, len(psutil.Process().children(recursive=True)))


def _apart(function: Callable[[], Any]) -> Any:
    """In a forked process, so that nothing of one trial runs beside the next."""
    _waiting[:] = [function]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(_call_waiting).result()


_waiting: list[Callable[[], Any]] = []  # The child inherits it, so it need not be pickled.


def _call_waiting() -> Any:
    return _waiting[0]()


def compare(starts: dict[str, Start], rounds: int, seconds: float, warm_up: float = 1.0) -> str:
    """The first is ours."""
    peers = tuple(name for name in ("Grain", "SPDL") if name not in installed_peers())
    starts = {name: start for name, start in starts.items() if not name.startswith(peers)}
    runs = {
        name: functools.partial(_apart, functools.partial(_trial, start, warm_up, seconds))
        for name, start in starts.items()
    }
    trials: dict[str, Any] = interleave(runs, rounds)
    ours = next(iter(trials.values()))

    def cells(name: str) -> list[str]:
        ratios = [own.rate / other.rate for own, other in zip(ours, trials[name], strict=True)]
        rates, memory, processes = zip(*trials[name], strict=True)
        ratio = "" if trials[name] is ours else spread(ratios)
        return [name, spread(rates), ratio, number(statistics.median(memory)), str(max(processes))]

    return table(["loader", "samples a second", "first row / this", "MB", "processes"], map(cells, trials))


def waiting(rounds: int, seconds: float) -> str:
    work = slow_work.Remote()
    starts = {
        "ours, 2 workers, threads_per_worker=32": loader(OURS, work, 2, threads_per_worker=32),
        "torch, 2 workers": loader(TORCH, work, 2),
        "torch, 64 workers": loader(TORCH, work, 64),
        "Grain, 64 threads": grain(slow_work.Remote(as_numpy=True), 64),
        "SPDL, 64 threads": spdl(work, 64),
    }
    return compare(starts, rounds, seconds)


def growing(rounds: int, seconds: float) -> str:
    work = slow_work.RemoteAndRandom()
    starts = {
        "ours, 2 workers, max_workers=32": loader(OURS, work, 2, max_workers=32, seed=0),
        "ours, 32 workers": loader(OURS, work, 32, seed=0),
        "torch, 2 workers": loader(TORCH, work, 2),
        "torch, 32 workers": loader(TORCH, work, 32),
    }
    return compare(starts, rounds, seconds, warm_up=4.0)


def stragglers(rounds: int, seconds: float) -> str:
    work = slow_work.Stragglers()
    starts = {
        "ours, 8 workers, seed=0": loader(OURS, work, 8, seed=0),
        "ours, 8 workers": loader(OURS, work, 8),
        "torch, 8 workers": loader(TORCH, work, 8),
    }
    return compare(starts, rounds, seconds)


def computing(rounds: int, seconds: float) -> str:
    """The two take turns, since the machine's speed drifts by more than they differ."""
    work = workloads.CpuBound()
    streams = [iter(build(OURS, work, seed=0, max_workers=most)) for most in (32, None)]

    def turn(batches: Iterator[Any]) -> float:
        _rate(batches, 0.1)
        return _rate(batches, 0.4)

    rates = interleave({str(n): functools.partial(turn, each) for n, each in enumerate(streams)}, int(rounds * seconds))
    ratios = [grown / fixed for grown, fixed in zip(*rates.values(), strict=True)]
    return table(
        ["max_workers=32 / 2 fixed workers", "its workers"],
        [[spread(ratios), str(len(psutil.Process().children()) - 2)]],
    )


def images(rounds: int, seconds: float) -> str:
    with slow_work.jpeg_server() as port:
        reader = slow_work.Download(port)
        whole = slow_work.DownloadAndAugment(port)
        split = View(reader).map(slow_work.augment)
        starts = {
            "ours, 3 workers, threads_per_worker=32": loader(OURS, split, 3, threads_per_worker=32, seed=0),
            "ours, 2 workers, max_workers=64": loader(OURS, whole, 2, max_workers=64, seed=0),
            **{f"torch, {workers} workers": loader(TORCH, whole, workers) for workers in (32, 48)},
            "Grain, 32 threads": grain(whole, 32),
            "Grain, 2 workers of 16 threads": grain(whole, 16, 2),
            "SPDL, 48 threads": spdl(whole, 48),
        }
        return compare(starts, rounds, seconds, warm_up=7.0)


def memory(rounds: int, seconds: float) -> str:
    def private(name: str, container: Callable[[Any], Any]) -> list[str]:
        dataset = slow_work.Annotations(container(slow_work.records(1_000_000)))
        batches = iter(LOADERS[name](dataset, 500, True, num_workers=2, persistent_workers=True))
        sizes = []
        for count in (200, 1800):
            list(itertools.islice(batches, count))
            sizes.append(statistics.mean(each.memory_full_info().uss for each in psutil.Process().children()) / MB)
        return list(map(number, sizes))

    cases = {"ours, SharedList": (OURS, SharedList), "ours, list": (OURS, list), "torch, list": (TORCH, list)}
    rows = [[name, *_apart(functools.partial(private, *case))] for name, case in cases.items()]
    return table(["MB private to a worker", "100,000 read", "1,000,000 read"], rows)


def spawning(rounds: int, seconds: float) -> str:
    def first_batches(name: str, container: Callable[[Any], Any]) -> float:
        dataset = slow_work.Annotations(container(slow_work.records(1_000_000)))
        started = perf_counter()
        batches = iter(LOADERS[name](dataset, BATCH, num_workers=4, multiprocessing_context="spawn"))
        list(itertools.islice(batches, 4))
        return perf_counter() - started

    cases = {"ours, list": (OURS, list), "ours, SharedList": (OURS, SharedList), "torch, list": (TORCH, list)}
    runs = {name: functools.partial(_apart, functools.partial(first_batches, *case)) for name, case in cases.items()}
    times = interleave(runs, rounds)
    ratios = {name: [slow / own for slow, own in zip(times["torch, list"], times[name], strict=True)] for name in times}
    rows = [[name, spread(times[name]), spread(ratios[name])] for name in times]
    return table(["a batch from each of 4 spawned workers", "seconds", "torch / this"], rows)


def measuring(rounds: int, seconds: float) -> str:
    """What `stats()` costs, beside a loader whose clocks and counts are switched off. Neither has workers."""

    def turn(batches: Iterator[Any], is_measured: bool) -> float:
        with contextlib.ExitStack() as stack:
            if not is_measured:
                stack.enter_context(mock.patch.object(worker, "SLOW", math.inf))
                stack.enter_context(mock.patch.object(Meter, "count_reply", lambda meter, task, reply: None))
            next(batches)  # Patching has cooled the caches.
            return _rate(batches, 0.03)

    rows = []
    for work in (workloads.Small, slow_work.Millisecond, workloads.CpuBound):
        turns = {str(on): functools.partial(turn, iter(build(OURS, work(10**8), 0)), on) for on in (True, False)}
        rates = interleave(turns, int(20 * rounds * seconds))
        ratios = [on / off for on, off in zip(*rates.values(), strict=True)]
        rows.append([f"{1000 * BATCH / statistics.median(rates['True']):.2f}", f"{1 - statistics.median(ratios):.1%}"])
    return table(["ms a batch", "cost of measuring"], rows)


TABLES = {
    each.__name__: each for each in (waiting, growing, stragglers, computing, images, memory, spawning, measuring)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(TABLES), default=list(TABLES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=5.0, help="that each loader is timed in each round")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")
    torch.set_num_threads(1)
    print(describe_machine())
    for name in arguments.only:
        print(f"\n{name}\n\n{TABLES[name](arguments.rounds, arguments.seconds)}", flush=True)


if __name__ == "__main__":
    main()
