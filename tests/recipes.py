"""Hypothesis strategies for whole loaders."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from torch.utils import data as torch_data

from stateful_dataloader import StatefulDataLoader, sampler
from tests import data

STREAMS = [data.Stream, data.Rewinding, data.Deferred, data.OnIterator, data.OwnIterator]
MAP_STYLE = [data.Numbers, data.Counting, data.SavesGenerators]
MAP_STYLE += [data.Jittered, data.MakesGeneratorLate, data.HidesCounting]
HIDING_STREAMS = [data.JitteredStream, data.JitteredRewinding, data.JitteredDeferred, data.ShufflesAndJitters]
HIDING_STREAMS += [data.HidesRewinding, data.HidesDeferred]


def seeded(seed):
    return torch.Generator().manual_seed(seed)


# Each takes the dataset, and a seed that differs from one process to the next.
TORCH_ORDERS = {
    "sequential": lambda dataset, seed: {},
    "shuffle": lambda dataset, seed: {"shuffle": True},
    "generator": lambda dataset, seed: {"shuffle": True, "generator": seeded(seed)},
    "replacement": lambda dataset, seed: {"sampler": torch_data.RandomSampler(dataset, True, 40)},
    "oversampled": lambda dataset, seed: {"sampler": torch_data.RandomSampler(dataset, False, 30, seeded(seed))},
    "undersampled": lambda dataset, seed: {"sampler": torch_data.RandomSampler(dataset, False, 1, seeded(seed))},
    "subset": lambda dataset, seed: {"sampler": torch_data.SubsetRandomSampler(range(0, len(dataset), 2))},
    "weighted": lambda dataset, seed: {"sampler": torch_data.WeightedRandomSampler([1.0] * len(dataset), 9)},
    "distributed": lambda dataset, seed: {"sampler": torch_data.DistributedSampler(dataset, 3, 1)},
}
ORDERS = TORCH_ORDERS | {
    "our random": lambda dataset, seed: {"sampler": sampler.RandomSampler(dataset)},
    "our distributed": lambda dataset, seed: {"sampler": sampler.StatefulDistributedSampler(dataset, 2, 1)},
    "permutation": lambda dataset, seed: {"sampler": sampler.PermutationSampler(dataset, 3)},
    "stateless": lambda dataset, seed: {"sampler": data.Shuffled(len(dataset))},
    "private": lambda dataset, seed: {"sampler": data.PrivatelyShuffled(len(dataset))},
    "dataset's generator": lambda dataset, seed: {"sampler": data.ShuffledByDataset(dataset)},
    "keys": lambda dataset, seed: {"sampler": data.KeySampler(len(dataset))},
    "rewinding": lambda dataset, seed: {"sampler": data.RewindingSampler(len(dataset))},
    "deferred": lambda dataset, seed: {"sampler": data.DeferredSampler(len(dataset))},
    "on iterator": lambda dataset, seed: {"sampler": data.SamplerWithCursor(len(dataset))},
    "buckets": lambda dataset, seed: {"batch_sampler": data.Buckets(data.Shuffled(len(dataset)))},
    "buckets of stateful": lambda dataset, seed: {"batch_sampler": data.Buckets(data.DeferredSampler(len(dataset)))},
    "batches on iterator": lambda dataset, seed: {"batch_sampler": data.BatchesWithCursor(len(dataset))},
    "our batches": lambda dataset, seed: {
        "batch_sampler": sampler.BatchSampler(sampler.RandomSampler(dataset), 3, False)
    },
    "our batches of a generator": lambda dataset, seed: {
        "batch_sampler": sampler.BatchSampler(sampler.RandomSampler(dataset, generator=seeded(seed)), 3, False)
    },
}


@dataclass
class Recipe:
    dataset: type
    length: int
    noisy: bool
    order: str
    options: dict

    def build(self, seed=0, loader=StatefulDataLoader, **changes):
        dataset = self.dataset(self.length, self.noisy)
        options = self.options | ORDERS[self.order](dataset, seed) | changes
        if "batch_sampler" in options:
            del options["batch_size"], options["drop_last"]
        if not options["num_workers"]:
            options |= {"persistent_workers": False, "prefetch_factor": None}
        return loader(dataset, **options)


@st.composite
def recipes(draw, workers=(0, 0, 1, 2, 3), orders=tuple(ORDERS), ours=True):
    dataset = draw(st.sampled_from(MAP_STYLE) | st.sampled_from([*STREAMS, data.DefersGenerators, *HIDING_STREAMS]))
    batch_size = draw(st.sampled_from([1, 2, 3, 5, None]))
    options = {
        "batch_size": batch_size,
        "drop_last": batch_size is not None and draw(st.booleans()),
        "num_workers": draw(st.sampled_from(workers)),
        "persistent_workers": draw(st.booleans()),
        "prefetch_factor": draw(st.sampled_from([None, 1, 3])),
    }
    if ours:
        options["snapshot_every_n_steps"] = draw(st.sampled_from(["auto", 1, 2, 3, None]))
        options["seed"] = draw(st.sampled_from([None, None, 11]))
    order = draw(st.sampled_from(orders)) if dataset in MAP_STYLE else "sequential"
    return Recipe(dataset, draw(st.integers(1, 20)), draw(st.booleans()), order, options)
