"""Finding out which rank's share of the data a stream or a sampler reads."""

import argparse
import functools
import warnings

import pytest
from torch.utils.data import (
    BatchSampler,
    ChainDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
)

from stateful_dataloader import ShardedStream, StateError, StatefulDataLoader
from stateful_dataloader.distributed import merge_states
from stateful_dataloader.integrations.doubts import warn_if_maybe_sharded
from stateful_dataloader.introspection.walk import MAX_DEPTH
from stateful_dataloader.ranks import find_rank, launched_rank, process_rank
from tests.support import cut, plain, resumed


class Wrapper(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


def stream(rank=1, world_size=2):
    return ShardedStream(range, [4, 5, 6, 7], rank=rank, world_size=world_size)


def wrapped(inner, times):
    return wrapped(Wrapper(inner), times - 1) if times else inner


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


class Indexable(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, index):
        return index


def in_a_closure(inner):
    return Wrapper(lambda: iter(inner))


class Job:
    def __init__(self):
        self.validation = DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 1))

    def encode(self, text):
        return text


def with_an_owner():
    """Return a stream that holds its data module, whose validation stream is split by rank."""
    owner = argparse.Namespace(validation=stream())
    owner.training = Wrapper(owner)
    return owner.training


@pytest.mark.parametrize(
    "source",
    [
        stream(),
        in_a_closure(stream()),
        Wrapper(functools.partial(map, str, stream())),
        Wrapper([Slotted(stream())]),
        Wrapper([argparse.Namespace(corpora=[("text", 0.5, stream())])]),
        Wrapper(stream().__iter__),
        Indexable(DistributedSampler(range(4), 2, 1)),
        wrapped(stream(), MAX_DEPTH),
        ChainDataset([Wrapper(range(3)), stream()]),
        Wrapper({"code": stream()}),
        Wrapper(DataLoader(range(4), sampler=DistributedSampler(range(4), 2, 1))),
        BatchSampler(Wrapper(DistributedSampler(range(4), 2, 1)), 2, False),
    ],
)
def test_a_share_is_found_at_any_depth(source):
    assert find_rank(source) == (1, 2)


class Table(list):
    rank, world_size = 1, 2


def holding_itself():
    wrapper = Wrapper(None)
    wrapper.inner = [wrapper]
    return wrapper


@pytest.mark.parametrize(
    "source",
    [
        Wrapper(argparse.Namespace(rank=1, world_size=2)),
        RandomSampler(Table([0])),
        Wrapper(stream(0, 1)),
        Wrapper([0] * 10**6),
        wrapped(stream(), MAX_DEPTH + 1),
        holding_itself(),
        with_an_owner(),
        Wrapper(Job().encode),
        Wrapper(functools.partial(print, Job())),
        Indexable(Job()),
    ],
)
def test_what_is_no_share_or_lies_too_deep_is_not(source):
    assert find_rank(source) is None


def test_a_share_that_may_or_may_not_be_read_is_warned_of():
    sampler = Indexable(Slotted(DistributedSampler(range(4), 2, 1)))
    with pytest.warns(UserWarning, match="can reach a DistributedSampler at /sampler/inner/inner .* rank 1 of 2"):
        warn_if_maybe_sharded(StatefulDataLoader(range(4), sampler=sampler))
    sampler.rank, sampler.world_size = 0, 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_if_maybe_sharded(StatefulDataLoader(range(4), sampler=sampler))
        warn_if_maybe_sharded(StatefulDataLoader(Wrapper(Job().encode)))


def test_only_the_launched_rank_goes_by_the_environment(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert (process_rank(), launched_rank()) == ((0, 1), (2, 4))


def test_the_state_of_a_wrapped_stream_knows_its_rank():
    def build(rank):
        return StatefulDataLoader(Wrapper(stream(rank)), 2)

    states = [cut(build(rank), 1)[1] for rank in range(2)]
    with pytest.raises(StateError, match="from rank 0 of 2, and this is rank 1 of 2"):
        build(1).load_state_dict(states[0])
    assert plain(resumed(build(1), merge_states(states))) == plain(build(1))[1:]
