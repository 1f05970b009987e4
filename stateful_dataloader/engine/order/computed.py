"""An order that the loader computes. Its state is a position and the generator that it was drawn from."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from ...errors import StateError
from ...sampler.counting import CountingSampler
from ...state.deal import Hand
from ...state.fingerprint import fingerprint
from ...state.generators import TorchGenerator, derive_seed
from ...state.records import Place
from ..messages import Task
from ..seeding import Seeding, generator_at
from .base import Layout, Order
from .tables import Table, Take, shuffled

_CHECKED_INDICES = 32


def hand_of(table: Table, place: Place) -> Hand:
    return Hand(place.deal, table.length, table.rank, table.world_size, table.drop_last)


class ComputedOrder(Order):
    def __init__(
        self, layout: Layout, place: Place, seeding: Seeding, seed: int | None, warn: Callable[[str], None] | None
    ) -> None:
        """`seed` is this pass's, under `seed=`. `warn` is given if a mismatch is only to be warned of."""
        assert layout.table is not None
        self.layout, self.place, self._table = layout, place, layout.table
        self._seeding, self._seed, self._warn = seeding, seed, warn
        self._hand = hand_of(layout.table, place)
        self._size = self._hand.size
        self._is_whole = self._hand == Hand(Place().deal, layout.table.length)
        self._counting = layout.sampler if isinstance(layout.sampler, CountingSampler) else None
        self._take: Take | None = None

    def start(self) -> None:
        if self._counting and not self.place.pulled:
            self.place = self.place._replace(pulled=min(self._size, self._counting.start_pass()))

    def resume(self) -> None:
        if self._counting:
            self._counting.start_pass()

    def pull(self, lane: int) -> Task | None:
        take = self._take or self._build()
        positions = self._advance(self.layout.size)
        if not positions or (self.layout.drop_last and len(positions) < self.layout.size):
            return None
        places = positions if self._is_whole else self._hand.places(positions)
        return self._task(lane, take(places), None if self._seed is None else places, positions)

    def skip(self, batches: int) -> tuple[int, int]:
        if self._take is None:
            self._build()
        size = self.layout.size
        samples = len(self._advance(batches * size))
        return (samples // size, samples - samples % size) if self.layout.drop_last else (-(-samples // size), samples)

    def saved(self, place: Place, pending: Sequence[Task]) -> Place:
        if not pending:
            return place
        first = pending[0].positions[0]
        if first + sum(len(task.positions) for task in pending) + len(place.owed) == place.pulled:
            return place._replace(pulled=first, owed=())
        return place._replace(owed=(*(at for task in pending for at in task.positions), *place.owed))

    def _advance(self, count: int) -> Sequence[int]:
        place = self.place
        start, owed, overrun = place.pulled, place.owed, place.overrun
        stop = start + max(0, count - len(owed))
        if stop > self._size:
            if self._table.overrun and not overrun:
                self._table.overrun()
                overrun = True
            stop = self._size
            if self.layout.drop_last and count == self.layout.size and len(owed) + stop - start < count:
                self.place = place._replace(overrun=overrun)
                return ()  # left where they are, for a resume with a smaller batch
        self.place = Place(stop, owed[count:], place.drawn, place.check, overrun, place.deal, place.direct)
        if self._counting:
            self._counting.yielded = stop
        return [*owed[:count], *range(start, stop)] if owed else range(start, stop)

    def _build(self) -> Take:
        table, drawn = self._table, self.place.drawn
        given = getattr(self.layout.sampler, "generator", None)
        if not table.draws:
            take = table.build(getattr(self.layout.sampler, "epoch", 0))
        elif drawn is not None and self.place.direct:
            take = shuffled(table.length, generator_at(drawn))
        elif drawn is not None:
            take = table.build(generator_at(drawn, given.device if given else "cpu"))
        elif given is not None:
            drawn = TorchGenerator(given).read()
            take = table.build(given)
        elif self._seed is not None:
            take = table.build(torch.Generator().manual_seed(derive_seed(self._seed, "order")))
        else:
            take, drawn = self._seeding.draw(table.build)
        check = fingerprint(take(range(min(table.length, _CHECKED_INDICES))))
        if self.place.check not in (None, check):
            self._mismatch(check)
        self.place, self._take = self.place._replace(drawn=drawn, check=check), take
        return take

    def _mismatch(self, check: int) -> None:
        what = f"the sampler gives another order than the saved one (fingerprint {check}, saved {self.place.check})"
        if self._warn is None:
            raise StateError(
                f"cannot resume exactly: {what}. Build it with the arguments that it had, "
                'or pass resume="best_effort" to go on regardless'
            )
        self._warn(f"This resume is not exact: {what}.")
