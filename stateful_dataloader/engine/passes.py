"""One pass over the data: its ledger, and the scheduler that works ahead of it."""

from __future__ import annotations

from time import perf_counter
from typing import Any, NamedTuple

from ..errors import logger
from ..state.generators import States, derive_seed
from ..state.protocol import is_stateful
from ..state.records import Ledger, Seeds
from ..state.track import Track
from . import assembly
from .commons import Commons
from .crew import Crew
from .order import Order
from .scheduler import END, Scheduler
from .settings import Settings

_LONG_REPLAY = 1000  # batches


class Moment(NamedTuple):
    """The program's side of the state when a `next()` began."""

    generators: States
    seeds: Seeds | None


class Pass:
    def __init__(self, settings: Settings, commons: Commons, ledger: Ledger, skip: int = 0) -> None:
        self.settings, self.ledger, self.skip = settings, ledger, skip
        # Set from the start of a `next()` until a batch is delivered. Meanwhile the dataset, the sampler
        # and the generators are ahead of the ledger, and a checkpoint must not look at them.
        self.moment: Moment | None = None
        self.scheduler: Scheduler | None = None
        self.released = False
        self.explains_empty = True
        self._commons = commons
        self._order: Order | None = None
        self._steps = 0
        self._resumed = False
        self._last_delivery: float | None = None

    @property
    def keeps_workers(self) -> bool:
        plan = self.ledger.plan
        return plan.persistent and self.settings.persistent_workers and plan.workers == self.settings.num_workers

    def begin(self, order: Order | None, crew: Crew | None) -> None:
        """Start a new epoch, on the last one's `crew` if that is still there."""
        warm = crew is not None or not self.ledger.plan.workers
        self._launch(order, crew or assembly.make_crew(self.settings, self._commons, self.ledger.plan), warm)

    def advance(self) -> tuple[Any, Ledger]:
        """The next batch or `END`, and the ledger that the caller must publish on delivering it."""
        commons, started = self._commons, perf_counter()
        scheduler, unfinished = self.scheduler, self.moment
        if unfinished is None:
            commons.program.watch_step(self._steps)
            with commons.lock:
                self.moment = self._now()
        # A Ctrl-C can strike anywhere, even when the batch is made and all but delivered.
        if scheduler is None or scheduler.has_lost_workers or (unfinished is not None and not scheduler.failed_cleanly):
            scheduler = self._resume(unfinished)
        scheduler.failed_cleanly = False
        if not self._steps and self._has_read_nothing():
            scheduler.plan = scheduler.plan._replace(epochs=commons.epochs.note())
        self._steps += 1
        if self.skip:
            self._skip(scheduler)
        batch = scheduler.next()
        if batch is END:
            return END, self._finish(scheduler)
        meter, now = commons.meter, perf_counter()
        meter.batches += 1
        meter.waited += now - started
        meter.elapsed += now - (self._last_delivery or started)
        self._last_delivery = now
        return batch, scheduler.ledger()

    def saved_ledger(self, live: bool = True) -> Ledger:
        ledger, scheduler = self.ledger, self.scheduler
        if live and scheduler and self.moment is None and not ledger.finished:
            ledger = scheduler.live(ledger)
            if self._has_read_nothing():
                ledger = ledger._replace(plan=ledger.plan._replace(epochs=self._commons.epochs.read()))
        if self._order and ledger.place and ledger.pending:
            ledger = ledger._replace(place=self._order.saved(ledger.place, ledger.pending), pending=())
        return ledger

    def hand_over(self) -> tuple[Ledger, Crew | None]:
        """The ledger that the next pass continues from, and the workers that it inherits."""
        scheduler = self.scheduler
        if scheduler is None or not self.keeps_workers:
            return self.saved_ledger(), None
        ledger, self.scheduler, self.released = self.saved_ledger(), None, True
        inherited = False
        try:
            if (self.moment is None or scheduler.failed_cleanly) and not scheduler.has_lost_workers:
                scheduler.drain()
                ledger, inherited = ledger._replace(tracks=tuple(scheduler.crew.tracks)), True
        finally:
            scheduler.close(keep_crew=inherited)
        return ledger, scheduler.crew if inherited else None

    def release(self) -> None:
        """Stop the workers and drop the iterators. The ledger stays."""
        with self._commons.lock:
            scheduler = self.scheduler
            self.ledger, self.scheduler, self._order, self.released = self.saved_ledger(), None, None, True
        if scheduler:
            scheduler.close()

    def _now(self) -> Moment:
        return Moment(self._commons.program.read_relevant(), self._commons.seeding.seeds)

    def _resume(self, unfinished: Moment | None) -> Scheduler:
        """Start from the ledger: after a load, or after an error cut short the `next()` that began `unfinished`."""
        commons = self._commons
        if self.scheduler:
            self.scheduler.close()
        if unfinished is not None:
            commons.program.write(commons.program.saved(unfinished.generators))
            commons.seeding.seeds = unfinished.seeds
        ledger = self._spread(self.saved_ledger(live=False))
        self.ledger, self.scheduler, self._order, self._resumed = ledger, None, None, unfinished is None
        replayed = sum(track.since for track in ledger.tracks)
        if replayed >= _LONG_REPLAY:
            logger.warning("Replaying %d batches to resume; a dataset with state_dict() avoids that", replayed)
        commons.epochs.impose(ledger.plan.epochs)
        # A state of torchdata's names no epochs, so it takes those that the program has set.
        ledger = self.ledger = ledger._replace(plan=ledger.plan._replace(epochs=commons.epochs.read()))
        order = assembly.make_order(self.settings, commons, ledger.plan, ledger.place)
        if order:
            order.resume()
            if not (order.place.track and order.place.track.opened):  # its lead-in set an earlier epoch
                commons.epochs.write(ledger.plan.epochs)
        return self._launch(order, assembly.make_crew(self.settings, commons, ledger.plan), warm=False)

    def _launch(self, order: Order | None, crew: Crew, warm: bool) -> Scheduler:
        settings, commons, ledger = self.settings, self._commons, self.ledger
        try:
            scheduler = Scheduler(settings, commons, ledger, order, crew)
            crew.open(ledger.tracks, assembly.opening_for(settings, ledger.plan), warm)
            if warm or not assembly.count_hosts(settings, ledger.plan):
                crew.await_opening(settings.timeout or None)
            if not (self.skip and order):
                scheduler.prefetch()
        except BaseException:
            crew.pool.close()
            raise
        self._order, self.scheduler = order, scheduler
        if self.moment is None:  # Inside `next()` the ledger must stay as it was at that moment.
            self.ledger = scheduler.ledger()
        return scheduler

    def _spread(self, ledger: Ledger) -> Ledger:
        """Lanes that hold nothing but generators can be swapped at once for as many as there are workers."""
        settings, plan = self.settings, ledger.plan
        if plan.workers == settings.num_workers or settings.is_stream or is_stateful(settings.dataset):
            return ledger
        # A new base seed, or the workers would draw again what they drew at the start of the epoch.
        base_seed = derive_seed(plan.base_seed, ledger.batches) if settings.seed is None else plan.base_seed
        plan = plan._replace(workers=settings.num_workers, persistent=settings.persistent_workers, base_seed=base_seed)
        return ledger._replace(plan=plan, tracks=(Track(),) * max(1, plan.workers), turn=0)

    def _has_read_nothing(self) -> bool:
        # Without workers, torch lets a `set_epoch` between `iter()` and `next()` take effect.
        ledger = self.ledger
        return not (self._resumed or ledger.plan.workers or ledger.batches or ledger.tracks[0].steps)

    def _skip(self, scheduler: Scheduler) -> None:
        while self.skip:
            left = 0
            if scheduler.order is not None:
                scheduler.skip_tasks(self.skip)
            elif scheduler.next(deliver=False) is not END:
                left = self.skip - 1
            self.ledger, self.skip, self.moment = scheduler.ledger(), left, self._now()

    def _finish(self, scheduler: Scheduler) -> Ledger:
        if self._resumed and self._last_delivery is None and self.explains_empty:
            logger.warning(
                "Epoch %d has no batch left, because the state was saved on its last one, inside the loop. "
                "load_state_dict(state, skip_finished_epoch=True) starts the next epoch instead.",
                self.ledger.plan.epoch,
            )
        scheduler.rest()
        scheduler.close(keep_crew=self.keeps_workers)
        return scheduler.ledger(finished=True)
