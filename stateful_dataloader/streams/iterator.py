"""The iterator of a `ShardedStream`, which reads one worker's shards for one epoch.

All of a stream's state is here, so none of it outlives an epoch. Samples flow in one direction:

    unread positions -> the open shard -> the shuffle buffer -> the caller

A *position* is a shard's place in the epoch's order of shards. Say that a worker has the positions 0, 4 and 8, a buffer
of 10, and shards of 100 samples. After it has yielded 150 samples, its state says: position 8 is unread, 59 samples
have been taken from the shard at position 4, and these 9 samples are in the buffer.

After a resume with another number of workers or ranks, a worker may also *inherit* shards that the saved run's workers
had begun. It finishes those before it opens an unread one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from ..checkpoint.shards import (
    RETURNED,
    Bookmark,
    Lag,
    WorkerShards,
    pack_ranges,
    progress_mark,
    returned_in,
    unpack_ranges,
)
from ..engine.messages import END
from ..engine.pools.heartbeat import report_progress
from ..errors import StateError
from ..protocols import Sharding
from .open_shard import OpenShard, new_bookmark, report_mismatch
from .shards import Cycle, CycleAssignment, EpochAssignment, Shards

# Constants of Knuth's 64-bit linear congruential generator, which picks the next sample from the shuffle buffer. It is
# used because its whole state is one integer, which is cheap to save.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407
_MASK = (1 << 64) - 1


class ShardIterator(Iterator[Any]):
    """An iterator over one worker's shards. Its state is a `WorkerShards`, which explains the saved fields.

    Args:
        share: Returns this worker's state at the start of the epoch, which lists the shards that it is to read.
        fit: Takes the `Sharding` (shard count, checksums and shuffle options) of a loaded state. Raises if the stream
            no longer matches it, and otherwise returns the `Sharding` with which to finish the saved epoch.
        hides_ranks: True if the shards are already divided among the ranks. The user's `read(shard)` is then not
            allowed to split a shard by rank again.
        cycle: Set if the stream is a source of a `Mixture`, which reads it repeatedly. Says which repetition this is.
    """

    _buffer: list[Any]
    _random: int

    def __init__(
        self,
        shards: Shards,
        sharding: Sharding,
        share: Callable[[], WorkerShards],
        fit: Callable[[Sharding], Sharding],
        hides_ranks: bool,
        cycle: Cycle | None = None,
    ) -> None:
        self._fit = fit
        self._hides_ranks = hides_ranks
        self._cycle = cycle
        self._shards = shards
        self._sharding = sharding
        self._shard_changes = 0  # how often a shard has begun or ended; the loader saves our state when this changes
        self._restore(share())
        # `share` is called again at the first `next()`, because some trainers call `set_epoch` after `iter()`, and the
        # epoch decides which shards this worker reads.
        self._late_share: Callable[[], WorkerShards] | None = share

    def __next__(self) -> Any:
        if self._late_share is not None:
            self._restore(self._late_share())
        if self._returned:  # Samples that were yielded for a batch that then failed are yielded again first.
            self._given += 1
            return self._returned.popleft()
        buffer = self._buffer
        size = self._sharding.buffer_size or 1
        while len(buffer) < size and self._advance():
            pass
        if not buffer:
            raise StopIteration
        if len(buffer) > 1:
            self._random = (self._random * _MULTIPLIER + _INCREMENT) & _MASK
            slot = self._random * len(buffer) >> 64
            buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        self._given += 1
        return buffer.pop()

    def state_dict(self) -> dict[str, Any]:
        current = None
        if self._reading and not self._reading.has_failed:
            current = self._reading.bookmark()
        share = WorkerShards(
            sharding=list(self._sharding),
            epoch=self._epoch,
            seed=self._seed,
            deal=self._resharding,
            redealt=self._is_resharded,
            started=self._started,
            given=self._given,
            random=self._random,
            current=current,
            inherited=list(self._inherited),
            unread=pack_ranges(self._unread),
            buffer=self._buffer[:],
        )
        return dict(share) | ({RETURNED: list(self._returned)} if self._returned else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        missing = [key for key in WorkerShards.__annotations__ if key not in state_dict]
        if missing:
            raise StateError(f"not the state of a ShardedStream's iterator: it lacks {missing}")
        self._sharding = self._fit(Sharding(*state_dict["sharding"]))
        self._restore(cast(WorkerShards, state_dict))

    def _take_back(self, samples: list[Any]) -> None:
        """Take back the samples already yielded for a batch that then failed, to yield them again before any others."""
        self._returned.extendleft(reversed(samples))
        self._given -= len(samples)

    def _progress(self) -> tuple[int, int]:
        """Return how often a shard has begun or ended, and one number that encodes shards begun and samples yielded.

        The loader saves this iterator's state whenever the first number changes. A resume reads forward from that
        state, and compares the second number to verify that it has reached the same place.
        """
        return self._shard_changes, progress_mark(self._started, self._given)

    def _restore(self, share: WorkerShards) -> None:
        self._late_share = None
        self._epoch = share["epoch"]
        self._seed = share["seed"]
        self._resharding = share["deal"]
        self._is_resharded = share["redealt"]
        self._started = share["started"]
        self._given = share["given"]
        self._random = share["random"]
        self._inherited = deque(share["inherited"])
        self._unread = deque(unpack_ranges(share["unread"]))
        self._buffer = list(share["buffer"])
        self._returned = deque(returned_in(share))
        self._assignment: EpochAssignment | CycleAssignment = EpochAssignment(self._sharding, self._epoch)
        if self._cycle is not None:
            self._assignment = CycleAssignment(self._sharding, self._epoch, self._cycle)
        self._reading = self._reading_at(share["current"])

    def _reading_at(self, bookmark: Bookmark | None) -> OpenShard | None:
        """Return the shard that continues from the saved place `bookmark`, or None if there is no place or shard."""
        index = None if bookmark is None else self._assignment.shard_at(bookmark["position"])
        if bookmark is None or index is None:
            return None
        is_shared = self._assignment.readers_per_shard > 1
        return OpenShard(self._shards, index, bookmark, self._hides_ranks, is_shared)

    def _advance(self) -> bool:
        """Read one sample into the shuffle buffer, or else end or begin a shard. Return False if no shard is left."""
        reading = self._reading
        if reading is None:
            return self._start_next()
        sample = END if reading.has_failed else reading.next()
        if sample is END:
            self._reading = None
            self._shard_changes += 1
        elif self._assignment.keeps(reading.index, reading.taken):
            self._buffer.append(sample)
        return True

    def _start_next(self) -> bool:
        """Begin the next shard, and return False if there is none.

        After a resume with another number of workers or ranks, `_inherited` has shards that the saved run's workers had
        begun. They come before unread ones.
        """
        if self._inherited:
            # An entry is either a `Bookmark`, a place in one shard, or a `Lag` (with the key "share"): the whole state
            # of a worker that had read on since it was saved, and so must first be replayed.
            entry: Any = self._inherited[0]
            self._reading = self._catch_up(entry) if "share" in entry else self._reading_at(entry)
            self._inherited.popleft()
        elif self._unread:
            run = self._unread.popleft()
            if len(run) > 1:
                self._unread.appendleft(run[1:])
            self._reading = self._reading_at(new_bookmark(run[0], self._assignment.seed_at(run[0], self._seed)))
        else:
            return False
        self._started += 1
        self._shard_changes += 1
        return True

    def _catch_up(self, lag: Lag) -> OpenShard | None:
        """Take over the work of a saved run's worker that had yielded more samples since its state was last saved.

        Rebuild that worker's iterator from the state, `lag["share"]`, and discard samples until it has yielded
        `lag["given"]` in all. Then add its buffered samples to this iterator's, and return the shard that it has open.
        """
        old = ShardIterator(self._shards, self._sharding, lambda: lag["share"], self._fit, self._hides_ranks)
        while old._given < lag["given"] and next(old, END) is not END:
            report_progress()
        if old._given < lag["given"] or old._inherited or old._unread:
            report_mismatch("the shards that a saved worker was reading have other lengths than they had")
        self._buffer += [*old._returned, *old._buffer]
        # `old` normally has no shards left to begin. It can have some if resume="best_effort" let the mismatch above
        # pass.
        self._inherited += old._inherited
        self._unread += old._unread
        return old._reading
