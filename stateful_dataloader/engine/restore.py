"""What a load does to the dataset and the sampler in this process, and what it checks before the first batch.

Workers get their states only as the first batch is asked for. But a script may look at its own objects straight after
`load_state_dict`, or change them, so those are restored at once if the state is from between two epochs.
"""

from __future__ import annotations

import contextlib

from ..checkpoint.generators import GLOBAL_NAMES, GlobalGenerators
from ..checkpoint.records import Checkpoint, EpochState
from ..checkpoint.witnesses import for_next_epoch
from ..checkpoint.worker_state import WorkerState
from ..errors import StateError, logger
from .assembly import Assembly
from .messages import Check

_OTHER_DATA = "{0} has other items, or another order, than when the state was saved"
_REFUSAL = (
    "the state does not fit this dataset: {0}, so its indices would mean other samples. Give random_split a seeded "
    'generator, sort lists of files, and build them before the load; or pass resume="best_effort" to go on regardless'
)


def restore_objects(checkpoint: Checkpoint, chosen: dict[str, int], assembly: Assembly, verifies: bool = False) -> None:
    """`chosen` are epochs that the user set before the load, which win over the saved ones.

    On failure all is put back. The program's generators stay as they are, whatever the objects' states hold.
    """
    objects = assembly.objects
    state = checkpoint.state
    epochs_before = objects.epochs.upcoming()
    touched = (objects.dataset, objects.sampler) if state.finished or state.config.main_dataset_state else ()
    snapshots_before = [(user, user.try_capture()) for user in touched]
    private_before = objects.generators.read()
    with GlobalGenerators().kept():
        try:
            objects.generators.expect(checkpoint.rng.generators)
            objects.dataset.adapters.write_orders(checkpoint.shard_orders)
            objects.epochs.lift()
            objects.dataset.settle(state.config.main_dataset_state, present_generators=GLOBAL_NAMES)
            if state.finished:
                objects.epochs.write(state.config.object_epochs)
                _restore_between_epochs(state, assembly)
            if verifies and checkpoint.identity.first:
                objects.epochs.write(checkpoint.object_epochs)  # The dataset's lists may follow its epoch.
                verify_identity(checkpoint, assembly)
            objects.epochs.write(checkpoint.object_epochs | chosen)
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


def _restore_between_epochs(state: EpochState, assembly: Assembly) -> None:
    """Bring the sampler, and a dataset that has no workers, to where a finished epoch left them."""
    has_state = any(worker.user_state or worker.previous_epoch_tail or worker.first_uses for worker in state.workers)
    if reader := assembly.make_reader(state.config, state.sampler):
        reader.resume()
    if has_state and not state.config.num_workers:
        workers = assembly.make_workers(state.config)
        workers.start(state.workers, assembly.epoch_start(state.config))
        workers.supervisor.await_start(None)


def is_restored_late(state: EpochState, assembly: Assembly) -> bool:
    """In mid-epoch, a dataset without workers gets its state only as the first batch is asked for."""
    return not (state.finished or state.config.num_workers) and assembly.objects.dataset.has_state()


def verify_identity(checkpoint: Checkpoint, assembly: Assembly) -> None:
    """That the saved indices mean the same samples here. The dataset's state must have been restored."""
    if (path := assembly.objects.identity.differing(checkpoint.identity)) is None:
        return
    if assembly.settings.resume != "best_effort":
        raise StateError(_REFUSAL.format(_OTHER_DATA.format(path)))
    assembly.warn(f"This resume is not exact: {_OTHER_DATA.format(path)}.")


def check_between_epochs(checkpoint: Checkpoint, assembly: Assembly) -> None:
    """Make a batch of an epoch that is over again, on workers that are started for that alone."""
    settings, epochs, rng = assembly.settings, assembly.objects.epochs, assembly.rng
    state = checkpoint.state
    config = state.config
    witnesses = for_next_epoch(state.witnesses, config.workers_carry_over)
    has_other_batches = settings.is_stream and config.batch_size != settings.batch_size
    if witnesses.first is None or has_other_batches or not settings.checks_itself:
        return
    before_naming = checkpoint.rng.before_naming  # If there are any, `set_epoch` has drawn what the batches need.
    if before_naming and checkpoint.rng.named_epoch != config.epoch:
        logger.warning("This resume is not checked, because set_epoch() had already drawn for the next epoch.")
        return
    saved = state.workers[0].user_state if state.workers else None
    check = Check(witnesses, is_between_epochs=True, carries_over=config.workers_carry_over, saved=saved)
    idle = [WorkerState(ended=True)] * max(1, config.num_workers)
    rng.seeds_private = checkpoint.rng.seeds_private
    with rng.kept(), GlobalGenerators().kept(), epochs.kept():
        epochs.write(config.object_epochs)
        if before_naming:
            rng.write(before_naming)
            rng.run(epochs.set_all, config.epoch)
        elif config.announce_epoch:
            epochs.tell_dataset_once()
        try:
            with contextlib.closing(assembly.make_workers(config)) as workers:
                workers.start(idle, assembly.epoch_start(config), checks=[check])
                workers.supervisor.await_start(settings.timeout or None)
        except Warning:  # The program has made warnings errors.
            raise
        except Exception as error:  # If it matters, the next epoch will raise it.
            logger.warning("This resume is not checked: making a batch again raised %r", error)
