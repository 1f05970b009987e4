"""The samplers whose order the loader can compute for itself, and so can enter at any position."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.utils import data

from ...sampler import PermutationSampler, StatefulDistributedSampler
from ...sampler.counting import CountingSampler
from ...sampler.permutation import Permutation
from ...state.protocol import is_stateful
from ..seeding import draw_seed

Take = Callable[[Sequence[int]], list[Any]]  # from places in the global order to indices


class Table(NamedTuple):
    kind: Literal["sequential", "shuffled", "sampled"]
    length: int
    build: Callable[[Any], Take]  # given the generator to draw from if `draws`, and otherwise the epoch
    draws: bool = False
    seed: int | None = None
    overrun: Callable[[], object] | None = None  # what torch's sampler draws when pulled past its end
    distributed: bool = False
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False


def table_for(sampler: Any) -> Table | None:
    kind = type(sampler)
    if is_stateful(sampler) and getattr(kind, "state_dict", None) is not CountingSampler.state_dict:
        return None
    make = _TABLES.get(getattr(kind, "__iter__", None))  # so a subclass counts unless it changes the order
    return make(sampler) if make else None


def _in_sequence(epoch: int) -> Take:
    return list


def shuffled(length: int, generator: torch.Generator) -> Take:
    order = torch.randperm(length, generator=generator, device=generator.device).cpu().numpy()

    def take(places: Sequence[int]) -> Any:
        chosen = slice(places.start, places.stop, places.step) if isinstance(places, range) else list(places)
        return order[chosen].tolist()

    return take


def _with_generator(sampler: Any, generator: torch.Generator) -> Any:
    twin = copy.copy(sampler)
    twin.generator = generator
    return twin


class _ReadAlong:
    """Reads an order that may be too long to hold. Going back starts it again."""

    def __init__(self, begin: Callable[[], Iterator[int]]) -> None:
        self._begin = begin
        self._indices, self._at = begin(), 0

    def __call__(self, places: Sequence[int]) -> list[Any]:
        if places and places[0] < self._at:
            self._indices, self._at = self._begin(), 0
        if isinstance(places, range) and places:
            start, stop, self._at = places[0] - self._at, places[-1] + 1 - self._at, places[-1] + 1
            return list(itertools.islice(self._indices, start, stop))
        return [self(range(place, place + 1))[0] for place in places]


def _random(sampler: Any) -> Table | None:
    length, count, given = len(sampler.data_source), sampler.num_samples, sampler.generator
    one_shuffle = not sampler.replacement and count <= length
    if given is not None and not one_shuffle:
        return None  # It draws as it goes, from a generator that others may use.

    def build(generator: torch.Generator) -> Take:
        if given is not None:
            return shuffled(length, generator)
        seed, built = draw_seed(generator), list[Take]()

        def take(places: Sequence[int]) -> list[Any]:
            if not built:  # Advancing the global generator builds a table that is never read.
                built.append(_from_seed(sampler, seed, length if one_shuffle else None))
            return built[0](places)

        return take

    overrun = (lambda: shuffled(length, given)) if given is not None and count == length else None
    return Table("shuffled", count, build, draws=True, overrun=overrun)


def _from_seed(sampler: Any, seed: int, shuffle_length: int | None) -> Take:
    if shuffle_length is not None:
        return shuffled(shuffle_length, torch.Generator().manual_seed(seed))
    return _ReadAlong(lambda: iter(_with_generator(sampler, torch.Generator().manual_seed(seed))))


def _drawn_whole(sampler: Any) -> Table:
    def build(generator: torch.Generator) -> Take:
        order = list(_with_generator(sampler, generator))
        return lambda places: [order[place] for place in places]

    return Table("sampled", len(sampler), build, draws=True)


def _distributed(sampler: Any) -> Table | None:
    length, ranks = len(sampler.dataset), sampler.num_replicas
    if sampler.num_samples != (length // ranks if sampler.drop_last else -(-length // ranks)):
        return None  # A subclass has its own idea of a share.

    def build(epoch: int) -> Take:
        return shuffled(length, torch.Generator().manual_seed(sampler.seed + epoch))

    table = Table("sequential", length, _in_sequence)
    if sampler.shuffle:
        table = Table("shuffled", length, build, seed=int(sampler.seed))
    return table._replace(distributed=True, rank=int(sampler.rank), world_size=int(ranks), drop_last=sampler.drop_last)


def _permutation(sampler: Any) -> Table:
    length, seed = len(sampler), sampler.seed
    return Table("shuffled", length, lambda epoch: Permutation(length, seed, epoch).take, seed=seed)


_TABLES: dict[Any, Callable[[Any], Table | None]] = {
    data.SequentialSampler.__iter__: lambda sampler: Table("sequential", len(sampler.data_source), _in_sequence),
    data.RandomSampler.__iter__: _random,
    data.SubsetRandomSampler.__iter__: _drawn_whole,
    data.WeightedRandomSampler.__iter__: _drawn_whole,
    data.DistributedSampler.__iter__: _distributed,
    StatefulDistributedSampler.__iter__: _distributed,
    PermutationSampler.__iter__: _permutation,
}
