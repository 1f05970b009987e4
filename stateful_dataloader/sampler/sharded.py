"""Shares any sampler or batch sampler among ranks."""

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
from .global_order import GlobalOrder, GlobalOrders, links_of

T_co = TypeVar("T_co", covariant=True)

_TAKEN_AT_ONCE = 1024


class ShardedSampler(CountingSampler, Sampler[T_co]):
    """Gives each rank every `num_replicas`-th index of any sampler, or batch of any batch sampler.

    As a loader's `sampler` or `batch_sampler`, it resumes on another world size.

    - Every rank iterates all of `sampler` when an epoch starts, and holds its order: up to 16,777,216 items if it has
      no length. So a change to it applies from the next epoch. A sequential or permutation order is computed instead.
    - Generators that `sampler` holds must be seeded alike on every rank. Epoch 0 starts them as they were when this
      was built, and later epochs reseed them from that state.
    - One that counts its iterations or shuffles in place is warned of, and a resume iterates its earlier epochs again.
    - Its own `state_dict()` is not saved. If the trainer changes that, there is a `ResumeWarning`.

    Args:
        sampler: One that covers all the data.
        num_replicas: The data-parallel world size. By default that of `torch.distributed`, or 1.
        rank: Likewise.
        pad: Repeats the start of the order, so that all ranks get as many. If False, nothing comes twice.
        seed: With the epoch, seeds the global generators while `sampler` is iterated. The same on every rank.

    Examples:
        >>> list(ShardedSampler(range(5), num_replicas=2, rank=1, pad=False))  # evaluation without repeats
        [1, 3]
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
        if isinstance(sampler, set | frozenset) or not isinstance(sampler, Iterable) or not _restarts(sampler):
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
        self._iteration = -1  # stands for the epoch, where there is no loader and no `set_epoch`
        self._is_resumed = False
        if rank is not None and num_replicas is not None:
            self._ranks()

    @property
    def rank(self) -> int:
        """The one that was given, or else `torch.distributed`'s."""
        return self._ranks().rank

    @property
    def num_replicas(self) -> int:
        """The number that was given, or else `torch.distributed`'s world size."""
        return self._ranks().world_size

    def set_epoch(self, epoch: int) -> None:
        """Draw for this epoch, and tell `sampler`.

        Until then, a sampler that draws does so anew in each iteration, and one with an epoch keeps its order.
        """
        super().set_epoch(epoch)
        told = next(filter(has_epoch, links_of(self.sampler)), None)
        if told is not None and epoch != FOLLOW_LOADER:
            told.set_epoch(epoch)

    def __len__(self) -> int:
        return self._slice_of(len(self.sampler)).size  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[T_co]:
        return self._count(self._indices_from)

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and this rank's place in it."""
        return super().state_dict() | {"iteration": self._iteration, "num_replicas": self.num_replicas}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from that place. Another number of ranks needs the loader's merged state instead."""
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
        return vars(self) | {"_pickled_ranks": group_rank() or self._pickled_ranks}  # for a spawned worker

    def _start_count(self) -> int:
        self._is_resumed = self.next_yielded is not None
        self._iteration = max(0, self._iteration + (not self._is_resumed))
        return super()._start_count()

    def _global_order(self, epoch: int) -> GlobalOrder:
        """`epoch` counts, unless `set_epoch` or a state of the sampler's own has named one."""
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


def _restarts(sampler: object) -> bool:
    return not isinstance(sampler, Iterator) or isinstance(sampler, Sampler)
