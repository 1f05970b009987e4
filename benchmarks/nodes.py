"""`ParallelMapper` and `Prefetcher` beside torchdata's: `python -m benchmarks.nodes`."""

from __future__ import annotations

import argparse
import functools
import gc
from typing import Any

import torch
import torchdata.nodes
from torch.utils.data import SequentialSampler, default_collate

import stateful_dataloader.nodes

from .report import describe_machine
from .timing import Row, interleave, spread, steady_rate, table
from .workloads import Images, Small, Tokens, Work

LIBRARIES = {"ours": stateful_dataloader.nodes, "torchdata": torchdata.nodes}
WORKERS = 2
METHODS = ("process", "thread", "prefetch")


def load(dataset: Work, indices: list[int]) -> Any:
    return default_collate([dataset[index] for index in indices])


def rate(nodes: Any, dataset: Any, method: str, seconds: float) -> float:
    """One pipeline runs at a time, since torchdata's idle threads and processes keep polling."""
    indices = nodes.Batcher(nodes.SamplerWrapper(SequentialSampler(dataset)), dataset.batch_size)
    make = functools.partial(load, dataset)
    if method == "prefetch":
        root = nodes.Prefetcher(nodes.Mapper(indices, make), 2 * WORKERS)
    else:
        root = nodes.ParallelMapper(indices, make, WORKERS, method=method)
    try:
        return steady_rate(root, seconds, prefetched=2 * WORKERS)
    finally:
        del root
        gc.collect()


def measure(dataset: Work, method: str, rounds: int, seconds: float) -> Row:
    contenders: Any = {name: functools.partial(rate, lib, dataset, method, seconds) for name, lib in LIBRARIES.items()}
    name = f"{type(dataset).__name__}, {'Prefetcher' if method == 'prefetch' else method + ' ParallelMapper'}"
    return Row(name, interleave(contenders, rounds), baseline="torchdata")


def cells(row: Row) -> list[str]:
    return [row.name, f"**{spread(row.ratios('ours'))}**", *map(spread, row.rates.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.4, help="for each measurement")
    parser.add_argument("--method", choices=METHODS, action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    datasets = Small(), Tokens(), Images()
    gc.freeze()
    rows = [
        measure(dataset, method, options.rounds, options.seconds)
        for method in options.method or METHODS
        for dataset in datasets
    ]
    print(f"Batches a second: median (lowest to highest) of {options.rounds} rounds, {WORKERS} workers.")
    print(f"{describe_machine()}\n")
    print(table(["work", "ours / torchdata", *LIBRARIES], map(cells, rows)))


if __name__ == "__main__":
    main()
