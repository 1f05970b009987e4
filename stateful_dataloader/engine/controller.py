"""A loader's life: one epoch after another, with a checkpoint to be had at any moment."""

from __future__ import annotations

import threading
import weakref

from ..checkpoint.records import Checkpoint, EpochConfig, EpochState, SamplerState, Signature
from ..errors import WarnOnce
from ..lookahead import Lookahead
from ..transport.staging import Streams
from . import capture
from .assembly import Assembly
from .epoch import Epoch, IfEmpty
from .lifecycle import EpochStatus, LoaderStatus, Phase, Ticket
from .loaded import Loaded
from .pools import await_busy_workers
from .progress import Progress, progress_of
from .restore import restore_objects
from .rng import MainRng
from .scheduler import Scheduler
from .settings import Settings
from .signature import signature_of
from .start import EpochStarter
from .stats import Meter, Stats
from .user_objects import UserObjects

_NOT_THE_NEWEST = (
    "This iterator does not resume: after a load only the newest one does, and the state follows that one. "
    "This one starts its epoch from the beginning."
)


class Controller:
    """The only owner of the current epoch, the epoch numbers, the loaded checkpoint and the lock.

    The current epoch is the newest iterator's, and checkpoints describe it alone. Older iterators keep theirs.
    """

    def __init__(self, settings: Settings, next_epoch: int = 0) -> None:
        self.objects = UserObjects(settings)
        self.rng = MainRng(settings)
        self._lock = threading.RLock()  # reentrant, for a signal handler that interrupts its holder
        self._meter = Meter()
        self._warn = WarnOnce()
        self._streams: Streams = {}
        self._status = LoaderStatus(next_epoch)
        self._loaded: Loaded | None = None  # until a new epoch starts
        self._starter: EpochStarter | None = None  # of the epoch after a load, between `iter()` and `next()`
        self._signature: Signature | None = None  # of the current epoch
        self._epochs: weakref.WeakSet[Epoch] = weakref.WeakSet()
        config = EpochConfig(num_workers=settings.num_workers, object_epochs=self.objects.epochs.read())
        status = EpochStatus(Phase.IDLE, EpochState(config, finished=True))
        self._current = self._make_epoch(status, self._assembly(settings))

    # What the user asks:

    @property
    def next_epoch(self) -> int:
        return self._status.next_epoch

    @property
    def is_loaded(self) -> bool:
        return self._current.status.awaits_iterator

    @property
    def epoch(self) -> int:
        if self._is_passing_over():
            return self._status.next_epoch
        return self._status.epoch(self._current.status)

    def progress(self, settings: Settings) -> Progress:
        current = self._current.status
        unstarted = EpochState(EpochConfig(), SamplerState())
        if self._loaded is not None and self._is_passing_over():
            return progress_of(settings, self.epoch, unstarted, self._loaded.skipped_since(current))
        if self._status.is_between_epochs(current):
            return progress_of(settings, self.epoch, unstarted, self._status.skip_in_next_epoch(current))
        return progress_of(settings, self.epoch, self._current.committed_state(), current.skip)

    def stats(self, num_workers: int) -> Stats:
        self._current.count_transport()
        return self._meter.read(num_workers)

    def set_epoch(self, epoch: int) -> None:
        self.objects.epochs.set_all(epoch)
        self._status = self._status.named(epoch, self._current.status, self.objects.epochs.upcoming())

    def skip(self, batches: int) -> None:
        with self._lock:
            self._current.skip(batches)
            self._status = self._status.skipping(batches)

    def close(self) -> None:
        self._stop_epochs()
        await_busy_workers(self.objects.dataset.target, kill=True)

    # Checkpoints:

    def checkpoint(self, settings: Settings) -> Checkpoint:
        with self._lock:
            checkpoint = self._status.entry or self._capture(settings)
            if self._signature is None or checkpoint.state.finished:  # The dataset may grow between epochs.
                self._signature = signature_of(settings)
            return checkpoint._replace(signature=self._signature)

    def checkpoint_to_save(self, settings: Settings) -> Checkpoint:
        """The same, but it raises or warns if something is missing from it."""
        checkpoint = self.checkpoint(settings)
        if warning := capture.hidden_state_warning(settings):
            self._warn(warning)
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
        entry_before = self._status.entry
        self._status = self._status.starting(entry_before or self._capture(settings))
        try:
            restore_objects(checkpoint, chosen, self.objects, assembly)
            was_running = any(epoch.is_running for epoch in self._epochs)
            self._stop_epochs()
            if was_running:  # A generator that was dropped just now may have rewound its dataset.
                restore_objects(checkpoint, chosen, self.objects, assembly)
        except BaseException:
            self._status = self._status.starting(entry_before)
            raise
        self._warn.forget()
        self.rng.load(checkpoint.rng)
        self._loaded = Loaded(checkpoint, settings, self.objects.epochs, knows_its_epoch)
        self._starter = self._signature = None
        self._current = self._make_epoch(EpochStatus(Phase.LOADED, checkpoint.state, checkpoint.skip), assembly)
        self._status = self._status.loaded(checkpoint, is_unused)
        if skip_finished_epoch and not checkpoint.state.finished and not self._loaded.samples_left:
            self._pass_over_if_empty(settings)

    # Iterators:

    def accepts(self, ticket: Ticket) -> bool:
        return self._status.accepts(ticket)

    def open(self, settings: Settings) -> tuple[Ticket, Epoch | None]:
        """What `iter()` does. After a load it gives no epoch yet, because some trainers call `set_epoch` only later."""
        self._status = self._status.with_new_iterator()
        ticket = self._status.newest
        if not self.is_loaded:
            return ticket, self._start_epoch(settings)
        if self._is_passing_over():
            self._pass_over_if_empty(settings)
        if self._current.status.state.finished and self._starter is None:
            self._prepare_start(settings).draw_ahead(self._current.status.state)
        return ticket, None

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
        if self._current.status.state.finished:
            return self._start_epoch(settings)
        self._status = self._status.at_first_fetch(self._current.status)
        assert self._loaded is not None
        gives_way = self._loaded.is_later_epoch_named(self._status, self._current.status)
        self._current = self._resume_epoch(settings, IfEmpty.GIVE_WAY if gives_way else IfEmpty.EXPLAIN)
        return self._current

    def end(self, epoch: Epoch) -> None:
        """An iterator has met the end of `epoch`."""
        if epoch is not self._current or epoch.status.phase is not Phase.IDLE:
            return
        self.objects.epochs.lift()
        self.objects.epochs.note()
        if epoch.gave_way:
            assert self._loaded is not None
            # A skip that found nothing to pass over was meant for the epoch that was named.
            has_skipped = epoch.status.state.batches > epoch.first_status.state.batches
            self.rng.pass_over_epoch()
            epoch.pass_over(0 if has_skipped else self._loaded.skipped_since(epoch.first_status))

    # A new epoch:

    def _prepare_start(self, settings: Settings) -> EpochStarter:
        current = self._current.status
        assembly = self._assembly(settings, follows_an_epoch=not current.state.is_before_first_epoch)
        self.rng.undo_startup_seed()
        self._starter = EpochStarter(assembly, self.objects, self.rng, self.rng.saved(current.rng_before))
        self._status = self._status.starting(None)
        self.rng.begin_epoch()
        return self._starter

    def _start_epoch(self, settings: Settings) -> Epoch:
        previous = self._current
        try:
            starter = self._starter or self._prepare_start(settings)
            self._status = self._status.starting(self._capture(settings))
            self._starter = None
            number = self._status.next_epoch
            skip = self._status.skip_in_next_epoch(previous.status)
            last, workers = previous.hand_over()
            scheduler = starter.start_epoch(number, self._status.naming is not None, last, workers, skip)
            epoch = self._make_epoch(EpochStatus(Phase.READY, scheduler.state(), skip), starter.assembly, scheduler)
            status = self._status.started(number)
        except BaseException:
            self._starter = None
            self._status = self._status.start_failed(previous.status)
            raise
        self._current = epoch
        self._status = status
        self._loaded = self._signature = None
        return epoch

    def _unfollowed_epoch(self, settings: Settings) -> Epoch:
        """For an iterator that was made after a load, and was overtaken by a newer one before it was used."""
        self._warn(_NOT_THE_NEWEST)
        _, epoch = Controller(settings, self.epoch).open(settings)
        assert epoch is not None
        self._epochs.add(epoch)
        return epoch

    # A loaded epoch:

    def _resume_epoch(self, settings: Settings, if_empty: IfEmpty) -> Epoch:
        self._current.stop()  # An earlier try may have been cut short.
        self.rng.resume_epoch()
        return self._make_epoch(self._current.status, self._assembly(settings), if_empty=if_empty)

    def _pass_over_if_empty(self, settings: Settings) -> None:
        """Only asking for a batch can tell whether a stream has one left."""
        self._status = self._status.starting(self._capture(settings))
        trial = self._resume_epoch(settings, IfEmpty.GIVE_WAY)
        try:
            # An error is dropped here, since the epoch itself will raise it again.
            Lookahead(self._status.entry, trial.__next__).discard()
        finally:
            if trial.gave_way:
                self._current = trial
                self.end(trial)
            else:
                trial.stop()
                self.rng.undo_resume()
                self.objects.epochs.lift()
            self._status = self._status.starting(None)

    def _is_passing_over(self) -> bool:
        return self._loaded is not None and self._loaded.is_passed_over(self._status, self._current.status)

    # Parts:

    def _capture(self, settings: Settings) -> Checkpoint:
        """It is not signed yet."""
        with self._lock:
            status = self._current.status
            if status.state.is_before_first_epoch:
                self.bind(settings)
            if self._starter is None:
                rng = self.rng.saved(status.rng_before, capture.is_shuffle_due(status.state, settings))
            else:
                rng = self._starter.rng_at_entry
            unseen = self.rng.program.members.keys() - rng.generators.keys()
            state = self._current.present_state()
            state = capture.state_to_save(state, status.objects_are_current, unseen, settings, self.objects)
            epochs = self.objects.epochs.upcoming()
            return Checkpoint(Signature(), state, self._status.next_epoch, status.skip, epochs, rng)

    def _stop_epochs(self) -> None:
        self._status = self._status.closed()
        for epoch in list(self._epochs):
            epoch.stop()

    def _assembly(self, settings: Settings, follows_an_epoch: bool = False) -> Assembly:
        return Assembly(settings, self.objects, self.rng, self._meter, self._warn, self._streams, follows_an_epoch)

    def _make_epoch(
        self,
        status: EpochStatus,
        assembly: Assembly,
        scheduler: Scheduler | None = None,
        if_empty: IfEmpty = IfEmpty.EXPLAIN,
    ) -> Epoch:
        epoch = Epoch(status, assembly, self.rng, self.objects.epochs, self._meter, self._lock, scheduler, if_empty)
        self._epochs.add(epoch)
        return epoch
