"""An iterable dataset that shares its shards among ranks and workers, and resumes on any number of either."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..engine.lanes.worker_info import get_worker_info, running
from ..engine.seeding import draw_seed
from ..state.protocol import is_stateful
from ..state.shares import Seat, Sharding, Share, first_share
from .iterator import ShareIterator
from .ranked import RankedDataset, whole
from .shards import Shards

T_co = TypeVar("T_co", covariant=True)

FOLLOW_LOADER = -1  # as an epoch


class ShardedStream(RankedDataset[T_co]):
    """The samples of many shards, each shard read by one worker of one rank.

    Args:
        read: Gives a shard's samples. If its iterator is `Stateful`, a resume seeks within the shard.
        shards: A sequence, for `read(shard)`, or a dict of keyword arguments. A dict's lists are split in
            step, one element for each call, and its other values go to every call.
        shuffle: Puts the shards in a new order in each epoch.
        seed: Of that order and of the buffer. It must be the same on every rank.
        buffer_size: Mixes each worker's samples through a buffer of this many, which is part of the state.
        rank, world_size: The data-parallel ones. By default, those of `torch.distributed`.
    """

    def __init__(
        self,
        read: Callable[..., Iterable[T_co]],
        shards: Sequence[Any] | Mapping[str, Any],
        *,
        shuffle: bool = False,
        seed: int = 0,
        buffer_size: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        seed, buffer_size = whole("seed", seed), whole("buffer_size", buffer_size)
        if buffer_size < 0:
            raise ValueError(f"buffer_size must not be negative, got {buffer_size}")
        super().__init__(rank, world_size)
        self._shards = Shards(read, shards)
        self._sharding = Sharding(self._shards.count, self._shards.checksum, bool(shuffle), seed, buffer_size)
        self._epoch = FOLLOW_LOADER

    def set_epoch(self, epoch: int) -> None:
        """Shuffle for this epoch. Until this is called, or after -1, the stream follows the loader's epoch."""
        self._epoch = whole("epoch", epoch)

    def __iter__(self) -> Iterator[T_co]:
        info, lane = get_worker_info(), running.lane
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        seed = lane.seed if lane else 0 if running.reads_ahead else draw_seed(torch.default_generator)
        seat = Seat(*self._ranks(), worker, workers, seed)
        if lane is None and not worker:  # Our own loader has warned already, in the main process.
            self._warn_of_idle_workers(workers)
        loader_epoch = lane.epoch if lane else 0

        def share() -> Share:
            return first_share(self._sharding, loader_epoch if self._epoch == FOLLOW_LOADER else self._epoch, seat)

        return ShareIterator(self._shards, self._sharding, share)

    @property
    def _starts_afresh(self) -> bool:
        """Tells the loader that nothing carries from one pass to the next."""
        return sharding_of(self) is not None

    def _warn_of_idle_workers(self, num_workers: int) -> None:
        shards, ranks, workers = self._sharding.shards, self.world_size, max(1, num_workers)
        if shards < ranks * workers:
            warnings.warn(
                f"ShardedStream has fewer shards ({shards}) than workers ({ranks * workers}: {workers} on each of "
                f"{ranks} ranks), so some will have nothing to read. Split the data further, or use fewer workers.",
                stacklevel=4,
            )


def sharding_of(dataset: object) -> Sharding | None:
    """None unless the dataset can be dealt out again. A subclass can, if it adds no iteration or state of its own."""
    if isinstance(dataset, ShardedStream) and type(dataset).__iter__ is ShardedStream.__iter__:
        return None if is_stateful(dataset) else dataset._sharding
    return None
