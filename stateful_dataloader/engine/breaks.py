"""An epoch that was left early, as the next epoch is to find it."""

from __future__ import annotations

from ..checkpoint.records import EpochState, Left, SamplerState
from ..checkpoint.worker_state import WorkerState, carry_over, trim
from .user_objects import UserObjects
from .worker import UserState


def left_at(state: EpochState, is_over: bool, objects: UserObjects, objects_are_current: bool) -> Left:
    """`state` has not been trimmed for saving, and so can still give each object the tail that leads up to it."""

    def local(worker: WorkerState | None, user: UserState) -> WorkerState | None:
        if worker is None or not user.has_state():
            return None
        has_only_begun = worker.started and not worker.steps  # `iter()` alone may have changed it
        left = WorkerState(previous_epoch_tail=worker) if has_only_begun else carry_over(worker)
        present = user.try_capture() if objects_are_current else None
        return trim(left._replace(ended=True, user_state=present or left.user_state))

    dataset = None if state.config.num_workers else next(iter(state.workers), None)
    return Left(
        is_over, False, local(dataset, objects.dataset), local(state.sampler and state.sampler.worker, objects.sampler)
    )


def after_break(state: EpochState, left: Left) -> EpochState:
    """A state between epochs. Persistent workers in `state` have made the batches that they had been asked for."""
    config = state.config
    if config.num_workers:
        workers = tuple(carry_over(worker)._replace(ended=True) for worker in state.workers if config.persistent)
    else:
        workers = (left.dataset or WorkerState(ended=True),)
    return EpochState(config, left.sampler and SamplerState(worker=left.sampler), workers, finished=True)
