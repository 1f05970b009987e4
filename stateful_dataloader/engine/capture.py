"""Adds to an epoch's state what has happened to the user's objects since its last batch. It disturbs nothing."""

from __future__ import annotations

from collections.abc import Collection

from torch.utils.data import ConcatDataset, Subset

from ..checkpoint.frozen import Frozen
from ..checkpoint.records import EpochState, SamplerState
from ..checkpoint.worker_state import WorkerState, trim
from ..errors import StateError
from ..protocols import is_stateful
from .order import batching_of
from .settings import Settings
from .user_objects import UserObjects
from .worker.held_generators import find_held
from .worker.user_state import UserState


def state_to_save(
    state: EpochState, objects_are_current: bool, unseen: Collection[str], settings: Settings, objects: UserObjects
) -> EpochState:
    """`unseen` are the program's generators that nothing has been seen to use."""
    if objects_are_current:
        state = _with_live_objects(state, settings, objects)
    if state.config.main_dataset_state and not state.finished:
        state = _with_main_dataset(state, objects.main_dataset_state(settings))
    return _trimmed(state, unseen)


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


def _trimmed(state: EpochState, unseen: Collection[str]) -> EpochState:
    sampler = state.sampler
    if sampler and sampler.worker:
        sampler = sampler._replace(worker=trim(sampler.worker, unseen))
    if state.config.num_workers:
        unseen = ()  # Workers have generators of their own under the same names.
    return state._replace(sampler=sampler, workers=tuple(trim(worker, unseen) for worker in state.workers))


def generators_held_at_first(state: EpochState) -> set[str]:
    """Before the first epoch no draw has been watched, so the dataset's state alone tells which ones it uses."""
    if not state.is_before_first_epoch or state.config.num_workers:
        return set()
    return {held.name for worker in state.workers for held in find_held(worker.user_state)}


def is_shuffle_due(state: EpochState, settings: Settings) -> bool:
    """Without workers, torch's samplers draw at the first `next()`, from the global generator if they have none."""
    if state.finished or state.sampler is None or state.sampler.fingerprint is not None or state.batches:
        return False
    batching = batching_of(settings)
    return batching.seekable is not None and batching.seekable.draws and batching.sampler.generator is None


def require_snapshots(state: EpochState) -> None:
    for worker in (*state.workers, state.sampler and state.sampler.worker):
        if worker and worker.lacks_snapshot:
            raise StateError(
                f'no checkpoint can be taken: {worker.problem}. Make the state picklable, or pass resume="replay"'
            )


def hidden_state_warning(settings: Settings) -> str | None:
    if settings.is_stream or is_stateful(settings.dataset) or not _wraps_state(settings.dataset):
        return None
    return (
        f"The dataset's state is not saved: {type(settings.dataset).__name__} hides the state_dict() of what it "
        "wraps. Subclass it, and forward state_dict() and load_state_dict()."
    )


def _wraps_state(dataset: object) -> bool:
    if isinstance(dataset, Subset):
        inner = [dataset.dataset]
    elif isinstance(dataset, ConcatDataset):
        inner = dataset.datasets
    else:
        return False
    return any(is_stateful(part) or _wraps_state(part) for part in inner)


def _between_epochs(state: EpochState, settings: Settings, objects: UserObjects) -> EpochState:
    config = state.config
    workers = state.workers
    sampler = None
    if not settings.is_stream and batching_of(settings).seekable is None:
        sampler = SamplerState(worker=_as_it_stands(objects.sampler, state.sampler and state.sampler.worker))
    if config.num_workers:
        config = config._replace(main_dataset_state=objects.main_dataset_state(settings))
        if not (config.persistent or any(worker.lacks_snapshot for worker in workers)):
            workers = ()
    elif settings.resume != "replay" and (workers or settings.snapshot_every_n_steps):
        workers = (_as_it_stands(objects.dataset, workers[0] if workers else None),)
    return EpochState(config, sampler, workers, finished=True)


def _as_it_stands(user: UserState, worker: WorkerState | None) -> WorkerState:
    snapshot = user.try_capture()
    if worker is None or (snapshot is not None and not worker.ended):
        return WorkerState(ended=True, user_state=snapshot)
    if snapshot is None:
        return worker
    return worker._replace(user_state=snapshot)
