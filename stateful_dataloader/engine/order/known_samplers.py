"""Recognises the samplers whose order the loader can compute itself, and so can resume at any position.

One of torch's samplers is recognised by its `__iter__`, and so is a subclass that keeps that method. This package's
samplers declare their order through the hooks in `protocols.py`.

    order = seekable_order(RandomSampler(range(100)))
    take = order.build(generator)   # makes the draw that the sampler would make from torch's global generator
    take(range(40, 44))             # the four indices that the sampler would yield after its first 40
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.utils import data

from ...checkpoint.generators import draw_seed
from ...checkpoint.records import Remaining
from ...checkpoint.sharing import RankSlice
from ...protocols import computes_order, counts_indices, is_ours_or_torchs, is_stateful, order_of, shares_order

# Returns the indices at the given offsets in an epoch's order over all ranks.
Take = Callable[[Sequence[int]], list[Any]]


class SeekableOrder(NamedTuple):
    """A description of a sampler's order, from which any part of an epoch can be computed."""

    # "sampled" is drawn from weights or a list of indices, and "sharded" is a `ShardedSampler`'s order.
    kind: Literal["sequential", "shuffled", "sampled", "sharded"]
    length: int  # The length over all ranks. For a `ShardedSampler` it is 0 until an epoch's order is built.
    # Builds one epoch's order, with the draws that the sampler's own `__iter__` would make. Its argument is the
    # generator to draw from if `draws` is set, and otherwise the epoch.
    build: Callable[[Any], Take]
    draws: bool = False
    seed: int | None = None  # the sampler's own seed, if it has one
    # When it is exhausted, torch's `RandomSampler` draws one more permutation and uses none of it. This makes that
    # draw, so that the generator ends the epoch in the same state as under torch.
    overrun: Callable[[torch.Generator], object] | None = None
    distributed: bool = False  # Whether the order is divided among ranks, as the fields below describe.
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    is_padded: bool = True

    def slice_of(self, remaining: Remaining, length: int = 0) -> RankSlice:
        """Return this rank's share of the `remaining` part of the order. A nonzero `length` overrides `self.length`."""
        return RankSlice(remaining, length or self.length, self.rank, self.world_size, self.drop_last, self.is_padded)


def seekable_order(sampler: Any) -> SeekableOrder | None:
    """Describe how to compute the order of `sampler`, or return None if only iterating the sampler can give it."""
    if is_stateful(sampler) and not counts_indices(sampler):
        return None
    if computes_order(sampler):
        return SeekableOrder("shuffled", len(sampler), sampler._order_in, seed=sampler.seed)
    if shares_order(sampler):
        order = SeekableOrder("sharded", 0, _in_sequence, seed=sampler.seed, is_padded=sampler.pad)
        return order._replace(distributed=True, rank=sampler.rank, world_size=sampler.num_replicas)
    describe = _TORCH_SAMPLERS.get(order_of(sampler))
    return describe(sampler) if describe else None


def needs_no_search(sampler: object) -> bool:
    """Whether the sampler is ours or torch's and wraps no other, so that it holds no user's object with state."""
    return is_ours_or_torchs(sampler) and not hasattr(sampler, "sampler")


def shuffled(length: int, generator: torch.Generator) -> Take:
    """Draw a permutation of `range(length)`, as torch's samplers do."""
    order = torch.randperm(length, generator=generator, device=generator.device).cpu().numpy()

    def take(places: Sequence[int]) -> Any:
        if isinstance(places, range):
            return order[places.start : places.stop : places.step].tolist()
        return order[list(places)].tolist()

    return take


def _in_sequence(epoch: int) -> Take:
    return list


def _with_generator(sampler: Any, generator: torch.Generator) -> Any:
    """Return a shallow copy of `sampler` that draws from `generator`."""
    copied = copy.copy(sampler)
    copied.generator = generator
    return copied


class _LazyOrder:
    """Looks up indices by offset in an order that may be too long to store, by iterating. Going back restarts it."""

    _next_place: int

    def __init__(self, begin: Callable[[], Iterator[int]]) -> None:
        self._begin = begin
        self._rewind()

    def __call__(self, places: Sequence[int]) -> list[Any]:
        if not (isinstance(places, range) and places):
            return [self(range(place, place + 1))[0] for place in places]
        if places[0] < self._next_place:
            self._rewind()
        start = places[0] - self._next_place
        self._next_place = places[-1] + 1
        return list(itertools.islice(self._indices, start, start + len(places)))

    def _rewind(self) -> None:
        self._indices = self._begin()
        self._next_place = 0


def _sequential(sampler: Any) -> SeekableOrder:
    return SeekableOrder("sequential", len(sampler.data_source), _in_sequence)


def _random(sampler: Any) -> SeekableOrder | None:
    """Describe torch's `RandomSampler`."""
    length = len(sampler.data_source)
    count = sampler.num_samples
    is_one_shuffle = not sampler.replacement and count <= length
    if sampler.generator is None:
        build = functools.partial(_from_drawn_seed, sampler, length if is_one_shuffle else None)
        return SeekableOrder("shuffled", count, build, draws=True)
    if not is_one_shuffle:
        return None  # The sampler draws throughout the epoch, from a generator that other code may use in between.
    shuffle = functools.partial(shuffled, length)
    return SeekableOrder("shuffled", count, shuffle, draws=True, overrun=shuffle if count == length else None)


def _from_drawn_seed(sampler: Any, shuffle_length: int | None, generator: torch.Generator) -> Take:
    """Build the order of a `RandomSampler` that has no generator, and so draws a seed for one of its own.

    `shuffle_length` is the dataset's length if the order is a single permutation, and otherwise None.
    """
    seed = draw_seed(generator)
    # Put off the costly shuffle until an index is asked for. `DataGenerators.draw` may call this function only to
    # advance torch's global generator by the seed's draw, and then discards the result.
    order: Take | None = None

    def seeded() -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    def take(places: Sequence[int]) -> list[Any]:
        nonlocal order
        if order is None and shuffle_length is not None:
            order = shuffled(shuffle_length, seeded())
        elif order is None:
            order = _LazyOrder(lambda: iter(_with_generator(sampler, seeded())))
        return order(places)

    return take


def _drawn_whole(sampler: Any) -> SeekableOrder | None:
    """Describe a `SubsetRandomSampler` or a `WeightedRandomSampler`, which draw their whole order at once."""
    weights = getattr(sampler, "weights", None)
    if sampler.generator is None and isinstance(weights, torch.Tensor) and not weights.is_cpu:
        return None  # It draws from the GPU's global generator, of which the loader has no copy.

    def build(generator: torch.Generator) -> Take:
        order = list(_with_generator(sampler, generator))

        def take(places: Sequence[int]) -> list[Any]:
            if isinstance(places, range):
                return order[places.start : places.stop : places.step]
            return [order[place] for place in places]

        return take

    return SeekableOrder("sampled", len(sampler), build, draws=True)


def _distributed(sampler: Any) -> SeekableOrder | None:
    """Describe torch's `DistributedSampler`."""
    length = len(sampler.dataset)

    def build(epoch: int) -> Take:
        return shuffled(length, torch.Generator().manual_seed(sampler.seed + epoch))

    order = SeekableOrder("sequential", length, _in_sequence)
    if sampler.shuffle:
        order = SeekableOrder("shuffled", length, build, seed=int(sampler.seed))
    order = order._replace(
        distributed=True, rank=int(sampler.rank), world_size=int(sampler.num_replicas), drop_last=sampler.drop_last
    )
    if sampler.num_samples != order.slice_of(Remaining()).size:
        return None  # A subclass has changed how many samples each rank gets.
    return order


_TORCH_SAMPLERS: dict[object, Callable[[Any], SeekableOrder | None]] = {
    data.SequentialSampler.__iter__: _sequential,
    data.RandomSampler.__iter__: _random,
    data.SubsetRandomSampler.__iter__: _drawn_whole,
    data.WeightedRandomSampler.__iter__: _drawn_whole,
    data.DistributedSampler.__iter__: _distributed,
}
