"""`ShardedSampler`, which divides any sampler or batch sampler among ranks.

The ranks do not communicate. Each computes the same *global order* of the epoch, and takes every n-th item of it. If
the order is [4, 0, 3, 1, 2], rank 0 of 2 takes [4, 3, 2], and rank 1 takes [0, 1] and then 4 as padding.

`global_order.py` sees to it that all ranks get the same order from a user's sampler.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch.utils.data import Sampler

from ..checkpoint.records import Remaining
from ..checkpoint.shards import FOLLOW_LOADER
from ..checkpoint.sharing import RankSlice
from ..errors import StateError, check_integer
from ..protocols import has_epoch
from ..ranks import ONLY_RANK, Rank, find_rank, group_rank
from .counting import CountingSampler
from .global_order import GlobalOrder, GlobalOrders, sampler_chain

T_co = TypeVar("T_co", covariant=True)

_TAKEN_AT_ONCE = 1024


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

    **Generators.** Random generators in `sampler` must be seeded alike on every rank. Epoch 0 starts from the states
    that they had when the `ShardedSampler` was built, and later epochs reseed them from those states.

    **Samplers with state.** If the order of `sampler` depends on its earlier iterations, as when it counts them or
    shuffles in place, you get a warning, and a resume iterates it once for each earlier epoch. Its own `state_dict()`
    is not saved, and you get a `ResumeWarning` if the trainer changes that state.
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
        # Stands in for the epoch until `set_epoch` is called. It is the loader's epoch, or, if the sampler is used on
        # its own, the number of earlier `iter()` calls.
        self._iteration = -1
        self._is_resumed = False  # whether this iteration resumes a loaded state, and so keeps the loaded `_iteration`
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
        inner = next(filter(has_epoch, sampler_chain(self.sampler)), None)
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
        # Looked up at each use, since a sampler is often built before the process group.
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
