"""An iterable dataset that shares its shards among ranks and workers, and resumes on any number of either."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..checkpoint.generators import draw_seed
from ..checkpoint.shards import FOLLOW_LOADER, WorkerId, WorkerShards, first_shards
from ..engine.worker.context import get_worker_info, running
from ..integers import check_integer
from ..protocols import Sharding
from .iterator import ShardIterator
from .ranked import RankedDataset
from .shards import Shards

T_co = TypeVar("T_co", covariant=True)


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
        seed = check_integer("seed", seed, bits=64)
        buffer_size = check_integer("buffer_size", buffer_size, bits=64)
        if buffer_size < 0:
            raise ValueError(f"buffer_size must not be negative, got {buffer_size}")
        super().__init__(rank, world_size)
        self._shards = Shards(read, shards)
        self._sharding = Sharding(self._shards.count, self._shards.checksum, bool(shuffle), seed, buffer_size)
        self._epoch = FOLLOW_LOADER

    def set_epoch(self, epoch: int) -> None:
        """Shuffle for this epoch. Until this is called, or after -1, the stream follows the loader's epoch."""
        self._epoch = check_integer("epoch", epoch, bits=64)

    def __iter__(self) -> Iterator[T_co]:
        self._check_share()
        info = get_worker_info()
        context = running.context
        worker = WorkerId(
            *self._ranks(),
            worker=info.id if info else 0,
            num_workers=info.num_workers if info else 1,
            seed=context.seed if context else _seed_without_loader(),
        )
        if context is None and not worker.worker:  # Our own loader has warned already, in the main process.
            self._warn_of_idle_workers(worker.num_workers, stacklevel=4)
        loader_epoch = context.epoch if context else 0

        def assigned() -> WorkerShards:
            epoch = loader_epoch if self._epoch == FOLLOW_LOADER else self._epoch
            return first_shards(self._sharding, epoch, worker)

        return ShardIterator(self._shards, self._sharding, assigned)

    def _describe_shards(self) -> Sharding:
        return self._sharding

    def _warn_of_idle_workers(self, num_workers: int, stacklevel: int) -> None:
        shards = self._sharding.shards
        ranks = self.world_size
        workers = max(1, num_workers)
        if shards < ranks * workers:
            warnings.warn(
                f"ShardedStream has fewer shards ({shards}) than workers ({ranks * workers}: {workers} on each of "
                f"{ranks} ranks), so some will have nothing to read. Split the data further, or use fewer workers.",
                stacklevel=stacklevel,
            )


def _seed_without_loader() -> int:
    # A thread that reads ahead must leave the global generator to the trainer.
    return 0 if running.reads_ahead else draw_seed(torch.default_generator)
