"""The arithmetic of splitting an epoch among ranks, and of splitting the rest of it again for another world size.

A distributed sampler has one global order. A *place* is an index into that order, and a *position* is an index into one
rank's share of it. With 10 samples on 2 ranks:

    rank 0 has the places 0, 2, 4, 6, 8, and has delivered 3 of them
    rank 1 has the places 1, 3, 5, 7, 9, and has delivered 2 of them
    remaining_after(...)    Remaining(start=6, holes=(5,)), which stands for the places 5, 6, 7, 8, 9
    RankSlice, on 3 ranks   rank 0 gets the places 5 and 8

A `Partitioned` stream is simpler. It runs a fixed number of copies of a dataset, each in a worker of its own. A copy's
state does not depend on its rank, so `repartition` only has to hand those states to the new ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ranks import Rank
from .batch_sizes import as_at_end
from .check_batches import CheckBatches
from .records import Checkpoint, Remaining, SamplerState
from .worker_state import WorkerState


class RankSlice(NamedTuple):
    """One rank's share of the remaining samples: every `world_size`-th one, starting at `rank`."""

    remaining: Remaining
    length: int  # the length of the global order
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    is_padded: bool = True

    @property
    def total(self) -> int:
        """How many samples remain for all ranks together."""
        return len(self.remaining.holes) + self.length - self.remaining.start

    @property
    def size(self) -> int:
        """How many samples this rank gets, including any padding."""
        if self.drop_last:
            return self.total // self.world_size
        if not self.is_padded:
            return len(range(self.rank, self.total, self.world_size))
        return -(-self.total // self.world_size)

    def places(self, positions: Sequence[int]) -> Sequence[int]:
        """Map offsets into this rank's share to offsets into all ranks' order. Padding wraps round to the start."""
        step = self.world_size
        if isinstance(positions, range) and not self.remaining.holes:
            first = self.remaining.start + self.rank
            places = range(first + positions.start * step, first + positions.stop * step, step)
            if not places or places[-1] < self.length:
                return places
        return [self.place_of(position * step + self.rank) % self.length for position in positions]

    def place_of(self, offset: int) -> int:
        """Return the index in the epoch's whole order of the `offset`-th remaining sample, counted over all ranks."""
        holes = self.remaining.holes
        if offset < len(holes):
            return holes[offset]
        return self.remaining.start + offset - len(holes)


def remaining_after(ranks: Sequence[SamplerState], length: int) -> Remaining:
    """Return what is left of a global order of `length` samples, given every rank's state in rank order."""
    world_size = len(ranks)
    before = ranks[0].remaining
    whole = RankSlice(before, length)
    furthest = max(state.pulled for state in ranks)
    behind = sorted(
        position * world_size + rank
        for rank, state in enumerate(ranks)
        for position in (*state.undelivered, *range(state.pulled, furthest))
    )
    reached = furthest * world_size
    holes = [whole.place_of(offset) for offset in behind if offset < whole.total]
    start = min(length, before.start + max(0, reached - len(before.holes)))
    return Remaining(start, (*holes, *before.holes[reached:]))


# Partitioned streams:


def copies_of(rank: Rank, count: int) -> range:
    """Return which of a `Partitioned` stream's `count` copies this rank runs. Worker `i` runs the `i`-th of them."""
    return range(rank.rank, count, rank.world_size)


def next_turn(workers: Sequence[WorkerState]) -> int:
    """Return the worker that delivers next: the first with the fewest batches, preferring any that has not ended."""
    places = [(worker.ended, worker.steps) for worker in workers]
    return places.index(min(places))


def repartition(ranks: Sequence[Checkpoint], here: Rank) -> Checkpoint:
    """Return the checkpoint of a `Partitioned` stream for the rank `here`, from those of all the saved ranks."""
    first = next((checkpoint for checkpoint in ranks if not checkpoint.state.finished), ranks[0])
    copies = copies_of(here, first.signature.partitions)
    config = first.state.config._replace(num_workers=len(copies), resizes=as_at_end(first.state.config.resizes))
    workers = []
    check_batches = []
    for copy in copies:
        old_number, old_rank = divmod(copy, len(ranks))
        old = ranks[old_rank].state
        # If this copy's old rank was between epochs while others were in mid-epoch, it had yet to begin their epoch.
        # The copy starts from scratch in that case.
        is_alike = old.workers and old.finished == first.state.finished
        workers.append(old.workers[old_number] if is_alike else WorkerState(ended=first.state.finished))
        check_batches.append(
            old.check_batches[old_number] if is_alike and old_number < len(old.check_batches) else CheckBatches()
        )
    # Between epochs, keep the workers' states only if they hold a `Mixture`'s counts of items read from each source.
    if first.state.finished:
        kept = tuple(workers) if any(worker.tallies for worker in workers) else ()
        return first._replace(state=first.state._replace(config=config, workers=kept, check_batches=()))
    batches = sum(max(0, worker.steps - worker.ended) for worker in workers)
    state = first.state._replace(
        config=config,
        workers=tuple(workers),
        turn=next_turn(workers),
        batches=batches,
        samples=batches * (config.batch_size or 1),
        check_batches=tuple(check_batches),
    )
    return first._replace(state=state)
