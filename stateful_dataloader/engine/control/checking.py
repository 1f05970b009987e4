"""Checks a loaded checkpoint whose epoch has no batch left, by making one of that epoch's batches again.

In mid-epoch, each worker makes that check as it resumes. Here none will resume, so workers are started just to check:

    loader.load_state_dict(state)       # Saved after epoch 2. A worker makes a batch of epoch 2, and is stopped.
    for batch in loader: ...            # Epoch 3 begins as it would have without the check.

`engine/worker/self_check.py` makes and compares the batch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...checkpoint.check_batches import for_next_epoch
from ...checkpoint.generators import GlobalGenerators
from ...checkpoint.records import Checkpoint, EpochState
from ...checkpoint.worker_state import WorkerState
from ...errors import logger
from ..messages import Check, FinishedEpoch
from ..worker.self_check import lacks_start_of_sources
from .builder import EpochBuilder
from .restoring import loaded_states_kept
from .user_objects import UserObjects


def check_between_epochs(checkpoint: Checkpoint, builder: EpochBuilder) -> None:
    """Test that a checkpoint whose epoch has no batch left resumes exactly.

    One batch of that epoch, and the sampler's first indices, are made again and compared with the saved run's.
    """
    settings, objects, rng = builder.settings, builder.objects, builder.rng
    state = checkpoint.state
    config = state.config
    if state.is_before_first_epoch or not settings.checks_itself:
        return
    if objects.dataset.adapters.starts_together():
        logger.warning("This resume is not checked, because no worker can read this stream alone.")
        return
    saved = state.workers[0].user_state if state.workers else None
    finished = FinishedEpoch(config.workers_carry_over, saved, _may_lack_set_epoch(checkpoint, objects))
    check_batches = for_next_epoch(state.check_batches, config.workers_carry_over)
    has_other_batches = settings.is_stream and config.batch_size != settings.batch_size
    # Skip the check for a stateful stream without snapshots: to make this epoch's first batch again, it would have to
    # read the whole previous epoch.
    is_far_back = settings.is_stream and not settings.snapshot_every_n_steps and objects.dataset.has_state()
    rng.load_records(checkpoint.rng)
    with rng.kept(), GlobalGenerators().kept(), _in_saved_epoch(state, objects):
        try:
            if reader := builder.make_reader(config, state.sampler):
                reader.check_first_batch(is_left=state.finished or checkpoint.early_exit is not None)
            if check_batches.first is None or has_other_batches or is_far_back:
                return
            with contextlib.closing(builder.make_workers(config)) as workers:
                idle = [WorkerState(ended=True)] * max(1, config.num_workers)
                epoch = builder.epoch_start(config)._replace(trainer_waits=True)
                workers.start(idle, epoch, checks=[Check(check_batches, finished)])
                workers.supervisor.await_start(settings.timeout or None)
        except Warning:  # The script has turned warnings into errors.
            raise
        except Exception as error:  # If the error is real, the next epoch will meet it again and raise it.
            logger.warning("This resume is not checked: making a batch again raised %r", error)


def log_if_sources_have_moved(state: EpochState, objects: UserObjects) -> None:
    """Log a warning if `state` is from before a pipeline's first batch, but this process has already read from it."""
    if objects.dataset.was_iterated and lacks_start_of_sources(objects.dataset, next(iter(state.workers), None)):
        logger.warning(
            "This resume may not be exact: the pipeline has been read, and the state is from before its first batch. "
            "If a source keeps its position from epoch to epoch, such a state needs a newly built pipeline."
        )


@contextlib.contextmanager
def _in_saved_epoch(state: EpochState, objects: UserObjects) -> Iterator[None]:
    """Set the dataset and the samplers to the epoch of `state` for the block, if they have moved on from it."""
    saved = state.config.object_epochs
    has_moved_on = not saved.items() <= objects.epochs.read().items()
    with loaded_states_kept(state, objects) if has_moved_on else contextlib.nullcontext(), objects.epochs.kept():
        objects.epochs.write(saved)
        yield


def _may_lack_set_epoch(checkpoint: Checkpoint, objects: UserObjects) -> bool:
    """Whether the saved run may have called the dataset's `set_epoch` in a way that the load has not repeated."""
    state = checkpoint.state
    # A load in mid-epoch does not call `set_epoch` if the dataset already has the right epoch number. But that number
    # may have come from its `load_state_dict`, or from a call before the load that drew other random numbers.
    is_in_state = checkpoint.rng.has_set_epoch and objects.dataset.has_state()
    if not state.finished and (checkpoint.rng.before_set_epoch or is_in_state):
        return objects.epochs.dataset_has_set_epoch()
    # The saved run called `set_epoch` for a later epoch, but never for this one. The load has repeated the later call,
    # and cannot take the dataset back to how it was before any call.
    if not state.config.announce_epoch and checkpoint.object_epochs != state.config.object_epochs:
        return objects.epochs.dataset_has_set_epoch()
    # The saved run's `loader.set_epoch` for the next epoch drew random numbers. Its call for the saved epoch may have
    # drawn too, but the checkpoint has no record of those numbers.
    rng = checkpoint.rng
    if rng.before_set_epoch and all(call.epoch != state.config.epoch for call in rng.drawing_calls):
        return objects.epochs.dataset_has_set_epoch()
    # The script may have called `dataset.set_epoch` directly. The loader notices that only if the dataset's epoch
    # attribute changes. So it misses the call if there is no such attribute, or if the epoch is 0, the usual default.
    may_be_default = not (state.config.epoch or objects.dataset.starts_afresh())
    return any(shown is None or (may_be_default and not shown) for shown in objects.epochs.untold_in_dataset().values())
