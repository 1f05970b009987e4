"""An epoch that was left early, as the next epoch is to find it."""

from __future__ import annotations

from ..checkpoint.frozen import Frozen
from ..checkpoint.records import EpochState, SamplerState
from ..checkpoint.worker_state import WorkerState, carry_over
from .user_objects import UserObjects
from .worker import UserState


def after_break(state: EpochState, objects: UserObjects, objects_are_current: bool) -> EpochState:
    """A state between epochs. `state` has not been trimmed for saving, and so can still give each worker a tail."""

    def local(worker: WorkerState, user: UserState) -> WorkerState:
        if not user.has_state():
            return WorkerState(ended=True)
        has_only_begun = worker.started and not worker.steps  # `iter()` alone may have changed it
        left = WorkerState(previous_epoch_tail=worker) if has_only_begun else carry_over(worker)
        present = user.try_capture() if objects_are_current else _latest_snapshot(worker)
        return left._replace(ended=True, user_state=present or left.user_state)

    config = state.config
    sampler = None
    if state.sampler and state.sampler.worker:
        sampler = SamplerState(worker=local(state.sampler.worker, objects.sampler))
    if config.num_workers:
        workers = [carry_over(worker)._replace(ended=True) for worker in state.workers if config.persistent]
    else:
        workers = [local(worker, objects.dataset) for worker in state.workers]
    return EpochState(config, sampler, tuple(workers), finished=True)


def _latest_snapshot(worker: WorkerState) -> Frozen | None:
    """It has what the trainer has changed, which no tail brings back."""
    return worker.present or (worker.user_state if worker.mid_epoch and not worker.steps_to_replay else None)
