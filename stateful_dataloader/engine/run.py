"""A loader's life: one pass after another, with a checkpoint to be had at any moment."""

from __future__ import annotations

import weakref

from ..state.generators import States
from ..state.records import Checkpoint, Ledger, Plan, Signature
from . import capture, restore
from .beginning import Beginning
from .commons import Commons
from .passes import Pass
from .scheduler import END
from .settings import Settings
from .signature import signature_of


class Run:
    def __init__(self, settings: Settings) -> None:
        self.commons = Commons(settings)
        before_first = Ledger(Plan(workers=settings.num_workers, epochs=self.commons.epochs.read()), finished=True)
        self.current = Pass(settings, self.commons, before_first)
        self.next_epoch = 0
        self.generation = 0  # a load or a close ends the iterators made before it
        self.awaits_start = False  # a state is loaded, and no batch has been asked for
        self._renumbered = False  # `set_epoch` was called since the last pass began
        self._restored_generators: States = {}
        self._signature: Signature | None = None
        self._pinned: Checkpoint | None = None  # served while one pass is giving way to another
        self._beginning: Beginning | None = None  # of the epoch after a load, between `iter()` and `next()`
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()

    @property
    def is_between_epochs(self) -> bool:
        return self.current.ledger.finished or (self.current.released and self._renumbered)

    @property
    def epoch(self) -> int:
        return self.next_epoch if self.is_between_epochs else self.current.ledger.plan.epoch

    def number_epoch(self, epoch: int) -> None:
        ledger = self.current.ledger
        continues = self.awaits_start and not ledger.finished and epoch == ledger.plan.epoch
        self.next_epoch, self._renumbered = epoch + continues, not continues
        if self._pinned:
            self._pinned = self._pinned._replace(next_epoch=epoch, epochs=self.commons.epochs.upcoming())

    def note_first_batch(self, started: Pass) -> None:
        """A `set_epoch` that came between `iter()` and `next()`, with this pass's own number, meant this pass."""
        if started is self.current and self.next_epoch == started.ledger.plan.epoch:
            self.next_epoch, self._renumbered = self.next_epoch + 1, False

    def checkpoint(self, settings: Settings) -> Checkpoint:
        with self.commons.lock:
            checkpoint = self._pinned or self._capture(settings)
            if self._signature is None or checkpoint.ledger.finished:  # the dataset may grow between epochs
                self._signature = signature_of(settings)
            return checkpoint._replace(signature=self._signature)

    def prepare(self, settings: Settings) -> None:
        """What `iter()` does after a load, when the pass itself starts at the first `next()`."""
        if self.current.ledger.finished and self._beginning is None:
            self._beginning = self._new_beginning(settings)
            self._beginning.draw_ahead()

    def start(self, settings: Settings) -> Pass:
        """The pass that a new iterator delivers: the loaded one if that is unfinished, or else a new epoch.

        The caller clears `awaits_start` as it takes the pass, so that a Ctrl-C in between cannot lose it.
        """
        commons, current = self.commons, self.current
        if self.awaits_start and not current.ledger.finished:
            commons.program.undo_seeding(self._restored_generators)
            current.settings = settings
            commons.seeding.resume_epoch("torch" in self._restored_generators)
        else:
            beginning, self._beginning = self._beginning or self._new_beginning(settings), None
            try:
                self.current = beginning.begin(self.next_epoch, self._renumbered)
                self.next_epoch, self._renumbered = self.current.ledger.plan.epoch + 1, False
                self._signature = self._pinned = None
            finally:
                # If this was cut short its draws are spent, so only the pinned state leads to the same epoch.
                if not current.ledger.finished:  # An older iterator may still go on, though.
                    self._pinned = None
        self._passes.add(self.current)
        return self.current

    def end(self, finished: Pass) -> None:
        if finished is self.current:
            self.commons.epochs.lift()
            self.commons.epochs.note()

    def load(self, settings: Settings, checkpoint: Checkpoint, skip_finished_epoch: bool) -> None:
        """`checkpoint` has been checked and fitted to this loader."""
        commons, pinned = self.commons, self._pinned
        self._pinned = pinned or self._capture(settings)
        # An epoch that was set on a used loader belongs to the run that this load abandons.
        chosen = commons.epochs.changed_by_user() if self.current.ledger.plan.epoch < 0 else {}
        try:
            restore.restore_objects(settings, commons, checkpoint, chosen)
            self._beginning = pinned = None
            was_iterating = any(running.scheduler for running in self._passes)
            self.close()
            if was_iterating:  # A generator that was dropped just now may have rewound its dataset.
                restore.restore_objects(settings, commons, checkpoint, chosen)
            commons.program.restore(checkpoint.generators)
            commons.seeding.restore(checkpoint.seeds)
            commons.salt, self._restored_generators = checkpoint.salt, checkpoint.generators
            self.current = Pass(settings, commons, checkpoint.ledger, checkpoint.skip)
            self.next_epoch, self._renumbered, self._signature = checkpoint.next_epoch, False, None
            self.awaits_start = True
            if skip_finished_epoch and restore.may_be_on_last_batch(settings, checkpoint.ledger):
                self._pinned = checkpoint
                self._finish_if_empty(settings, checkpoint)
        finally:
            self._pinned = pinned

    def close(self) -> None:
        self.generation += 1
        for running in list(self._passes):
            running.release()

    def _new_beginning(self, settings: Settings) -> Beginning:
        if self.commons.seeding.is_startup_seed():
            self.commons.program.undo_seeding(self._restored_generators)
        self._pinned = self._capture(settings)
        return Beginning(settings, self.commons, self.current)

    def _capture(self, settings: Settings) -> Checkpoint:
        with self.commons.lock:
            if self.current.ledger.plan.epoch < 0:
                self.commons.bind(settings)
            return capture.capture(settings, self.commons, self.current, self.next_epoch)

    def _finish_if_empty(self, settings: Settings, checkpoint: Checkpoint) -> None:
        """Only asking for a batch can tell whether a stream has one left."""
        commons, trial = self.commons, Pass(settings, self.commons, checkpoint.ledger, checkpoint.skip)
        trial.explains_empty = False
        generators = commons.program.read()
        commons.seeding.resume_epoch("torch" in checkpoint.generators)
        try:
            batch, ledger = trial.advance()
        except Exception:
            batch, ledger = None, checkpoint.ledger  # The pass itself will raise it again.
        if batch is END:
            trial.ledger, trial.moment, self.current = ledger, None, trial
            self._passes.add(trial)
            self._restored_generators = commons.program.saved()
        else:
            trial.release()
            commons.program.write(generators)
        commons.seeding.restore(commons.seeding.seeds if batch is END else checkpoint.seeds)
        commons.epochs.lift()
