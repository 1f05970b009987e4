"""Works through one worker's share of an epoch. All of a stream's state is here, so none outlives an epoch."""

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
from .dealing import Cycle, CycleDeal, EpochDeal
from .reading import Reading, mismatch, start_of
from .shards import Shards

# Knuth's 64-bit linear congruential generator, whose whole state is one number in a snapshot.
_MULTIPLIER = 6364136223846793005
_INCREMENT = 1442695040888963407
_MASK = (1 << 64) - 1


class ShardIterator(Iterator[Any]):
    """Each sample of its shards is unread, in the buffer or given, and its state says which."""

    _buffer: list[Any]
    _random: int

    def __init__(
        self,
        shards: Shards,
        sharding: Sharding,
        share: Callable[[], WorkerShards],
        fit: Callable[[Sharding], Sharding],
        cycle: Cycle | None = None,
    ) -> None:
        """`fit` checks a loaded state's sharding, and gives the one to finish its epoch with."""
        self._fit = fit
        self._cycle = cycle
        self._shards = shards
        self._sharding = sharding
        self._milestone = 0  # The loader takes a snapshot whenever this moves: as a shard begins or ends.
        self._take_up(share())
        # Asked again at the first sample, because some trainers call `set_epoch` after `iter`.
        self._late_share: Callable[[], WorkerShards] | None = share

    def __next__(self) -> Any:
        if self._late_share is not None:
            self._take_up(self._late_share())
        if self._returned:
            self._given += 1
            return self._returned.popleft()
        buffer = self._buffer
        size = self._sharding.buffer_size or 1
        while len(buffer) < size and self._read_on():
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
        if self._reading and not self._reading.is_spent:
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
        self._take_up(cast(WorkerShards, state_dict))

    def _take_back(self, samples: list[Any]) -> None:
        self._returned.extendleft(reversed(samples))
        self._given -= len(samples)

    def _progress(self) -> tuple[int, int]:
        return self._milestone, progress_mark(self._started, self._given)

    def _take_up(self, share: WorkerShards) -> None:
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
        self._deal: EpochDeal | CycleDeal = EpochDeal(self._sharding, self._epoch)
        if self._cycle is not None:
            self._deal = CycleDeal(self._sharding, self._epoch, self._cycle)
        self._reading = self._reading_at(share["current"])

    def _reading_at(self, bookmark: Bookmark | None) -> Reading | None:
        index = None if bookmark is None else self._deal.shard_at(bookmark["position"])
        if bookmark is None or index is None:
            return None
        return Reading(self._shards, index, bookmark, is_shared=self._deal.readers_of_a_row > 1)

    def _read_on(self) -> bool:
        """Take one step towards a fuller buffer, unless nothing is left."""
        reading = self._reading
        if reading is None:
            return self._start_next()
        sample = END if reading.is_spent else reading.next()
        if sample is END:
            self._reading = None
            self._milestone += 1
        elif self._deal.readers_of_a_row == 1 or self._deal.keeps(reading.index, reading.taken):
            self._buffer.append(sample)
        return True

    def _start_next(self) -> bool:
        if self._inherited:
            entry: Any = self._inherited[0]
            self._reading = self._catch_up(entry) if "share" in entry else self._reading_at(entry)
            self._inherited.popleft()
        elif self._unread:
            run = self._unread.popleft()
            if len(run) > 1:
                self._unread.appendleft(run[1:])
            self._reading = self._reading_at(start_of(run[0], self._deal.seed_at(run[0], self._seed)))
        else:
            return False
        self._started += 1
        self._milestone += 1
        return True

    def _catch_up(self, lag: Lag) -> Reading | None:
        """Bring an old worker to where it really stood, and take over its buffer and its open shard."""
        old = ShardIterator(self._shards, self._sharding, lambda: lag["share"], self._fit)
        while old._given < lag["given"] and next(old, END) is not END:
            report_progress()
        if old._given < lag["given"] or old._inherited or old._unread:
            mismatch("the shards that a saved worker was reading have other lengths than they had")
        self._buffer += [*old._returned, *old._buffer]
        self._inherited += old._inherited
        self._unread += old._unread
        return old._reading
