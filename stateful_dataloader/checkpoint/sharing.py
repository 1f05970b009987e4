"""The arithmetic of sharing an epoch's global order among ranks, and of sharing the rest of it again.

A *position* counts one rank's samples, and a *place* counts the global order's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..ranks import Rank
from .check_batches import CheckBatches
from .records import Checkpoint, Remaining, SamplerState
from .worker_state import WorkerState


class RankSlice(NamedTuple):
    """One rank's share of what remains: every `world_size`-th sample, starting at `rank`."""

    remaining: Remaining
    length: int  # of the global order
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    is_padded: bool = True

    @property
    def total(self) -> int:
        """Over all ranks."""
        return len(self.remaining.holes) + self.length - self.remaining.start

    @property
    def size(self) -> int:
        if self.drop_last:
            return self.total // self.world_size
        if not self.is_padded:
            return len(range(self.rank, self.total, self.world_size))
        return -(-self.total // self.world_size)

    def places(self, positions: Sequence[int]) -> Sequence[int]:
        """Where this rank's positions lie in the global order. Padding wraps round to its start."""
        step = self.world_size
        if isinstance(positions, range) and not self.remaining.holes:
            first = self.remaining.start + self.rank
            places = range(first + positions.start * step, first + positions.stop * step, step)
            if not places or places[-1] < self.length:
                return places
        return [self.place_of(position * step + self.rank) % self.length for position in positions]

    def place_of(self, offset: int) -> int:
        """`offset` counts the remaining samples of all ranks."""
        holes = self.remaining.holes
        if offset < len(holes):
            return holes[offset]
        return self.remaining.start + offset - len(holes)


def remaining_after(ranks: Sequence[SamplerState], length: int) -> Remaining:
    """What is left of the global order, given every rank's state in rank order."""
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


# The arithmetic of a partitioned stream: which rank runs which copy, and whose batch is next.
#
# Each copy is a logical worker that knows nothing of ranks. So another world size only regroups the workers' states.


def copies_of(rank: Rank, count: int) -> range:
    """The copies that a rank's workers are, in the order of their numbers."""
    return range(rank.rank, count, rank.world_size)


def next_turn(workers: Sequence[WorkerState]) -> int:
    """The worker that has the earliest global batch. An ended one only if all have ended."""
    places = [(worker.ended, worker.steps) for worker in workers]
    return places.index(min(places))


def repartition(ranks: Sequence[Checkpoint], here: Rank) -> Checkpoint:
    """This rank's checkpoint, from those of every rank of another world size."""
    first = next((checkpoint for checkpoint in ranks if not checkpoint.state.finished), ranks[0])
    copies = copies_of(here, first.signature.partitions)
    config = first.state.config._replace(num_workers=len(copies))
    workers = []
    check_batches = []
    for copy in copies:
        old_number, old_rank = divmod(copy, len(ranks))
        old = ranks[old_rank].state
        is_alike = old.workers and old.finished == first.state.finished  # Otherwise it has yet to begin this epoch.
        workers.append(old.workers[old_number] if is_alike else WorkerState(ended=first.state.finished))
        check_batches.append(
            old.check_batches[old_number] if is_alike and old_number < len(old.check_batches) else CheckBatches()
        )
    if first.state.finished:  # Only a mixture's counts are left in them.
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
