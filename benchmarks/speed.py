"""Throughput, resume time and epoch turnover."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from . import workloads
from .contenders import LOADERS, OTHER, OURS, TORCH, build, installed_peers, saving
from .timing import Row, interleave, steady_rate

Streams = dict[str, Iterator[Any]]

_OUR_NAMES = (OURS, OTHER)


def _batches(loader: Any) -> Iterator[Any]:
    while True:  # Many rounds of a fast row outlast an epoch.
        yield from loader


def _everyone(work: type, workers: int = 2, peers: bool = True) -> Streams:
    streams = {name: _batches(build(name, work(), workers)) for name in LOADERS}
    return streams | {name: start(work, workers) for name, start in installed_peers().items() if peers}


def _saving(work: type) -> Streams:
    loaders = {name: build(name, work()) for name in LOADERS}
    return {name: _batches(loader) if name == TORCH else saving(loader) for name, loader in loaders.items()}


def _threads(workers: int) -> Streams:
    streams = _everyone(workloads.Waiting, workers, peers=False)
    ours = [name for name in LOADERS if name in _OUR_NAMES]
    return streams | {
        name: _batches(build(name, workloads.Waiting(), workers, worker_method="thread")) for name in ours
    }


def _steady(name: str, start: Callable[[], Streams], rounds: int, seconds: float) -> Row:
    prefetched = 40 if "16 workers" in name else 16
    with contextlib.ExitStack() as stack:
        streams = {who: stack.enter_context(contextlib.closing(each)) for who, each in start().items()}  # type: ignore

        def measure(who: str) -> float:
            rate = steady_rate(streams[who], seconds, prefetched)
            time.sleep(min(1.0, 10 / rate))  # lets it finish prefetching before the next one is timed
            return rate

        for who in streams:
            steady_rate(streams[who], 0.1, 8)
        return Row(name, interleave({who: functools.partial(measure, who) for who in streams}, rounds))


def state_near_the_end(name: str, dataset: Any, **options: Any) -> dict[str, Any]:
    """The state at 90% of a shuffled epoch."""
    loader = LOADERS[name](dataset, 1000, shuffle=True, num_workers=2, collate_fn=len, **options)
    batches = len(loader) * 9 // 10
    if name in _OUR_NAMES:
        loader.skip(batches - 1)
    iterator = iter(loader)
    for _ in range(1 if name in _OUR_NAMES else batches):
        next(iterator)
    return dict(loader.state_dict())


def seconds_to_resume(name: str, dataset: Any, state: dict[str, Any], **options: Any) -> float:
    started = perf_counter()
    loader = LOADERS[name](dataset, 1000, shuffle=True, num_workers=2, collate_fn=len, **options)
    loader.load_state_dict(state)
    iterator = iter(loader)
    next(iterator)
    return perf_counter() - started


def _resume(name: str, rounds: int, seconds: float) -> Row:
    dataset = range(5_000_000)
    states = {who: state_near_the_end(who, dataset) for who in LOADERS if who != TORCH}

    def measure(who: str) -> float:
        return 1 / seconds_to_resume(who, dataset, states[who])

    return Row(name, interleave({who: functools.partial(measure, who) for who in states}, rounds), "torchdata")


def _short_epochs(name: str, persistent: bool, rounds: int, seconds: float) -> Row:
    loaders = {who: build(who, workloads.Small(256), shuffle=True, persistent_workers=persistent) for who in LOADERS}
    epochs = max(1, 200 // rounds)

    def measure(who: str) -> float:
        started = perf_counter()
        for _ in range(epochs):
            for batch in loaders[who]:
                workloads.touch(batch)
        return epochs / (perf_counter() - started)

    return Row(name, interleave({who: functools.partial(measure, who) for who in loaders}, rounds))


def _row(name: str, start: Callable[..., Streams], *arguments: Any) -> Callable[..., Row]:
    return functools.partial(_steady, name, functools.partial(start, *arguments))


ROWS: dict[str, Callable[[int, float], Row]] = {
    "small": _row("32 x (float32[16], int)", _everyone, workloads.Small),
    "tokens": _row("8 x dict of three int64[2048]", _everyone, workloads.Tokens),
    "images": _row("64 x (float32[3,224,224], int)", _everyone, workloads.Images),
    "fresh-small": _row("the small samples, each made afresh", _everyone, workloads.FreshSmall, 2, False),
    "fresh-images": _row("the images, each made afresh", _everyone, workloads.FreshImages, 2, False),
    "saving": _row("tokens, state_dict() after every batch", _saving, workloads.Tokens),
    "albumentations": _row(
        "ten albumentations transforms, state_dict() after every batch", _saving, workloads.Augmented
    ),
    "padded": _row("padded tokens, custom collate_fn", _everyone, workloads.Padded),
    "numpy": _row("NumPy batches, batch_size=None", _everyone, workloads.NumpyBatches),
    "buffer": _row("stream with a 2,000 x 128 shuffle buffer", _everyone, workloads.ShuffleBuffer, 2, False),
    "jpeg": _row("JPEG decode, crop and flip", _everyone, workloads.Jpeg),
    "cpu": _row("pure-Python, CPU-bound", _everyone, workloads.CpuBound),
    "inline": _row("small samples, num_workers=0", _everyone, workloads.Small, 0, False),
    "threads": _row("5 ms wait a sample, 2 workers, ours in threads", _threads, 2),
    "more-threads": _row("5 ms wait a sample, 16 workers, ours in threads", _threads, 16),
    "resume": functools.partial(_resume, "resumes at 90% of 5 million"),
    "epochs": functools.partial(_short_epochs, "epochs of 8 batches", False),
    "persistent": functools.partial(_short_epochs, "epochs of 8 batches, persistent workers", True),
}
