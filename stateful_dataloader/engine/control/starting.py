"""Moves a loader on to a new epoch in three steps. Until the last is done, a save still gives the old position.

    pinned, rng = begin_start(manager, settings, ...)               # Saves now return `pinned`.
    starter = make_starter(manager, settings, pinned, rng, ...)     # The old iterator is no longer the one to save.
    start_epoch(manager, starter, role)                             # Draws seeds, starts workers, and switches epochs.

After a load, `iter()` only makes the random draws (`draw_ahead`), and the last step waits for the first `next()`.
`EpochStarter` in `starter.py` knows which draws to make.
"""

from __future__ import annotations

from ...checkpoint.records import Checkpoint, RngState
from ...errors import Advice, logger
from ..rng.main import MainRng
from ..settings import Settings
from .epoch import Epoch, LoopRole
from .lifecycle import EpochStatus, IteratorId, Phase
from .manager import EpochManager
from .starter import EpochStarter
from .worker_group import WorkerGroup

_OLD_OPTIONS = (
    "An argument has changed, but the persistent workers keep its old value: starting them again could lose what their "
    "datasets carry from one epoch to the next. Call loader.close() to have new ones."
)
_SKIP_DROPPED = (
    "skip(%d) was for epoch %d, which was left unfinished, so it does not apply to this loop. "
    "To skip in a new epoch, call loader.set_epoch() first."
)


def begin_start(manager: EpochManager, settings: Settings, is_first_again: bool) -> tuple[Checkpoint, MainRng]:
    """Take the checkpoint that `state_dict()` returns while a new epoch starts. Return it and the epoch's generators.

    Nothing has been drawn for the epoch yet. `is_first_again` says that the only iteration so far was a
    `next(iter(loader))`. The new epoch then counts as the loader's first, and so starts its generators from the current
    states of the script's global ones.
    """
    pinned = manager.pin_checkpoint(settings)
    previous = manager.current
    # `take_up_seeding` applies any seeding by the script, such as `torch.manual_seed`. If the old iterator can still be
    # read, copy its generators first, so that the seeding reaches only the new epoch.
    if previous.is_open:
        rng = previous.rng.fork()
        rng.take_up_seeding(is_new_epoch=True)
    else:
        previous.rng.take_up_seeding(is_new_epoch=True)
        rng = previous.rng.fork()
    if is_first_again and rng.data is not None:
        rng.data.take_over_again()
    return pinned, rng


def make_starter(
    manager: EpochManager, settings: Settings, pinned: Checkpoint, rng: MainRng, is_first_again: bool
) -> EpochStarter:
    """Return the next epoch's `EpochStarter`, and have `state_dict()` stop describing the current iterator.

    Call `begin_start` first, which returns `pinned` and `rng`.
    """
    previous = manager.current
    manager.passes.step_aside(previous)
    if manager.status.next_variant and previous.has_taken_back:
        rng.set_apart(manager.status.next_variant)
    is_first = previous.status.state.is_before_first_epoch
    rng.begin_epoch(is_first or is_first_again, is_nested=previous.is_open)
    return EpochStarter(manager.builder(settings, rng, not is_first), pinned.rng, manager.status.next_variant)


def draw_ahead(manager: EpochManager, starter: EpochStarter) -> None:
    """After a load, draw the seeds and the shuffle for a new epoch now, as torch's loader does in `iter()`.

    The epoch itself starts only at the first `next()`, so the manager keeps `starter` until then.
    """
    starter.draw_ahead(manager.current.status.state)
    manager.keep_early_starter(starter)


def start_epoch(manager: EpochManager, starter: EpochStarter, role: LoopRole) -> Epoch:
    """Start the next epoch, and make it the current one. If this raises, the caller must call `abandon_start`."""
    previous = manager.current
    number = manager.status.next_epoch
    skip = manager.status.skip_at_start(previous.status)
    if dropped := previous.status.skip - skip:
        logger.warning(_SKIP_DROPPED, dropped, previous.status.state.config.epoch)
    last, workers = previous.hand_over()
    if workers and last.config.num_workers != starter.builder.settings.num_workers:
        workers.close()
        workers = None
    workers = workers and _if_up_to_date(manager, workers, previous.settings, starter.builder.settings)
    is_named = manager.status.pending_set_epoch is not None
    is_named_anywhere = is_named or manager.objects.epochs.are_later_than(last.config.object_epochs, -1)
    # The saved run may have called `set_epoch` for this epoch before the save. A load does not restore
    # `pending_set_epoch`, so look at the checkpoint's record of the last such call.
    loaded = manager.loaded if manager.is_loaded else None
    was_named_before_save = loaded is not None and loaded.checkpoint.rng.was_last_set(number)
    scheduler = starter.start_epoch(number, is_named or was_named_before_save, last, workers, skip)
    epoch = manager.make_epoch(EpochStatus(Phase.READY, scheduler.state(), skip), starter.builder, role)
    epoch.begin(scheduler, is_named_anywhere)
    manager.switch_to(epoch, manager.status.started(number), None)
    return epoch


def _if_up_to_date(manager: EpochManager, workers: WorkerGroup, old: Settings, new: Settings) -> WorkerGroup | None:
    """Return the persistent `workers`, or stop them if an argument has changed, so that new ones start."""
    if old.worker_options == new.worker_options:
        return workers
    # Keep the old workers: their datasets may carry something from epoch to epoch that no saved state holds, and new
    # workers would lose it.
    if new.is_stream or "replay" in (old.resume, new.resume):
        manager.warn(Advice(_OLD_OPTIONS))
        return workers
    workers.close()
    return None


def abandon_start(manager: EpochManager, previous: Epoch) -> None:
    """After an epoch has failed to start, have `state_dict()` describe the `previous` epoch again.

    This does nothing if the new epoch had already become the current one when the error came.
    """
    if manager.current is not previous:
        return
    previous.stay_followed()
    manager.note_failed_start()
    if manager.status.pinned_checkpoint is not None:
        manager.objects.epochs.note()


def start_aside(manager: EpochManager, settings: Settings, iterator_id: IteratorId, role: LoopRole) -> Epoch:
    """Start an extra iterator, such as for an evaluation inside the loop. The current epoch stays as it is."""
    followed = manager.current
    state = followed.status.state
    variant = manager.passes.variant_of_aside(followed)
    builder = manager.builder(settings._replace(persistent_workers=False), followed.rng.fork(), follows_an_epoch=True)
    epoch = manager.make_epoch(EpochStatus(Phase.IDLE, state), builder, role, iterator_id)
    with manager.turn_of(epoch):
        builder.rng.set_apart(variant)
        builder.rng.take_up_seeding(is_new_epoch=False)
        epoch.begin_aside(EpochStarter(builder, RngState(), variant).start_aside(state.config))
    return epoch
