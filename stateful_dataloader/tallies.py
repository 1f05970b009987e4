"""Follows a subclass whose `__iter__` is a generator, and so may have taken batches that it has not passed on yet.

    class Prefetching(StatefulDataLoader):
        def __iter__(self):
            batches = super().__iter__()
            held = next(batches)
            for batch in batches:
                yield held
                held = batch
            yield held

When this loader has yielded 3 batches, it has taken 4 from us, and a checkpoint must be as of the third. So each batch
is noted on its way into the generator, and recognised by its identity on the way out.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .engine.control.history import MAX_BATCHES_BACK
from .engine.control.lifecycle import IteratorId
from .engine.control.manager import EpochManager
from .errors import ResumeWarning

_READS_AHEAD = (
    "A resume from this state will lose batches: {name}.__iter__ reads ahead, and changes the batches, so they cannot "
    "be counted. Have it yield the same objects, or save with state_dict(after_batch=n), where n is how many of the "
    "epoch's the model has seen."
)


class Tallies:
    """The tallies of one loader's generators."""

    def __init__(self, manager: EpochManager) -> None:
        self._manager = manager
        self._newest: _Tally | None = None
        self._all: weakref.WeakSet[_Tally] = weakref.WeakSet()  # the newest, and those whose generators are alive

    def going_out(self, generator: Iterator[Any]) -> Iterator[Any]:
        """Yield from `generator`, which a subclass's `__iter__` has returned."""
        if self._newest is not None and self._newest.is_starting:  # A further subclass's generator reads this one.
            yield from generator
            return
        tally = self._newest = _Tally()
        self._all.add(tally)
        try:
            for batch in generator:
                tally.note_out(batch)
                yield batch
        finally:
            tally.is_starting = False
        self._all.discard(tally)
        if self._newest is tally:
            self._newest = None

    def going_in(self, batches: Any) -> Any:
        """Return what `super().__iter__()` is to give to the generator. `batches` is our new iterator."""
        tally = self._newest
        if tally is None:
            return batches
        tally.iterator_id = self._manager.last_iterator_id
        tally.is_starting = False
        return _Counted(batches, self._manager, tally)

    def passed_on(self) -> int | None:
        """Return how many of the epoch's batches the generator has passed on, or None if that is not known."""
        tally = self._followed()
        if tally is None or (tally.passed_on == tally.taken and self._manager.delivered > tally.taken):
            return None  # In the second case it holds no batch back, and the script has called `skip()`.
        return tally.passed_on

    def to_save(self) -> int | None:
        """Return the `after_batch` for a state as of the last batch passed on, or None if the present state is that."""
        batches = self.passed_on()
        is_present = batches == self._manager.delivered and not self._manager.described_epoch.status.state.finished
        return None if is_present else batches

    def warn_if_uncounted(self, name: str) -> None:
        tally = self._followed()
        if tally is not None and tally.passed_on is None and tally.reads_ahead and not tally.has_warned:
            tally.has_warned = True
            warnings.warn(_READS_AHEAD.format(name=name), ResumeWarning, stacklevel=3)

    def _followed(self) -> _Tally | None:
        if not self._all:
            return None
        iterator_id = self._manager.described_iterator_id
        return next((tally for tally in list(self._all) if tally.iterator_id == iterator_id), None)


class _Taken(NamedTuple):
    batch: Any
    number: int  # how many batches the generator had taken with this one
    place: int  # how many batches of its epoch had been delivered with this one


class _Tally:
    """Matches the batches that one generator takes from us with those that it yields."""

    def __init__(self) -> None:
        # The place of the batch that it last yielded. None if that is no object that we gave it, as after a transform.
        self.passed_on: int | None = None
        self.taken = 0  # the place of the batch that it last took
        self.iterator_id: IteratorId | None = None  # the iterator of ours that it reads
        self.is_starting = True  # until it asks for that iterator
        self.has_warned = False
        self._inside: deque[_Taken] = deque(maxlen=MAX_BATCHES_BACK)
        self._lock = threading.Lock()
        self._thread = threading.get_ident()
        self._has_other_thread = False
        self._ins = self._outs = 0
        self._first_leads: list[int] = []  # `_ins - _outs` at its first and its second yield

    @property
    def reads_ahead(self) -> bool:
        """Whether the generator prefetches: it stays ahead by a fixed count, or reads on another thread.

        The *lead* is batches taken minus batches yielded. A growing lead is not prefetching: a generator that joins
        every 2 batches into 1 has leads of 1, 2, 3 and so on, yet holds no batch back.
        """
        leads = self._first_leads
        return self._has_other_thread or (len(leads) == 2 and leads[0] == leads[1] > 0)

    def note_in(self, batch: Any, place: int) -> None:
        with self._lock:
            self._has_other_thread |= threading.get_ident() != self._thread
            self._ins += 1
            self._inside.append(_Taken(batch, self._ins, place))
            self.taken = place

    def note_out(self, batch: Any) -> None:
        with self._lock:
            self._outs += 1
            self._first_leads = [*self._first_leads, self._ins - self._outs][:2]
            # One object may be several batches, as a small integer can. Then go by the count, or else take the latest.
            same = [each for each in self._inside if each.batch is batch]
            found = next((each for each in same if each.number == self._outs), same[-1] if same else None)
            self.passed_on = None if found is None else found.place
            # Forget the earlier batches. This one stays, since it may be yielded again.
            while self._inside and self._inside[0] is not found:
                self._inside.popleft()


class _Counted(Iterator[Any]):
    """The iterator that a generator reads from. It records each batch in a `_Tally`."""

    def __init__(self, batches: Any, manager: EpochManager, tally: _Tally) -> None:
        self._batches = batches
        self._manager = manager
        self._tally = tally

    def __next__(self) -> Any:
        batch = next(self._batches)
        self._tally.note_in(batch, self._manager.delivered)
        return batch

    def __len__(self) -> int:
        return len(self._batches)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)
