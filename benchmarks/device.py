"""Batches delivered to a CUDA device, beside torch's pinned loader: `python -m benchmarks.device`."""

from __future__ import annotations

import argparse
import functools
import gc
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_map

from stateful_dataloader import DataLoader

from .timing import Row, interleave, spread, table
from .workloads import Images, Small, Tokens, Work

WARM_UP = 40  # batches
LOADERS: dict[str, Callable[..., Any]] = {
    "torch": functools.partial(torch.utils.data.DataLoader, pin_memory=True),
    "pin_memory": functools.partial(DataLoader, pin_memory=True),
    "device": functools.partial(DataLoader, device="cuda"),
}


def rate(make_loader: Callable[..., Any], dataset: Work, workers: int, products: int, seconds: float) -> float:
    """Steps a second. A step copies its batch to the GPU, unless the loader has, and multiplies `products` matrices."""
    matrix = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    batches = iter(make_loader(dataset, dataset.batch_size, num_workers=workers))

    def step() -> None:
        tree_map(lambda tensor: tensor.to("cuda", non_blocking=True).sum(), next(batches))
        for _ in range(products):
            matrix @ matrix
        torch.cuda.current_stream().synchronize()  # as `loss.item()` does

    for _ in range(WARM_UP):
        step()
    started, count = perf_counter(), 0
    while perf_counter() - started < seconds:
        step()
        count += 1
    return count / (perf_counter() - started)


def measure(dataset: Work, workers: int, products: int, rounds: int, seconds: float) -> Row:
    contenders: Any = {
        name: functools.partial(rate, make, dataset, workers, products, seconds) for name, make in LOADERS.items()
    }
    name = f"{type(dataset).__name__}, {workers} workers, {products} products a step"
    return Row(name, interleave(contenders, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.7, help="for each measurement")
    options = parser.parse_args()
    torch.set_num_threads(1)
    small, tokens, images = Small(), Tokens(), Images()
    gc.freeze()
    work = [(small, 4, 0), (tokens, 4, 0), (images, 4, 0), (images, 8, 60), (small, 0, 0), (images, 0, 0)]
    rows = [measure(*each, options.rounds, options.seconds) for each in work]
    print(f"Steps a second: median (lowest to highest) of {options.rounds} rounds.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    cells = (
        [row.name, *(spread(row.ratios(n)) for n in list(LOADERS)[1:]), *map(spread, row.rates.values())]
        for row in rows
    )
    print(table(["work", "pin_memory / torch", "device / torch", *LOADERS], cells))


if __name__ == "__main__":
    main()
