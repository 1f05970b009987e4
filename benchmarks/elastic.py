"""Simulates a large job that resumes on fewer ranks: the merged state's size, and the time to merge and to load.

    python -m benchmarks.elastic                  # up to 1,024 ranks of 8 workers, resuming on 768
    python -m benchmarks.elastic --ranks 16 64    # a quick look

Every state comes from a real loader with thread workers, one rank after another. After the resume some new
ranks are read to the end, and the run fails if a sample came twice. With `--check 0` all are read, and it also
fails if a sample never came.
"""

import argparse
import gc
import io
import itertools
import time
import warnings
from typing import NamedTuple

import torch

from stateful_dataloader import ShardedStream, StatefulDataLoader
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.sampler import StatefulDistributedSampler

WORKERS, BATCH_SIZE, BATCHES_BEFORE = 8, 4, 12
SHARD_SAMPLES, SHARDS_PER_WORKER, BUFFER_SIZE = 12, 2, 4
SAMPLES_PER_RANK = WORKERS * SHARDS_PER_WORKER * SHARD_SAMPLES
OPTIONS = {"batch_size": BATCH_SIZE, "collate_fn": list, "worker_method": "thread", "seed": 0}


class Result(NamedTuple):
    entries: int
    size: int
    merge_seconds: float
    load_seconds: float
    checked: str


def indexed(samples, rank, world_size, workers):
    sampler = StatefulDistributedSampler(range(samples), world_size, rank)
    return StatefulDataLoader(range(samples), sampler=sampler, num_workers=workers, **OPTIONS)


def read(first):
    return range(first, first + SHARD_SAMPLES)


def streamed(samples, rank, world_size, workers):
    ranks = {"rank": rank, "world_size": world_size}
    stream = ShardedStream(read, range(0, samples, SHARD_SAMPLES), shuffle=True, buffer_size=BUFFER_SIZE, **ranks)
    return StatefulDataLoader(stream, num_workers=workers, **OPTIONS)


def best_time(action):
    def once():
        gc.collect()
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def simulate(build, ranks, checked_ranks):
    samples, fewer = ranks * SAMPLES_PER_RANK, ranks * 3 // 4
    seen, states = [], []
    for rank in range(ranks):
        with build(samples, rank, ranks, WORKERS) as loader:
            seen += itertools.chain.from_iterable(itertools.islice(loader, BATCHES_BEFORE))
            states.append(loader.state_dict())
    merged, file = merge_states(states), io.BytesIO()
    merge_seconds = best_time(lambda: merge_states(states))
    torch.save(merged, file)
    loader = build(samples, 0, fewer, WORKERS)
    load_seconds = best_time(lambda: loader.load_state_dict(merged))

    checked = range(0, fewer, -(-fewer // (checked_ranks or fewer)))
    for rank in checked:
        with build(samples, rank, fewer, WORKERS) as loader:
            loader.load_state_dict(merged)
            seen += itertools.chain.from_iterable(loader)
    if len(set(seen)) != len(seen) or (len(checked) == fewer and len(seen) != samples):
        raise SystemExit(f"{build.__name__}: {len(seen)} samples came, {len(set(seen))} distinct, of {samples}")
    return Result(len(merged["ranks"]), file.tell(), merge_seconds, load_seconds, f"{len(checked)} of {fewer}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024], help="multiples of 4")
    parser.add_argument("--check", type=int, default=16, help="how many new ranks to read to the end; 0 for all")
    arguments = parser.parse_args()
    if any(ranks < 4 or ranks % 4 for ranks in arguments.ranks) or arguments.check < 0:
        parser.error("--ranks must be positive multiples of 4, and --check must not be negative")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    print("| data | ranks | entries | bytes | bytes a rank | merge, s | merge, ms a rank | load, s | ranks checked |")
    print("|---|---|---|---|---|---|---|---|---|")
    for build, ranks in itertools.product((indexed, streamed), arguments.ranks):
        result = simulate(build, ranks, arguments.check)
        print(
            f"| {build.__name__} | {ranks} to {ranks * 3 // 4} | {result.entries} | {result.size:,} "
            f"| {result.size / ranks:,.0f} | {result.merge_seconds:.3f} | {1e3 * result.merge_seconds / ranks:.2f} "
            f"| {result.load_seconds:.3f} | {result.checked} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
