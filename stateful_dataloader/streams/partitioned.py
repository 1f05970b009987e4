"""Makes a stream that shards itself by worker independent of the numbers of ranks and workers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from ..compat import ADAPTERS
from ..engine.control.controller import Controller
from ..engine.control.iterator import LoaderIterator
from ..engine.settings import Partitions, Settings
from ..engine.worker.context import running
from ..errors import check_integer, logger
from ..protocols import as_stream, has_epoch
from ..ranks import Rank, reading_for_all
from .ranked import RankedDataset
from .same_on_all_ranks import FileCheck
from .sharded import ShardedStream
from .splitting import refuse_split_by_rank, warn_of_rank_lookups

T_co = TypeVar("T_co", covariant=True)

MAX_COPIES = 1 << 16


class Partitioned(RankedDataset[T_co]):
    """Runs `count` copies of a stream, so that the global batches are the same on any hardware.

    Copy `p` sees itself as worker `p` of `count` on a single rank, and `worker_init_fn` is called for it. Global batch
    `n` comes from copy `n % count`, and goes to rank `n % world_size`. Once a copy has ended, each remaining batch
    still comes once, but ranks get different numbers of them. A merged state resumes on any world size that divides
    `count`, with the same seed and batch size.

    - It must be the loader's dataset itself, so put wrappers inside it. Build it alike on every rank, seeds included,
      and build several in the same order. One that a rank builds alone needs `rank=0, world_size=1`.
    - The stream must not split by rank. That raises `ValueError` if it has `rank` and `world_size` attributes, or if
      the ranks of a process group have different shards or lists of paths. It warns if its code asks for the rank.
      Any other split cannot be seen, nor can a choice among streams that every rank has built.
    - Copies in one process are deep copies. They share the memory of read-only arrays, Arrow tables and mapped
      files. They also share whatever is in a global or a cached function, which must not change.
    - A thread that the stream starts must be handed its worker info.
    - Every epoch starts from new copies. `persistent_workers` and `in_order=False` have no effect, and a `Prefetcher`
      starts no thread.
    - Each copy runs `prefetch_factor` batches ahead, or down to one where a process has more than four copies.

    Args:
        stream: An `IterableDataset` that shards itself by `get_worker_info()`, or a pipeline. Give a webdataset
            `nodesplitter=None`. litdata's streams are refused.
        count: A multiple of every world size that you may want, up to 65,536.
        seed: With the epoch and `p`, seeds each copy's global generators. It takes the place of the loader's.
        rank: The data-parallel one. By default that of `torch.distributed`, or 0.
        world_size: Likewise. Pass both or neither.
    """

    def __init__(
        self, stream: Any, count: int, *, seed: int = 0, rank: int | None = None, world_size: int | None = None
    ) -> None:
        super().__init__(rank, world_size)
        self.count = check_integer("count", count, least=1)
        if self.count > MAX_COPIES:
            raise ValueError(f"count must be at most {MAX_COPIES}, got {count}")
        self.seed = check_integer("seed", seed, bits=64)
        self.stream = as_stream(stream, self.seed)
        if not isinstance(self.stream, IterableDataset) or isinstance(self.stream, Partitioned):
            raise TypeError(
                f"Partitioned needs an IterableDataset that is not partitioned yet, or a pipeline, got "
                f"{type(stream).__name__}. For indexed data, use a distributed sampler and the loader's seed="
            )
        self._epoch = 0  # for iterating without a loader
        self._has_advised = False
        self._checked_ranks()
        refuse_split_by_rank(self.stream)
        self._files = None if world_size == 1 else FileCheck(self.stream, self.count)

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the stream. `loader.set_epoch` does that too."""
        self._epoch = check_integer("epoch", epoch)
        if has_epoch(self.stream):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[T_co]:
        """This rank's samples, one from each copy in turn. A `StatefulDataLoader` does not come through here."""
        if running.context is not None or torch.utils.data.get_worker_info() is not None:
            raise TypeError(
                "a Partitioned must itself be the dataset of a StatefulDataLoader, which batches each copy on its own. "
                "Put wrappers and pipelines inside it, not around it"
            )
        self._before_epoch(num_workers=0)
        settings = self._settings_for(Settings.of_samples(self, _itself, ADAPTERS))
        return LoaderIterator(Controller(settings, self._epoch), None, lambda _: settings)

    def _settings_for(self, settings: Settings) -> Settings:
        """The loader's settings as the engine is to see them: the stream itself, and a worker for each copy."""
        ranks = self._checked_ranks()
        return settings._replace(
            dataset=self.stream,
            num_workers=self.count // ranks.world_size,
            seed=self.seed,
            in_order=True,
            persistent_workers=False,  # What a copy carried over would depend on there being processes to keep.
            reported_length=None,
            partitions=Partitions(self.count, ranks, settings.num_workers),
        )

    def _before_epoch(self, num_workers: int) -> None:
        self._check_share()
        refuse_split_by_rank(self.stream)
        if self._files is not None and self._ranks().world_size > 1:
            self._files.compare_with_other_ranks()
        if self._has_advised:
            return
        self._has_advised = True
        ranks = self._checked_ranks()
        if ranks.world_size > 1:
            warn_of_rank_lookups(self.stream)
        if isinstance(self.stream, ShardedStream):
            with reading_for_all():
                self.stream._warn_of_idle_workers(self.count, stacklevel=5)
        copies = self.count // ranks.world_size
        if num_workers > copies:
            logger.warning(
                "Only %d of the %d workers are started, since this rank has as many copies. A larger count gives more.",
                copies,
                num_workers,
            )

    def _checked_ranks(self) -> Rank:
        ranks = self._ranks()
        if self.count % ranks.world_size:
            raise ValueError(
                f"Partitioned(count={self.count}) cannot run on {ranks.world_size} ranks, since each needs as many "
                f"copies as the others. The world sizes that would work are {_divisors(self.count)}"
            )
        return ranks


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if not number % divisor]
    return sorted({*small, *(number // divisor for divisor in small)})


def _itself(sample: Any) -> Any:
    return sample
