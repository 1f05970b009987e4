"""What a load does to the dataset and the sampler in the trainer's process.

Workers get their states only at the first `next()`. But a script may read or change its own objects straight after the
load, so `restore_objects` restores those at once where it can:

    loader.load_state_dict(state)     # Saved after epoch 2. The sampler gets its state, and `set_epoch(2)` again.
    sampler.weights = new_weights     # This changes the restored sampler, and no later restore overwrites it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...checkpoint.generators import GLOBAL_NAMES, GlobalGenerators
from ...checkpoint.records import Checkpoint, EpochState
from ...errors import StateError
from .builder import EpochBuilder
from .user_objects import UserObjects

_OTHER_DATA = "{0} has other items, or another order, than when the state was saved"
_REFUSAL = (
    "the state does not fit this dataset: {0}, so its indices would mean other samples. Give random_split a seeded "
    'generator, sort lists of files, and build them before the load; or pass resume="best_effort" to go on regardless'
)


def restore_objects(
    checkpoint: Checkpoint, chosen: dict[str, int], builder: EpochBuilder, verifies: bool = False
) -> None:
    """Restore the dataset and the samplers in the trainer's process. If that fails, put them back and raise.

    `chosen` has the epoch numbers that the user set on those objects before the load, which override the saved ones.
    With `verifies`, also check that the dataset has the same items as at the save. The global random generators stay as
    they are, even if a `load_state_dict` sets them.
    """
    objects = builder.objects
    state = checkpoint.state
    epochs_before = objects.epochs.upcoming()
    touched = (objects.dataset, objects.sampler) if state.finished or state.config.main_dataset_state else ()
    snapshots_before = [(user, user.try_capture()) for user in touched]
    private_before = objects.generators.read()
    with GlobalGenerators().kept():
        try:
            objects.generators.expect(checkpoint.rng.generators)
            objects.dataset.adapters.write_shard_orders(checkpoint.shard_orders)
            objects.epochs.lift()
            for call in checkpoint.rng.drawing_calls:
                objects.epochs.note_draws(*call)
            repeats_set_epoch = verifies and state.finished and state.config.announce_epoch
            if state.finished and (objects.has_state() or not repeats_set_epoch):
                objects.epochs.write(state.config.object_epochs)  # The epoch's last batches may be replayed below.
            objects.dataset.settle(state.config.main_dataset_state, present_generators=GLOBAL_NAMES)
            if state.finished:
                _restore_between_epochs(state, builder)
            # If the saved run had already called `set_epoch` for the next epoch, a restored object may have that number
            # but lack the call's other effects. So call `set_epoch` for the finished epoch, and then for the next.
            has_moved_on = state.finished and checkpoint.object_epochs != state.config.object_epochs
            if repeats_set_epoch or has_moved_on or checkpoint.object_epochs.items() - objects.epochs.read().items():
                with loaded_states_kept(state, objects):
                    if state.finished:  # Rebuild what that epoch's `set_epoch` had set up, such as a shuffled list.
                        with objects.generators.kept():
                            objects.epochs.write(state.config.object_epochs, even_if_set=repeats_set_epoch)
                    objects.epochs.write(checkpoint.object_epochs)
            if verifies and checkpoint.identity.first:
                verify_identity(checkpoint, builder)
            objects.epochs.write(chosen)
        except Exception as error:
            if touched and objects.sampler.attributes is not None:
                objects.sampler.attributes.rewind()
            for user, snapshot in snapshots_before:
                with contextlib.suppress(Exception):
                    user.settle(snapshot)
            objects.epochs.write(epochs_before)
            objects.generators.load(private_before)
            objects.generators.expect(None)
            if isinstance(error, StateError | Warning):
                raise
            raise StateError(f"the dataset or the sampler refused its part of the state: {error!r}") from error
    objects.epochs.note()


def restore_iterated_objects(builder: EpochBuilder, checkpoint: Checkpoint, chosen: dict[str, int]) -> None:
    """Restore only what iterating changes in this process: the sampler, and the dataset if there are no workers."""
    state = checkpoint.state._replace(config=checkpoint.state.config._replace(main_dataset_state=None))
    # With workers, iterating has not changed this process's dataset. So keep its state as it is, even if the restore
    # calls its `set_epoch`.
    with loaded_states_kept(EpochState(checkpoint.state.config), builder.objects):
        restore_objects(checkpoint._replace(state=state), chosen, builder)


@contextlib.contextmanager
def loaded_states_kept(state: EpochState, objects: UserObjects) -> Iterator[None]:
    """Let the block repeat a `set_epoch` of the saved run, without changing the states that the load has restored.

    Those states already hold the call's effect. A `set_epoch` that shuffles a list in place would shuffle it twice.
    """
    is_inline = state.finished and not state.config.num_workers
    sampler = state.finished and state.sampler and state.sampler.worker
    with contextlib.ExitStack() as stack:
        if state.config.main_dataset_state or (is_inline and state.workers and state.workers[0].user_state):
            stack.enter_context(objects.dataset.kept())
        if sampler and sampler.user_state:
            stack.enter_context(objects.sampler.kept())
        yield
        epochs = objects.epochs.read()
    objects.epochs.write(epochs)  # Putting the states back may have reverted the epoch numbers too.


def _restore_between_epochs(state: EpochState, builder: EpochBuilder) -> None:
    """Bring the sampler, and a dataset that has no workers, to where a finished epoch left them."""
    has_state = any(worker.user_state or worker.previous_epoch_tail or worker.first_uses for worker in state.workers)
    if reader := builder.make_reader(state.config, state.sampler):
        reader.resume()
    if has_state and not state.config.num_workers:
        workers = builder.make_workers(state.config)
        workers.start(state.workers, builder.epoch_start(state.config))
        workers.supervisor.await_start(None)


def is_restored_late(state: EpochState, builder: EpochBuilder) -> bool:
    """Whether the dataset's saved state is applied only at the first `next()`, and not by the load itself.

    That is so for a checkpoint from the middle of an epoch with `num_workers=0`.
    """
    return not (state.finished or state.config.num_workers) and builder.objects.dataset.has_state()


def verify_identity(checkpoint: Checkpoint, builder: EpochBuilder) -> None:
    """Raise if the saved indices would mean other samples here. The dataset's state must have been restored."""
    if (path := builder.objects.identity.differing(checkpoint.identity)) is None:
        return
    if builder.settings.resume != "best_effort":
        raise StateError(_REFUSAL.format(_OTHER_DATA.format(path)))
    builder.warn(f"This resume is not exact: {_OTHER_DATA.format(path)}.")
