"""Takes a loader from `load_state_dict` to its first batch.

    load(manager, settings, checkpoint)             # The saved epoch is the current one, with no workers yet.
    set_epoch(manager, 3)                           # The script may still set an epoch, skip batches, or seed.
    settle_loaded_epoch(manager, settings, role)    # `iter()`: moves on if the saved epoch is known to be over.
    resume_loaded_epoch(manager, settings, ...)     # The first `next()`: the workers go on from the checkpoint.

A loaded epoch may have no batch left, or the script may set a later one. The loader may then go straight on to the next
epoch, so that the script sees no empty loop. The code says that the loaded epoch is *passed over*, or *gives way*.
`LoadedCheckpoint` in `loaded.py` decides when.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from ...checkpoint.cuda_generator import CUDA, SHARED_WITH_MODEL
from ...checkpoint.records import Checkpoint, EpochConfig, EpochState, SamplerState
from ..settings import Settings
from . import resizing
from .checking import check_between_epochs, log_if_sources_have_moved
from .epoch import NO_ROLE, Epoch, IfEmpty, LoopRole
from .lifecycle import LoaderStatus, Phase
from .loaded import LoadedCheckpoint, after_break
from .manager import EpochManager
from .progress import Progress, progress_of
from .restoring import is_restored_late, loaded_states_kept, restore_iterated_objects, restore_objects

_NEVER_READ = (
    "This resume may not be exact: the loop ended before it asked this loader for a batch, so its stream or sampler "
    "may apply the loaded position to the next epoch. Save after the loop, or use zip(a, b, strict=True)."
)


class CopiedState(NamedTuple):
    """What a pickled or copied loader keeps: the next epoch's number, and any loaded checkpoint yet to be resumed."""

    status: LoaderStatus
    loaded: LoadedCheckpoint | None = None
    checkpoint: Checkpoint | None = None  # the loaded checkpoint, updated by later `set_epoch` and `skip` calls
    told: dict[str, int] = {}  # noqa: RUF012 - the epochs that the loader has set on the dataset and the samplers


def copied_state(manager: EpochManager, settings: Settings) -> CopiedState:
    if not manager.is_loaded:
        return CopiedState(LoaderStatus(manager.status.next_epoch))
    checkpoint = manager.checkpoint(settings)
    return CopiedState(manager.status.pinning(None), manager.loaded, checkpoint, manager.objects.epochs.told)


def load(
    manager: EpochManager,
    settings: Settings,
    checkpoint: Checkpoint,
    knows_its_epoch: bool = True,
    state_dict: object = None,
) -> None:
    """Make a validated checkpoint's epoch the current one. Its workers start only at the first `next()`.

    Args:
        knows_its_epoch: False for a state of torchdata's, which has no epoch number.
        state_dict: The dict that the user gave to `load_state_dict`, or None when a copy of a loader loads the
            original's checkpoint. The checkpoint is checked against the dataset only if this is not None.
    """
    is_unused = manager.current.status.state.is_before_first_epoch
    chosen_epochs = manager.objects.epochs.changed_by_user() if is_unused else {}
    rng = manager.rng.fork()
    is_users = state_dict is not None
    built_size = manager.objects.built_batch_size
    as_saved, checkpoint = checkpoint, resizing.for_this_loader(checkpoint, settings, built_size)
    start_up = resizing.start_up_size(manager.objects, settings) if is_users else 0
    checkpoint = resizing.with_start_up_size(checkpoint, start_up)
    loaded = LoadedCheckpoint.of(checkpoint, settings, knows_its_epoch)
    loaded = loaded._replace(awaits_check=is_users and not loaded.is_used_up, is_fresh=is_users)
    epoch = manager.make_loaded_epoch(checkpoint, settings, rng)
    pinned_before = manager.status.pinned_checkpoint
    verifies_now = is_users and not is_restored_late(checkpoint.state, epoch.builder)
    try:
        if pinned_before is None:
            before = manager.pin_checkpoint(settings)
            size = resizing.size_now(settings) or 0
            replaced = before._replace(batch_size_set=size) if before.state.finished else None
            if manager.is_loaded and manager.loaded is not None:  # The earlier load was never used.
                replaced = manager.loaded.replaced or replaced
            loaded = loaded._replace(replaced=replaced if is_users else None)
        manager.warn.forget()
        if is_users:
            log_if_sources_have_moved(checkpoint.state, manager.objects)
        restore_objects(checkpoint, chosen_epochs, manager.builder(settings), verifies_now)
        was_running = any(each.is_running for each in manager.passes)
        manager.stop_passes()
        # Stopping closes a suspended `__iter__`, whose `finally` block may rewind the dataset. So restore it again.
        if was_running:
            restore_objects(checkpoint, chosen_epochs, manager.builder(settings))
        if is_users and loaded.is_used_up:
            check_between_epochs(checkpoint, manager.builder(settings))
        if is_users:
            resizing.restore_size(as_saved, settings, built_size, start_up)
        rng.load(checkpoint.rng, state_dict)
        manager.objects.identity.take_up(checkpoint.identity)
        manager.objects.poll()
        status = manager.status.loaded(checkpoint, is_unused)
        manager.passes.overtake_all_but(epoch)
        manager.switch_to(epoch, status, loaded, loads=1)
    except BaseException:
        if manager.current is not epoch and pinned_before is None:  # Ctrl-C may have come after `switch_to`.
            manager.unpin()
        raise


def inherit(manager: EpochManager, settings: Settings, copied: CopiedState) -> None:
    """Adopt the `copied_state` of the loader that this one was copied or unpickled from."""
    manager.objects.epochs.take_as_told(copied.told)
    if copied.checkpoint is not None:
        load(manager, settings, copied.checkpoint)
    manager.inherit(copied.status, copied.loaded)


def set_epoch(manager: EpochManager, epoch: int) -> None:
    """Set the next epoch's number, and call `set_epoch` on the dataset and the samplers."""
    current = manager.current
    is_later = epoch > current.status.state.config.epoch
    if is_later and manager.is_loaded_in_mid_epoch and manager.loaded and manager.loaded.early_exit:
        _leave_loaded_epoch(manager, current.settings)
    manager.objects.search_again()
    if is_later or not manager.is_loaded_in_mid_epoch:
        manager.rng.take_up_seeding(is_new_epoch=True)
    loaded = manager.loaded if manager.is_loaded else None
    is_repeated = loaded is not None and loaded.had_set(epoch) and bool(manager.objects.epochs.read())
    with loaded_states_kept(manager.current.status.state, manager.objects) if is_repeated else contextlib.nullcontext():
        if loaded is not None and loaded.lacks_set_epoch(epoch) and not is_repeated:
            manager.objects.set_epoch(epoch)
        else:
            is_saved_call = loaded is not None and loaded.checkpoint.rng.was_last_set(epoch)
            drawn = manager.rng.run_set_epoch(manager.objects.set_epoch, epoch, is_saved_call)
            manager.objects.epochs.note_draws(epoch, drawn)
            if CUDA in drawn:
                manager.warn(SHARED_WITH_MODEL)
            if loaded and is_saved_call and manager.is_loaded_in_mid_epoch and not is_later:
                # Repeating `set_epoch` has left the generators as they were just after that call. The saved run drew
                # more afterwards, so put back their saved states.
                saved = loaded.checkpoint.rng.generators
                manager.rng.write({name: saved[name] for name in drawn.keys() & saved.keys()})
    manager.note_set_epoch(epoch)


# Going on from a load:


def settle_loaded_epoch(manager: EpochManager, settings: Settings, role: LoopRole) -> bool:
    """At `iter()`, move on to the next epoch if the one that was loaded from a checkpoint is known to be over.

    Returns True if a new epoch is to start and its seeds and shuffle have not been drawn yet.
    """
    _return_to_pinned(manager, settings)
    if manager.loaded is not None and manager.is_passing_over:
        if manager.loaded.early_exit:
            _leave_loaded_epoch(manager, settings)
        else:
            pass_over_if_empty(manager, settings, role)
    is_due = manager.current.status.state.finished and manager.early_starter is None
    if is_due:
        _repeat_missing_set_epoch(manager)
    return is_due


def resume_loaded_epoch(manager: EpochManager, settings: Settings, role: LoopRole, is_quiet: bool) -> Epoch | None:
    """At the first `next()`, return the epoch that goes on from the load, or None if a new one is due instead.

    Unless `is_quiet`, an epoch that turns out to have no batch left logs why its loop is empty.
    """
    _return_to_pinned(manager, settings)
    assert manager.loaded is not None
    if manager.loaded.early_exit and manager.is_passing_over:
        _leave_loaded_epoch(manager, settings)
    if manager.current.status.state.finished:
        return None
    manager.note_first_fetch()
    if_empty = IfEmpty.QUIET if is_quiet or manager.warn.is_silent else IfEmpty.EXPLAIN
    if manager.loaded.gives_way(manager.since_load):
        if_empty = _way_to_give(manager, manager.loaded)
    _repeat_missing_set_epoch(manager)
    manager.replace_loaded_epoch(_resumed_epoch(manager, settings, role, if_empty))
    return manager.current


def pass_over_if_empty(
    manager: EpochManager, settings: Settings, role: LoopRole = NO_ROLE, only_tries: bool = False
) -> bool:
    """Try to fetch a batch of the epoch that was loaded from a checkpoint, and return True if it has none left.

    For a stream, fetching is the only way to find out. If no batch is left, the loader moves on to the next epoch,
    unless `only_tries`. In every other case the fetch is undone.
    """
    manager.pin_checkpoint(settings)
    moment, on_gpu = manager.rng.snapshot_program(), manager.rng.cuda.read()
    if_empty = _way_to_give(manager, manager.loaded) if only_tries and manager.loaded else IfEmpty.GIVE_WAY
    trial = _resumed_epoch(manager, settings, role, if_empty)
    try:
        with contextlib.suppress(Exception):  # The real fetch will raise it again.
            next(trial)
        if trial.gave_way and not only_tries:
            on_gpu = {}  # The epoch has really ended, so whatever its end drew on the GPU stays drawn.
            manager.replace_loaded_epoch(trial)
            _wind_up(manager, trial)
            manager.unpin()
    finally:
        manager.rng.restore_program(moment)
        manager.rng.cuda.write(on_gpu)
        _return_to_pinned(manager, settings)
    return trial.gave_way


def _way_to_give(manager: EpochManager, loaded: LoadedCheckpoint) -> IfEmpty:
    """Return the rule for going straight on to the next epoch if the loaded one turns out to have no batch left.

    If `set_epoch` has asked for a later epoch than the loaded one, always go on. Otherwise do not go on if it was
    `skip()` that used up the last batches: the training loop then just ends, as it would in any other epoch.
    """
    is_named = loaded.is_later_epoch_named(manager.since_load)
    return IfEmpty.GIVE_WAY if is_named else IfEmpty.GIVE_WAY_UNLESS_SKIPPED


def _resumed_epoch(manager: EpochManager, settings: Settings, role: LoopRole, if_empty: IfEmpty) -> Epoch:
    manager.current.stop()  # Ctrl-C may have interrupted an earlier attempt, and left its workers running.
    manager.rng.resume_epoch()
    epoch = manager.make_epoch(manager.current.status, manager.builder(settings), role)
    # `is_named` means that `set_epoch` was called for this epoch. If the new iterator gets that flag, `state_dict()`
    # can never again save an older iterator's position. So withhold it while an older iterator over this same epoch is
    # still open, since the script may go back to reading that one.
    is_named = manager.status.pending_set_epoch is not None or manager.status.named_loaded_epoch
    to_check = manager.loaded.checkpoint if manager.loaded is not None and manager.loaded.awaits_check else None
    epoch.resume(if_empty, to_check, is_named and not manager.passes.has_open_one())
    return epoch


def _repeat_missing_set_epoch(manager: EpochManager) -> None:
    """Repeat the saved run's `set_epoch` for the coming epoch, unless the load or the script has already done so.

    A load skips `set_epoch` on an object whose epoch attribute is already right. That can miss a needed call: a new
    object's attribute is 0 although `set_epoch(0)` never ran.
    """
    state = manager.current.status.state
    number = manager.status.epoch(manager.current.status)
    # Worker processes copy the dataset in `iter()`. If the saved run's call came after that, as it can under Lightning,
    # they ran without it. So must the resumed ones. Threads start only at the first `next()`.
    has_processes = state.config.num_workers > 0 and manager.current.settings.worker_method != "thread"
    if has_processes and not (state.finished or state.config.announce_epoch):
        return
    if manager.loaded is not None and manager.loaded.checkpoint.rng.was_last_set(number):
        epochs = manager.loaded.checkpoint.object_epochs if state.finished else state.config.object_epochs
        with loaded_states_kept(state, manager.objects):
            manager.objects.epochs.tell_untold(epochs)


def _leave_loaded_epoch(manager: EpochManager, settings: Settings) -> None:
    """Skip the rest of the loaded epoch, and prepare the next one as the saved run did after its `break`."""
    loaded = manager.loaded
    assert loaded is not None and loaded.early_exit is not None
    early_exit = loaded.early_exit
    skip = loaded.skipped_since(manager.current.status)
    epochs = manager.objects.epochs.upcoming()
    manager.pin_checkpoint(settings)
    if loaded.awaits_check:
        check_between_epochs(loaded.checkpoint, manager.builder(settings))
    with manager.rng.kept():
        state = loaded.checkpoint.state
        if state.config.persistent and state.config.num_workers:
            state = manager.builder(settings).finish_prefetched(state)
        state = after_break(state, early_exit)
        checkpoint = loaded.checkpoint._replace(state=state, object_epochs=epochs, skip=skip, early_exit=None)
        if early_exit.dataset or early_exit.sampler or any(worker.first_uses for worker in state.workers):
            restore_iterated_objects(manager.builder(settings), loaded.checkpoint._replace(state=state), epochs)
        manager.objects.epochs.lift()
    manager.replace_loaded_epoch(manager.make_loaded_epoch(checkpoint, settings, manager.rng))
    manager.unpin()


def _return_to_pinned(manager: EpochManager, settings: Settings) -> None:
    """If `pinned_checkpoint` is set, take the loader back to it.

    That checkpoint is taken just before work that may have to be undone, such as a fetch to test whether the loaded
    epoch has a batch left, or the start of an epoch, which may be interrupted.
    """
    pinned = manager.status.pinned_checkpoint
    if pinned is None:
        return
    for epoch in manager.passes:
        if epoch.is_followed:
            epoch.stop()
    manager.drop_early_starter()
    manager.rng.undo_resume()
    manager.objects.epochs.lift()
    if pinned.state.finished:
        restore_objects(pinned, manager.objects.epochs.changed_by_user(), manager.builder(settings))
        manager.rng.private.load(pinned.rng.generators)
        manager.rng.write(pinned.rng.generators)
    manager.unpin()


def end(manager: EpochManager, epoch: Epoch) -> None:
    """Note that an iterator has met the end of `epoch`."""
    if epoch is manager.current and epoch.status.phase is Phase.IDLE:
        _wind_up(manager, epoch)


def _wind_up(manager: EpochManager, epoch: Epoch) -> None:
    """After an epoch, give the dataset and the samplers any epoch number that the script set meanwhile.

    If `epoch` was loaded from a checkpoint and had no batch left, prepare for its iterator to go on with the next.
    """
    manager.objects.identity.forget()
    manager.objects.epochs.lift()
    manager.objects.epochs.note()
    if not epoch.gave_way:
        return
    loaded = manager.loaded
    assert loaded is not None
    has_skipped = epoch.status.state.batches > epoch.first_status.state.batches
    if loaded.early_exit and not has_skipped:
        # The saved run broke out of its loop, so the code at the end of the stream's `__iter__` never ran there. Here
        # it has run, because this epoch was read to its end. Go back to the loaded state to undo its effects.
        epoch.stop()
        epoch.rng.undo_resume()
        manager.replace_loaded_epoch(manager.make_epoch(epoch.first_status, epoch.builder))
        _leave_loaded_epoch(manager, epoch.settings)
        return
    epoch.rng.pass_over_epoch()
    # If the loaded epoch had no batch to skip, a `skip()` made since the load applies to the next epoch instead.
    epoch.pass_over(0 if has_skipped else loaded.skipped_since(epoch.first_status))


def leave_unread_load(manager: EpochManager) -> None:
    """Handle a training loop that has ended without taking a batch from the epoch loaded from a checkpoint.

    That happens in `zip(a, loader)` if `a` runs out first. The epoch is marked as left early, as if the saved run had
    done a `break` there. Warns if a stream or sampler may apply its loaded position to the next epoch.
    """
    loaded, early_exit = manager.loaded, manager.loaded_early_exit(is_left_now=True)
    if loaded is None or early_exit is None or early_exit is loaded.early_exit:
        return
    manager.note_loaded_epoch_left(early_exit)
    dataset = manager.objects.dataset
    has_position = manager.current.settings.is_stream and dataset.has_own_state() and not dataset.starts_afresh()
    tail = early_exit.dataset and early_exit.dataset.previous_epoch_tail
    is_never_read = early_exit.dataset is not None and not (tail and tail.steps_to_replay)
    if (early_exit.sampler and manager.objects.sampler.has_state()) or (is_never_read and has_position):
        manager.warn(_NEVER_READ)


# The epoch and progress that the loader reports. After a load, they depend on whether the loaded epoch is over:


def shown_epoch(manager: EpochManager, read_settings: Callable[[], Settings]) -> int:
    """Return `loader.epoch`.

    If a stream was saved after a `break`, its loaded epoch may have no batch left, and the next loop then runs the
    following epoch. If this returned the loaded epoch's number, `range(loader.epoch, n)` would run one epoch too many.
    So it fetches a batch to find out whether any is left, and then undoes the fetch.
    """
    loaded = manager.loaded
    if loaded is None or not loaded.early_exit or not manager.is_loaded_in_mid_epoch or manager.is_passing_over:
        return manager.epoch_number
    is_untouched = manager.status.pinned_checkpoint is None and not manager.current.status.fetches
    if not (loaded.samples_left is None and is_untouched and loaded.gives_way(manager.since_load)):
        return manager.epoch_number
    is_empty = loaded.is_empty
    if is_empty is None:
        settings = read_settings()
        can_undo_trial = settings.resume != "state" and bool(
            settings.snapshot_every_n_steps or not manager.objects.has_state()
        )
        is_empty = can_undo_trial and pass_over_if_empty(manager, settings, only_tries=True)
        manager.note_trial(is_empty)
    return manager.status.next_epoch if is_empty else manager.epoch_number


def progress(manager: EpochManager, settings: Settings) -> Progress:
    epoch, status = manager.described()
    current = epoch.status
    unstarted = EpochState(EpochConfig(), SamplerState())
    if manager.loaded is not None and manager.is_passing_over:
        return progress_of(settings, manager.epoch_number, unstarted, manager.loaded.skipped_since(current))
    if (shown := shown_epoch(manager, lambda: settings)) != manager.epoch_number:
        return progress_of(settings, shown, unstarted, 0)
    if status.is_between_epochs(current):
        return progress_of(settings, manager.epoch_number, unstarted, status.skip_in_next_epoch(current))
    return progress_of(settings, manager.epoch_number, epoch.committed_state(), current.skip)
