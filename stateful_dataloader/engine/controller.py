"""A loader's life: one epoch after another, with a checkpoint to be had at any moment."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from time import perf_counter

from ..checkpoint.generators import States
from ..checkpoint.records import Checkpoint, EpochConfig, EpochState, RngState, SamplerState, Signature
from ..errors import AtSave, WarnOnce, logger
from ..transport.staging import Streams
from . import capture
from .assembly import Assembly
from .epoch import Epoch, IfEmpty
from .history import Past, batches_of
from .lifecycle import EpochStatus, LoaderStatus, Phase, Ticket
from .loaded import Legacy, Loaded
from .looks import LOOK_UNDONE, MAY_BE_A_LOOK, PASS_UNDONE, Looks, Verdict
from .origin import Origin
from .pools import await_busy_workers
from .progress import Progress, progress_of
from .restore import restore_objects
from .rng import SAME_SEED, MainRng
from .scheduler import Scheduler
from .settings import Settings
from .signature import signature_of
from .sizing import Sizer
from .start import EpochStarter
from .stats import Meter, Stats, setup_of
from .user_objects import UserObjects

_NOT_THE_NEWEST = (
    "This iterator does not resume: after a load only the newest one does, and the state follows that one. "
    "This one starts its epoch from the beginning."
)
_SKIP_NOT_SAVED = (
    "The state does not hold the skip() that was asked for the next epoch, because it describes the one that was "
    "left unfinished. Call skip() again after loading it, or save once the next epoch has begun."
)
_SKIP_DROPPED = (
    "skip(%d) was for epoch %d, which was left unfinished, so it does not apply to this loop. "
    "To skip in a new epoch, call loader.set_epoch() first."
)


class Controller:
    """The only owner of the current epoch, the epoch numbers, the loaded checkpoint and the lock.

    The current epoch is the newest iterator's, and checkpoints describe it alone. Older iterators keep theirs.
    """

    def __init__(self, settings: Settings, next_epoch: int = 0) -> None:
        self.objects = UserObjects(settings)
        self.rng = MainRng(settings, self.objects.generators)
        self.looks = Looks()
        self.warn = WarnOnce()
        self.loads = 0
        self._lock = threading.RLock()  # reentrant, for a signal handler that interrupts its holder
        self._meter = Meter()
        self._sizer = Sizer()
        self._streams: Streams = {}
        self._status = LoaderStatus(next_epoch)
        self._loaded: Loaded | None = None  # until a new epoch starts
        self._starter: EpochStarter | None = None  # of the epoch after a load, between `iter()` and `next()`
        self._signature: Signature | None = None  # of the current epoch
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._read_ahead = 0  # batches, by which an adapter may be ahead of what it saves
        config = EpochConfig(num_workers=settings.num_workers, object_epochs=self.objects.epochs.read())
        status = EpochStatus(Phase.IDLE, EpochState(config, finished=True))
        self._current = self._make_epoch(status, self._assembly(settings))

    # What the user asks:

    @property
    def is_loaded(self) -> bool:
        return self._current.status.awaits_iterator

    @property
    def epoch(self) -> int:
        if self._is_passing_over():
            return self._status.next_epoch
        return self._status.epoch(self._current.status)

    @property
    def next_iterators_epoch(self) -> int:
        return self.epoch if self.is_loaded else self._status.next_epoch

    @property
    def newest(self) -> Ticket:
        return self._status.newest

    @property
    def next_ticket(self) -> Ticket:
        return self._status.with_new_iterator().newest

    @property
    def current(self) -> Epoch:
        return self._current

    @property
    def delivered(self) -> int:
        """As `after_batch` counts them, so also after the epoch's end."""
        return batches_of(self._current.status)

    @property
    def next_epochs_skip(self) -> int:
        return self._status.skip_at_start(self._current.status)

    def running_epoch(self) -> Epoch | None:
        """The current one, if it is between two batches and a loop may go on with it."""
        current = self._current
        goes_on = current.is_running and not self._status.is_between_epochs(current.status)
        return current if goes_on and current.status.phase in (Phase.READY, Phase.FAILED) else None

    def progress(self, settings: Settings) -> Progress:
        current = self._current.status
        unstarted = EpochState(EpochConfig(), SamplerState())
        if self._loaded is not None and self._is_passing_over():
            return progress_of(settings, self.epoch, unstarted, self._loaded.skipped_since(current))
        if self._status.is_between_epochs(current):
            return progress_of(settings, self.epoch, unstarted, self._status.skip_in_next_epoch(current))
        return progress_of(settings, self.epoch, self._current.committed_state(), current.skip)

    def stats(self, settings: Settings) -> Stats:
        self._current.count_transport()
        return self._meter.read(settings.pool_size, setup_of(settings, self.objects.dataset.has_state()))

    def set_epoch(self, epoch: int) -> None:
        self.objects.look_again()
        with self.rng.naming(epoch, is_loaded=self.is_loaded):
            self.objects.epochs.set_all(epoch)
        self._status = self._status.named(epoch, self._current.status, self.objects.epochs.upcoming())

    def skip(self, batches: int) -> None:
        with self._lock:
            self._current.skip(batches)
            self._status = self._status.skipping(batches, self._current.status)

    def expect_read_ahead(self, batches: int) -> None:
        self.looks.is_driven = True
        self._read_ahead = batches
        self._current.expect_read_ahead(batches)

    def close(self, kills: bool = True) -> None:
        self._stop_epochs()
        await_busy_workers(self.objects.dataset.target, kill=kills)

    # Checkpoints:

    def checkpoint(self, settings: Settings, after_batch: int | None = None) -> Checkpoint:
        with self._lock:
            trailing = self.looks.trailing if after_batch is None else None
            checkpoint = self._status.entry or (trailing.to_save(settings) if trailing else self._capture(settings))
            if past := self._past(after_batch):
                for warning in capture.lost_in_the_past(checkpoint.state, self._current.status.state):
                    self.warn(warning)
                checkpoint = capture.in_the_past(checkpoint, past, self._current, self.rng, settings, self.objects)
            if self._signature is None or checkpoint.state.finished:  # The dataset may grow between epochs.
                self._signature = signature_of(settings)
            return checkpoint._replace(signature=self._signature)

    def checkpoint_to_save(self, settings: Settings, after_batch: int | None = None) -> Checkpoint:
        """The same, but it raises or warns if something is missing from it."""
        checkpoint = self.checkpoint(settings, after_batch)
        self.looks.note_save()
        self.warn.at_save()
        for warning in capture.foreseen_failures(checkpoint, settings, self.objects):
            self.warn(warning)
        if self._status.skip_beyond(self._current.status):
            self.warn(_SKIP_NOT_SAVED)
        capture.require_snapshots(checkpoint.state)
        return checkpoint

    def bind(self, settings: Settings) -> None:
        """Take up samplers and generators that were swapped in after construction."""
        self.objects.bind(settings)
        self.rng.bind(settings)

    def load(
        self,
        settings: Settings,
        checkpoint: Checkpoint,
        skip_finished_epoch: bool = False,
        knows_its_epoch: bool = True,
    ) -> None:
        """`checkpoint` has been validated for this loader."""
        is_unused = self._current.status.state.is_before_first_epoch
        chosen = self.objects.epochs.changed_by_user() if is_unused else {}
        assembly = self._assembly(settings)
        loaded = Loaded.of(checkpoint, settings, knows_its_epoch)
        epoch = self._make_epoch(EpochStatus(Phase.LOADED, checkpoint.state, checkpoint.skip), assembly)
        entry_before = self._status.entry
        try:
            if entry_before is None:
                self._serve_entry(settings)
            restore_objects(checkpoint, chosen, self.objects, assembly)
            was_running = any(epoch.is_running for epoch in self._epochs)
            self._stop_epochs()
            if was_running:  # A suspended `__iter__` that was dropped just now may have rewound its dataset.
                restore_objects(checkpoint, chosen, self.objects, assembly)
            self.warn.forget()
            self.rng.load(checkpoint.rng)
            self.objects.poll()
            status = self._status.loaded(checkpoint, is_unused)
        except BaseException:
            self._status = self._status.serving(entry_before)
            raise
        # No call lies among these stores, so no Ctrl-C can part them.
        self._loaded = loaded
        self._starter = self._signature = None
        self._current = epoch
        self._status = status
        self.loads += 1
        self.looks.begin(is_loaded=True)
        if skip_finished_epoch and loaded.may_be_used_up:
            self._pass_over_if_empty(settings)

    @contextlib.contextmanager
    def lent(self, settings: Settings) -> Iterator[Checkpoint]:
        """The objects and the generators are another's meanwhile. It must `restore` the objects before it is done."""
        entry_before = self._status.entry
        checkpoint = self.checkpoint(settings)
        moment = self.rng.read()
        try:
            self._status = self._status.serving(checkpoint)
            yield checkpoint
        finally:
            self.rng.private.load(moment.generators)
            self.rng.go_to(moment)
            self._status = self._status.serving(entry_before)

    def twin(self, settings: Settings) -> Controller:
        """One to lend the objects to."""
        twin = Controller(settings)
        twin.warn = self.warn
        twin.rng.private.is_trial = True
        return twin

    def restore(self, settings: Settings, checkpoint: Checkpoint) -> None:
        restore_objects(checkpoint, {}, self.objects, self._assembly(settings))

    def legacy(self, settings: Settings) -> Legacy:
        if not self.is_loaded:
            return Legacy(LoaderStatus(self._status.next_epoch))
        return Legacy(self._status.serving(None), self._loaded, self.checkpoint(settings))

    def inherit(self, settings: Settings, legacy: Legacy) -> None:
        if legacy.checkpoint is not None:
            self.load(settings, legacy.checkpoint)
        self._loaded = legacy.loaded
        self._status = legacy.status

    # Iterators:

    def accepts(self, ticket: Ticket) -> bool:
        return self._status.accepts(ticket)

    def begin_loop(self, settings: Settings, undoes_any_look: bool) -> None:
        """What `epochs()` and `cycle()` do first."""
        origin = self.looks.claim(undoes_any_look)
        if origin is not None:
            if not self.looks.is_watching:
                logger.warning(PASS_UNDONE)
            self._return_to_origin(origin, settings)
        self.looks.begin(self.is_loaded, is_claimed=True)

    def end_body(self, settings: Settings) -> None:
        """What `epochs()` does after each."""
        if origin := self.looks.trailing:
            self._return_to_origin(origin, settings)

    def open(self, settings: Settings) -> tuple[Ticket, Epoch | None]:
        """What `iter()` does. After a load it gives no epoch yet, because some trainers call `set_epoch` only later."""
        started = perf_counter()
        self._heed_look(settings)
        entry = None
        if self.looks.needs_origin:
            entry = self._status.entry or self._capture(settings)
            self.looks.origin = Origin(entry, self.objects, self.rng)
        self.looks.note_iterator()
        self._status = self._status.with_new_iterator()
        ticket = self._status.newest
        epoch = None
        if self.is_loaded:
            self._ready_loaded_epoch(settings)
        else:
            epoch = self._start_epoch(settings, entry)
        self.looks.note_open(self._current.status.state)
        self._meter.count_opening(perf_counter() - started)
        return ticket, epoch

    def claim(self, ticket: Ticket, settings: Settings, opened: Epoch | None) -> Epoch:
        """What an iterator's first `next()` does. If a Ctrl-C cuts it short, it can be called again."""
        if opened is not None:
            if opened is self._current:
                self._status = self._status.at_first_fetch(opened.status)
            return opened
        if ticket != self._status.newest:
            return self._unfollowed_epoch(settings)
        if not self.is_loaded:
            return self._current
        self._return_to_entry(settings)
        if self._current.status.state.finished:
            return self._start_epoch(settings)
        self._status = self._status.at_first_fetch(self._current.status)
        assert self._loaded is not None
        upcoming = self.objects.epochs.upcoming()
        gives_way = self._loaded.is_later_epoch_named(self._status, self._current.status, upcoming)
        self._current = self._resume_epoch(settings, IfEmpty.GIVE_WAY if gives_way else IfEmpty.EXPLAIN)
        return self._current

    def end(self, epoch: Epoch) -> None:
        """An iterator has met the end of `epoch`."""
        if epoch is self._current and epoch.status.phase is Phase.IDLE:
            self._wind_up(epoch)
            if not epoch.gave_way:
                self.looks.note_end(epoch.status.state)

    def _wind_up(self, epoch: Epoch) -> None:
        self.objects.epochs.lift()
        self.objects.epochs.note()
        if epoch.gave_way:
            assert self._loaded is not None
            # A skip that found nothing to pass over was meant for the epoch that was named.
            has_skipped = epoch.status.state.batches > epoch.first_status.state.batches
            self.rng.pass_over_epoch()
            epoch.pass_over(0 if has_skipped else self._loaded.skipped_since(epoch.first_status))

    # A look at a batch:

    def _heed_look(self, settings: Settings) -> None:
        verdict = self.looks.judge(self._status, self._current.status)
        if verdict is Verdict.UNDO:
            assert self.looks.origin is not None
            if not self.looks.is_in_epoch_body:
                logger.warning(LOOK_UNDONE)
            self._return_to_origin(self.looks.origin, settings)
        if verdict is Verdict.RENUMBER:
            self._status = self._status.renumbered(self._current.status)
        if verdict is Verdict.WARN:
            self.warn(MAY_BE_A_LOOK)
        if verdict is Verdict.WARN_AT_SAVE:
            self.warn(AtSave(MAY_BE_A_LOOK))

    def _return_to_origin(self, origin: Origin, settings: Settings) -> None:
        """What the program has asked for since the look still holds."""
        status = self._status
        skip = self._current.status.skip if self._current.status.fetches else 0
        self.load(settings, origin.go_back(settings, self._stop_epochs, self.warn))
        self.loads -= 1  # The program has not gone back.
        self.looks.has_undone = True
        if status.naming is not None:
            self.set_epoch(status.next_epoch)
        self.skip(skip)

    # A new epoch:

    def _begin_start(self, settings: Settings, entry: Checkpoint | None = None) -> EpochStarter:
        """Serves `entry`, and gives the starter that has drawn ahead, or else a new one."""
        starter = self._starter
        if starter is None:
            self.rng.undo_startup_seed()
        entry = self._serve_entry(settings, entry)
        self._starter = None
        if starter is None:
            follows_an_epoch = not self._current.status.state.is_before_first_epoch
            starter = EpochStarter(self._assembly(settings, follows_an_epoch), self.objects, self.rng, entry.rng)
            if self.rng.repeats_first_seed():
                self.warn(AtSave(SAME_SEED))
            self.rng.begin_epoch()
        return starter

    def _draw_ahead(self, settings: Settings) -> None:
        starter = self._begin_start(settings)
        starter.draw_ahead(self._current.status.state)
        self._starter = starter
        self._status = self._status.serving(None)

    def _start_epoch(self, settings: Settings, entry: Checkpoint | None = None) -> Epoch:
        """`entry` is the present checkpoint, if that has just been taken."""
        previous = self._current
        try:
            starter = self._begin_start(settings, entry)
            number = self._status.next_epoch
            skip = self._status.skip_at_start(previous.status)
            if dropped := previous.status.skip - skip:
                logger.warning(_SKIP_DROPPED, dropped, previous.status.state.config.epoch)
            last, workers = previous.hand_over()
            scheduler = starter.start_epoch(number, self._status.naming is not None, last, workers, skip)
            epoch = self._make_epoch(EpochStatus(Phase.READY, scheduler.state(), skip), starter.assembly, scheduler)
            status = self._status.started(number)
        except BaseException:
            self._status = self._status.start_failed(previous.status)
            if self._status.entry is not None:
                self.objects.epochs.note()
            raise
        self._current = epoch
        self._status = status
        self._loaded = self._signature = None
        return epoch

    def _unfollowed_epoch(self, settings: Settings) -> Epoch:
        """For an iterator that was made after a load, and was overtaken by a newer one before it was used."""
        self.warn(_NOT_THE_NEWEST)
        _, epoch = Controller(settings, self.epoch).open(settings)
        assert epoch is not None
        self._epochs.add(epoch)
        return epoch

    # A loaded epoch:

    def _ready_loaded_epoch(self, settings: Settings) -> None:
        self._return_to_entry(settings)
        if self._is_passing_over():
            self._pass_over_if_empty(settings)
        if self._current.status.state.finished and self._starter is None:
            self._draw_ahead(settings)

    def _resume_epoch(self, settings: Settings, if_empty: IfEmpty) -> Epoch:
        self._current.stop()  # An earlier try may have been cut short.
        self.rng.resume_epoch()
        read_ahead = self._loaded.read_ahead_left(self._current.status) if self._loaded else ()
        return self._make_epoch(
            self._current.status, self._assembly(settings), if_empty=if_empty, read_ahead=read_ahead
        )

    def _pass_over_if_empty(self, settings: Settings) -> None:
        """Only asking for a batch can tell whether a stream has one left."""
        self._serve_entry(settings)
        trial = self._resume_epoch(settings, IfEmpty.GIVE_WAY)
        try:
            with contextlib.suppress(Exception):  # The epoch itself will raise it again.
                next(trial)
            if trial.gave_way:
                self._wind_up(trial)
                self._current = trial
                self._status = self._status.serving(None)
        finally:
            self._return_to_entry(settings)

    def _return_to_entry(self, settings: Settings) -> None:
        """Undo a trial, or a start that was cut short, so that the loaded state leads where it did before."""
        entry = self._status.entry
        if entry is None:
            return
        for epoch in list(self._epochs):
            epoch.stop()
        self.rng.undo_resume()
        self.objects.epochs.lift()
        if entry.state.finished:
            restore_objects(entry, self.objects.epochs.changed_by_user(), self.objects, self._assembly(settings))
            self.rng.load(entry.rng)
            self._starter = None
        self._status = self._status.serving(None)

    def _is_passing_over(self) -> bool:
        if self._loaded is None:
            return False
        return self._loaded.is_passed_over(self._status, self._current.status, self.objects.epochs.upcoming())

    # Parts:

    def _serve_entry(self, settings: Settings, entry: Checkpoint | None = None) -> Checkpoint:
        """Under the lock, or another thread could begin to read the objects just before they change."""
        with self._lock:
            entry = entry or self._capture(settings)
            self._status = self._status.serving(entry)
        return entry

    def _capture(self, settings: Settings) -> Checkpoint:
        """It is not signed yet."""
        with self._lock:
            current = self._current
            status = current.status
            if status.state.is_before_first_epoch:
                self.bind(settings)
            elif status.rng_before is None:
                self.objects.poll()
            rng = self._rng_to_save(status, settings)
            unseen = self.rng.program.members.keys() - rng.generators.keys()
            state = current.present_state(status)
            state = capture.state_to_save(state, status.objects_are_current, unseen, settings, self.objects)
            if held := unseen & capture.generators_held_at_first(state):
                rng = rng._replace(generators=rng.generators | self.rng.program.read(sorted(held)))
            epochs = self.objects.epochs.upcoming()
            skip = status.skip - self._status.skip_beyond(status)
            read_ahead = self._loaded.read_ahead_left(status) if self._loaded else ()
            return Checkpoint(Signature(), state, self._status.next_epoch, skip, epochs, rng, read_ahead)

    def _past(self, after_batch: int | None) -> Past | None:
        current = self._current.status
        is_named = self._status.naming is not None and self._status.is_between_epochs(current)
        if after_batch is None or (is_named and not after_batch):  # That is the start of the epoch that was named.
            return None
        return self._current.history.after(after_batch, current)

    def _rng_to_save(self, current: EpochStatus, settings: Settings) -> RngState:
        if self._starter is not None:
            return self._starter.rng_at_entry
        is_waiting = current.phase is Phase.LOADED and not (current.state.finished or current.fetches)
        if is_waiting and not self._is_passing_over():
            return self.rng.saved_for_resume()
        return self.rng.saved(current.rng_before, capture.is_shuffle_due(current.state, settings))

    def _stop_epochs(self) -> None:
        self._status = self._status.closed()
        for epoch in list(self._epochs):
            epoch.stop()

    def _assembly(self, settings: Settings, follows_an_epoch: bool = False) -> Assembly:
        parts = self.objects, self.rng, self._meter, self.warn, self._streams
        return Assembly(settings, *parts, follows_an_epoch, self._sizer)

    def _make_epoch(
        self,
        status: EpochStatus,
        assembly: Assembly,
        scheduler: Scheduler | None = None,
        if_empty: IfEmpty = IfEmpty.EXPLAIN,
        read_ahead: tuple[States, ...] = (),
    ) -> Epoch:
        on_batch = self.looks.watcher()
        parts = assembly, self.rng, self.objects, self._meter, self._lock
        epoch = Epoch(status, *parts, scheduler, if_empty, read_ahead, on_batch)
        if self._read_ahead:
            epoch.expect_read_ahead(self._read_ahead)
        self._epochs.add(epoch)
        return epoch
