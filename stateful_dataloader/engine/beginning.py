"""Begins an epoch, with torch's draws in torch's order.

That order is a DataPipe's seed, `iter(sampler)`, the base seed, the first two again if workers are started,
and then the first indices.
"""

from __future__ import annotations

from collections import deque

from torch.utils.data import IterDataPipe

from ..errors import logger
from ..probing import attribute
from ..state.generators import derive_seed
from ..state.records import Ledger, Place, Plan
from ..state.track import Track, roll_over
from . import assembly, capture
from .commons import Commons
from .epochs import samplers_of
from .lanes import datapipes
from .order import ComputedOrder, layout_of
from .passes import Pass
from .seeding import draw_seed
from .settings import Settings


class Beginning:
    def __init__(self, settings: Settings, commons: Commons, previous: Pass) -> None:
        self._settings, self._commons, self._previous = settings, commons, previous
        self._is_pipe = isinstance(settings.dataset, IterDataPipe)
        self._seeds: deque[int] = deque()
        self._place = Place()
        if settings.seed is None:
            commons.seeding.begin_epoch()

    def draw_ahead(self) -> None:
        """Make now the draws that `iter()` makes, so that others who share the generator keep their turn."""
        settings, last = self._settings, self._previous.ledger
        layout = None if settings.is_stream else layout_of(settings)
        if settings.seed is not None or (layout and not layout.table and not layout.lazy):
            return  # `iter(sampler)` would have to come first, and it may depend on an epoch that is yet to be set.
        count = self._is_pipe + (0 if self._keeps_workers(last) else 1 + (self._is_pipe and settings.num_workers > 0))
        self._seeds = deque([self._draw_seed("", 0) for _ in range(count)])
        if layout and layout.table and layout.table.draws and settings.num_workers:
            order = ComputedOrder(layout, Place(), self._commons.seeding, None, None)
            order.skip(0)
            self._place = order.place

    def begin(self, epoch: int, renumbered: bool) -> Pass:
        settings, commons = self._settings, self._commons
        last, crew = self._previous.hand_over()
        if crew is not None and last.plan.workers != settings.num_workers:
            crew.pool.close()
            crew = None
        commons.epochs.lift()
        sampler_changed = commons.bind(settings)
        commons.program.watch_step(0)
        plan = self._plan(epoch, renumbered, last.plan)
        track = last.place.track if last.place and not sampler_changed else None
        order = assembly.make_order(settings, commons, plan, self._place._replace(track=track and roll_over(track)))
        if order:
            order.start()
        if self._keeps_workers(last):
            plan = plan._replace(base_seed=last.plan.base_seed)
        else:
            base_seed = self._draw_seed("workers", epoch)
            plan = plan._replace(base_seed=derive_seed(base_seed, commons.salt) if commons.salt else base_seed)
            if order and plan.workers:
                order.start()
            if self._is_pipe and plan.workers:
                self._draw_seed("pipe", epoch)
        ledger = Ledger(plan, order.place if order else None, self._tracks(last))
        started = Pass(settings, commons, ledger, self._previous.skip)
        started.begin(order, crew)
        return started

    def _plan(self, epoch: int, renumbered: bool, last: Plan) -> Plan:
        settings, commons = self._settings, self._commons
        sampler = samplers_of(settings)["sampler"]
        if attribute(sampler, "follows_loader") and sampler.epoch == last.epochs.get("sampler"):
            sampler.set_epoch(epoch)
        epochs = commons.epochs.note()
        return Plan(
            epoch=epoch,
            workers=settings.num_workers,
            persistent=settings.persistent_workers,
            batch_size=settings.batch_size if settings.is_stream else layout_of(settings).size,
            pipe_seed=datapipes.agree_on(self._draw_seed("pipe", epoch)) if self._is_pipe else None,
            epochs=epochs,
            announce_epoch=renumbered or epochs.get("dataset") != last.epochs.get("dataset"),
            template=capture.template_of(settings, commons) if settings.num_workers else None,
        )

    def _draw_seed(self, purpose: str, epoch: int) -> int:
        settings = self._settings
        if settings.seed is not None:
            return derive_seed(settings.seed, epoch, purpose)
        if self._seeds:
            return self._seeds.popleft()
        return self._commons.seeding.draw(draw_seed)[0] if settings.generator is None else draw_seed(settings.generator)

    def _keeps_workers(self, last: Ledger) -> bool:
        settings, plan = self._settings, last.plan
        persist = settings.persistent_workers and plan.persistent and bool(last.tracks)
        return persist and plan.workers == settings.num_workers > 0

    def _tracks(self, last: Ledger) -> tuple[Track, ...]:
        plan, workers = last.plan, self._settings.num_workers
        if last.tracks and (self._keeps_workers(last) or not (plan.workers or workers)):
            return tuple(map(roll_over, last.tracks))
        if plan.persistent and any(track.objects for track in last.tracks):
            logger.warning(
                "The workers changed, so epoch %d starts from the dataset in the main process and not from "
                "the state that the %d saved workers ended with",
                plan.epoch + 1,
                plan.workers,
            )
        return (Track(),) * max(1, workers)
