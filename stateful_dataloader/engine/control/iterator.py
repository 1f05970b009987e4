"""The object that `iter(loader)` returns.

It holds no position itself. It passes each `next()` on to its `Epoch`, and tells the `Controller` when it is opened,
first used and dropped.

Two things that read it need care, and their calls look like those of a plain loop. `zip(a, b)` leaves `b` without a
word when `a` ends. `itertools.cycle(loader)` repeats whatever its first pass gave, which after a resume is only part of
an epoch. So the functions at the end ask the garbage collector whether one of those holds the iterator.
"""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from ...errors import StateError
from ..rng.program import alive
from ..settings import Settings
from . import resuming
from .controller import Controller
from .epoch import Epoch
from .lifecycle import IteratorId

_OPEN: weakref.WeakValueDictionary[int, LoaderIterator] = weakref.WeakValueDictionary()  # of all loaders, by `id`
_MAX_WRAPPERS = 8  # objects between a `zip` or a `cycle` and the iterator that it reads
_MAX_ATTRIBUTES = 16  # A larger dict or tuple is taken for data, and not for a wrapper's attributes.
_CONTAINERS: tuple[Any, ...] = (), {}, {}.values(), {}.items()
_CONTAINER_ITERATORS = tuple(type(iter(each)) for each in _CONTAINERS)
_CYCLED = (
    "cannot resume exactly: itertools.cycle(loader) would repeat the rest of the interrupted epoch for ever, and never "
    "the batches before it. Use loader.cycle(), which also shuffles each epoch anew"
)


class LoaderIterator(Iterator[Any]):
    """A handle on one loop over the loader. Dropping it stops that loop's workers, unless they are persistent."""

    _id: IteratorId
    _opened: Epoch | None  # the epoch that `iter()` started. After a load there is none until the first `next()`.
    _epoch: Epoch | None  # the epoch that it reads, from the first `next()` on

    def __init__(self, controller: Controller, loader: Any, settings_for: Callable[[Any], Settings]) -> None:
        """`settings_for` reads and checks a loader's settings. The loader itself is not kept."""
        self._controller = controller
        self._manager = controller.manager
        self._settings_for = settings_for
        self._is_busy = False
        self._on_drop: weakref.finalize[Any, Any] | None = None
        self._reset(loader)

    def __iter__(self) -> LoaderIterator:
        self._is_the_programs = True  # The script opened it. `zip(iterator)` calls this, and `zip(loader)` does not.
        return self

    def __next__(self) -> Any:
        manager = self._manager
        if not manager.status.accepts(self._id):
            self._go_on_from_load()
        if self._is_busy:
            raise RuntimeError("this iterator is already inside next(); threads that share one must take turns")
        self._is_busy = True
        try:
            while True:
                epoch = self._epoch or self._claim()
                # Not `next(epoch)`: Ctrl-C can arrive as a call returns, and would lose a batch that the state counts.
                for batch in epoch if epoch.is_followed else self._controller.step_of_other(epoch):
                    return batch
                resuming.end(manager, epoch)
                if not epoch.gave_way:
                    self._end(epoch)
                    raise StopIteration
                self._epoch = None
        finally:
            self._is_busy = False

    def __len__(self) -> int:
        return len(self._settings.index_sampler)

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("a loader's iterator cannot be pickled; save loader.state_dict() instead")

    def _reset(self, loader: Any) -> None:
        """Move on to the next epoch. torch's `__iter__` calls this by name, on a loader with persistent workers."""
        self._open(self._settings_for(loader))

    def _open(self, settings: Settings) -> None:
        if self._on_drop:
            self._on_drop()
        self._settings = settings
        self._epoch = None
        self._load_count = self._manager.load_count
        self._id, self._opened = self._controller.open(settings)
        self._collections = _count_collections()
        self._zipped: list[weakref.ref[LoaderIterator]] = []  # the iterators that this one's `zip` has opened
        self._is_the_programs = False  # The script opened it, and so may go on with it after a `zip` has ended.
        _OPEN[id(self)] = self
        if self._opened is not None:
            self._own(self._opened)

    def _go_on_from_load(self) -> None:
        """Reopen an unused iterator that was made before a load. Any other that is out of date raises."""
        has_begun = self._epoch is not None and self._epoch.given
        if has_begun or self._load_count == self._manager.load_count:
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        self._open(self._settings)

    def _claim(self) -> Epoch:
        """At the first `next()`, find any `zip` or `itertools.cycle` that reads this iterator, and get its `Epoch`."""
        is_resuming = self._opened is None and self._manager.resumes_in_mid_epoch
        if is_resuming and _read_together(itertools.cycle, self, self._collections):
            raise StateError(_CYCLED)
        if len(_OPEN) > 1:
            members = [each for each in _members_of_zip(self, self._collections) if type(each) is LoaderIterator]
            for each in members:
                each._zipped = [weakref.ref(member) for member in members if not member._is_the_programs]
        epoch = self._controller.claim(self._id, self._settings, self._opened)
        if epoch is not self._opened:
            self._own(epoch)
        self._epoch = epoch
        return epoch

    def _end(self, epoch: Epoch) -> None:
        """At the epoch's end, tell the other loaders in the same `zip`, which will not ask them for a batch again."""
        _OPEN.pop(id(self), None)
        is_resumed = epoch.first_status.state.batches > 0
        # A `cycle` around a generator is older than this iterator, so the quick search in `_claim` may have missed it.
        if is_resumed and _read_together(itertools.cycle, self):
            raise StateError(_CYCLED)
        for other in self._of_other_loaders([member() for member in self._zipped if _has_one_holder(member)]):
            if not is_resumed and other._epoch is None and other._manager.is_loaded_between_epochs:
                other._claim()  # Without the resume, the other loader's `iter()` would have begun this epoch.
            other._controller.note_zip_end(other._id, is_over=True)
        # An iterator behind a wrapper, such as a progress bar, may still go on, so its epoch is not marked as over. But
        # it was part of a real loop, and must not be undone as a lone `next(iter(loader))` would be.
        for other in self._of_other_loaders(_read_together(zip, self) if is_resumed and epoch.given <= 1 else ()):
            other._controller.note_zip_end(other._id, is_over=False)
        for other in self._of_other_loaders(alive(_OPEN) if epoch.given > 1 else ()):
            if other._epoch is not None and other._epoch.given - epoch.given in (0, 1):
                other._epoch.note_others_end()

    def _of_other_loaders(self, found: Iterable[object]) -> list[LoaderIterator]:
        return [each for each in found if type(each) is LoaderIterator and each._controller is not self._controller]

    def _own(self, epoch: Epoch) -> None:
        """Have `epoch` dropped when this iterator is garbage-collected."""
        if self._on_drop:
            self._on_drop.detach()
        self._on_drop = weakref.finalize(self, _drop, self._controller, epoch, os.getpid())
        self._on_drop.atexit = False


def _drop(controller: Controller, epoch: Epoch, pid: int) -> None:
    if os.getpid() == pid:  # A forked child must not stop its parent's workers.
        controller.drop(epoch)


# Finding the `zip` or `itertools.cycle` that reads an iterator:


def _read_together(kind: type, iterator: object, since: int | None = None) -> list[Any]:
    """Find the `zip` or `cycle` (by `kind`) that reads `iterator`, and return all that it reads, wrappers included."""
    for consumer in _instances_of(kind, since):
        found: list[Any] = []
        holders = [consumer]
        for _ in range(_MAX_WRAPPERS):
            holders = [part for part in gc.get_referents(*holders) if _may_wrap(part)]
            found += holders
        # A running generator does not show what it holds, so assume that it is the one which is calling `iterator`.
        if any(part is iterator or (inspect.isgenerator(part) and part.gi_running) for part in found):
            return found
    return []


def _members_of_zip(iterator: object, since: int) -> tuple[Any, ...]:
    """Return the iterators of a `zip` that reads `iterator` with no wrapper in between."""
    for consumer in _instances_of(zip, since):
        members: tuple[Any, ...] = gc.get_referents(consumer)[0]
        if any(each is iterator for each in members):
            return members
    return ()


def _has_one_holder(member: weakref.ref[Any]) -> bool:
    """Whether only its `zip` holds this iterator. A subclass of the loader may have kept it too."""
    return sys.getrefcount(member()) == 2  # The argument counts too.


def _instances_of(kind: type, since: int | None) -> list[Any]:
    """Return the live objects of that type. Searching all objects takes 20 ms, so it tries to search only new ones.

    `since` is `_count_collections()` from before the wanted object was made. If that has not changed, the object is
    still in one of the garbage collector's two young generations.
    """
    objects = gc.get_objects(0) + gc.get_objects(1) if since is not None else []
    if since != _count_collections():  # asked afterwards, since making that list may have started a collection
        objects = gc.get_objects()
    is_of_kind = map(operator.is_, map(type, objects), itertools.repeat(kind))  # faster than a loop
    return list(itertools.compress(objects, is_of_kind))


def _count_collections() -> int:
    """Return how many garbage collections have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _may_wrap(part: Any) -> bool:
    """Whether an object may wrap an iterator: an iterator, a generator's frame, a `__dict__` or a `zip`'s tuple."""
    if type(part) in _CONTAINER_ITERATORS:  # as in `cycle(iterators.values())`, which repeats iterators, not batches
        return False
    is_small = type(part) in (dict, tuple) and len(part) < _MAX_ATTRIBUTES
    return is_small or issubclass(type(part), Iterator | types.FrameType)
