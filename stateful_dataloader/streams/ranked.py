"""An iterable dataset that knows which rank it serves."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import IterableDataset

T_co = TypeVar("T_co", covariant=True)


class RankedDataset(IterableDataset[T_co]):
    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._given_ranks = _checked_ranks(rank, world_size)
        self._pickled_ranks = (0, 1)

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pickled_ranks": self._ranks()}  # A spawned worker has no process group to ask.

    def _ranks(self) -> tuple[int, int]:
        # Looked up late, since a dataset is often built before the process group.
        if self._given_ranks is None and dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size()
        return self._given_ranks or self._pickled_ranks


def whole(name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if abs(number) >= 1 << 64:
        raise ValueError(f"{name} must fit in 64 bits, got {number}")
    return number


def _checked_ranks(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(f"pass both rank and world_size or neither, got rank={rank} and world_size={world_size}")
    rank, world_size = whole("rank", rank), whole("world_size", world_size)
    if not 0 <= rank < world_size:
        raise ValueError(f"rank must be from 0 to world_size - 1, got rank={rank} and world_size={world_size}")
    return rank, world_size
