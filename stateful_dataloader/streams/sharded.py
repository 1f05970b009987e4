"""An iterable dataset that shares its shards among ranks and workers, and resumes on any number of either."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..checkpoint.generators import draw_seed
from ..checkpoint.shards import FOLLOW_LOADER, WorkerId, WorkerShards, cycle_shards, first_shards
from ..checkpoint.validation import changes_since
from ..engine.worker.context import get_worker_info, running
from ..errors import StateError, check_integer, log_changes, warn_of_resume
from ..protocols import Sharding
from .dealing import Cycle, CycleDeal
from .iterator import ShardIterator
from .ranked import RankedDataset, is_shared_out
from .shards import Shards

T_co = TypeVar("T_co", covariant=True)

_APPENDED_UNSEEN = (
    "This resume may not be exact: shards were appended to a shuffled ShardedStream that is inside something else, so "
    "a worker or rank that had not begun its epoch deals it differently from those that had. As the loader's dataset, "
    "or in a Mixture, it takes new shards exactly."
)


class ShardedStream(RankedDataset[T_co]):
    """The samples of many shards, each shard read by one worker of one rank. It resumes on any number of either.

    **A resume** opens no finished shard, and takes the buffer from the state. It seeks in the open shard if `read`'s
    iterator is `Stateful`. Otherwise it reads that shard again and checks it, for which every sample is fingerprinted.
    Other shards are refused, with three exceptions. The values that a dict gives to every call are not compared.

    - Appended shards join from the next epoch. That is exact for a loader's dataset and in a `Mixture`. Elsewhere a
      shuffled stream with several readers warns, since they may not all have begun the epoch.
    - The directory that all paths or URLs share may move, except in states of formats 1 and 2. So another corpus with
      the same file names is accepted, until an open shard's check fails.
    - URLs may be signed again: their passwords and queries are not compared, unless only those tell two shards apart.

    **`read` may draw** from the global generators, or in a thread worker from `get_worker_info().generator`. Those
    that it has used by its first sample belong to the shard, so they give the same numbers on any worker, at some cost
    for each sample. One that it first uses later must not decide which samples come, and only the shard's first
    sample is then checked.

    **`read` sees one worker**, number 0 of 1, so a library that splits by worker gives the whole shard. Threads that
    `read` starts see the same. Inside a wrapper or a pipeline they could be another stream's, so there a thread that
    asks for `num_workers` raises `RuntimeError`, unless it runs in `contextvars.copy_context()`.

    **`read` must not split by rank.** That raises `ValueError` for a library's stream, and for any returned stream
    with `rank` and `world_size` attributes.

    **After an error in `read`**, the next batch begins with the samples that the failed one had. If the iterator is
    `Stateful`, the shard goes on, and otherwise its rest is passed over. An outage in one of our readers costs nothing.

    **A wrapper**, or a subclass with its own `__iter__` or `state_dict`, needs the same world size and batch size to
    resume. To avoid that, transform samples in `read` or `collate_fn`, or put the whole in `Partitioned`.

    Args:
        read: Gives an iterable of one shard's samples.
        shards: Up to 8,388,608, in the same order on every rank. A sequence, for `read(shard)`, or a dict of keyword
            arguments. A dict's lists are split in step, and its other values, tuples included, go to every call.
        shuffle: Puts the shards in a new order in each epoch.
        seed: Of that order and of the buffer. The same on every rank.
        buffer_size: Mixes each worker's samples through a buffer of this many. It is pickled into the state whenever a
            shard begins or ends, so keep samples raw, and shards longer than a few samples.
        rank: The data-parallel one. By default that of `torch.distributed`, or 0.
        world_size: Likewise. Pass both or neither.

    Examples:
        >>> def read(name, rows):
        ...     return [f"{name}{row}" for row in range(rows)]
        >>> list(ShardedStream(read, {"name": ["a", "b"], "rows": 2}))
        ['a0', 'a1', 'b0', 'b1']
    """

    _has_told_changes = False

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
        checksum, names = self._shards.checksums(self._shards.count)
        self._sharding = Sharding(self._shards.count, checksum, bool(shuffle), seed, buffer_size, names)
        self._epoch = FOLLOW_LOADER

    def set_epoch(self, epoch: int) -> None:
        """Shuffle for this epoch until the next call. Before the first, or after -1, it follows the loader's epoch.

        Under torch's own loader, call it before each epoch.
        """
        self._epoch = check_integer("epoch", epoch, bits=64)

    def __iter__(self) -> Iterator[T_co]:
        context = running.context
        worker = self._worker(context.seed if context else _seed_without_loader())
        if context is None and not worker.worker:  # Our own loader has warned already, in the main process.
            self._warn_of_idle_workers(worker.num_workers, stacklevel=4)
        loader_epoch = context.epoch if context else 0
        sharding = self._describe_shards(context.shard_count if context else 0)

        def assigned() -> WorkerShards:
            return first_shards(sharding, self._epoch_in(loader_epoch), worker)

        def fit(saved: Sharding) -> Sharding:
            if saved.shards < sharding.shards and sharding.shuffle and worker.world_size * worker.num_workers > 1:
                self._changes_since(saved)
                (context.say if context else warn_of_resume)(_APPENDED_UNSEEN)
            return self._fit(saved)

        return ShardIterator(self._shards_to_read(), sharding, assigned, fit)

    def _iterate_cycle(self, turn: int, first_count: int, seed: int) -> Iterator[T_co]:
        """As a mixture's source. `seed` is the same for all readers."""
        worker = self._worker(seed)
        reader = worker.worker * worker.world_size + worker.rank
        cycle = Cycle(turn, reader, worker.num_workers * worker.world_size, first_count)
        epoch = self._epoch_in(0)
        positions = range(CycleDeal(self._sharding, epoch, cycle).blocks)
        assigned = functools.partial(cycle_shards, self._sharding, epoch, worker, turn, positions)
        return ShardIterator(self._shards_to_read(), self._sharding, assigned, self._fit, cycle)

    def _fit(self, saved: Sharding) -> Sharding:
        """What to finish a saved epoch with. Inside a user's dataset, no load has said yet what has changed."""
        changes = self._changes_since(saved)
        if changes and not self._has_told_changes:
            self._has_told_changes = True
            log_changes(changes)
        return self._describe_shards(saved.shards)

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        if not (isinstance(state, dict) and "sharding" in state):
            return []
        changes = self._changes_since(Sharding(*state["sharding"]))
        self._has_told_changes = bool(changes)
        return changes

    def _worker(self, seed: int) -> WorkerId:
        self._check_share()
        info = get_worker_info()
        return WorkerId(*self._ranks(), info.id if info else 0, info.num_workers if info else 1, seed)

    def _shards_to_read(self) -> Shards:
        return self._shards.dealt_to_ranks() if self.world_size > 1 or is_shared_out() else self._shards

    def _epoch_in(self, loader_epoch: int) -> int:
        return loader_epoch if self._epoch == FOLLOW_LOADER else self._epoch

    def _describe_shards(self, count: int = 0) -> Sharding:
        if not 0 < count < self._sharding.shards:
            return self._sharding
        checksum, names = self._shards.checksums(count)
        return self._sharding._replace(shards=count, checksum=checksum, names=names)

    def _changes_since(self, saved: Sharding) -> list[str]:
        """Raises `StateError` unless this stream can go on from one that was as `saved` says."""
        then = self._describe_shards(saved.shards)
        changes = changes_since(saved, then, self._sharding.shards)
        if changes is None or saved._replace(checksum=then.checksum, names=then.names) != then:
            raise StateError(
                f"the state is from a stream with {saved}, and this one has {self._sharding}. Build the stream as it "
                "was, or start without the state. Only appended shards and a moved root are accepted"
            )
        return changes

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
