"""Plants one bottleneck at a time, and follows the verdict of `stats()`: `python -m benchmarks.advice`."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import time
import warnings
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch

from stateful_dataloader import StatefulDataLoader

from .timing import spread, table


class Samples:
    def __init__(self, length: int, work: Callable[[int], object] = int) -> None:
        self.length = length
        self.work = work

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        self.work(index)
        return index


class LargeState(torch.utils.data.IterableDataset[int]):
    def __init__(self) -> None:
        self.buffer = [str(number) for number in range(100_000)]

    def __iter__(self) -> Iterator[int]:
        return iter(range(400))

    def state_dict(self) -> dict[str, Any]:
        return {"buffer": self.buffer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffer = state["buffer"]


class Planted(NamedTuple):
    dataset: Callable[[], Any]
    options: dict[str, Any]
    advised: dict[str, Any]  # as the verdict has it
    epochs: int = 1
    step: float = 0.0  # the model's seconds


def wait(index: int) -> None:
    time.sleep(0.01)


def wait_and_draw(index: int) -> None:
    time.sleep(0.01 + 0.001 * random.random())


def compute(index: object) -> int:
    return sum(range(200_000))


def straggle(index: int) -> None:
    time.sleep(0.2 if index % 37 == 5 else 0.001)


def connect(worker: int) -> None:
    time.sleep(0.2)


PLANTED = {
    "waiting": Planted(lambda: Samples(200, wait), {"num_workers": 2}, {"threads_per_worker": 16}),
    "waiting, with draws": Planted(
        lambda: Samples(400, wait_and_draw),
        {"num_workers": 2, "threads_per_worker": 16},
        {"seed": 0, "max_workers": 16},
    ),
    "computing": Planted(lambda: Samples(240, compute), {"num_workers": 1}, {"num_workers": 2}),
    "stragglers": Planted(
        lambda: Samples(400, straggle), {"num_workers": 4, "prefetch_factor": 2}, {"prefetch_factor": None}
    ),
    "collate_fn": Planted(lambda: Samples(960), {"num_workers": 1, "collate_fn": compute}, {"num_workers": 2}),
    "a large state": Planted(
        LargeState, {"num_workers": 1, "snapshot_every_n_steps": 1}, {"snapshot_every_n_steps": 50}
    ),
    "start-up": Planted(
        lambda: Samples(16), {"num_workers": 2, "worker_init_fn": connect}, {"persistent_workers": True}, 4
    ),
    "a slow model": Planted(lambda: Samples(24, wait), {"num_workers": 2, "worker_method": "thread"}, {}, step=0.5),
}


def run(planted: Planted, follows_advice: bool = False) -> tuple[float, Any]:
    """The seconds that it takes, and the loader's statistics."""
    options = planted.options | (planted.advised if follows_advice else {})
    with StatefulDataLoader(planted.dataset(), 4, **options) as loader:
        started = perf_counter()
        for _ in range(planted.epochs):
            for _ in loader:
                time.sleep(planted.step)
        return perf_counter() - started, loader.stats()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.advice", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    warnings.simplefilter("ignore")
    multiprocessing.set_start_method("fork")
    rows = []
    for name, planted in PLANTED.items():
        pairs = [(run(planted), run(planted, follows_advice=True)) for _ in range(rounds if planted.advised else 1)]
        gains = spread([before[0] / after[0] for before, after in pairs]) if planted.advised else ""
        rows.append([name, str(pairs[0][0][1]), gains])
    print(table(["planted", "verdict", "times faster once it is followed"], rows))


if __name__ == "__main__":
    main()
