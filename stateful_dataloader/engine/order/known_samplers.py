"""The samplers whose order the loader can compute for itself, and so can enter at any position."""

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
from ...protocols import computes_order, counts_indices, is_stateful, order_of, shares_order

_BARE_MODULES = ("torch.utils.data.", f"{__name__.partition('.')[0]}.sampler.")

Take = Callable[[Sequence[int]], list[Any]]  # from places in the global order to indices


class SeekableOrder(NamedTuple):
    """`build` gives the order that the sampler's own `__iter__` would, and makes the same draws."""

    kind: Literal["sequential", "shuffled", "sampled", "sharded"]
    length: int  # 0 for a "sharded" one, which its reader builds and measures for itself
    build: Callable[[Any], Take]  # given the generator to draw from if `draws`, and otherwise the epoch
    draws: bool = False
    seed: int | None = None
    overrun: Callable[[torch.Generator], object] | None = None  # what torch's sampler draws when pulled past its end
    distributed: bool = False
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    is_padded: bool = True

    def slice_of(self, remaining: Remaining, length: int = 0) -> RankSlice:
        """`length` is the one that a state has, if any."""
        return RankSlice(remaining, length or self.length, self.rank, self.world_size, self.drop_last, self.is_padded)


def seekable_order(sampler: Any) -> SeekableOrder | None:
    if is_stateful(sampler) and not counts_indices(sampler):
        return None
    if computes_order(sampler):
        return SeekableOrder("shuffled", len(sampler), sampler._order_in, seed=sampler.seed)
    if shares_order(sampler):
        order = SeekableOrder("sharded", 0, _in_sequence, seed=sampler.seed, is_padded=sampler.pad)
        return order._replace(distributed=True, rank=sampler.rank, world_size=sampler.num_replicas)
    describe = _TORCH_SAMPLERS.get(order_of(sampler))
    return describe(sampler) if describe else None


def is_ours_or_torchs(sampler: object) -> bool:
    """And no subclass."""
    return str(type(sampler).__module__).startswith(_BARE_MODULES)


def is_bare(sampler: object) -> bool:
    """It holds nothing that a search would have to find."""
    return is_ours_or_torchs(sampler) and not hasattr(sampler, "sampler")


def shuffled(length: int, generator: torch.Generator) -> Take:
    order = torch.randperm(length, generator=generator, device=generator.device).cpu().numpy()

    def take(places: Sequence[int]) -> Any:
        if isinstance(places, range):
            return order[places.start : places.stop : places.step].tolist()
        return order[list(places)].tolist()

    return take


def _in_sequence(epoch: int) -> Take:
    return list


def _with_generator(sampler: Any, generator: torch.Generator) -> Any:
    twin = copy.copy(sampler)
    twin.generator = generator
    return twin


class _ReadAlong:
    """Reads an order that may be too long to hold. Going back starts it again."""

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
    length = len(sampler.data_source)
    count = sampler.num_samples
    is_one_shuffle = not sampler.replacement and count <= length
    if sampler.generator is None:
        build = functools.partial(_from_drawn_seed, sampler, length if is_one_shuffle else None)
        return SeekableOrder("shuffled", count, build, draws=True)
    if not is_one_shuffle:
        return None  # It draws as it goes, from a generator that others may use.
    shuffle = functools.partial(shuffled, length)
    return SeekableOrder("shuffled", count, shuffle, draws=True, overrun=shuffle if count == length else None)


def _from_drawn_seed(sampler: Any, shuffle_length: int | None, generator: torch.Generator) -> Take:
    seed = draw_seed(generator)
    order: Take | None = None  # It is built late, since advancing the program's generator never reads it.

    def seeded() -> torch.Generator:
        return torch.Generator().manual_seed(seed)

    def take(places: Sequence[int]) -> list[Any]:
        nonlocal order
        if order is None and shuffle_length is not None:
            order = shuffled(shuffle_length, seeded())
        elif order is None:
            order = _ReadAlong(lambda: iter(_with_generator(sampler, seeded())))
        return order(places)

    return take


def _drawn_whole(sampler: Any) -> SeekableOrder:
    def build(generator: torch.Generator) -> Take:
        order = list(_with_generator(sampler, generator))

        def take(places: Sequence[int]) -> list[Any]:
            if isinstance(places, range):
                return order[places.start : places.stop : places.step]
            return [order[place] for place in places]

        return take

    return SeekableOrder("sampled", len(sampler), build, draws=True)


def _distributed(sampler: Any) -> SeekableOrder | None:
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
        return None  # A subclass has its own idea of a share.
    return order


_TORCH_SAMPLERS: dict[object, Callable[[Any], SeekableOrder | None]] = {
    data.SequentialSampler.__iter__: _sequential,
    data.RandomSampler.__iter__: _random,
    data.SubsetRandomSampler.__iter__: _drawn_whole,
    data.WeightedRandomSampler.__iter__: _drawn_whole,
    data.DistributedSampler.__iter__: _distributed,
}
