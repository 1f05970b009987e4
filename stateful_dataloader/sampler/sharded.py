"""`ShardedSampler`, which divides any sampler or batch sampler among ranks.

The ranks do not communicate. Each computes the same *global order* of the epoch, and takes every n-th item of it. If
the order is [4, 0, 3, 1, 2], rank 0 of 2 takes [4, 3, 2], and rank 1 takes [0, 1] and then 4 as padding.

The hard part is to get the same order from a user's sampler on every rank, and again after a resume. `GlobalOrders`
does that, by seeding every generator that the sampler may use while it is iterated.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch.utils.data import Sampler, SequentialSampler

from ..checkpoint.equality import is_equal
from ..checkpoint.frozen import Frozen, freeze
from ..checkpoint.generators import WorkerGenerators, derive_seed, without_spawner, wrap_generator
from ..checkpoint.records import Remaining
from ..checkpoint.shards import FOLLOW_LOADER
from ..checkpoint.sharing import RankSlice
from ..errors import ResumeWarning, StateError, check_integer
from ..introspection.probing import attribute, call_or_default
from ..introspection.references import GENERATOR_TYPES
from ..introspection.walk import Walk
from ..protocols import EPOCH_ATTRIBUTES, computes_order, has_epoch, is_stateful, order_of
from ..ranks import ONLY_RANK, Rank, find_rank, group_rank
from .counting import CountingSampler

T_co = TypeVar("T_co", covariant=True)

_MAX_UNSIZED = 1 << 24  # A sampler without a length that yields more than this is taken to be endless.
_TAKEN_AT_ONCE = 1024
_MAX_WRAPPERS = 8  # how far to follow `sampler.sampler`
_NOT_SEEDED = random.SystemRandom, np.random.SeedSequence
# The samplers in these modules always give the same order under the same seeds and epoch.
_KNOWN_MODULES = ("torch.utils.data.", f"{__name__.partition('.')[0]}.sampler.")

_HAS_MEMORY = (
    "{name} gives another order each time, even under the same seeds. That is fine if it counts its iterations or "
    "shuffles in place: a resume iterates the earlier epochs again. If it draws from the system or the clock, ranks "
    "repeat and lose samples. Deriving its order from set_epoch() avoids both."
)
_CANNOT_GO_BACK = "This resume is not exact: {name} has been iterated beyond epoch {epoch}. Resume with a new sampler."
_CHANGED = (
    "A resume may not be exact: the state_dict() of {name} has changed between epochs, and ShardedSampler does not "
    "save it. Save it beside the loader's state, and load it first."
)


class ShardedSampler(CountingSampler, Sampler[T_co]):
    """Gives each rank every `num_replicas`-th index of any sampler, or every such batch of any batch sampler.

    As a loader's `sampler` or `batch_sampler`, it can resume on another world size.

    Args:
        sampler: A sampler or batch sampler that covers all the data, and not only one rank's share.
        num_replicas: The number of data-parallel ranks. The default is the world size of `torch.distributed`, or 1.
        rank: This process's data-parallel rank. The default is that of `torch.distributed`, or 0.
        pad: Repeat the start of the order, so that all ranks get the same number of items. If False, none is repeated.
        seed: Seeds the global generators while `sampler` is iterated, together with the epoch. It must be the same on
            every rank.

    Examples:
        >>> list(ShardedSampler(range(5), num_replicas=2, rank=1))
        [1, 3, 0]
        >>> list(ShardedSampler(range(5), num_replicas=2, rank=1, pad=False))  # evaluation without repeats
        [1, 3]

    **Memory.** When an epoch starts, every rank iterates all of `sampler` and keeps the order in memory. So a change to
    `sampler`, such as new weights, applies from the next epoch. A sampler without a length may yield up to 16,777,216
    items. The orders of a `SequentialSampler` and a `PermutationSampler` are computed, and take no memory.

    **Generators.** Any that `sampler` holds must be seeded alike on every rank. Epoch 0 starts from the states that
    they had when the `ShardedSampler` was built, and later epochs reseed them from those states.

    **Samplers with state.** If `sampler` counts its iterations or shuffles in place, you get a warning, and a resume
    iterates its earlier epochs again. Its own `state_dict()` is not saved, and you get a `ResumeWarning` if the trainer
    changes that state.
    """

    def __init__(
        self,
        sampler: Iterable[T_co],
        num_replicas: int | None = None,
        rank: int | None = None,
        *,
        pad: bool = True,
        seed: int = 0,
    ) -> None:
        if isinstance(sampler, set | frozenset) or not isinstance(sampler, Iterable) or not _is_reiterable(sampler):
            raise TypeError(f"sampler must give an order each time that it is iterated, got {type(sampler).__name__}")
        if share := find_rank(sampler):
            raise ValueError(
                f"the sampler gives only the share of rank {share.rank} of {share.world_size}, and sharing that out "
                "again would lose most of the data. Use it alone, or wrap one that covers all the data"
            )
        self.sampler = sampler
        self.pad = bool(pad)
        self.seed = check_integer("seed", seed, bits=64)
        self.epoch = FOLLOW_LOADER
        self._given_size = None if num_replicas is None else check_integer("num_replicas", num_replicas, least=1)
        self._given_rank = None if rank is None else check_integer("rank", rank, least=0)
        self._pickled_ranks = ONLY_RANK
        self._orders = GlobalOrders(sampler, self.seed)
        # Serves as the epoch until `set_epoch` is called: the loader's epoch, or without a loader a count of `iter()`s.
        self._iteration = -1
        self._is_resumed = False  # The present iteration goes on from `load_state_dict`, so it keeps `_iteration`.
        if rank is not None and num_replicas is not None:
            self._ranks()

    @property
    def rank(self) -> int:
        """The rank that was given, or else that of `torch.distributed`."""
        return self._ranks().rank

    @property
    def num_replicas(self) -> int:
        """The number of ranks that was given, or else the world size of `torch.distributed`."""
        return self._ranks().world_size

    def set_epoch(self, epoch: int) -> None:
        """Use this epoch's order, and pass the epoch on to the wrapped sampler.

        If this is never called, a wrapped sampler that draws random numbers gets a new order in each iteration, and one
        whose order depends on its own `set_epoch` keeps the same order.
        """
        super().set_epoch(epoch)
        inner = next(filter(has_epoch, _sampler_chain(self.sampler)), None)
        if inner is not None and epoch != FOLLOW_LOADER:
            inner.set_epoch(epoch)

    def __len__(self) -> int:
        return self._slice_of(len(self.sampler)).size  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T_co]:
        return self._count(self._indices_from)

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch, and this rank's position in it."""
        return super().state_dict() | {"iteration": self._iteration, "num_replicas": self.num_replicas}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position. To change the number of ranks, load the loader's merged state instead."""
        if state_dict.get("num_replicas") != self.num_replicas:
            raise StateError(
                f"the sampler's state is from {state_dict.get('num_replicas')} ranks, and there are "
                f"{self.num_replicas}. To change their number, make it the sampler or the batch_sampler of a "
                "StatefulDataLoader, and load that loader's merged state"
            )
        self.set_epoch(state_dict["epoch"])
        super().load_state_dict(state_dict)
        self._iteration = state_dict["iteration"]

    def __getstate__(self) -> dict[str, Any]:
        # Pickle the rank too, since a spawned worker has no process group to ask.
        return vars(self) | {"_pickled_ranks": group_rank() or self._pickled_ranks}

    def _start_count(self) -> int:
        self._is_resumed = self.next_yielded is not None
        self._iteration = max(0, self._iteration + (not self._is_resumed))
        return super()._start_count()

    def _global_order(self, epoch: int) -> GlobalOrder:
        """Return all ranks' combined order for `epoch`, or for the epoch that `set_epoch` or `load_state_dict` set."""
        if not self._is_resumed:
            self._iteration = epoch
        return self._orders.of_epoch(self._iteration if self.epoch == FOLLOW_LOADER else self.epoch)

    def _indices_from(self, start: int) -> Iterator[T_co]:
        order = self._global_order(self._iteration)
        own = self._slice_of(order.length)
        for first in range(start, own.size, _TAKEN_AT_ONCE):
            yield from order.take(own.places(range(first, min(own.size, first + _TAKEN_AT_ONCE))))

    def _slice_of(self, length: int) -> RankSlice:
        return RankSlice(Remaining(), length, *self._ranks(), is_padded=self.pad)

    def _ranks(self) -> Rank:
        # Looked up late, since a sampler is often built before the process group.
        rank, world_size = group_rank() or self._pickled_ranks
        if self._given_rank is None and self._given_size not in (None, 1, world_size):
            raise ValueError(f"num_replicas is {self._given_size} and the world size {world_size}, so pass rank too")
        world_size = self._given_size or world_size
        rank = rank % world_size if self._given_rank is None else self._given_rank
        if rank >= world_size:
            raise ValueError(f"rank must be from 0 to num_replicas - 1, got rank={rank} and num_replicas={world_size}")
        return Rank(rank, world_size)


def _is_reiterable(sampler: object) -> bool:
    """Whether `sampler` can be iterated more than once. A `Sampler` that is its own iterator is trusted to rewind."""
    return not isinstance(sampler, Iterator) or isinstance(sampler, Sampler)


class GlobalOrder(NamedTuple):
    """One epoch's indices, or batches of indices, for all ranks together."""

    length: int
    take: Callable[[Sequence[int]], list[Any]]  # returns the items at these positions
    held: list[Any] | None = None  # the whole order, or None if it is computed on demand


class GlobalOrders:
    """Gets each epoch's order from a sampler, such that it is the same on every rank and again after a resume.

    While the sampler is iterated, the global generators and any that it holds are seeded for the epoch. Afterwards they
    are put back.

    A sampler *has memory* if it gives another order each time even so, as one does that shuffles a list in place. Its
    order for epoch 3 is then that of one particular iteration, so the epochs before are iterated first.
    """

    def __init__(self, sampler: Any, seed: int) -> None:
        self._sampler = sampler
        self._seed = seed
        self._name = type(sampler).__name__
        self._is_known = all(type(link).__module__.startswith(_KNOWN_MODULES) for link in _sampler_chain(sampler))
        # Whether the order differs between iterations under the same seeds. None until that has been tested.
        self._has_memory: bool | None = False if self._is_known else None
        self._latest: tuple[int, list[Any]] = (0, [])  # if `_has_memory`: the last epoch iterated, and its order
        self._left_as: Frozen | None = None  # the sampler's `state_dict()` after it was last iterated
        # `_given` pairs the sampler's generators with their states. Those are read at once, since other code may draw
        # from them later, and differently on each rank. One that our `RandomSampler` made for itself is left out, since
        # it differs between ranks already.
        unseeded = [id(link.generator) for link in _sampler_chain(sampler) if attribute(link, "_made_its_generator")]
        given = [each for each in _generators_in(sampler) if id(each) not in unseeded]
        self._given = [(each, wrap_generator(each).read()) for each in given]

    def of_epoch(self, epoch: int) -> GlobalOrder:
        sampler = self._sampler
        if computes_order(sampler):
            return GlobalOrder(len(sampler), sampler._order_in(attribute(sampler, "epoch", 0)))
        if order_of(sampler) is SequentialSampler.__iter__:
            return GlobalOrder(len(sampler), list)
        if self._left_as is not None and not self._left_as.matches(self._sampler_state()):
            warnings.warn(_CHANGED.format(name=self._name), ResumeWarning, stacklevel=2)
        order = self._listed_order(epoch)
        self._left_as = self._sampler_state()
        return GlobalOrder(len(order), lambda places: [_copied(order[place]) for place in places], order)

    def _listed_order(self, epoch: int) -> list[Any]:
        """Return the epoch's order as a list. At first, iterate a user's sampler twice to see if its order repeats."""
        if self._has_memory is None:
            first = self._iterate(0)
            self._has_memory = not is_equal(first, self._iterate(0))
            if self._has_memory:
                self._latest = 0, first
                warnings.warn(_HAS_MEMORY.format(name=self._name), stacklevel=2)
            elif not epoch:
                return first
        if not self._has_memory:
            return self._iterate(epoch)
        if epoch < self._latest[0]:
            warnings.warn(_CANNOT_GO_BACK.format(name=self._name, epoch=epoch), ResumeWarning, stacklevel=2)
            self._latest = epoch, self._iterate(epoch)
        for later in range(self._latest[0] + 1, epoch + 1):
            self._latest = later, self._iterate(later)
        return self._latest[1]

    def _iterate(self, epoch: int) -> list[Any]:
        limit = None if hasattr(self._sampler, "__len__") else _MAX_UNSIZED + 1
        with self._generators_for(epoch):
            order = list(map(_copied, itertools.islice(self._sampler, limit)))
        if len(order) == limit:
            raise ValueError(
                f"ShardedSampler holds an epoch's order in memory, and {self._name} has gone past {_MAX_UNSIZED:,} "
                "indices. If it does end, give it a __len__"
            )
        return order

    @contextlib.contextmanager
    def _generators_for(self, epoch: int) -> Iterator[None]:
        """Seed the global generators and the sampler's own for `epoch`, and put them all back after the block.

        A generator that the sampler had at construction starts epoch 0 from the state that it had then (`_given`). In
        later epochs, that state goes into its seed.
        """
        with contextlib.ExitStack() as stack:
            shared = WorkerGenerators()
            stack.enter_context(shared.kept())
            for found in _generators_in(self._sampler):
                generator = wrap_generator(found)
                stack.callback(generator.write, generator.read())
                given = next((state for each, state in self._given if each is found), None)
                if given is not None and not epoch:
                    generator.write(given)
                else:
                    generator.seed(derive_seed(self._seed, epoch, zlib.crc32(without_spawner(given or b""))))
            shared.seed(derive_seed(self._seed, epoch, "order"))
            yield

    def _sampler_state(self) -> Frozen | None:
        """Return a copy of the `state_dict()` of a user's sampler, without its epoch, or None if it has none."""
        if self._is_known or not is_stateful(self._sampler):
            return None
        state = call_or_default(None, self._sampler.state_dict)
        if isinstance(state, dict):  # A changed epoch deserves no warning, since `ShardedSampler` saves the epoch.
            state = {key: value for key, value in state.items() if key not in EPOCH_ATTRIBUTES}
        return call_or_default(None, freeze, state)


def _sampler_chain(sampler: Any) -> list[Any]:
    """Return `sampler`, `sampler.sampler` and so on, the outermost first."""
    links = [sampler]
    while len(links) < _MAX_WRAPPERS and (inner := attribute(links[-1], "sampler")) is not None:
        links.append(inner)
    return links


def _generators_in(sampler: object) -> list[Any]:
    found = (each.value for each in Walk({"": sampler}).found)
    return [each for each in found if issubclass(type(each), GENERATOR_TYPES) and type(each) not in _NOT_SEEDED]


def _copied(item: Any) -> Any:
    """Copy a batch into a new list, since a batch sampler may refill one list or yield iterators. Leave an index."""
    return list(item) if type(item) is list or (type(item) is not int and isinstance(item, Iterator)) else item
