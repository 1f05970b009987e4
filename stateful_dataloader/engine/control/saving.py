"""Makes an epoch's committed state into one to save, and says what is wrong with it. It disturbs nothing."""

from __future__ import annotations

from collections.abc import Iterator

from ...checkpoint import check_batches
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States
from ...checkpoint.records import Checkpoint, EarlyExit, EpochState, SamplerState
from ...checkpoint.validation import forbid_replay
from ...checkpoint.worker_state import WorkerState, carry_over, trim
from ...errors import StateError
from ..order import batching_of, without_users_indices
from ..settings import Settings
from ..user_state.embedded_generators import find_held
from ..user_state.state import UserState
from .epoch import Epoch
from .lifecycle import EpochStatus, LoaderStatus
from .user_objects import UserObjects

_CHANGED_SINCE = (
    "A resume from this state will not be exact: the trainer has changed the state of the dataset or the sampler since "
    "the last batch was fetched, and after_batch cannot hold that. Save at a step at which it changes nothing."
)


def state_to_save(state: EpochState, objects_are_current: bool, settings: Settings, objects: UserObjects) -> EpochState:
    if objects_are_current:
        state = _with_live_objects(state, settings, objects)
    if state.config.main_dataset_state and not state.finished:
        state = _with_main_dataset(state, objects.main_dataset_state(settings))
    if state.config.main_generators:
        state = _with_moved_main_generators(state, objects.dataset.private.read())
    return _trimmed(state)


def left_to_save(
    epoch: Epoch, state: EpochState, loader: LoaderStatus, loaded: EarlyExit | None, objects: UserObjects
) -> EarlyExit | None:
    """None unless the epoch was left early, in this run or in the one that was `loaded`."""
    if state.finished:
        return None
    names_later = loader.names_later_epoch(epoch.status)
    if epoch.status.awaits_iterator:
        return loaded and loaded._replace(is_over=loaded.is_over or names_later)
    return left_at(epoch, state, epoch.is_over or names_later, objects) if epoch.is_dropped or epoch.is_over else None


def left_at(epoch: Epoch, state: EpochState, is_over: bool, objects: UserObjects) -> EarlyExit:
    """`state` has not been trimmed for saving, and so can still give each object the tail that leads up to it."""

    def as_the_next_epoch_finds(worker: WorkerState | None, user: UserState) -> WorkerState | None:
        may_have_attributes = user.attributes and (epoch.status.awaits_iterator or user.attributes.read())
        if worker is None or not (user.has_state() or may_have_attributes):
            return None
        has_only_begun = worker.started and not worker.steps  # `iter()` alone may have changed it
        left = WorkerState(previous_epoch_tail=worker) if has_only_begun else carry_over(worker)
        present = user.try_capture() if epoch.status.objects_are_current and not epoch.is_ahead else None
        return trim(left._replace(ended=True, user_state=present or left.user_state))

    dataset = None if state.config.num_workers else next(iter(state.workers), None)
    return EarlyExit(
        is_over,
        dataset=as_the_next_epoch_finds(dataset, objects.dataset),
        sampler=as_the_next_epoch_finds(state.sampler and state.sampler.worker, objects.sampler),
    )


def in_the_past(
    present: Checkpoint, past: EpochStatus, epoch: Epoch, settings: Settings, objects: UserObjects
) -> Checkpoint:
    """`past` is the status as a fetch began."""
    state = state_to_save(epoch.put_back(past.state), False, settings, objects)
    now, then = (each.sampler and each.sampler.worker for each in (present.state, state))
    if (
        objects.sampler.attributes
        and state.sampler
        and now
        and now.present
        and then
        and not (then.present or then.ended)
    ):
        state = state._replace(sampler=state.sampler._replace(worker=then._replace(present=now.present)))
    rng = past.rng_before
    assert rng is not None
    if state.sampler is not None and state.sampler.fingerprint is not None and not state.sampler.overrun:
        overrun = present.state.finished or (present.state.sampler is not None and present.state.sampler.overrun)
        if not overrun:  # No fetch since has drawn from them, but the program may have.
            given = {name: present.rng.generators[name] for name in epoch.rng.given.objects}
            rng = rng._replace(generators=rng.generators | given)
    return present._replace(state=state, skip=past.skip, rng=rng, early_exit=None)


def lost_in_the_past(present: EpochState, committed: EpochState) -> Iterator[str]:
    """`present` has fresh snapshots of the objects in this process."""
    pairs = [] if present.config.num_workers else list(zip(present.workers, committed.workers, strict=False))
    if present.sampler and present.sampler.worker and committed.sampler and committed.sampler.worker:
        pairs.append((present.sampler.worker, committed.sampler.worker))
    for now, last in pairs:
        snapshot = now.present or now.user_state
        is_comparable = last.user_state and not last.steps_to_replay and not find_held(snapshot)
        if is_comparable and snapshot and not snapshot.matches(last.user_state):
            yield _CHANGED_SINCE


def _with_live_objects(state: EpochState, settings: Settings, objects: UserObjects) -> EpochState:
    """The user may have changed a dataset or a sampler that no worker is running."""
    if state.finished:
        return _between_epochs(state, settings, objects)
    sampler = state.sampler
    if sampler and sampler.worker and sampler.worker.ended:
        return state._replace(sampler=sampler._replace(worker=_as_it_stands(objects.sampler, sampler.worker)))
    return state


def _with_main_dataset(state: EpochState, present: Frozen | None) -> EpochState:
    """A change made in mid-epoch is for the next epoch's workers, and not for those that have yet to report."""
    copied = state.config.main_dataset_state
    if present is None or present == copied:
        return state
    unreported = WorkerState()
    workers = tuple(WorkerState(user_state=copied) if worker == unreported else worker for worker in state.workers)
    return state._replace(config=state.config._replace(main_dataset_state=present), workers=workers)


def _with_moved_main_generators(state: EpochState, present: States) -> EpochState:
    """Only a worker that has yet to report needs them as they were, and the checkpoint has them as they are."""
    copied = state.config.main_generators
    is_needed = not state.finished and not all(worker.started for worker in state.workers)
    moved = {name: copied[name] for name in copied if is_needed and copied[name] != present.get(name)}
    return state._replace(config=state.config._replace(main_generators=moved))


def _trimmed(state: EpochState) -> EpochState:
    sampler = state.sampler
    if sampler and sampler.worker:
        worker = trim(sampler.worker)
        own = (
            check_batches.of_worker(sampler.check_batches, worker)
            if sampler.check_batches and worker.mid_epoch
            else None
        )
        sampler = without_users_indices(sampler._replace(worker=worker, check_batches=own))
    kept = check_batches.to_save(state.check_batches, state.workers, state.config.workers_carry_over, state.finished)
    return state._replace(sampler=sampler, workers=tuple(map(trim, state.workers)), check_batches=kept)


def require_snapshots(state: EpochState) -> None:
    for worker in (*state.workers, state.sampler and state.sampler.worker):
        if worker and worker.lacks_snapshot:
            raise StateError(
                f'no checkpoint can be taken: {worker.problem}. Make the state picklable, or pass resume="replay"'
            )


def foreseen_failures(checkpoint: Checkpoint, settings: Settings, objects: UserObjects) -> Iterator[str]:
    """What can be told already about a resume from it."""
    for gap in objects.gaps():
        yield f"A resume from this state may not be exact: {gap}. Cover it in a state_dict(), or use seeded generators."
    if settings.resume == "state":
        try:
            forbid_replay(checkpoint.state)
        except StateError as error:
            yield f"This state will not load: {error}."


def _between_epochs(state: EpochState, settings: Settings, objects: UserObjects) -> EpochState:
    config = state.config
    workers = state.workers
    sampler = None
    if not settings.is_stream and batching_of(settings).seekable is None:
        sampler = SamplerState(worker=_as_it_stands(objects.sampler, state.sampler and state.sampler.worker))
    elif state.sampler and state.sampler.length:
        sampler = SamplerState(length=state.sampler.length)  # for a merge with ranks that are still in that epoch
    if config.num_workers:
        config = config._replace(main_dataset_state=objects.main_dataset_state(settings))
        if not (config.persistent or any(worker.lacks_snapshot for worker in workers)):
            workers = tuple(WorkerState(ended=True, steps=worker.steps, tallies=worker.tallies) for worker in workers)
            workers = workers if any(worker.tallies for worker in workers) else ()
    elif settings.resume != "replay" and (workers or settings.snapshot_every_n_steps):
        workers = (_as_it_stands(objects.dataset, workers[0] if workers else None),)
    return EpochState(config, sampler, workers, finished=True, check_batches=state.check_batches)


def _as_it_stands(user: UserState, worker: WorkerState | None) -> WorkerState:
    snapshot = user.try_capture()
    if worker is None or (snapshot is not None and not worker.ended):
        return WorkerState(ended=True, user_state=snapshot, first_uses=user.first_uses or None)
    if snapshot is None:
        return worker
    return worker._replace(user_state=snapshot)
