"""Shards to read, and a job of several ranks simulated in one process."""

import itertools
import random

from stateful_dataloader.distributed import merge_states
from tests.data import Cursor, noise
from tests.support import through_disk


def shards_of(sizes):
    """Return consecutive ranges of these sizes, starting at 0."""
    return [range(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes), strict=True)]


def generate(shard):
    yield from shard


def seek(shard):
    return Cursor(shard)


def scramble(shard):
    """Draws each next sample from the global generator, so counting alone cannot find a place in it."""
    left = list(shard)
    while left:
        yield left.pop(random.randrange(len(left)))


def augment(shard):
    return ((item, noise()) for item in shard)


def seek_and_augment(shard):
    return Cursor(shard, lambda item: (item, noise()))


def flat(batches):
    return [sample for batch in batches for sample in batch]


def run_ranks(build, world_size, state=None, batches=None):
    """Run each rank for `batches[rank]` batches or to its epoch's end. Return their samples and the merged state."""
    samples, states = [], []
    for rank in range(world_size):
        with build(rank, world_size) as loader:
            loader.load_state_dict(state or {})
            samples.append(flat(itertools.islice(loader, None if batches is None else batches[rank])))
            states.append(loader.state_dict())
    return samples, through_disk(merge_states(reversed(states)))
