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
    "A resume from this state will lose batches: {name}.__iter__ reads ahead, and its batches cannot be counted. It "
    "changes them, or holds one from before a skip() or from an earlier epoch. If it changes them, save with "
    "state_dict(after_batch=n), where n is how many of the epoch's the model has seen."
)
_END: Any = object()


class Tallies:
    """The tallies of one loader's generators."""

    def __init__(self, manager: EpochManager) -> None:
        self._manager = manager
        self._newest: _Tally | None = None  # kept after a `break`, since a save may follow
        self._all: weakref.WeakSet[_Tally] = weakref.WeakSet()  # the newest, and those whose generators are alive
        self._running: dict[int, _Tally] = {}  # by thread, the tally whose generator is making a batch

    def going_out(self, generator: Iterator[Any]) -> Iterator[Any]:
        """Yield from `generator`, which a subclass's `__iter__` has returned."""
        if self._reader() is not None:  # A further subclass's generator reads this one, and has the tally.
            yield from generator
            return
        tally = self._newest = _Tally()
        self._all.add(tally)
        try:
            while (batch := self._next(generator, tally)) is not _END:
                tally.note_out(batch)
                yield batch
            self._all.discard(tally)
        finally:
            tally.is_closed = True

    def going_in(self, batches: Any) -> Any:
        """Return what `super().__iter__()` is to give to its caller. `batches` is our new iterator."""
        tally = self._reader()
        if tally is None:
            return batches
        tally.note_iterator(self._manager.last_iterator_id)
        return _Counted(batches, self._manager, tally)

    def passed_on(self) -> int | None:
        """Return how many of the epoch's batches the generator has passed on, or None if that is not known."""
        tally = self._followed()
        return None if tally is None or self._awaits_skip(tally) else tally.passed_on

    def after_batch(self, is_for_save: bool) -> int | None:
        """Return the `after_batch` for a state as of the last batch passed on, or None if the present state will do.

        After a `break`, the held batches matter only to a save, since this run goes on with the next epoch.
        """
        tally, batches = self._followed(), self.passed_on()
        if tally is None or (tally.is_closed and not (is_for_save and tally.holds_batches)):
            return None
        # A generator that reads ahead meets the epoch's end before it yields the last batch.
        is_present = batches == self._manager.delivered and not self._manager.described_epoch.status.state.finished
        return None if is_present else batches

    def warn_if_uncounted(self, name: str) -> None:
        tally = self._followed()
        if tally is not None and tally.holds_batches and self.passed_on() is None and not tally.has_warned:
            tally.has_warned = True
            warnings.warn(_READS_AHEAD.format(name=name), ResumeWarning, stacklevel=3)

    def _next(self, generator: Iterator[Any], tally: _Tally) -> Any:
        thread = threading.get_ident()
        self._running[thread] = tally
        try:
            return next(generator, _END)
        finally:
            self._running.pop(thread, None)

    def _reader(self) -> _Tally | None:
        """Return the tally of the generator that is calling, itself or through a thread that it has started."""
        thread, newest = threading.get_ident(), self._newest
        is_helper = newest is not None and not newest.is_closed and thread != newest.thread
        return self._running.get(thread, newest if is_helper else None)

    def _awaits_skip(self, tally: _Tally) -> bool:
        return self._manager.delivered > tally.taken and not tally.has_other_thread

    def _followed(self) -> _Tally | None:
        if not self._all:
            return None
        iterator_id = self._manager.described_iterator_id
        return next((tally for tally in list(self._all) if tally.iterator_id == iterator_id), None)


class _Taken(NamedTuple):
    """A batch that a generator has taken from us."""

    batch: Any
    number: int  # how many batches the generator had taken with this one
    place: int  # how many batches of its epoch had been delivered with this one


class _Tally:
    """Matches the batches that one generator takes from us with those that it yields."""

    def __init__(self) -> None:
        self.iterator_id: IteratorId | None = None  # the iterator of ours that it reads
        self.taken = 0  # the place of the batch that it last took
        self.thread = threading.get_ident()
        self.has_other_thread = False
        self.is_closed = False
        self.has_warned = False
        self._inside: deque[_Taken] = deque(maxlen=MAX_BATCHES_BACK)  # taken, and not yet yielded
        self._yielded: _Taken | None = None  # None if what it last yielded is no object of ours, as after a transform
        self._lock = threading.RLock()  # A signal handler may save while this thread holds it.
        self._ins = self._outs = 0
        self._ins_at_iter = 0  # `_ins` when it opened its present iterator
        self._first_leads: list[int] = []  # `_ins - _outs` at its first and its second yield

    @property
    def passed_on(self) -> int | None:
        """The place of the batch that it last yielded, unless a `skip()` or an epoch's end lies behind that batch."""
        with self._lock:
            last = self._yielded
            if last is None or last.number <= self._ins_at_iter or self.taken - last.place != self._ins - last.number:
                return None
            return last.place

    @property
    def holds_batches(self) -> bool:
        """Whether it has taken batches that it has yet to yield.

        If it yields other objects, go by its *lead*: batches taken minus batches yielded. A prefetcher's is fixed. A
        generator that joins every 2 batches into 1 has leads of 1, 2, 3 and so on, yet holds no batch back.
        """
        if self._yielded is not None:
            return bool(self._inside)
        leads = self._first_leads
        return self._ins > self._outs and (self.has_other_thread or (len(leads) == 2 and leads[0] == leads[1] > 0))

    def note_iterator(self, iterator_id: IteratorId) -> None:
        with self._lock:
            self.iterator_id, self._ins_at_iter = iterator_id, self._ins

    def note_in(self, batch: Any, place: int) -> None:
        with self._lock:
            self.has_other_thread |= threading.get_ident() != self.thread
            self._ins += 1
            self._inside.append(_Taken(batch, self._ins, place))
            self.taken = place

    def note_out(self, batch: Any) -> None:
        with self._lock:
            self._outs += 1
            self._first_leads = [*self._first_leads, self._ins - self._outs][:2]
            # One object may be several batches. Equal numbers or strings come out in order. Any other such object is a
            # buffer that the dataset refills, and holds only the latest batch.
            same = [each for each in self._inside if each.batch is batch]
            if same:
                self._yielded = same[0 if isinstance(batch, int | float | str | bytes) else -1]
            elif self._yielded is not None and self._yielded.batch is not batch:  # It may yield a batch twice.
                self._yielded = None
            while self._inside and (self._yielded is None or self._inside[0].number <= self._yielded.number):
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
