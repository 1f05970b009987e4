import collections
import inspect
import itertools
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as torch_data

from stateful_dataloader import StateError, StatefulDataLoader, sampler
from stateful_dataloader.sampler import BatchSampler, PermutationSampler, RandomSampler, StatefulDistributedSampler
from tests import data
from tests.recipes import seeded
from tests.support import plain, through_disk


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RandomSampler", (range(9),)),
        ("RandomSampler", (range(9), True, 70)),
        ("RandomSampler", (range(9), False, 20)),
        ("BatchSampler", (range(9), 2, False)),
        ("BatchSampler", (range(9), 2, True)),
        ("StatefulDistributedSampler", (range(9), 2, 1)),
    ],
)
def test_arguments_attributes_and_order_are_torchdatas(name, arguments):
    theirs = getattr(pytest.importorskip("torchdata.stateful_dataloader.sampler"), name)
    described = []
    for kind in (getattr(sampler, name), theirs):
        torch.manual_seed(0)
        instance = kind(*arguments)
        parameters = [(p.name, p.default) for p in inspect.signature(kind).parameters.values()]
        described.append((parameters, len(instance), list(instance), list(instance)))
        attributes = [attribute for attribute in vars(instance) if not attribute.startswith("_")]
    assert described[0] == described[1]
    assert all(hasattr(getattr(sampler, name)(*arguments), attribute) for attribute in attributes)


@given(st.integers(1, 40), st.booleans(), st.integers(1, 100), st.integers(0, 100))
def test_a_random_samplers_iterator_resumes_and_so_does_the_next_epoch(length, replacement, count, taken):
    first, second = (RandomSampler(range(length), replacement, count, seeded(seed)) for seed in (0, 1))
    iterator = iter(first)
    list(itertools.islice(iterator, taken))
    restored = iter(second)
    restored.load_state_dict(through_disk(iterator.state_dict()))
    assert (list(restored), list(second)) == (list(iterator), list(first))


@pytest.mark.parametrize("make", [range, data.DeferredSampler, lambda length: RandomSampler(range(length))])
@pytest.mark.parametrize("taken", range(5))
def test_a_batch_samplers_iterator_resumes(make, taken):
    iterator, restored = (iter(BatchSampler(make(10), 3, False)) for _ in range(2))
    list(itertools.islice(iterator, taken))
    restored.load_state_dict(iterator.state_dict())
    assert list(restored) == list(iterator)


@given(st.integers(1, 30), st.integers(1, 5), st.booleans(), st.booleans(), st.integers(0, 3))
def test_the_distributed_order_is_torchs_alone_and_in_a_loader(length, ranks, shuffle, drop_last, epoch):
    for rank in range(ranks):
        ours, theirs = (
            kind(range(length), ranks, rank, shuffle, 7, drop_last)
            for kind in (StatefulDistributedSampler, torch_data.DistributedSampler)
        )
        ours.set_epoch(epoch)
        theirs.set_epoch(epoch)
        assert list(ours) == list(theirs) == list(StatefulDataLoader(range(length), None, sampler=ours))


@pytest.mark.parametrize("make", [lambda: StatefulDistributedSampler(range(20), 2, 1), lambda: PermutationSampler(10)])
def test_a_counting_sampler_saves_its_epoch_and_position(make):
    first = make()
    first.set_epoch(4)
    whole, iterator = list(first), iter(first)
    list(itertools.islice(iterator, 3))
    state, second = first.state_dict(), make()
    second.load_state_dict(state)
    assert second.state_dict() == state
    assert (list(second), list(second)) == (whole[3:], whole)
    second.load_state_dict(state)
    assert plain(StatefulDataLoader(range(20), 7, sampler=second)) == [whole[3:]]
    second.load_state_dict(state)
    second.set_epoch(5)
    assert len(list(second)) == 10
    with pytest.raises(StateError, match="-1"):
        second.load_state_dict({"yielded": -1})


@pytest.mark.parametrize("length", [0, 1, 2, 3, *(2**bits + step for bits in (4, 12, 13, 16) for step in (-1, 0, 1))])
def test_a_permutation_sampler_is_a_permutation(length):
    permutation = PermutationSampler(length, seed=1)
    order = list(permutation)
    assert sorted(order) == list(range(length))
    assert [permutation[at] for at in range(0, length, 997)] == order[::997]


def test_seeds_and_epochs_give_unrelated_orders():
    def order(seed, epoch):
        permutation = PermutationSampler(10_000, seed)
        permutation.set_epoch(epoch)
        return list(permutation)

    orders = torch.tensor([range(10_000), order(0, 0), order(0, 1), order(1, 0)], dtype=torch.float)
    assert (orders.corrcoef() - torch.eye(4)).abs().max() < 0.05
    assert torch.stack([orders[1, 1:], orders[1, :-1]]).corrcoef()[0, 1].abs() < 0.05
    counts = collections.Counter(tuple(PermutationSampler(3, seed)) for seed in range(1200))
    assert len(counts) == 6
    assert min(counts.values()) > 150


def test_seeking_takes_no_memory_at_any_length():
    permutation = PermutationSampler(2**63 - 1)
    permutation.load_state_dict({"yielded": 2**63 - 4})
    tracemalloc.start()
    tail = list(iter(permutation))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tail == [permutation[at] for at in (-3, -2, -1)]
    assert peak < 1_000_000
