"""A partitioned job of several ranks, simulated in one process."""

import itertools
import random

from stateful_dataloader import ShardedStream, StatefulDataLoader, nodes
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.streams import Partitioned
from tests.support import through_disk

COUNT = 12


def document(number):
    return [number] * (1 + number % 7)


def noisy_tokens(row):
    return row["tokens"] + random.randrange(2)


def pipeline():
    """Return a pipeline that mixes, shuffles, packs and augments. Each copy of it gives 20 rows."""
    sources = {"a": ShardedStream(range, [9, 30], shuffle=True), "b": range(100, 150)}
    documents = {name: nodes.Mapper(nodes.SamplerWrapper(source), document) for name, source in sources.items()}
    mixed = nodes.Shuffler(nodes.Mixture(documents, {"a": 2, "b": 1}, size_fn=len), 4)
    rows = nodes.Mapper(nodes.Packer(mixed, 8, buffer_size=3), noisy_tokens)
    return nodes.Prefetcher(nodes.Header(rows, 20), 2)


def by_number(ranks, done=0):
    """Interleave the ranks' batches into the global order, given that `done` batches came before them."""
    turns = ranks[done % len(ranks) :] + ranks[: done % len(ranks)]
    return [batch for step in itertools.zip_longest(*turns) for batch in step if batch is not None]


class Job:
    """A job that is run several times, each time resuming from the merged state of the run before."""

    def __init__(self, stream, count=COUNT, batch_size=2, **options):
        self.stream = stream
        self.count = count
        self.options = {"batch_size": batch_size, **options}
        self.state = {}
        self.done = 0

    def ranks(self, world_size, workers, steps=None):
        """Run every rank and return its batches: `steps[rank]` of them, or the rest of the epoch."""
        batches, states = [], []
        for rank in range(world_size):
            dataset = Partitioned(self.stream(), self.count, seed=7, rank=rank, world_size=world_size)
            with StatefulDataLoader(dataset, num_workers=workers, **self.options) as loader:
                loader.load_state_dict(self.state)
                own = itertools.islice(loader, None if steps is None else steps[rank])
                batches.append([batch.tolist() if hasattr(batch, "tolist") else batch for batch in own])
                states.append(loader.state_dict())
        self.state = through_disk(merge_states(states))
        return batches

    def run(self, world_size, workers, steps=None):
        batches = by_number(self.ranks(world_size, workers, None if steps is None else [steps] * world_size), self.done)
        self.done = 0 if steps is None else self.done + len(batches)
        return batches
