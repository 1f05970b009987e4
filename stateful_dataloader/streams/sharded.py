"""`ShardedStream`, an iterable dataset that divides its shards among ranks and workers.

The stream itself is only a description: the shards, `read` and the shuffling options. Each `iter()` works out which
shards belong to the calling worker, and hands them to a `ShardIterator`, which holds all of the state. With 8 shards,
no shuffling, and 2 ranks of 2 workers each:

    rank 0, worker 0: shards 0, 4        rank 1, worker 0: shards 1, 5
    rank 0, worker 1: shards 2, 6        rank 1, worker 1: shards 3, 7

An iterator's state says what it has left to read. So to resume with another number of ranks or workers, the loader
pools what every worker has left and divides it again (`checkpoint/shards.py`).
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch

from ..checkpoint.changes import changes_since
from ..checkpoint.generators import draw_seed
from ..checkpoint.shards import FOLLOW_LOADER, WorkerId, WorkerShards, cycle_shards, first_shards
from ..engine.worker.context import get_worker_info, running
from ..errors import StateError, check_integer, log_changes, warn_of_resume
from ..protocols import Sharding
from .iterator import ShardIterator
from .ranked import RankedDataset, is_shared_out
from .shards import Cycle, CycleAssignment, Shards

T_co = TypeVar("T_co", covariant=True)

_APPENDED_UNSEEN = (
    "This resume may not be exact: shards were appended to a shuffled ShardedStream that is inside something else, so "
    "a worker or rank that had not begun its epoch deals it differently from those that had. As the loader's dataset, "
    "or in a Mixture, it takes new shards exactly."
)


class ShardedStream(RankedDataset[T_co]):
    """An iterable dataset over many shards, each of which is read by one worker of one rank.

    Give it a list of shards, such as file paths, and a function that reads one. It can resume on any number of ranks
    and workers.

    Args:
        read: A function that returns an iterable of one shard's samples, such as `JsonLines` or a generator function.
        shards: Up to 8,388,608 shards, in the same order on every rank. With a sequence, each is read as `read(shard)`.
            With a dict of keyword arguments, each call gets one item of every list. The dict's other values, tuples
            included, go whole to every call.
        shuffle: Read the shards in a new order in each epoch.
        seed: Seeds the order of the shards and the shuffle buffer. It must be the same on every rank.
        buffer_size: Shuffle each worker's samples through a buffer of this many. The buffer is pickled into the state
            whenever a shard begins or ends. So decode samples afterwards, and have more than a few in each shard.
        rank: This process's data-parallel rank. The default is that of `torch.distributed`, or 0.
        world_size: The number of data-parallel ranks. Pass both `rank` and `world_size`, or neither.

    Examples:
        >>> list(ShardedStream(range, [2, 3]))
        [0, 1, 0, 1, 2]
        >>> def read(name, rows):
        ...     return [f"{name}{row}" for row in range(rows)]
        >>> list(ShardedStream(read, {"name": ["a", "b"], "rows": 2}))
        ['a0', 'a1', 'b0', 'b1']

    **Resuming.** Finished shards are not opened again, and the buffer comes from the state. If the iterator that `read`
    returns is `Stateful`, a resume seeks within the open shard. Otherwise it reads that shard again from its start, and
    checks that the samples are the same. For that check, every sample is fingerprinted as it is first read.

    If the stream is inside a wrapper, or a subclass has its own `__iter__` or `state_dict`, a resume needs the same
    world size and batch size. To avoid that, transform the samples in `read` or `collate_fn`, or put the wrapper in a
    `Partitioned`.

    **Changing the shards.** A resume raises `StateError` if the shards have changed, except in these ways:

    - You may append shards, and they join from the next epoch. That is exact if the stream is the loader's dataset or a
      source of a `Mixture`. Inside anything else, a shuffled stream with several workers or ranks warns, since some of
      them may not have begun the epoch.
    - You may move the directory that all the paths or URLs share, unless the state is of format 1 or 2. So another
      corpus with the same file names is accepted too, unless a partly read shard is found to differ.
    - You may renew signed URLs. Their passwords and queries are compared only if nothing else tells two shards apart.
    - You may change the values that a dict gives to every call, such as an access token. They are never compared.

    **Random numbers.** `read` may draw from the global generators, or in a thread worker from
    `get_worker_info().generator`. Each shard keeps its own state of any generator that `read` has used by the shard's
    first sample. So the shard gets the same numbers on any worker, at some cost for each sample. If `read` first uses a
    generator later than that, the draws must not decide which samples come, and a resume can check only the shard's
    first sample.

    **Workers and ranks.** A shard belongs to one worker already, so `read` must not split it again:

    - Inside `read`, `get_worker_info()` says worker 0 of 1, so a library that splits by worker gives the whole shard.
    - Threads that `read` starts see worker 0 of 1 too. But if the stream is inside a wrapper or a pipeline, a thread
      could belong to another stream. There, a thread that asks for `num_workers` gets a `RuntimeError`, unless it runs
      in `contextvars.copy_context()`.
    - `read` must not split by rank. That raises `ValueError` for a library's stream, and for any returned stream with
      `rank` and `world_size` attributes.

    **Errors.** If `read` raises in the middle of a batch, the samples that the batch had so far begin the next one. The
    shard goes on if its iterator is `Stateful`, and otherwise the rest of it is skipped. An outage in `JsonLines`,
    `TextLines` or `ParquetRows` loses no samples.
    """

    _has_logged_changes = False  # If the shards have changed since a loaded state was saved, that is logged only once.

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
        """Shuffle for this epoch, until the next call.

        Before the first call, or after `set_epoch(-1)`, the stream follows the epoch of its `StatefulDataLoader`. Under
        torch's own loader, call this before each epoch.
        """
        self._epoch = check_integer("epoch", epoch, bits=64)

    def __iter__(self) -> Iterator[T_co]:
        context = running.context
        worker = self._worker(context.seed if context else _seed_without_loader())
        if context is None and not worker.worker:  # A StatefulDataLoader has warned already, in the main process.
            self._warn_of_idle_workers(worker.num_workers, stacklevel=4)
        loader_epoch = context.epoch if context else 0
        # A resumed epoch keeps the number of shards that it began with, even if more have been appended since.
        sharding = self._describe_shards(context.shard_count if context else 0)

        def assigned() -> WorkerShards:
            return first_shards(sharding, self._epoch_in(loader_epoch), worker)

        def fit(saved: Sharding) -> Sharding:
            if saved.shards < sharding.shards and sharding.shuffle and worker.world_size * worker.num_workers > 1:
                self._changes_since(saved)
                (context.say if context else warn_of_resume)(_APPENDED_UNSEEN)
            return self._fit(saved)

        return ShardIterator(self._shards, sharding, assigned, fit, self._hides_ranks())

    def _iterate_cycle(self, turn: int, first_count: int, seed: int) -> Iterator[T_co]:
        """Return this worker's iterator for one cycle through the stream, which a `Mixture` reads again and again.

        Args:
            turn: The number of the cycle, which decides the shards that this worker gets.
            first_count: How many shards the stream had when the mixture began.
            seed: Seeds the random draws that `read` makes. It must be the same for every worker of every rank.
        """
        worker = self._worker(seed)
        reader = worker.worker * worker.world_size + worker.rank
        cycle = Cycle(turn, reader, worker.num_workers * worker.world_size, first_count)
        epoch = self._epoch_in(0)
        positions = range(CycleAssignment(self._sharding, epoch, cycle).blocks)
        assigned = functools.partial(cycle_shards, self._sharding, epoch, worker, turn, positions)
        return ShardIterator(self._shards, self._sharding, assigned, self._fit, self._hides_ranks(), cycle)

    def _fit(self, saved: Sharding) -> Sharding:
        """Check a saved description of the shards. Return the present one, leaving out shards added since the save.

        Allowed changes, such as a moved directory, are logged here, since the loader's `load_state_dict` does not check
        a stream that is inside a user's dataset.
        """
        changes = self._changes_since(saved)
        if changes and not self._has_logged_changes:
            self._has_logged_changes = True
            log_changes(changes)
        return self._describe_shards(saved.shards)

    def _check_state(self, state: Any, is_replayed: bool) -> list[str]:
        """Raise if a saved iterator state does not fit the shards. Return any allowed changes for the caller to log."""
        if not (isinstance(state, dict) and "sharding" in state):
            return []
        changes = self._changes_since(Sharding(*state["sharding"]))
        self._has_logged_changes = bool(changes)
        return changes

    def _worker(self, seed: int) -> WorkerId:
        self._check_share()
        info = get_worker_info()
        return WorkerId(*self._ranks(), info.id if info else 0, info.num_workers if info else 1, seed)

    def _hides_ranks(self) -> bool:
        """Whether the shards are already divided among ranks, so that `read` must not split a shard by rank again."""
        return self.world_size > 1 or is_shared_out()

    def _epoch_in(self, loader_epoch: int) -> int:
        return loader_epoch if self._epoch == FOLLOW_LOADER else self._epoch

    def _describe_shards(self, count: int = 0) -> Sharding:
        """Describe the stream as it was when it had only its first `count` shards. A `count` of 0 means all."""
        if not 0 < count < self._sharding.shards:
            return self._sharding
        checksum, names = self._shards.checksums(count)
        return self._sharding._replace(shards=count, checksum=checksum, names=names)

    def _changes_since(self, saved: Sharding) -> list[str]:
        """Return how the shards have changed since `saved`, in words. Raise `StateError` if a resume cannot go on."""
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
    """Return the seed for the random draws that a shard's `read` makes, when no `StatefulDataLoader` supplies one."""
    # A `Prefetcher`'s thread must not draw from the global generator, which the training loop is using.
    return 0 if running.reads_ahead else draw_seed(torch.default_generator)
