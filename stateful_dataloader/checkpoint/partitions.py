"""The arithmetic of a partitioned stream: which rank runs which copy, and whose batch is next.

Each copy is a logical worker that knows nothing of ranks. So another world size only regroups the workers' states.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ranks import Rank
from .records import Checkpoint
from .witnesses import Witnesses
from .worker_state import WorkerState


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
    witnesses = []
    for copy in copies:
        old_number, old_rank = divmod(copy, len(ranks))
        old = ranks[old_rank].state
        is_alike = old.workers and old.finished == first.state.finished  # Otherwise it has yet to begin this epoch.
        workers.append(old.workers[old_number] if is_alike else WorkerState(ended=first.state.finished))
        witnesses.append(old.witnesses[old_number] if is_alike and old_number < len(old.witnesses) else Witnesses())
    if first.state.finished:  # Only a mixture's counts are left in them.
        kept = tuple(workers) if any(worker.tallies for worker in workers) else ()
        return first._replace(state=first.state._replace(config=config, workers=kept, witnesses=()))
    batches = sum(max(0, worker.steps - worker.ended) for worker in workers)
    state = first.state._replace(
        config=config,
        workers=tuple(workers),
        turn=next_turn(workers),
        batches=batches,
        samples=batches * (config.batch_size or 1),
        witnesses=tuple(witnesses),
    )
    return first._replace(state=state)
