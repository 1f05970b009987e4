"""Adapts one rank's checkpoint of a framework's distributed sampler to another rank.

Accelerate and Fabric wrap a sampler in one that goes through the same order on every rank, and yields that rank's part.
They may save only rank 0's state. Its position holds for every rank, but the indices in it are rank 0's: the prefetched
ones, the spare batch, and those behind its checksums. So the other rank iterates its own sampler to the same position.
"""

from __future__ import annotations

from ..errors import StateError
from .records import Checkpoint, PullAgain, SamplerState
from .worker_state import rewound

_HAS_STATE = (
    "the state is from another rank, and its sampler has a state of its own that cannot be carried over. "
    "Save on every rank, and load each rank's own state"
)


def without_own_indices(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint` without the indices that its rank's sampler had yielded, or their checksums."""
    state = checkpoint.state
    sampler = state.sampler
    if not state.finished and sampler is not None and sampler.worker is not None:
        again = _from_epoch_start(sampler) if sampler.undelivered or state.spare else None
        worker = sampler.worker._replace(fingerprint=None)
        sampler = sampler._replace(worker=worker, undelivered_indices=None, pull_again=again)
    return checkpoint._replace(state=state._replace(sampler=sampler, spare=None)).without_check_batches()


def _from_epoch_start(sampler: SamplerState) -> PullAgain:
    """Return what makes the sampler yield this epoch's indices again, as far as it had, with the same random draws."""
    worker = sampler.worker
    assert worker is not None
    first = sampler.check_batches and sampler.check_batches.first
    start = (first and first.before) if worker.ended else worker
    if not start or start.mid_epoch:
        raise StateError(_HAS_STATE)
    draws = [*(worker.draws or [first.draws if first else {}]), *[{}] * worker.steps][: worker.steps]
    draws[0] = start.generators | draws[0]
    return PullAgain(rewound(start), 0, tuple(draws), None)
