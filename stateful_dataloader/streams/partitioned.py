"""`Partitioned`, which makes a stream's batches independent of the numbers of ranks and workers.

It runs a fixed number of copies of the stream. Each copy sees itself as one worker, and knows nothing of ranks. So a
change in the number of ranks or processes changes only where each copy runs. With `count=4`:

    1 rank:  rank 0 runs the copies 0, 1, 2 and 3
    2 ranks: rank 0 runs the copies 0 and 2, and rank 1 runs 1 and 3

Either way, the first four global batches come from the copies 0, 1, 2 and 3.

That is right only if every rank has built the same stream. `FileCheck` catches the commonest mistake, which is to give
each rank `files[rank::world_size]`.
"""

from __future__ import annotations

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
from .file_check import FileCheck
from .ranked import RankedDataset, refuse_split_by_rank, warn_of_rank_lookups
from .sharded import ShardedStream

T_co = TypeVar("T_co", covariant=True)

MAX_COPIES = 1 << 16


class Partitioned(RankedDataset[T_co]):
    """Runs `count` copies of a stream, so that the global batches are the same on any number of ranks and workers.

    Copy `p` sees itself as worker `p` of `count` on a single rank, and `worker_init_fn` is called for it. Global batch
    `n` comes from copy `n % count`, and goes to rank `n % world_size`. Once a copy has ended, every remaining batch
    still comes once, but the ranks get different numbers of them.

    A merged state resumes on any world size that divides `count`, with the same seed and batch size.

    Args:
        stream: A pipeline, or an `IterableDataset` that shards itself by `get_worker_info()`. Give a webdataset
            `nodesplitter=None`. litdata's streams are refused.
        count: The number of copies, up to 65,536. Choose a multiple of every world size that you may want.
        seed: Seeds each copy's global generators, together with the epoch and `p`. It replaces the loader's `seed`.
        rank: This process's data-parallel rank. The default is that of `torch.distributed`, or 0.
        world_size: The number of data-parallel ranks. Pass both `rank` and `world_size`, or neither.

    Examples:
        Two ranks that take turns get the same sequence as one rank alone:

        >>> from stateful_dataloader import ShardedStream
        >>> stream = ShardedStream(list, ["ab", "cd", "ef", "gh"])
        >>> "".join(Partitioned(stream, 4))
        'acegbdfh'
        >>> ["".join(Partitioned(stream, 4, rank=rank, world_size=2)) for rank in range(2)]
        ['aebf', 'cgdh']

    **Building it.** It must be the loader's dataset itself, so put any wrappers inside it. Build it in the same way on
    every rank, seeds included, and if you have several, build them in the same order. If only one rank builds it, pass
    `rank=0, world_size=1`.

    **The stream must not split by rank**, or most of the data is lost. Only some splits can be detected:

    - It raises `ValueError` if the stream has `rank` and `world_size` attributes, or if the ranks of a process group
      have different shards or lists of paths.
    - It warns if the stream's code asks for the rank.
    - It cannot see any other split. One example is when every rank builds several streams and picks one by its rank.

    **How the copies run:**

    - Copies in one process are deep copies, but share the memory of read-only arrays, Arrow tables and mapped files.
      They also share whatever is in a global or a cached function, so that must not change.
    - If the stream starts a thread, it must pass the worker info to that thread itself.
    - Every epoch starts from new copies. `persistent_workers` and `in_order=False` have no effect, and a `Prefetcher`
      starts no thread.
    - Each copy runs `prefetch_factor` batches ahead. If a process has more than four copies they run less far ahead,
      down to one batch.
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
        self._epoch = 0  # used only when this is iterated without a loader
        self._has_warned = False
        self._checked_ranks()
        refuse_split_by_rank(self.stream)
        self._files = None if world_size == 1 else FileCheck(self.stream, self.count)

    def set_epoch(self, epoch: int) -> None:
        """Pass the epoch on to the stream. `loader.set_epoch` does that too."""
        self._epoch = check_integer("epoch", epoch)
        if has_epoch(self.stream):
            self.stream.set_epoch(epoch)

    def __iter__(self) -> Iterator[T_co]:
        """Iterate over this rank's samples, one from each copy in turn. A `StatefulDataLoader` does not call this."""
        if running.context is not None or torch.utils.data.get_worker_info() is not None:
            raise TypeError(
                "a Partitioned must itself be the dataset of a StatefulDataLoader, which batches each copy on its own. "
                "Put wrappers and pipelines inside it, not around it"
            )
        self._before_epoch(num_workers=0)
        settings = self._settings_for(Settings.for_single_samples(self, _itself, ADAPTERS))
        return LoaderIterator(Controller(settings, self._epoch), None, lambda _: settings)

    def _settings_for(self, settings: Settings) -> Settings:
        """Return `settings` changed to load the inner stream, with one worker for each copy of it on this rank."""
        ranks = self._checked_ranks()
        return settings._replace(
            dataset=self.stream,
            num_workers=self.count // ranks.world_size,
            seed=self.seed,
            in_order=True,
            # With persistent workers, what a copy of the stream keeps between epochs would depend on `num_workers`.
            persistent_workers=False,
            reported_length=None,
            partitions=Partitions(self.count, ranks, settings.num_workers),
        )

    def _before_epoch(self, num_workers: int) -> None:
        """Check that the stream does not split by rank, and before the first epoch also warn of likely mistakes."""
        self._check_share()
        refuse_split_by_rank(self.stream)
        if self._files is not None and self._ranks().world_size > 1:
            self._files.compare_with_other_ranks()
        if self._has_warned:
            return
        self._has_warned = True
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
            divisors = [size for size in range(1, self.count + 1) if not self.count % size]
            raise ValueError(
                f"Partitioned(count={self.count}) cannot run on {ranks.world_size} ranks, since each needs as many "
                f"copies as the others. The world sizes that would work are {divisors}"
            )
        return ranks


def _itself(sample: Any) -> Any:
    return sample
