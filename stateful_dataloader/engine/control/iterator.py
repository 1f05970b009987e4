"""What `iter(loader)` returns."""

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
from typing import Any, NamedTuple, NoReturn

from ...errors import StateError
from ..rng.program import alive
from ..settings import Settings
from .controller import Controller
from .epoch import Epoch
from .lifecycle import IteratorId

_OPEN: weakref.WeakValueDictionary[int, LoaderIterator] = weakref.WeakValueDictionary()  # of all loaders, by id
_CYCLED = (
    "cannot resume exactly: itertools.cycle(loader) would repeat the rest of the interrupted epoch for ever, and never "
    "the batches before it. Use loader.cycle(), which also shuffles each epoch anew"
)


class LoaderIterator(Iterator[Any]):
    """A handle on one pass. It holds no position of its own, and dropping it stops that pass's workers."""

    _id: IteratorId
    _opened: Epoch | None  # by `iter()`, unless a state was loaded
    _epoch: Epoch | None  # once a batch has been asked for

    def __init__(
        self,
        controller: Controller,
        loader: Any,
        settings_for: Callable[[Any], Settings],
    ) -> None:
        """`settings_for` reads and checks a loader's settings. The loader itself is not kept."""
        self._controller = controller
        self._settings_for = settings_for
        self._is_busy = False
        self._on_drop: weakref.finalize[Any, Any] | None = None
        self._reset(loader)

    def __iter__(self) -> LoaderIterator:
        self._is_the_programs = True  # `zip(loader)` does not call this, and `zip(iterator)` does.
        return self

    def __next__(self) -> Any:
        controller = self._controller
        if not controller.accepts(self._id):
            self._go_on_from_load()
        if self._is_busy:
            raise RuntimeError("this iterator is already inside next(); threads that share one must take turns")
        self._is_busy = True
        try:
            while True:
                epoch = self._epoch or self._claim()
                # Not `next(epoch)`: a signal handler may run as a call returns, and the batch is committed by then.
                for batch in epoch if epoch.is_followed else controller.step_of_other(epoch):
                    return batch
                controller.end(epoch)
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
        self._loads = self._controller.loads
        self._id, self._opened = self._controller.open(settings)
        self._age = Age.now()
        self._zipped: list[weakref.ref[LoaderIterator]] = []  # those that this one's `zip` has opened
        self._is_the_programs = False
        _OPEN[id(self)] = self
        if self._opened is not None:
            self._own(self._opened)

    def _go_on_from_load(self) -> None:
        has_begun = self._epoch is not None and self._epoch.given
        if has_begun or self._loads == self._controller.loads:
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        self._open(self._settings)

    def _claim(self) -> Epoch:
        is_resuming = self._opened is None and self._controller.resumes_in_mid_epoch
        if is_resuming and read_with(itertools.cycle, self, self._age):
            raise StateError(_CYCLED)
        if len(_OPEN) > 1:
            members = [each for each in members_of_zip(self, self._age) if type(each) is LoaderIterator]
            for each in members:
                each._zipped = [weakref.ref(member) for member in members if not member._is_the_programs]
        epoch = self._controller.claim(self._id, self._settings, self._opened)
        if epoch is not self._opened:
            self._own(epoch)
        self._epoch = epoch
        return epoch

    def _end(self, epoch: Epoch) -> None:
        """A `zip` now leaves its other iterators. Their epochs are over, and were no looks."""
        _OPEN.pop(id(self), None)
        is_resumed = epoch.first_status.state.batches > 0
        if is_resumed and read_with(itertools.cycle, self):  # One over a generator is older, so `_claim` missed it.
            raise StateError(_CYCLED)
        for other in self._of_other_loaders([member() for member in self._zipped if has_one_holder(member)]):
            if not is_resumed and other._epoch is None and other._controller.is_loaded_between_epochs:
                other._claim()  # Without the load, `iter()` would have begun this epoch.
            other._controller.note_zip_end(other._id, is_over=True)
        # Behind a wrapper, such as a progress bar, an iterator may go on. So only a look is ruled out there.
        for other in self._of_other_loaders(read_with(zip, self) if is_resumed and epoch.given <= 1 else ()):
            other._controller.note_zip_end(other._id, is_over=False)
        for other in self._of_other_loaders(alive(_OPEN) if epoch.given > 1 else ()):
            if other._epoch is not None and other._epoch.given - epoch.given in (0, 1):
                other._epoch.note_outlasting()

    def _of_other_loaders(self, found: Iterable[object]) -> list[LoaderIterator]:
        return [each for each in found if type(each) is LoaderIterator and each._controller is not self._controller]

    def _own(self, epoch: Epoch) -> None:
        if self._on_drop:
            self._on_drop.detach()
        self._on_drop = weakref.finalize(self, _drop, self._controller, epoch, os.getpid())
        self._on_drop.atexit = False


def _drop(controller: Controller, epoch: Epoch, pid: int) -> None:
    if os.getpid() == pid:  # and not in a forked child, which owns none of it
        controller.drop(epoch)


# Asks the garbage collector whether a `zip` or an `itertools.cycle` reads an iterator.
#
# Their calls are those of a plain loop, so the iterator has no other way to know.


_WRAPPERS = 8  # objects between a consumer and its iterator
_ATTRIBUTES = 16
_CONTAINERS: tuple[Any, ...] = (), {}, {}.values(), {}.items()
_OVER_CONTAINERS = tuple(type(iter(each)) for each in _CONTAINERS)


class Age(NamedTuple):
    """When an iterator was made. Searching the objects that are younger is quick, and searching all takes 20 ms."""

    collections: int  # that have moved objects into the oldest generation

    @classmethod
    def now(cls) -> Age:
        return cls(sum(generation["collections"] for generation in gc.get_stats()[1:]))


def read_with(kind: type, iterator: object, since: Age | None = None) -> list[Any]:
    """All that is read by an object of this `kind` that reads `iterator`, through wrappers too."""
    for consumer in _instances_of(kind, since):
        found: list[Any] = []
        holders = [consumer]
        for _ in range(_WRAPPERS):
            holders = [part for part in gc.get_referents(*holders) if _may_wrap(part)]
            found += holders
        # A generator that is running does not show what it holds.
        if any(part is iterator or (inspect.isgenerator(part) and part.gi_running) for part in found):
            return found
    return []


def members_of_zip(iterator: object, since: Age) -> tuple[Any, ...]:
    """Of a `zip` that reads `iterator` with no wrapper in between."""
    for consumer in _instances_of(zip, since):
        members: tuple[Any, ...] = gc.get_referents(consumer)[0]
        if any(each is iterator for each in members):
            return members
    return ()


def has_one_holder(member: weakref.ref[Any]) -> bool:
    """Only the `zip` that opened this iterator holds it, and no subclass of the loader has kept it."""
    return sys.getrefcount(member()) == 2  # The argument counts too.


def _instances_of(kind: type, since: Age | None) -> list[Any]:
    objects = gc.get_objects(0) + gc.get_objects(1) if since else []
    if since != Age.now():  # asked afterwards, since making that list may have started a collection
        objects = gc.get_objects()
    is_of_kind = map(operator.is_, map(type, objects), itertools.repeat(kind))  # faster than a loop
    return list(itertools.compress(objects, is_of_kind))


def _may_wrap(part: Any) -> bool:
    """A dict may be a wrapper's attributes, and a tuple the iterators of a `zip`."""
    if type(part) in _OVER_CONTAINERS:  # That cycle goes over iterators or their names, and not over batches.
        return False
    return issubclass(type(part), Iterator | types.FrameType) or (
        type(part) in (dict, tuple) and len(part) < _ATTRIBUTES
    )
