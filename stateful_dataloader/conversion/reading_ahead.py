"""Loaders whose own `__iter__` is a generator, which may have taken batches that it has not passed on yet."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from ..engine.history import MAX_BATCHES_BACK
from ..engine.lifecycle import Ticket
from ..errors import ResumeWarning
from ..loader import StatefulDataLoader

_TALLY = "_StatefulDataLoader__tally"  # A copy leaves out names like this.
_TALLIES = "_StatefulDataLoader__tallies"  # of every pass that is under way
_READS_AHEAD = (
    "A resume from this state will lose batches: {name}.__iter__ reads ahead, and changes the batches, so they cannot "
    "be counted. Save with state_dict(after_batch=n), where n is how many of the epoch's the model has seen."
)


class _Tally:
    """One epoch's batches, on their way into the generator and out of it."""

    def __init__(self) -> None:
        self.passed_on: int | None = None  # the place of the last one, if it came out as it went in
        self.has_warned = False
        self.ticket: Ticket | None = None  # of its iterator, which a load puts out of date
        self._inside: deque[tuple[Any, int]] = deque(maxlen=MAX_BATCHES_BACK)  # each with its place
        self._lock = threading.Lock()
        self._thread = threading.get_ident()
        self._has_other_thread = False
        self._lead = 0
        self._first_leads: list[int] = []

    @property
    def reads_ahead(self) -> bool:
        """One that joins batches gets ever further ahead, and is no cause for a warning."""
        leads = self._first_leads
        return self._has_other_thread or (len(leads) == 2 and leads[0] == leads[1] > 0)

    def note_in(self, batch: Any, place: int) -> None:
        with self._lock:
            self._has_other_thread |= threading.get_ident() != self._thread
            self._inside.append((batch, place))
            self._lead += 1

    def note_out(self, batch: Any) -> None:
        with self._lock:
            self._lead -= 1
            self._first_leads = [*self._first_leads, self._lead][:2]
            self.passed_on = next((place for inside, place in self._inside if inside is batch), None)
            # The last stays, since it may be passed on again.
            while self._inside and (self.passed_on is None or self._inside[0][1] < self.passed_on):
                self._inside.popleft()


class _Counted(Iterator[Any]):
    """What the generator reads from."""

    def __init__(self, batches: Any, loader: StatefulDataLoader[Any], tally: _Tally) -> None:
        self._batches = batches
        self._progress = loader._loader_progress
        self._tally = tally

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._tally.note_in(batch, self._progress().batches)
        return batch

    def __len__(self) -> int:
        return len(self._batches)


class UnderGenerator(StatefulDataLoader[Any]):
    """What such a loader's `super()` is. Its state is as of the last batch that was passed on."""

    def __iter__(self) -> Any:
        tally = vars(self).get(_TALLY)
        batches = super().__iter__()
        if tally is None:
            return batches
        tally.ticket = self._loader_last_ticket()
        vars(self).setdefault(_TALLIES, weakref.WeakSet()).add(tally)
        return _Counted(batches, self, tally)

    def state_dict(self, *, after_batch: int | None = None) -> dict[str, Any]:
        tally = self._followed_tally()
        if tally is None or after_batch is not None:
            return super().state_dict(after_batch=after_batch)
        if tally.passed_on is None and tally.reads_ahead and not tally.has_warned:
            tally.has_warned = True
            warnings.warn(_READS_AHEAD.format(name=type(self).__name__), ResumeWarning, stacklevel=2)
        return super().state_dict(after_batch=tally.passed_on)

    def _loader_passed_on(self) -> int | None:
        tally = self._followed_tally()
        return None if tally is None else tally.passed_on

    def _followed_tally(self) -> _Tally | None:
        ticket = self._loader_ticket()
        return next((tally for tally in list(vars(self).get(_TALLIES, ())) if tally.ticket == ticket), None)


class AboveGenerator:
    """Comes before such a loader's own class."""

    def __iter__(self) -> Iterator[Any]:
        tally = vars(self)[_TALLY] = _Tally()
        for batch in super().__iter__():  # type: ignore[misc]
            tally.note_out(batch)
            yield batch
        tally.ticket = None
        if vars(self).get(_TALLY) is tally:
            del vars(self)[_TALLY]
