"""A loader's life: one pass after another, with a checkpoint to be had at any moment."""

from __future__ import annotations

import weakref

import torch
from torch.utils.data import IterDataPipe

from ..errors import logger
from ..state.generators import States, derive_seed
from ..state.records import Checkpoint, Ledger, Place, Plan, Signature
from ..state.track import Track, roll_over
from . import assembly, capture, restore
from .commons import Commons
from .epochs import samplers_of
from .lanes import datapipes
from .order import layout_of
from .passes import Pass
from .scheduler import END
from .seeding import draw_seed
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
        self.next_epoch, self._renumbered, self._pinned = epoch + continues, not continues, None

    def checkpoint(self, settings: Settings) -> Checkpoint:
        with self.commons.lock:
            checkpoint = self._pinned or self._capture(settings)
            if self._signature is None or checkpoint.ledger.finished:  # the dataset may grow between epochs
                self._signature = signature_of(settings)
            return checkpoint._replace(signature=self._signature)

    def start(self, settings: Settings) -> Pass:
        """The pass that a new iterator delivers: the loaded one if that is unfinished, or else a new epoch."""
        commons, current = self.commons, self.current
        resumes = self.awaits_start and not current.ledger.finished
        if self.awaits_start and (resumes or commons.seeding.is_startup_seed()):
            commons.program.undo_seeding(self._restored_generators)
        if resumes:
            current.settings = settings
            commons.seeding.resume_epoch("torch" in self._restored_generators)
        else:
            self._pin(settings)
            try:
                self.current = self._begin(settings)
                self.next_epoch, self._renumbered = self.current.ledger.plan.epoch + 1, False
                self._signature = self._pinned = None
            finally:
                # If this was cut short its draws are spent, so only the pinned state leads to the same epoch.
                if not current.ledger.finished:  # An older iterator may still go on, though.
                    self._pinned = None
        self.awaits_start = False
        self._passes.add(self.current)
        return self.current

    def end(self, finished: Pass) -> None:
        if finished is self.current:
            self.commons.epochs.lift()
            self.commons.epochs.note()

    def load(self, settings: Settings, checkpoint: Checkpoint, skip_finished_epoch: bool) -> None:
        """`checkpoint` has been checked and fitted to this loader."""
        commons = self.commons
        self._pin(settings)
        try:
            restore.restore_objects(settings, commons, checkpoint)
            was_iterating = any(running.scheduler for running in self._passes)
            self.close()
            if was_iterating:  # A generator that was dropped just now may have rewound its dataset.
                restore.restore_objects(settings, commons, checkpoint)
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
            self._pinned = None

    def close(self) -> None:
        self.generation += 1
        for running in list(self._passes):
            running.release()

    def _pin(self, settings: Settings) -> None:
        with self.commons.lock:
            self._pinned = self._capture(settings)

    def _capture(self, settings: Settings) -> Checkpoint:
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

    def _begin(self, settings: Settings) -> Pass:
        """Draws come in torch's order: a DataPipe's seed, `iter(sampler)`, the base seed, the first indices."""
        commons, previous = self.commons, self.current
        last, crew = previous.hand_over()
        if crew is not None and last.plan.workers != settings.num_workers:
            crew.pool.close()
            crew = None
        commons.epochs.lift()
        commons.program.give("generator", settings.generator)
        commons.program.watch_step(0)
        if settings.seed is None:
            commons.seeding.begin_epoch()
        plan = self._plan(settings, last.plan)
        track = last.place.track if last.place else None
        order = assembly.make_order(settings, commons, plan, Place(track=track and roll_over(track)))
        if order:
            order.start()
        carried = self._carried_tracks(settings, last)
        if carried and plan.workers:
            plan = plan._replace(base_seed=last.plan.base_seed)
        else:
            base_seed = self._draw_seed(settings, "workers")
            plan = plan._replace(base_seed=derive_seed(base_seed, commons.salt) if commons.salt else base_seed)
            # When torch starts workers, it goes through the first two steps a second time.
            if order and plan.workers:
                order.start()
            if plan.pipe_seed is not None and plan.workers:
                self._draw_seed(settings, "pipe")
        tracks = carried or (Track(),) * max(1, plan.workers)
        started = Pass(settings, commons, Ledger(plan, order.place if order else None, tracks), previous.skip)
        started.begin(order, crew)
        return started

    def _plan(self, settings: Settings, last: Plan) -> Plan:
        commons, sampler = self.commons, samplers_of(settings)["sampler"]
        if getattr(sampler, "follows_loader", False) and sampler.epoch == last.epochs.get("sampler"):
            sampler.set_epoch(self.next_epoch)
        epochs, pipe_seed = commons.epochs.note(), None
        if isinstance(settings.dataset, IterDataPipe):
            pipe_seed = datapipes.agree_on(self._draw_seed(settings, "pipe"))
        return Plan(
            epoch=self.next_epoch,
            workers=settings.num_workers,
            persistent=settings.persistent_workers,
            batch_size=settings.batch_size if settings.is_stream else layout_of(settings).size,
            pipe_seed=pipe_seed,
            epochs=epochs,
            announce_epoch=self._renumbered or epochs.get("dataset") != last.epochs.get("dataset"),
            template=capture.template_of(settings, commons) if settings.num_workers else None,
        )

    def _draw_seed(self, settings: Settings, purpose: str) -> int:
        if settings.seed is not None:
            return derive_seed(settings.seed, self.next_epoch, purpose)
        generator: torch.Generator | None = settings.generator
        return self.commons.seeding.draw(draw_seed)[0] if generator is None else draw_seed(generator)

    @staticmethod
    def _carried_tracks(settings: Settings, last: Ledger) -> tuple[Track, ...]:
        plan = last.plan
        if plan.workers == settings.num_workers and (not plan.workers or settings.persistent_workers):
            return tuple(map(roll_over, last.tracks)) if plan.persistent or not plan.workers else ()
        if plan.persistent and any(track.objects for track in last.tracks):
            logger.warning(
                "The workers changed, so epoch %d starts from the dataset in the main process and not from "
                "the state that the %d saved workers ended with",
                plan.epoch + 1,
                plan.workers,
            )
        return ()
