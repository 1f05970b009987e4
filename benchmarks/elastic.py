"""Simulates a large job that resumes on fewer ranks: the merged state's size, and the time to merge and to load.

    python -m benchmarks.elastic                  # up to 1,024 ranks, resuming on 768, or on 256 if partitioned
    python -m benchmarks.elastic --ranks 16 64    # a quick look

Every state comes from a real loader with thread workers, one rank after another. After the resume some new
ranks are read to the end, and the run fails if a sample came twice. With `--check 0` all are read, and it also
fails if a sample never came. A partitioned job has a mixed and packed stream with one copy for each saved rank. The
run fails unless the new ranks' first batches are those that the old ranks would have had next.
"""

import argparse
import functools
import gc
import io
import itertools
import time
import warnings
from typing import NamedTuple

import torch

from stateful_dataloader import ShardedStream, StatefulDataLoader, nodes
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.sampler import StatefulDistributedSampler
from stateful_dataloader.streams import Partitioned

WORKERS, BATCH_SIZE, BATCHES_BEFORE = 8, 4, 12
SHARD_SAMPLES, SHARDS_PER_WORKER, BUFFER_SIZE = 12, 2, 4
SAMPLES_PER_RANK = WORKERS * SHARDS_PER_WORKER * SHARD_SAMPLES
OPTIONS = {"batch_size": BATCH_SIZE, "collate_fn": list, "worker_method": "thread", "seed": 0}


class Result(NamedTuple):
    entries: int
    size: int
    merge_seconds: float
    load_seconds: float
    checked: range  # of the new ranks


def indexed(samples, rank, world_size, workers):
    sampler = StatefulDistributedSampler(range(samples), world_size, rank)
    return StatefulDataLoader(range(samples), sampler=sampler, num_workers=workers, **OPTIONS)


def read(first):
    return range(first, first + SHARD_SAMPLES)


def streamed(samples, rank, world_size, workers):
    ranks = {"rank": rank, "world_size": world_size}
    stream = ShardedStream(read, range(0, samples, SHARD_SAMPLES), shuffle=True, buffer_size=BUFFER_SIZE, **ranks)
    return StatefulDataLoader(stream, num_workers=workers, **OPTIONS)


def documents(shard):
    return (range(shard, shard + 50 + (shard * 31 + row * 97) % 700) for row in range(200))


def partitioned(count, rank, world_size):
    sources = {
        "web": ShardedStream(documents, range(4 * count), shuffle=True),
        "code": ShardedStream(documents, range(count)),
    }
    rows = nodes.Packer(nodes.Mixture(sources, {"web": 0.7, "code": 0.3}, size_fn=len), 1024)
    return StatefulDataLoader(Partitioned(rows, count, rank=rank, world_size=world_size), BATCH_SIZE)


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
    merged, checked = merge_states(states), some_of(fewer, checked_ranks)
    for rank in checked:
        with build(samples, rank, fewer, WORKERS) as loader:
            loader.load_state_dict(merged)
            seen += itertools.chain.from_iterable(loader)
    if len(set(seen)) != len(seen) or (len(checked) == fewer and len(seen) != samples):
        raise SystemExit(f"{build.__name__}: {len(seen)} samples came, {len(set(seen))} distinct, of {samples}")
    return measure(states, build(samples, 0, fewer, WORKERS), checked)


def simulate_partitioned(ranks, checked_ranks):
    fewer = ranks // 4
    states, upcoming = [], []
    for rank in range(ranks):
        with partitioned(ranks, rank, ranks) as loader:
            batches = iter(loader)
            list(itertools.islice(batches, BATCHES_BEFORE))
            states.append(loader.state_dict())
            upcoming.append(next(batches)["tokens"].tolist())
    merged, checked = merge_states(states), some_of(fewer, checked_ranks)
    for rank in checked:
        with partitioned(ranks, rank, fewer) as loader:
            loader.load_state_dict(merged)
            if [batch["tokens"].tolist() for batch in itertools.islice(loader, 4)] != upcoming[rank::fewer]:
                raise SystemExit(f"partitioned: rank {rank} of {fewer} has other batches than it should")
    return measure(states, partitioned(ranks, 0, fewer), checked)


def some_of(ranks, count):
    return range(0, ranks, -(-ranks // (count or ranks)))


def measure(states, loader, checked):
    merged, file = merge_states(states), io.BytesIO()
    torch.save(merged, file)
    merge_seconds = best_time(lambda: merge_states(states))
    load_seconds = best_time(lambda: loader.load_state_dict(merged))
    return Result(len(merged["rank_all"][0]["ranks"]), file.tell(), merge_seconds, load_seconds, checked)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024], help="multiples of 4")
    parser.add_argument("--check", type=int, default=16, help="how many new ranks to read to the end; 0 for all")
    jobs = {build.__name__: functools.partial(simulate, build) for build in (indexed, streamed)}
    jobs["partitioned"] = simulate_partitioned
    parser.add_argument("--data", choices=jobs, nargs="+", default=list(jobs))
    arguments = parser.parse_args()
    if any(ranks < 4 or ranks % 4 for ranks in arguments.ranks) or arguments.check < 0:
        parser.error("--ranks must be positive multiples of 4, and --check must not be negative")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    print("| data | ranks | entries | bytes | bytes a rank | merge, s | merge, ms a rank | load, s | ranks checked |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, ranks in itertools.product(arguments.data, arguments.ranks):
        result = jobs[name](ranks, arguments.check)
        print(
            f"| {name} | {ranks} to {result.checked.stop} | {result.entries} | {result.size:,} "
            f"| {result.size / ranks:,.0f} | {result.merge_seconds:.3f} | {1e3 * result.merge_seconds / ranks:.2f} "
            f"| {result.load_seconds:.3f} | {len(result.checked)} of {result.checked.stop} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
