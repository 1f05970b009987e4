"""An iterable dataset that knows which rank it serves."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from ..compat.accelerate import warn_if_shared_out_again
from ..engine.worker.context import running
from ..engine.worker.shard_context import reads_one_ranks_shard
from ..errors import check_integer
from ..ranks import ONLY_RANK, Rank, group_rank, may_read_for_all, reads_for_all

T_co = TypeVar("T_co", covariant=True)


class RankedDataset(IterableDataset[T_co]):
    """Its rank is the one that it was given, or else its trainer's in the process group, also in a worker."""

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given_ranks = _checked_ranks(rank, world_size)
        self._pickled_ranks = ONLY_RANK

    @property
    def rank(self) -> int:
        return self._ranks().rank

    @property
    def world_size(self) -> int:
        return self._ranks().world_size

    def __getstate__(self) -> dict[str, Any]:
        warn_if_shared_out_again(self, self._ranks())
        return vars(self) | {"_pickled_ranks": self._ranks()}  # A spawned worker has no process group to ask.

    def _ranks(self) -> Rank:
        if self._given_ranks is None and is_shared_out():
            return ONLY_RANK
        # Looked up late, since a dataset is often built before the process group.
        return self._given_ranks or group_rank() or self._pickled_ranks

    def _check_share(self) -> None:
        """As an iteration starts: nothing around it may share its data out again."""
        ranks = self._ranks()
        is_in_copy = running.context is not None and running.context.is_partition
        if ranks.world_size > 1 and (
            is_in_copy or reads_one_ranks_shard() or (reads_for_all() and ranks == group_rank())
        ):
            raise ValueError(
                f"a {type(self).__name__} for rank {ranks.rank} of {ranks.world_size} was opened inside a dataset that "
                "is being shared out again, so other ranks' data would be lost. Leave out its rank and world_size, "
                "or give that dataset attributes of these names"
            )
        if ranks.world_size > 1 and may_read_for_all() and not reads_for_all() and running.context is None:
            warnings.warn(
                f"A thread has opened a {type(self).__name__} for one rank's share, while prepare() or Partitioned "
                "shares a stream out. If the thread is that stream's, most of the data is lost: keep this one in an "
                "attribute of it",
                stacklevel=3,
            )
        warn_if_shared_out_again(self, ranks)


def is_shared_out() -> bool:
    """Something around the stream that is being read divides the data among the ranks."""
    return reads_for_all() or reads_one_ranks_shard()


def _checked_ranks(rank: int | None, world_size: int | None) -> Rank | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(f"pass both rank and world_size or neither, got rank={rank} and world_size={world_size}")
    rank = check_integer("rank", rank, bits=64)
    world_size = check_integer("world_size", world_size, bits=64)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    return Rank(rank, world_size)
