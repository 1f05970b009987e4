"""Holds a loader's current epoch, and moves the loader from one epoch to another.

An epoch becomes the current one by being started, or by being loaded and then resumed:

    manager.load(settings, checkpoint)          # `current` is now a LOADED epoch, with no workers yet.
    manager.set_epoch(3)                        # The script may still set an epoch, skip batches, or seed.
    manager.resume_loaded_epoch(settings, ...)  # The first `next()`: `current` goes on from the checkpoint.
    manager.end(manager.current)                # It has run out of batches.
    manager.start_epoch(starter, ...)           # The next `iter()`: `current` is epoch 4.

`checkpoint` works between any two of these calls, and inside them too. Starting or loading changes the dataset and the
sampler step by step, so each first *pins* a checkpoint, and a save returns that one until the work is done.

A loaded epoch may have no batch left, or the script may set a later one. It is then *passed over*: it gives way to
the next epoch, and the script sees no empty loop. `LoadedCheckpoint` says when.

The `Controller` decides which of these methods a training script's calls lead to.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...checkpoint.records import Checkpoint, EarlyExit, EpochConfig, EpochState, RngState, SamplerState, Signature
from ...errors import Advice, WarnOnce, logger
from ...transport.staging import Streams
from ..pools import await_busy_workers
from ..rng.main import MainRng
from ..rng.program import ProgramSnapshot
from ..settings import Settings
from ..tuning.sizing import PoolSizer
from ..tuning.stats import Meter, Stats, setup_of
from .builder import EpochBuilder
from .epoch import Epoch, IfEmpty, LoopRole
from .history import batches_of
from .lifecycle import EpochStatus, IteratorId, LoaderStatus, PendingSetEpoch, Phase
from .loading import (
    LoadedCheckpoint,
    after_break,
    check_between_epochs,
    is_restored_late,
    loaded_states_kept,
    restore_objects,
    with_last_step,
)
from .passes import Passes
from .progress import Progress, progress_of
from .saving import (
    checkpoint_in_the_past,
    early_exit_at,
    early_exit_to_save,
    has_trainer_changed_objects,
    state_to_save,
)
from .signature import signature_of
from .start import EpochStarter
from .user_objects import UserObjects
from .worker_group import WorkerGroup

_NO_ROLE = LoopRole()
_CHANGED_SINCE = (
    "A resume from this state will not be exact: the trainer has changed the state of the dataset or the sampler since "
    "the last batch was fetched, and after_batch cannot hold that. Save at a step at which it changes nothing."
)
_OLD_OPTIONS = (
    "An argument has changed, but the persistent workers keep its old value: starting them again could lose what their "
    "datasets carry from one epoch to the next. Call loader.close() to have new ones."
)
_SKIP_DROPPED = (
    "skip(%d) was for epoch %d, which was left unfinished, so it does not apply to this loop. "
    "To skip in a new epoch, call loader.set_epoch() first."
)
_MADE_BY_LOOK = (
    "This resume is not exact, because the batch that was looked at after the load made the generator {0}, which "
    "cannot be set back. Look with loader.peek()."
)
_NEVER_READ = (
    "This resume may not be exact: the loop ended before it asked this loader for a batch, so its stream or sampler "
    "may apply the loaded position to the next epoch. Save after the loop, or use zip(a, b, strict=True)."
)


class Bookmark(NamedTuple):
    """The loader's state before an iterator ran. Going back to it undoes a `next(iter(loader))`."""

    checkpoint: Checkpoint
    rng: MainRng  # a copy of the generators that the shuffle, the sampler and the dataset draw from
    program: ProgramSnapshot | None  # the script's global generators, which starting an epoch advances
    status: LoaderStatus
    loaded: LoadedCheckpoint | None  # set if a loaded checkpoint was waiting for its iterator

    def is_inside(self, epoch: int) -> bool:
        """Whether it is a place in the middle of that epoch."""
        state = self.checkpoint.state
        return state.config.epoch == epoch and not state.finished


class CopiedState(NamedTuple):
    """What a pickled or copied loader keeps: the next epoch's number, and a load that has not been used yet."""

    status: LoaderStatus
    loaded: LoadedCheckpoint | None = None
    checkpoint: Checkpoint | None = None  # the loaded one, with any `set_epoch` and `skip` since


class EpochManager:
    """The only writer of a loader's current epoch, its epoch numbers and its loaded checkpoint."""

    def __init__(self, settings: Settings, next_epoch: int = 0, is_copy: bool = False) -> None:
        """`is_copy` marks the throwaway loader that `peek()` runs. It gives no warnings, and is never saved."""
        self.objects = UserObjects(settings, is_copy)
        self.warn = WarnOnce(is_silent=is_copy)
        self.meter = Meter()
        self.passes = Passes()
        self.status = LoaderStatus(next_epoch)
        self.loaded: LoadedCheckpoint | None = None  # set from a load until a new epoch starts
        self.load_count = 0
        self.last_iterator_id = IteratorId(0, 0)
        self.read_ahead = 0  # how many batches a training framework may fetch beyond those that it has trained on
        self._lock = threading.RLock()  # Saves take it. It is reentrant, since a signal handler may save.
        self._sizer = PoolSizer()
        self._streams: Streams = {}
        self._starter: EpochStarter | None = None  # set after a load, if `iter()` has made the next epoch's draws
        self._signature: Signature | None = None  # cached for the current epoch
        self._next_variant = 0  # If nonzero, the next epoch gets other batches than an earlier one with its number.
        # Whether the loaded epoch has no batch left. None until `loader.epoch` has fetched a trial batch to find out.
        self._is_loaded_epoch_empty: bool | None = None
        # An iterator that a `zip` has stopped reading, and its fetch count then.
        self._zip_end: tuple[IteratorId, int] | None = None
        config = EpochConfig(num_workers=settings.num_workers, object_epochs=self.objects.epochs.read())
        status = EpochStatus(Phase.IDLE, EpochState(config, finished=True))
        self.current = self._make_epoch(status, self._builder(settings, MainRng(settings, self.objects.generators)))
        weakref.finalize(self, self.passes.stop_unless_forked).atexit = False  # Persistent workers may still run.

    # Where the loader stands:

    @property
    def rng(self) -> MainRng:
        return self.current.rng if self._starter is None else self._starter.builder.rng

    @property
    def is_loaded(self) -> bool:
        """Whether a checkpoint has been loaded, and no batch has come from it yet."""
        return self.current.status.awaits_iterator

    @property
    def is_loaded_between_epochs(self) -> bool:
        return self.is_loaded and self.current.status.state.finished

    @property
    def is_loaded_in_mid_epoch(self) -> bool:
        return self.is_loaded and not self.current.status.state.finished

    @property
    def is_passing_over(self) -> bool:
        """Whether it is already known that the next loop skips the loaded epoch, and runs the one after it."""
        if self.loaded is None:
            return False
        return self.loaded.is_passed_over(self.status, self.current.status, self.objects.epochs.upcoming())

    @property
    def resumes_in_mid_epoch(self) -> bool:
        """Whether the next iterator will give only the rest of an epoch."""
        return self.is_loaded_in_mid_epoch and self.current.status.state.batches > 0 and not self.is_passing_over

    @property
    def begins_unnamed_epoch(self) -> bool:
        """Whether the next iterator starts a new epoch for which `set_epoch` has not been called."""
        return self.status.pending_set_epoch is None and (self.current.status.state.finished or self.is_passing_over)

    @property
    def epoch_number(self) -> int:
        """The number of the epoch that is in progress or about to start."""
        epoch, status = self.described()
        return status.next_epoch if self.is_passing_over else status.epoch(epoch.status)

    @property
    def next_iterators_epoch(self) -> int:
        """The number of the epoch that a new iterator would run."""
        return self.epoch_number if self.is_loaded else self.status.next_epoch

    @property
    def next_iterator_id(self) -> IteratorId:
        return IteratorId(self.status.followed_id.generation, self.last_iterator_id.number + 1)

    @property
    def described_epoch(self) -> Epoch:
        return self.described()[0]

    @property
    def described_iterator_id(self) -> IteratorId:
        return self.described()[1].followed_id

    @property
    def delivered(self) -> int:
        """The `n` for which `state_dict(after_batch=n)` gives the present state. An ended epoch keeps its count."""
        return batches_of(self.described_epoch.status)

    def described(self) -> tuple[Epoch, LoaderStatus]:
        """Return the `Epoch` that a save describes, and the loader's status to save with it.

        That is the current one, unless its iterator was opened and dropped inside an older loop which can still go on.
        """
        current = self.current
        status = self.status
        if not current.is_dropped or status.pinned_checkpoint is not None or current.status.awaits_iterator:
            return current, status
        epoch = self.passes.described(current, status.followed_id.generation)
        return epoch, status if epoch is current else status.taken_back(epoch.status, epoch.iterator_id)

    def running_epoch(self) -> Epoch | None:
        """Return the `Epoch` that a loop is in the middle of, if there is one."""
        epoch, status = self.described()
        is_open = not (epoch.is_dropped or epoch.is_over or status.is_between_epochs(epoch.status))
        is_live = self.status.accepts(epoch.iterator_id) and not epoch.status.awaits_iterator
        return epoch if is_open and is_live else None

    def shown_epoch(self, read_settings: Callable[[], Settings]) -> int:
        """Return `loader.epoch`.

        A stream that was saved after a `break` may have no batch left, and the next loop then runs the following epoch.
        `range(loader.epoch, n)` would run one epoch too many, so this fetches a batch on trial to find out.
        """
        loaded = self.loaded
        if loaded is None or not loaded.early_exit or not self.is_loaded_in_mid_epoch or self.is_passing_over:
            return self.epoch_number
        is_untouched = self.status.pinned_checkpoint is None and not self.current.status.fetches
        if not (loaded.samples_left is None and is_untouched and self._gives_way_if_empty(loaded)):
            return self.epoch_number
        if self._is_loaded_epoch_empty is None:
            settings = read_settings()
            can_undo_trial = settings.resume != "state" and bool(
                settings.snapshot_every_n_steps or not self.objects.has_state()
            )
            self._is_loaded_epoch_empty = can_undo_trial and self.pass_over_if_empty(settings, only_tries=True)
        return self.status.next_epoch if self._is_loaded_epoch_empty else self.epoch_number

    def progress(self, settings: Settings) -> Progress:
        epoch, status = self.described()
        current = epoch.status
        unstarted = EpochState(EpochConfig(), SamplerState())
        if self.loaded is not None and self.is_passing_over:
            return progress_of(settings, self.epoch_number, unstarted, self.loaded.skipped_since(current))
        if (shown := self.shown_epoch(lambda: settings)) != self.epoch_number:
            return progress_of(settings, shown, unstarted, 0)
        if status.is_between_epochs(current):
            return progress_of(settings, self.epoch_number, unstarted, status.skip_in_next_epoch(current))
        return progress_of(settings, self.epoch_number, epoch.committed_state(), current.skip)

    def stats(self, settings: Settings) -> Stats:
        self.current.count_transport()
        return self.meter.read(settings.pool_size, setup_of(settings, self.objects.dataset.has_state()))

    # What the training script asks for:

    def set_epoch(self, epoch: int) -> None:
        """Number the next epoch, and call `set_epoch` on the dataset and the samplers."""
        current = self.current
        is_later = epoch > current.status.state.config.epoch
        if is_later and self.is_loaded_in_mid_epoch and self.loaded and self.loaded.early_exit:
            self._leave_loaded_epoch(current.settings)
        self.objects.search_again()
        if is_later or not self.is_loaded_in_mid_epoch:
            self.rng.take_up_seeding(is_new_epoch=True)
        is_repeated = self.is_loaded and self.loaded and self.loaded.had_set(epoch) and self.objects.epochs.read()
        with loaded_states_kept(self.current.status.state, self.objects) if is_repeated else contextlib.nullcontext():
            self.rng.run_set_epoch(self.objects.epochs.set_all, epoch, self.is_loaded)
        self.status = self.status.named(epoch, current.status, self.objects.epochs.upcoming())

    def skip(self, batches: int) -> None:
        with self._lock:
            self.current.skip(batches)
            self.status = self.status.skipping(batches, self.current.status)

    def expect_read_ahead(self, batches: int) -> None:
        """Note that a training framework drives the loader, and saves up to `batches` behind what it has fetched."""
        self.read_ahead = batches
        self.current.expect_read_ahead(batches)

    def bind(self, settings: Settings) -> None:
        """Start using any sampler or generator that the script has put into the loader since it was built."""
        self.objects.bind(settings)
        self.rng.bind(settings)

    def close(self, kills: bool = True) -> None:
        self._stop_passes()
        await_busy_workers(self.objects.dataset.target, kill=kills)

    # Saving:

    def checkpoint(self, settings: Settings, after_batch: int | None = None) -> Checkpoint:
        """Return the loader's whole state: now, or as it was after that many batches of the epoch."""
        with self._lock:
            epoch, status = self.described()
            checkpoint = status.pinned_checkpoint or self.capture(settings, epoch, status)
            # Once `set_epoch` has been called for the next epoch, `after_batch=0` means the start of that one.
            is_named = status.pending_set_epoch is not None and status.is_between_epochs(epoch.status)
            is_present = after_batch is None or (is_named and not after_batch)
            if not is_present and (past := epoch.history.after(after_batch or 0, epoch.status)):
                if has_trainer_changed_objects(checkpoint.state, epoch.status.state):
                    self.warn(_CHANGED_SINCE)
                checkpoint = checkpoint_in_the_past(checkpoint, past, epoch, settings, self.objects)
            if self._signature is None or checkpoint.state.finished:  # The dataset may grow between epochs.
                self._signature = signature_of(settings)
            return checkpoint._replace(
                signature=self._signature,
                identity=self.objects.identity.saved(),
                shard_orders=self.objects.dataset.adapters.read_shard_orders(),
            )

    def capture(self, settings: Settings, epoch: Epoch | None = None, loader: LoaderStatus | None = None) -> Checkpoint:
        """Return a checkpoint of `epoch`, by default the current one, without the fields that identify the dataset."""
        with self._lock:
            epoch = epoch or self.current
            loader = loader or self.status
            status = epoch.status
            objects = self.objects
            if status.state.is_before_first_epoch:
                self.bind(settings)
            elif status.rng_before is None:
                objects.poll()
            rng = self._rng_to_save(epoch, status, loader)
            loaded_exit = self._loaded_early_exit(self.is_left_by_zip)
            with epoch.rng.swapped_in(rng.generators, objects.has_state()):
                state = epoch.present_state(status)
                # A framework that reads ahead leaves epochs early on purpose, and keeps count of them itself.
                early_exit = None if self.read_ahead else early_exit_to_save(epoch, state, loader, loaded_exit, objects)
                state = state_to_save(state, status.objects_are_current, settings, objects)
            epochs = objects.epochs.upcoming()
            if epoch is not self.current:
                epochs |= objects.epochs.own_samplers_in(state.config.object_epochs)
            skip = status.skip - loader.skip_beyond(status)
            return Checkpoint(Signature(), state, loader.next_epoch, skip, epochs, rng, early_exit)

    def _rng_to_save(self, epoch: Epoch, status: EpochStatus, loader: LoaderStatus) -> RngState:
        if self._starter is not None:
            return self._starter.rng_before
        is_waiting = status.phase is Phase.LOADED and not (status.state.finished or status.fetches)
        if is_waiting and not self.is_passing_over:
            return epoch.rng.saved_for_resume()
        return status.rng_before or epoch.rng.saved(is_new_epoch=loader.is_between_epochs(status))

    def _pin_checkpoint(self, settings: Settings) -> Checkpoint:
        """Have saves return the present checkpoint, because the dataset and the sampler are about to change."""
        with self._lock:  # Otherwise a save in another thread could start reading them just before they do.
            checkpoint = self.capture(settings)
            self.status = self.status.pinning(checkpoint)
        return checkpoint

    def copied_state(self, settings: Settings) -> CopiedState:
        if not self.is_loaded:
            return CopiedState(LoaderStatus(self.status.next_epoch))
        return CopiedState(self.status.pinning(None), self.loaded, self.checkpoint(settings))

    # Loading:

    def load(
        self, settings: Settings, checkpoint: Checkpoint, knows_its_epoch: bool = True, state_dict: object = None
    ) -> None:
        """Make a validated checkpoint's epoch the current one. Its workers start only at the first `next()`.

        Args:
            knows_its_epoch: False for a state of torchdata's, which has no epoch number.
            state_dict: The dict that the user gave to `load_state_dict`. Only then is the state checked against the
                    dataset. It is None when a copy of a loader loads the original's checkpoint.
        """
        is_unused = self.current.status.state.is_before_first_epoch
        chosen_epochs = self.objects.epochs.changed_by_user() if is_unused else {}
        rng = self.rng.fork()
        loaded = LoadedCheckpoint.of(checkpoint, settings, knows_its_epoch)
        loaded = loaded._replace(awaits_check=state_dict is not None and not loaded.is_used_up)
        epoch = self._make_loaded_epoch(checkpoint, settings, rng)
        pinned_before = self.status.pinned_checkpoint
        verifies_now = state_dict is not None and not is_restored_late(checkpoint.state, epoch.builder)
        try:
            if pinned_before is None:
                self._pin_checkpoint(settings)
            self.warn.forget()
            restore_objects(checkpoint, chosen_epochs, self._builder(settings), verifies_now)
            was_running = any(each.is_running for each in self.passes)
            self._stop_passes()
            if was_running:  # Stopping closes a suspended `__iter__`, whose `finally` may have rewound its dataset.
                restore_objects(checkpoint, chosen_epochs, self._builder(settings))
            if state_dict is not None and loaded.is_used_up:
                check_between_epochs(checkpoint, self._builder(settings))
            rng.load(checkpoint.rng, state_dict)
            self.objects.identity.take_up(checkpoint.identity)
            self.objects.poll()
            status = self.status.loaded(checkpoint, is_unused)
            self.passes.overtake_all_but(epoch)
        except BaseException:
            self.status = self.status.pinning(pinned_before)
            raise
        # Keep these assignments free of calls, so that Ctrl-C cannot come between them.
        self.loaded = loaded
        self._starter = self._signature = self._is_loaded_epoch_empty = None
        self._next_variant = 0
        self.current = epoch
        self.status = status
        self.load_count += 1

    def inherit(self, settings: Settings, copied: CopiedState) -> None:
        """Adopt the `copied_state` of the loader that this one was copied or unpickled from."""
        if copied.checkpoint is not None:
            self.load(settings, copied.checkpoint)
        self.loaded = copied.loaded
        self.status = copied.status

    def _restore_iterated_objects(self, settings: Settings, checkpoint: Checkpoint, epochs: dict[str, int]) -> None:
        """Restore what iterating changes in this process: the sampler, and the dataset if there are no workers."""
        state = checkpoint.state._replace(config=checkpoint.state.config._replace(main_dataset_state=None))
        restore_objects(checkpoint._replace(state=state), epochs, self._builder(settings))

    # Going on from a load:

    def settle_loaded_epoch(self, settings: Settings, role: LoopRole) -> bool:
        """At `iter()`, move on from the loaded epoch if it is known to be over.

        Returns whether a new epoch is due, and its seeds and shuffle have yet to be drawn.
        """
        self._return_to_pinned(settings)
        if self.loaded is not None and self.is_passing_over:
            if self.loaded.early_exit:
                self._leave_loaded_epoch(settings)
            else:
                self.pass_over_if_empty(settings, role)
        return self.current.status.state.finished and self._starter is None

    def resume_loaded_epoch(self, settings: Settings, role: LoopRole, is_quiet: bool) -> Epoch | None:
        """At the first `next()`, return the epoch that goes on from the load, or None if a new one is due instead.

        Unless `is_quiet`, an epoch that turns out to have no batch left logs why its loop is empty.
        """
        self._return_to_pinned(settings)
        assert self.loaded is not None
        if self.loaded.early_exit and self.is_passing_over:
            self._leave_loaded_epoch(settings)
        if self.current.status.state.finished:
            return None
        self.note_first_fetch()
        if_empty = IfEmpty.QUIET if is_quiet or self.warn.is_silent else IfEmpty.EXPLAIN
        if self._gives_way_if_empty(self.loaded):
            if_empty = self._way_to_give(self.loaded)
        self.current = self._resumed_epoch(settings, role, if_empty)
        return self.current

    def pass_over_if_empty(self, settings: Settings, role: LoopRole = _NO_ROLE, only_tries: bool = False) -> bool:
        """Fetch a trial batch of the loaded epoch, and return whether there was none. A stream cannot tell otherwise.

        If there was none, move on to the next epoch, unless `only_tries`.
        """
        self._pin_checkpoint(settings)
        moment = self.rng.snapshot_program()
        if_empty = self._way_to_give(self.loaded) if only_tries and self.loaded else IfEmpty.GIVE_WAY
        trial = self._resumed_epoch(settings, role, if_empty)
        try:
            with contextlib.suppress(Exception):  # The real fetch will raise it again.
                next(trial)
            if trial.gave_way and not only_tries:
                self.current = trial
                self._wind_up(trial)
                self.status = self.status.pinning(None)
        finally:
            self.rng.restore_program(moment)
            self._return_to_pinned(settings)
        return trial.gave_way

    def _gives_way_if_empty(self, loaded: LoadedCheckpoint) -> bool:
        return loaded.gives_way(self.status, self.current.status, self.objects.epochs.upcoming())

    def _way_to_give(self, loaded: LoadedCheckpoint) -> IfEmpty:
        """Return how an empty loaded epoch gives way. Skipping all that it had left ends its loop, as in any epoch."""
        is_named = loaded.is_later_epoch_named(self.status, self.current.status, self.objects.epochs.upcoming())
        return IfEmpty.GIVE_WAY if is_named else IfEmpty.GIVE_WAY_UNLESS_SKIPPED

    def _resumed_epoch(self, settings: Settings, role: LoopRole, if_empty: IfEmpty) -> Epoch:
        self.current.stop()  # Ctrl-C may have cut an earlier try short.
        self.rng.resume_epoch()
        epoch = self._make_epoch(self.current.status, self._builder(settings), role)
        # Tell the epoch whether `set_epoch` was called for it. That would stop saves from ever describing an older
        # iterator again, so say no while an older one over this same epoch is still open.
        is_named = self.status.pending_set_epoch is not None or self.status.named_loaded_epoch
        to_check = self.loaded.checkpoint if self.loaded is not None and self.loaded.awaits_check else None
        epoch.resume(if_empty, to_check, is_named and not self.passes.has_open_one())
        return epoch

    def _leave_loaded_epoch(self, settings: Settings) -> None:
        """Go on to the next epoch as the saved run did after its `break`, without the rest of the loaded one."""
        loaded = self.loaded
        assert loaded is not None and loaded.early_exit is not None
        early_exit = loaded.early_exit
        skip = loaded.skipped_since(self.current.status)
        epochs = self.objects.epochs.upcoming()
        self._pin_checkpoint(settings)
        if loaded.awaits_check:
            check_between_epochs(loaded.checkpoint, self._builder(settings))
        with self.rng.kept():
            state = loaded.checkpoint.state
            if state.config.persistent and state.config.num_workers:
                state = self._builder(settings).finish_prefetched(state)
            state = after_break(state, early_exit)
            checkpoint = loaded.checkpoint._replace(state=state, object_epochs=epochs, skip=skip, early_exit=None)
            if early_exit.dataset or early_exit.sampler or any(worker.first_uses for worker in state.workers):
                self._restore_iterated_objects(settings, loaded.checkpoint._replace(state=state), epochs)
            self.objects.epochs.lift()
        self.current = self._make_loaded_epoch(checkpoint, settings, self.rng)
        self.status = self.status.pinning(None)

    def _return_to_pinned(self, settings: Settings) -> None:
        """Undo a trial fetch or an interrupted epoch start, by going back to the checkpoint from before it."""
        pinned = self.status.pinned_checkpoint
        if pinned is None:
            return
        for epoch in self.passes:
            if epoch.is_followed:
                epoch.stop()
        self._starter = None
        self.rng.undo_resume()
        self.objects.epochs.lift()
        if pinned.state.finished:
            restore_objects(pinned, self.objects.epochs.changed_by_user(), self._builder(settings))
            self.rng.private.load(pinned.rng.generators)
            self.rng.write(pinned.rng.generators)
        self.status = self.status.pinning(None)

    # A loop that ends before it has asked the loaded epoch for a batch, as the longer side of a `zip` may:

    @property
    def is_left_by_zip(self) -> bool:
        """Whether the current iterator was in a `zip` that ended on another input, and has not been read since.

        When `a` runs out in `zip(a, loader)`, the loader gets no last `next()` to tell it that the loop is over. With
        `strict=True` it does get one, so this is False.
        """
        return self._zip_end == (self.status.followed_id, self.current.status.fetches)

    def note_zip_end(self, iterator_id: IteratorId, is_over: bool) -> None:
        """Note that this iterator's `zip` has ended on another input. `is_over` if nothing else can read it."""
        if is_over and iterator_id == self.status.followed_id:
            self.current.mark_over()
        self._zip_end = iterator_id, self.current.status.fetches

    def forget_zip_end(self) -> None:
        self._zip_end = None

    def leave_unread_load(self) -> None:
        """If the loaded epoch has given no batch, treat it as one that the saved run had left with a `break`."""
        loaded, early_exit = self.loaded, self._loaded_early_exit(is_left_now=True)
        if loaded is None or early_exit is None or early_exit is loaded.early_exit:
            return
        self.loaded = loaded._replace(checkpoint=loaded.checkpoint._replace(early_exit=early_exit))
        dataset = self.objects.dataset
        has_position = self.current.settings.is_stream and dataset.has_own_state() and not dataset.starts_afresh()
        tail = early_exit.dataset and early_exit.dataset.previous_epoch_tail
        is_never_read = early_exit.dataset is not None and not (tail and tail.steps_to_replay)
        if (early_exit.sampler and self.objects.sampler.has_state()) or (is_never_read and has_position):
            self.warn(_NEVER_READ)

    def _loaded_early_exit(self, is_left_now: bool) -> EarlyExit | None:
        """Return how the loaded epoch was left early: by the saved run, or else by this one if `is_left_now`."""
        early_exit = self.loaded and self.loaded.early_exit
        if early_exit is None and is_left_now and self.is_loaded_in_mid_epoch:
            return early_exit_at(self.current, with_last_step(self.current.status.state), True, self.objects)
        return early_exit

    # Starting and ending an epoch:

    def new_iterator_id(self) -> IteratorId:
        self.last_iterator_id = self.next_iterator_id
        return self.last_iterator_id

    def follow_new_iterator(self, iterator_id: IteratorId) -> None:
        self.status = self.status.following(iterator_id)

    def reuse_epoch_number(self) -> None:
        """Give the next epoch the current one's number, since that was unread or only a `next(iter(loader))`."""
        self.status = self.status.renumbered(self.current.status)

    def vary_next_epoch(self, variant: int) -> None:
        """Unless `variant` is 0, give the next epoch other batches than an earlier iterator with the same number."""
        self._next_variant = variant

    def begin_start(self, settings: Settings, is_first_again: bool) -> tuple[Checkpoint, MainRng]:
        """Take the checkpoint that saves return during an epoch's start, and return it with that epoch's generators.

        Nothing has been drawn for the epoch yet. `is_first_again` says that the only iteration so far was a
        `next(iter(loader))`, so the new epoch copies the script's global generators as a first epoch does.
        """
        pinned = self._pin_checkpoint(settings)
        previous = self.current
        # The old iterator may go on. Fork first, so that any new seeding reaches only the new epoch.
        if previous.is_open:
            rng = previous.rng.fork()
            rng.take_up_seeding(is_new_epoch=True)
        else:
            previous.rng.take_up_seeding(is_new_epoch=True)
            rng = previous.rng.fork()
        if is_first_again and rng.data is not None:
            rng.data.take_over_again()
        return pinned, rng

    def make_starter(self, settings: Settings, pinned: Checkpoint, rng: MainRng, is_first_again: bool) -> EpochStarter:
        """Stop saving the current iterator, and return the starter of the next epoch. Call it after `begin_start`."""
        previous = self.current
        self.passes.step_aside(previous)
        if self._next_variant and previous.has_taken_back:
            rng.set_apart(self._next_variant)
        is_first = previous.status.state.is_before_first_epoch
        rng.begin_epoch(is_first or is_first_again, is_nested=previous.is_open)
        return EpochStarter(self._builder(settings, rng, not is_first), pinned.rng, self._next_variant)

    def draw_ahead(self, starter: EpochStarter) -> None:
        """After a load, make the draws of torch's `iter()` now. The epoch itself starts at the first `next()`."""
        starter.draw_ahead(self.current.status.state)
        self._starter = starter
        self.status = self.status.pinning(None)

    def take_early_starter(self, settings: Settings) -> EpochStarter | None:
        """Return the starter that `draw_ahead` has kept, if any. Until it has run, saves return a fixed checkpoint."""
        starter = self._starter
        if starter is not None:
            self._pin_checkpoint(settings)
            self._starter = None
        return starter

    def start_epoch(self, starter: EpochStarter, role: LoopRole) -> Epoch:
        """Start the next epoch's workers, and make it the current one. If that raises, call `abandon_start`."""
        previous = self.current
        number = self.status.next_epoch
        skip = self.status.skip_at_start(previous.status)
        if dropped := previous.status.skip - skip:
            logger.warning(_SKIP_DROPPED, dropped, previous.status.state.config.epoch)
        last, workers = previous.hand_over()
        workers = workers and self._if_up_to_date(workers, previous.settings, starter.builder.settings)
        is_named = self.status.pending_set_epoch is not None
        is_named_anywhere = is_named or self.objects.epochs.are_later_than(last.config.object_epochs, -1)
        scheduler = starter.start_epoch(number, is_named, last, workers, skip)
        epoch = self._make_epoch(EpochStatus(Phase.READY, scheduler.state(), skip), starter.builder, role)
        epoch.begin(scheduler, is_named_anywhere)
        status = self.status.started(number)
        # Keep these assignments free of calls, so that Ctrl-C cannot come between them.
        self.current = epoch
        self.status = status
        self.loaded = self._signature = None
        self._next_variant = 0
        return epoch

    def _if_up_to_date(self, workers: WorkerGroup, old: Settings, new: Settings) -> WorkerGroup | None:
        """Return the persistent `workers`, or stop them if an argument has changed, so that new ones start."""
        if old.worker_options == new.worker_options:
            return workers
        if new.is_stream or "replay" in (old.resume, new.resume):  # They may hold something that is in no state.
            self.warn(Advice(_OLD_OPTIONS))
            return workers
        workers.close()
        return None

    def abandon_start(self, previous: Epoch) -> None:
        """After an epoch has failed to start, have saves describe `previous` again, unless it has been replaced."""
        if self.current is not previous:
            return
        previous.stay_followed()
        self.status = self.status.start_failed(previous.status)
        if self.status.pinned_checkpoint is not None:
            self.objects.epochs.note()

    def note_first_fetch(self) -> None:
        self.status = self.status.at_first_fetch(self.current.status)

    def end(self, epoch: Epoch) -> None:
        """Note that an iterator has met the end of `epoch`."""
        if epoch is self.current and epoch.status.phase is Phase.IDLE:
            self._wind_up(epoch)

    def _wind_up(self, epoch: Epoch) -> None:
        """After an epoch, give the dataset and the samplers any epoch number that the script set meanwhile.

        If it was a loaded epoch with no batch left, get ready to start the next one for the same iterator.
        """
        self.objects.identity.forget()
        self.objects.epochs.lift()
        self.objects.epochs.note()
        if not epoch.gave_way:
            return
        loaded = self.loaded
        assert loaded is not None
        has_skipped = epoch.status.state.batches > epoch.first_status.state.batches
        if loaded.early_exit and not has_skipped:
            # The saved run broke out of its loop, so the code at the end of the stream's `__iter__` never ran there. It
            # has run here, so undo that.
            epoch.stop()
            epoch.rng.undo_resume()
            self.current = self._make_epoch(epoch.first_status, epoch.builder)
            self._leave_loaded_epoch(epoch.settings)
            return
        epoch.rng.pass_over_epoch()
        # A `skip` that found no batch to leave out was meant for the next epoch.
        epoch.pass_over(0 if has_skipped else loaded.skipped_since(epoch.first_status))

    # Several iterators at once:

    def follow(self, epoch: Epoch) -> None:
        """Make an older iterator's `epoch` the current one again. Epochs that newer iterators began no longer count."""
        with self._lock:
            newer = self.current
            self.passes.step_aside(newer)
            self.passes.forget_steps()
            epoch.take_back()
            self.objects.epochs.put_own_sampler_at(epoch.status.state.config.object_epochs)
            status = self.status.taken_back(epoch.status, epoch.iterator_id)
            self.loaded = self._starter = self._signature = None
            self.current = epoch
            self.status = status
        if newer.is_dropped:
            newer.stop()

    @contextlib.contextmanager
    def turn_of(self, epoch: Epoch) -> Iterator[None]:
        """Let `epoch`, which is not the current one, run in the block without changing the current one's draws.

        All iterators share `generator=` and the generators inside the dataset and the sampler, so `epoch`'s own states
        are written into those for the block.
        """
        followed = self.current
        followed.note_positions()
        self.rng.park()
        try:
            epoch.rng.unpark()
            yield
        finally:
            epoch.rng.park()
            self.rng.unpark()
            followed.compare_positions()

    def start_aside(self, settings: Settings, iterator_id: IteratorId, role: LoopRole) -> Epoch:
        """Start an extra iterator, such as for an evaluation inside the loop. The current epoch stays as it is."""
        followed = self.current
        state = followed.status.state
        variant = self.passes.variant_of_aside(followed)
        builder = self._builder(settings._replace(persistent_workers=False), followed.rng.fork(), follows_an_epoch=True)
        epoch = self._make_epoch(EpochStatus(Phase.IDLE, state), builder, role, iterator_id)
        with self.turn_of(epoch):
            builder.rng.set_apart(variant)
            builder.rng.take_up_seeding(is_new_epoch=False)
            epoch.begin_aside(EpochStarter(builder, RngState(), variant).start_aside(state.config))
        return epoch

    def bookmark(self, checkpoint: Checkpoint, rng: MainRng) -> Bookmark:
        """Return a bookmark for `return_to`. `checkpoint` and `rng` must hold the loader's present state."""
        current = self.current
        if not self.is_loaded:
            is_finished = checkpoint.state.finished
            early_exit = None if is_finished else early_exit_at(current, current.status.state, True, self.objects)
            checkpoint = checkpoint._replace(early_exit=early_exit, skip=self.status.skip_at_start(current.status))
        rng = rng.fork()
        rng.park()
        return Bookmark(checkpoint, rng, rng.snapshot_program(), self.status, self.loaded if self.is_loaded else None)

    def return_to(self, bookmark: Bookmark, settings: Settings) -> None:
        """Undo all iteration since the bookmark, by loading it. What the script has itself changed since then stays."""
        look = self.current
        followed_id = self.status.followed_id
        checkpoint = bookmark.checkpoint
        chosen_epochs = self.objects.epochs.changed_by_user()
        when_left = look.shared_when_left
        now = look.read_shared()
        self._pin_checkpoint(settings)
        self.passes.step_aside(look)
        if not look.is_open:
            look.stop()
        rng = bookmark.rng.fork()
        is_untouched = when_left is not None and when_left.snapshots == now.snapshots
        if is_untouched and (bookmark.loaded or not look.status.state.finished):
            self._restore_iterated_objects(settings, checkpoint, chosen_epochs)
        else:  # The dataset and the sampler stay as they are, as under torch.
            self.objects.epochs.write(checkpoint.object_epochs | chosen_epochs)
            if checkpoint.early_exit and not bookmark.loaded:
                checkpoint = checkpoint._replace(early_exit=EarlyExit(is_over=True))
        held = bookmark.rng.parked or {}
        if bookmark.loaded and checkpoint.state.batches and settings.seed is None and (made := now.held.keys() - held):
            self.warn(_MADE_BY_LOOK.format(min(made).partition(":")[0]))
        # A generator that the script has drawn from since the undone iterator last ran keeps its present state.
        rng.write(
            {name: held[name] for name in held if not when_left or when_left.held.get(name) == now.held.get(name)}
        )
        rng.restore_program(bookmark.program)
        loaded = bookmark.loaded or LoadedCheckpoint.of(checkpoint._replace(skip=0), settings, knows_its_epoch=True)
        epoch = self._make_loaded_epoch(checkpoint, settings, rng)
        pending = bookmark.status.pending_set_epoch
        if pending and not bookmark.loaded:  # The new `Epoch` counts its fetches from 0.
            pending = PendingSetEpoch(0, 0)
        status = bookmark.status._replace(
            pending_set_epoch=pending, pinned_checkpoint=None, followed_id=followed_id, late_skip=0
        )
        self.loaded = loaded
        self._starter = self._signature = None
        self.current = epoch
        self.status = status

    # Helpers:

    def _stop_passes(self) -> None:
        """Stop every iterator's workers. All iterators that exist are out of date from here on."""
        self.status = self.status.closed()
        self.passes.stop()

    def _builder(self, settings: Settings, rng: MainRng | None = None, follows_an_epoch: bool = False) -> EpochBuilder:
        """Return a builder that draws from `rng`, or by default from a copy of the current epoch's generators."""
        parts = self.objects, rng or self.rng.fork(), self.meter, self.warn, self._streams
        return EpochBuilder(settings, *parts, follows_an_epoch, self._sizer)

    def _make_loaded_epoch(self, checkpoint: Checkpoint, settings: Settings, rng: MainRng) -> Epoch:
        status = EpochStatus(Phase.LOADED, checkpoint.state, checkpoint.skip)
        # Give the epoch the number of the next iterator, which is the one that will resume it.
        return self._make_epoch(status, self._builder(settings, rng), number=self.last_iterator_id.number + 1)

    def _make_epoch(
        self,
        status: EpochStatus,
        builder: EpochBuilder,
        role: LoopRole = _NO_ROLE,
        iterator_id: IteratorId | None = None,
        number: int | None = None,
    ) -> Epoch:
        iterator_id = iterator_id or self.status.followed_id
        epoch = Epoch(status, builder, self._lock, role, iterator_id, number or iterator_id.number)
        if self.read_ahead:
            epoch.expect_read_ahead(self.read_ahead)
        self.passes.add(epoch)
        return epoch
