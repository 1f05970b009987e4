"""Turns an epoch's state as of its last batch, the *committed* state, into the state to save. No loader is changed.

The trainer may have changed its own objects since that batch:

    batch = next(batches)
    dataset.difficulty = 2        # The snapshot that came with `batch` lacks this change.
    loader.state_dict()           # So a save adds fresh snapshots of the objects in this process.

A save also drops what only a running epoch needs, and records how an unfinished epoch was left.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...checkpoint import check_batches
from ...checkpoint.frozen import Frozen
from ...checkpoint.generators import States
from ...checkpoint.records import Checkpoint, EarlyExit, EpochState, SamplerState
from ...checkpoint.validation import forbid_replay
from ...checkpoint.worker_state import WorkerState, carry_over, trim
from ...errors import StateError
from ...protocols import read_epoch
from ..order import batching_of, without_users_indices
from ..settings import Settings
from ..user_state.embedded_generators import find_embedded
from ..user_state.state import UserState
from .epoch import Epoch
from .lifecycle import EpochStatus, LoaderStatus
from .resizing import resized
from .user_objects import UserObjects


def state_to_save(state: EpochState, objects_are_current: bool, settings: Settings, objects: UserObjects) -> EpochState:
    """Return `state` as it is to be saved. The live dataset and sampler are read only if `objects_are_current`."""
    if objects_are_current:
        state = _with_live_objects(state, settings, objects)
    if state.config.main_dataset_state and not state.finished:
        state = _with_main_dataset(state, objects.main_dataset_state(settings))
    if state.config.main_generators:
        state = _with_moved_main_generators(state, objects.dataset.private.read())
    return _trimmed(state)


def early_exit_to_save(
    epoch: Epoch, state: EpochState, loader: LoaderStatus, loaded: EarlyExit | None, objects: UserObjects
) -> EarlyExit | None:
    """If the loop left the epoch early, as by `break`, return a record of that. `loaded` is the last load's record."""
    if state.finished:
        return None
    names_later = loader.names_later_epoch(epoch.status)
    if epoch.status.awaits_iterator:
        return loaded and loaded._replace(is_over=loaded.is_over or names_later)
    return (
        early_exit_at(epoch, state, epoch.is_over or names_later, objects)
        if epoch.is_dropped or epoch.is_over
        else None
    )


def early_exit_at(epoch: Epoch, state: EpochState, is_over: bool, objects: UserObjects) -> EarlyExit:
    """Return the dataset and the sampler as the next epoch would find them, if this one is left at `state`.

    `state` must not have been through `state_to_save`. That function drops the record of a stream's last batches, which
    a resume must read again to get the stream into the same condition.
    """

    def as_the_next_epoch_finds(worker: WorkerState | None, user: UserState) -> WorkerState | None:
        may_have_attributes = user.attributes and (epoch.status.awaits_iterator or user.attributes.read())
        if worker is None or not (user.has_state() or may_have_attributes):
            return None
        # `iter()` alone may have changed the dataset or sampler. So even with no batch made, keep the worker's state as
        # `previous_epoch_tail`, which a resume replays.
        has_only_begun = worker.started and not worker.steps
        left = WorkerState(previous_epoch_tail=worker) if has_only_begun else carry_over(worker)
        present = user.try_capture() if epoch.status.objects_are_current and not epoch.is_ahead else None
        return trim(left._replace(ended=True, user_state=present or left.user_state))

    dataset = None if state.config.num_workers else next(iter(state.workers), None)
    return EarlyExit(
        is_over,
        dataset=as_the_next_epoch_finds(dataset, objects.dataset),
        sampler=as_the_next_epoch_finds(state.sampler and state.sampler.worker, objects.sampler),
    )


def checkpoint_in_the_past(
    present: Checkpoint, past: EpochStatus, epoch: Epoch, settings: Settings, objects: UserObjects
) -> Checkpoint:
    """Return the checkpoint as of an earlier batch of this epoch, which the user has chosen with `after_batch`.

    `past` is the epoch's status after that batch, and `present` is the checkpoint as of now.
    """
    state = state_to_save(epoch.put_back(past.state), False, settings, objects)
    # Later batches have had their sizes already, so keep the present record of those, with any change that is pending.
    latest = resized(epoch.status.state, settings) or epoch.status.state.config
    state = state._replace(config=state.config._replace(resizes=latest.resizes))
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
        # In mid-epoch, the loader draws from the user's `generator=` only when a `RandomSampler` runs out (`overrun`).
        # If that has not happened, any change since the earlier batch was made by the script, so save the present
        # state.
        if not overrun:
            given = {name: present.rng.generators[name] for name in epoch.rng.given.objects}
            rng = rng._replace(generators=rng.generators | given)
    return present._replace(state=state, skip=past.skip, rng=rng, early_exit=None)


def has_trainer_changed_objects(present: EpochState, committed: EpochState) -> bool:
    """Whether the script has changed its dataset or sampler since the last batch. `present` has fresh snapshots."""
    pairs = [] if present.config.num_workers else list(zip(present.workers, committed.workers, strict=False))
    if present.sampler and present.sampler.worker and committed.sampler and committed.sampler.worker:
        pairs.append((present.sampler.worker, committed.sampler.worker))
    for now, last in pairs:
        snapshot = now.present or now.user_state
        is_comparable = last.user_state and not last.steps_to_replay and not find_embedded(snapshot)
        if is_comparable and snapshot and not snapshot.matches(last.user_state):
            return True
    return False


def _with_live_objects(state: EpochState, settings: Settings, objects: UserObjects) -> EpochState:
    """Take new snapshots of a dataset or sampler that is exhausted, since the script may have changed it afterwards."""
    if state.finished:
        return _between_epochs(state, settings, objects)
    sampler = state.sampler
    if sampler and sampler.worker and sampler.worker.ended:
        return state._replace(sampler=sampler._replace(worker=_as_it_stands(objects.sampler, sampler.worker)))
    return state


def _with_main_dataset(state: EpochState, present: Frozen | None) -> EpochState:
    """Record a change that the trainer has made in mid-epoch to the dataset that workers are copied from.

    The change reaches only the next epoch's workers. This epoch's workers keep the dataset's old state, so that state
    is recorded for any worker that has yet to send a snapshot.
    """
    copied = state.config.main_dataset_state
    if present is None or present == copied:
        return state
    unreported = WorkerState()
    workers = tuple(WorkerState(user_state=copied) if worker == unreported else worker for worker in state.workers)
    return state._replace(config=state.config._replace(main_dataset_state=present), workers=workers)


def _with_moved_main_generators(state: EpochState, present: States) -> EpochState:
    """Keep only those of `config.main_generators` that a resume needs.

    They are the generators held by the main process's dataset, as they were when the epoch began. A resume needs one
    only if some worker has yet to start, and the generator has changed since then. `present` has their current states.
    """
    copied = state.config.main_generators
    is_needed = not state.finished and not all(worker.started for worker in state.workers)
    moved = {name: copied[name] for name in copied if is_needed and copied[name] != present.get(name)}
    return state._replace(config=state.config._replace(main_generators=moved))


def _trimmed(state: EpochState) -> EpochState:
    """Drop what a resume does not need."""
    sampler = state.sampler
    if sampler and sampler.worker:
        worker = trim(sampler.worker)
        own = sampler.check_batches and check_batches.to_save_for_sampler(sampler.check_batches, worker)
        sampler = without_users_indices(sampler._replace(worker=worker, check_batches=own))
    kept = check_batches.to_save(state.check_batches, state.workers, state.config.workers_carry_over, state.finished)
    return state._replace(sampler=sampler, workers=tuple(map(trim, state.workers)), check_batches=kept)


def require_snapshots(state: EpochState) -> None:
    """Raise `StateError` if taking a snapshot has failed for some worker, and it has no earlier one to fall back on."""
    for worker in (*state.workers, state.sampler and state.sampler.worker):
        if worker and worker.lacks_snapshot:
            raise StateError(
                f'no checkpoint can be taken: {worker.problem}. Make the state picklable, or pass resume="replay"'
            )


def foreseen_failures(checkpoint: Checkpoint, settings: Settings, objects: UserObjects) -> Iterator[str]:
    """Yield a warning for each way in which a resume from `checkpoint` is already known to be at risk."""
    for gap in objects.gaps():
        yield f"A resume from this state may not be exact: {gap}. Cover it in a state_dict(), or use seeded generators."
    if warning := objects.sampler.adapters.why_save_is_inexact():
        yield warning
    if settings.resume == "state":
        try:
            forbid_replay(checkpoint.state)
        except StateError as error:
            yield f"This state will not load: {error}."


def _between_epochs(state: EpochState, settings: Settings, objects: UserObjects) -> EpochState:
    """Reduce a finished epoch to what carries over into the next, with the dataset and sampler as they are now."""
    config = state.config
    workers = state.workers
    sampler = None
    seekable = None if settings.is_stream else batching_of(settings).seekable
    if not settings.is_stream and seekable is None:
        last = state.sampler or SamplerState()
        pull_size = last.pull_size if last.check_batches else None
        worker = _as_it_stands(objects.sampler, last.worker)
        sampler = SamplerState(worker=worker, pull_size=pull_size, check_batches=last.check_batches)
    elif state.sampler and state.sampler.length:
        # Keep the order's length: merging the ranks' states needs it if other ranks are still in this epoch.
        sampler = SamplerState(length=state.sampler.length)
    elif state.sampler and seekable and seekable.kind == "sampled":
        # For a `WeightedRandomSampler` or the like, a resume draws this epoch's order again, to check that its weights
        # or indices are the same.
        sampler = SamplerState(generator=state.sampler.generator, fingerprint=state.sampler.fingerprint)
    if config.num_workers:
        config = config._replace(main_dataset_state=objects.main_dataset_state(settings))
        if not (config.persistent or any(worker.lacks_snapshot for worker in workers)):
            workers = tuple(WorkerState(ended=True, steps=worker.steps, tallies=worker.tallies) for worker in workers)
            workers = workers if any(worker.tallies for worker in workers) else ()
    elif settings.resume != "replay" and (workers or settings.snapshot_every_n_steps):
        workers = (_as_it_stands(objects.dataset, workers[0] if workers else None),)
    return EpochState(config, sampler, workers, finished=True, check_batches=state.check_batches)


def _as_it_stands(user: UserState, worker: WorkerState | None) -> WorkerState:
    """Return `worker`, whose epoch is over, with a new snapshot of the dataset or sampler in `user` if possible."""
    snapshot = user.try_capture()
    if worker is None or (snapshot is not None and not worker.ended):
        return WorkerState(ended=True, user_state=snapshot, first_uses=user.first_uses or None)
    if snapshot is None:
        return worker
    # Record the object's present epoch, since the script may already have called `set_epoch` for the next. A resume
    # repeats that call, and skips `load_state_dict` if the object then equals the snapshot.
    epoch = read_epoch(user.target) if user.has_own_state() else worker.epoch
    return worker._replace(user_state=snapshot, epoch=epoch)
