"""Holds a loader's position: its current epoch, its epoch numbers, and any checkpoint that it has loaded.

A save is made from those three alone, and works at any moment. Starting or loading an epoch changes the dataset and the
sampler step by step, so it first *pins* a checkpoint, which saves return until the work is done:

    manager.pin_checkpoint(settings)            # From here on a save gives the old position, whatever happens.
    epoch = manager.make_epoch(...)             # The sampler draws, and the workers start.
    manager.switch_to(epoch, status, None)      # A save gives the new position.

`starting.py`, `resuming.py` and `bookmarks.py` move the loader in this way. The `Controller` decides which of them a
training script's calls lead to.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator

from ...checkpoint.records import Checkpoint, EarlyExit, EpochConfig, EpochState, RngState, Signature
from ...errors import WarnOnce
from ...transport.staging import Streams
from ..pools import await_busy_workers
from ..rng.main import MainRng
from ..settings import Settings
from ..tuning.sizing import PoolSizer
from ..tuning.stats import Meter, Stats, setup_of
from .builder import EpochBuilder
from .epoch import NO_ROLE, Epoch, LoopRole
from .history import batches_of
from .lifecycle import EpochStatus, IteratorId, LoaderStatus, Phase
from .loaded import LoadedCheckpoint, SinceLoad, with_last_step
from .passes import Passes
from .resizing import size_now
from .saving import (
    checkpoint_in_the_past,
    early_exit_at,
    early_exit_to_save,
    has_trainer_changed_objects,
    state_to_save,
)
from .signature import signature_of
from .starter import EpochStarter
from .user_objects import UserObjects

_CHANGED_SINCE = (
    "A resume from this state will not be exact: the trainer has changed the state of the dataset or the sampler since "
    "the last batch was fetched, and after_batch cannot hold that. Save at a step at which it changes nothing."
)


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
        self.lock = threading.RLock()  # Saves take it. It is reentrant, since a signal handler may save.
        self._sizer = PoolSizer()
        self._streams: Streams = {}
        # Set if `iter()` after a load has drawn a new epoch's seeds and shuffle. The first `next()` starts that epoch.
        self.early_starter: EpochStarter | None = None
        self._signature: Signature | None = None  # cached for the current epoch
        config = EpochConfig(num_workers=settings.num_workers, object_epochs=self.objects.epochs.read())
        status = EpochStatus(Phase.IDLE, EpochState(config, finished=True))
        self.current = self.make_epoch(status, self.builder(settings, MainRng(settings, self.objects.generators)))
        weakref.finalize(self, self.passes.stop_unless_forked).atexit = False  # Persistent workers may still run.

    # Questions about the loader's position:

    @property
    def rng(self) -> MainRng:
        return self.current.rng if self.early_starter is None else self.early_starter.builder.rng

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
    def since_load(self) -> SinceLoad:
        return SinceLoad(self.status, self.current.status, self.objects.epochs.upcoming())

    @property
    def is_passing_over(self) -> bool:
        """Whether the next loop is already known to skip the checkpoint's epoch, and to run the one after it.

        For example, the state was saved after a `break`, and the script has since called `set_epoch(epoch + 1)`.
        """
        return self.loaded is not None and self.loaded.is_passed_over(self.since_load)

    @property
    def is_left_by_zip(self) -> bool:
        """Whether the current iterator was in a `zip` whose other input ran out, and has not been read since."""
        return self.passes.zip_end == (self.status.followed_id, self.current.status.fetches)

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
        """The `n` for which `state_dict(after_batch=n)` gives the present state. An epoch's end does not reset it."""
        return batches_of(self.described_epoch.status)

    def described(self) -> tuple[Epoch, LoaderStatus]:
        """Return the `Epoch` whose position `state_dict()` saves, and the loader's status to save with it.

        That is normally the newest iterator's. But if that iterator was opened and dropped inside a loop that can still
        go on, as by a `next(iter(loader))` in the training loop, it is the `Epoch` of that loop.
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

    def stats(self, settings: Settings) -> Stats:
        self.current.count_transport()
        return self.meter.read(settings.pool_size, setup_of(settings, self.objects.dataset.has_state()))

    # What the training script asks for:

    def skip(self, batches: int) -> None:
        with self.lock:
            self.current.skip(batches)
            self.status = self.status.skipping(batches, self.current.status)

    def expect_read_ahead(self, batches: int) -> None:
        """Note that a training framework may fetch up to `batches` batches beyond the one at which it saves."""
        self.read_ahead = batches
        self.current.expect_read_ahead(batches)

    def bind(self, settings: Settings) -> None:
        """Start using any sampler or generator that the script has put into the loader since it was built."""
        self.objects.bind(settings)
        self.rng.bind(settings)

    def close(self, kills: bool = True) -> None:
        self.stop_passes()
        await_busy_workers(self.objects.dataset.target, kill=kills)

    # Saving:

    def checkpoint(self, settings: Settings, after_batch: int | None = None, keeps_break: bool = False) -> Checkpoint:
        """Return the loader's whole state: now, or as it was after that many batches of the epoch.

        With `keeps_break`, such an earlier state still records that the loop has since left the epoch. If the script is
        done with that epoch, the state is the present one.
        """
        with self.lock:
            epoch, status = self.described()
            checkpoint = status.pinned_checkpoint or self.capture(settings, epoch, status)
            # Once `set_epoch` has been called for the next epoch, `after_batch=0` means the start of that one.
            is_named = status.pending_set_epoch is not None and status.is_between_epochs(epoch.status)
            early_exit = checkpoint.early_exit if keeps_break else None
            is_present = after_batch is None or (is_named and not after_batch) or (early_exit and early_exit.is_over)
            if not is_present and (past := epoch.history.after(after_batch or 0, epoch.status)):
                if has_trainer_changed_objects(checkpoint.state, epoch.status.state):
                    self.warn(_CHANGED_SINCE)
                checkpoint = checkpoint_in_the_past(checkpoint, past, epoch, settings, self.objects)
                checkpoint = checkpoint._replace(early_exit=early_exit)
            if self._signature is None or checkpoint.state.finished:  # The dataset may grow between epochs.
                self._signature = signature_of(settings)
            size = size_now(settings)
            return checkpoint._replace(
                batch_size_set=0 if size is None or size == self.objects.built_batch_size else size,
                signature=self._signature,
                identity=self.objects.identity.saved(),
                shard_orders=self.objects.dataset.adapters.read_shard_orders(),
            )

    def capture(self, settings: Settings, epoch: Epoch | None = None, loader: LoaderStatus | None = None) -> Checkpoint:
        """Return a checkpoint of `epoch`, by default the current one, without the fields that identify the dataset."""
        with self.lock:
            epoch = epoch or self.current
            loader = loader or self.status
            status = epoch.status
            objects = self.objects
            if status.state.is_before_first_epoch:
                self.bind(settings)
            elif status.rng_before is None:
                objects.poll()
            rng = self._rng_to_save(epoch, status, loader)
            loaded_exit = self.loaded_early_exit(self.is_left_by_zip)
            with epoch.rng.swapped_in(rng.generators, objects.has_state()):
                state = epoch.present_state(status)
                # `early_exit` records a `break`. Leave it out under a framework that reads ahead, since such a
                # framework leaves epochs early on purpose, and counts epochs itself.
                early_exit = None if self.read_ahead else early_exit_to_save(epoch, state, loader, loaded_exit, objects)
                state = state_to_save(state, status.objects_are_current, settings, objects)
            epochs = objects.epochs.upcoming()
            if epoch is not self.current:
                epochs |= objects.epochs.own_samplers_in(state.config.object_epochs)
            skip = status.skip - loader.skip_beyond(status)
            return Checkpoint(Signature(), state, loader.next_epoch, skip, epochs, rng, early_exit)

    def _rng_to_save(self, epoch: Epoch, status: EpochStatus, loader: LoaderStatus) -> RngState:
        if self.early_starter is not None:
            return self.early_starter.rng_before
        is_waiting = status.phase is Phase.LOADED and not (status.state.finished or status.fetches)
        if is_waiting and not self.is_passing_over:
            return epoch.rng.saved_for_resume()
        return status.rng_before or epoch.rng.saved(is_new_epoch=loader.is_between_epochs(status))

    def pin_checkpoint(self, settings: Settings) -> Checkpoint:
        """Take a checkpoint for saves to return until `unpin` or `switch_to`, while the dataset and sampler change."""
        with self.lock:  # Wait for any save in another thread, which may be reading the dataset or sampler.
            checkpoint = self.capture(settings)
            self.status = self.status.pinning(checkpoint)
        return checkpoint

    def unpin(self) -> None:
        self.status = self.status.pinning(None)

    def loaded_early_exit(self, is_left_now: bool) -> EarlyExit | None:
        """Return the record that a loop left the loaded epoch before its end, as with `break`, or None if none did.

        If the loaded checkpoint has such a record, return that one. Otherwise make one if `is_left_now`, which says
        that this run has left the epoch without taking a batch from it.
        """
        early_exit = self.loaded and self.loaded.early_exit
        if early_exit is None and is_left_now and self.is_loaded_in_mid_epoch:
            return early_exit_at(self.current, with_last_step(self.current.status.state), True, self.objects)
        return early_exit

    # Moving the loader:

    def switch_to(self, epoch: Epoch, status: LoaderStatus, loaded: LoadedCheckpoint | None, loads: int = 0) -> None:
        """Make `epoch` the current one, and add `loads` to the count of loaded checkpoints.

        The body makes no call, so Ctrl-C cannot come between the assignments and leave only some of them done.
        """
        self.early_starter = self._signature = None
        self.loaded = loaded
        self.current = epoch
        self.status = status
        self.load_count += loads

    def replace_loaded_epoch(self, epoch: Epoch) -> None:
        """Make `epoch` the current one after a load, and keep `self.loaded`, the record of the loaded checkpoint.

        `epoch` either resumes the checkpoint's epoch, or is that epoch marked as finished, so that the next can start.
        """
        self.current = epoch

    def inherit(self, status: LoaderStatus, loaded: LoadedCheckpoint | None) -> None:
        """In a copied or unpickled loader, take the original's epoch numbers and any checkpoint yet to be resumed."""
        self.loaded = loaded
        self.status = status

    def note_set_epoch(self, epoch: int) -> None:
        self.status = self.status.named(epoch, self.current.status, self.objects.epochs.upcoming())

    def note_first_fetch(self) -> None:
        self.status = self.status.at_first_fetch(self.current.status)

    def note_failed_start(self) -> None:
        self.status = self.status.start_failed(self.current.status)

    def reuse_epoch_number(self) -> None:
        """Give the next epoch the current one's number, as after a `next(iter(loader))`."""
        self.status = self.status.renumbered(self.current.status)

    def vary_next_epoch(self, variant: int) -> None:
        """Mix `variant` into the next epoch's seeds, so that it differs from an earlier epoch with the same number."""
        self.status = self.status.varied(variant)

    def note_loaded_epoch_left(self, early_exit: EarlyExit) -> None:
        """Record that a loop ended without reading the loaded epoch. This counts as a `break` in the saved run."""
        assert self.loaded is not None
        self.loaded = self.loaded._replace(checkpoint=self.loaded.checkpoint._replace(early_exit=early_exit))

    def note_trial(self, is_empty: bool) -> None:
        """Record whether a trial fetch has found that the loaded epoch has no batch left."""
        assert self.loaded is not None
        self.loaded = self.loaded._replace(is_empty=is_empty)

    def keep_early_starter(self, starter: EpochStarter) -> None:
        """Keep `starter` until the first `next()`. It drew a new epoch's seeds and shuffle in `iter()` after a load."""
        self.early_starter = starter
        self.unpin()

    def take_early_starter(self, settings: Settings) -> EpochStarter | None:
        """Remove and return the `EpochStarter` that `iter()` after a load has left for the first `next()`, if any.

        Starting the epoch changes the dataset and the sampler, so until that is done, `state_dict()` returns a
        checkpoint that is taken here.
        """
        starter = self.early_starter
        if starter is not None:
            self.pin_checkpoint(settings)
            self.drop_early_starter()
        return starter

    def drop_early_starter(self) -> None:
        self.early_starter = None

    def new_iterator_id(self) -> IteratorId:
        self.last_iterator_id = self.next_iterator_id
        return self.last_iterator_id

    # Several iterators at once:

    def follow_newest(self) -> None:
        """Have `state_dict()` save the position of the iterator that is being opened."""
        self.status = self.status.following(self.last_iterator_id)

    def follow(self, epoch: Epoch) -> None:
        """Make an older iterator's `epoch` the current one again. Epochs that newer iterators began no longer count."""
        with self.lock:
            newer = self.current
            self.passes.step_aside(newer)
            self.passes.forget_steps()
            epoch.take_back()
            self.objects.epochs.put_own_sampler_at(epoch.status.state.config.object_epochs)
            self.switch_to(epoch, self.status.taken_back(epoch.status, epoch.iterator_id), None)
        if newer.is_dropped:
            newer.stop()

    @contextlib.contextmanager
    def turn_of(self, epoch: Epoch) -> Iterator[None]:
        """Let another iterator's `epoch` run in the block, without changing the current epoch's random numbers.

        All iterators share `generator=` and the generators inside the dataset and the sampler. For the block, those
        generators are set to the states that `epoch` left them in, and afterwards they are put back.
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

    # Making epochs, and stopping them:

    def stop_passes(self) -> None:
        """Stop every iterator's workers. All iterators that exist are out of date from here on."""
        self.status = self.status.closed()
        self.passes.stop()

    def builder(self, settings: Settings, rng: MainRng | None = None, follows_an_epoch: bool = False) -> EpochBuilder:
        """Return a builder that draws from `rng`, or by default from a copy of the current epoch's generators."""
        parts = self.objects, rng or self.rng.fork(), self.meter, self.warn, self._streams
        return EpochBuilder(settings, *parts, follows_an_epoch, self._sizer)

    def make_loaded_epoch(self, checkpoint: Checkpoint, settings: Settings, rng: MainRng) -> Epoch:
        status = EpochStatus(Phase.LOADED, checkpoint.state, checkpoint.skip)
        # `number` identifies an iterator, and is not the epoch's number. The next iterator will resume this epoch.
        return self.make_epoch(status, self.builder(settings, rng), number=self.last_iterator_id.number + 1)

    def make_epoch(
        self,
        status: EpochStatus,
        builder: EpochBuilder,
        role: LoopRole = NO_ROLE,
        iterator_id: IteratorId | None = None,
        number: int | None = None,
    ) -> Epoch:
        iterator_id = iterator_id or self.status.followed_id
        epoch = Epoch(status, builder, self.lock, role, iterator_id, number or iterator_id.number)
        if self.read_ahead:
            epoch.expect_read_ahead(self.read_ahead)
        self.passes.add(epoch)
        return epoch
