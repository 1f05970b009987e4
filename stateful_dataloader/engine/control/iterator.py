"""The object that `iter(loader)` returns.

It holds no position itself. It passes each `next()` on to its `Epoch`, and tells the `Controller` when it is opened,
first used and dropped.

Two callers need care, and their `next()` looks like a plain loop's. `zip(a, b)` stops reading `b` when `a` ends, and
`b` is not told. `itertools.cycle(loader)` repeats whatever its first iterator gave, which after a resume is only part
of an epoch. So the functions at the end of this file ask the garbage collector whether a `zip` or `cycle` holds the
iterator.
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

# The open iterators of all loaders in this process, by `id()`.
_OPEN: weakref.WeakValueDictionary[int, LoaderIterator] = weakref.WeakValueDictionary()
_MAX_WRAPPERS = 8  # how many references deep to search from a `zip` or a `cycle` for the iterator that it reads
# A dict or tuple of this many items or more is taken for data, and is not searched for an iterator.
_MAX_ATTRIBUTES = 16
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
        # `zip(iterator)` calls this method and `zip(loader)` does not. So a call means that the script made this
        # iterator itself, and may go on reading it after a `zip` has ended.
        self._is_the_programs = True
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
                # `for` is used in place of `next(epoch)`, since Python can raise Ctrl-C as that call returns. The batch
                # would then be counted in the state, but never reach the caller.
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

    @property
    def _num_yielded(self) -> int:
        """The batches done in this iterator's epoch, with any from before a resume. torch's has this name."""
        epoch = self._epoch or self._opened
        if epoch is not None:
            return epoch.status.state.batches
        return self._manager.current.status.state.batches if self._manager.resumes_in_mid_epoch else 0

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
        # If a `zip(loader_a, loader_b)` reads this iterator: all the loader iterators which that `zip` made itself.
        self._zipped: list[weakref.ref[LoaderIterator]] = []
        # True if the script, and not a `zip`, made this iterator. The script may then read on after a `zip` has ended.
        self._is_the_programs = False
        _OPEN[id(self)] = self
        if self._opened is not None:
            self._own(self._opened)

    def _go_on_from_load(self) -> None:
        """Reopen this iterator if it predates `load_state_dict()` and has given no batch. Otherwise raise."""
        has_begun = self._epoch is not None and self._epoch.given
        if has_begun or self._load_count == self._manager.load_count:
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        self._open(self._settings)

    def _claim(self) -> Epoch:
        """At the first `next()`, get the `Epoch` to read, and note any other loaders in a `zip` with this one."""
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
        """At the epoch's end, tell any loaders that are zipped with this one that the `zip` will read them no more."""
        _OPEN.pop(id(self), None)
        is_resumed = epoch.first_status.state.batches > 0
        # `itertools.cycle` would repeat only the resumed part of this epoch. The check at the first `next()` misses a
        # `cycle` older than this iterator, as around a generator that calls `iter(loader)`, so search all objects now.
        if is_resumed and _read_together(itertools.cycle, self):
            raise StateError(_CYCLED)
        for other in self._of_other_loaders([member() for member in self._zipped if _has_one_holder(member)]):
            if not is_resumed and other._epoch is None and other._manager.is_loaded_between_epochs:
                # After a load, an epoch begins only at the first `next()`, which `other` never got. Begin it now, since
                # in a run without the load, `iter()` would have begun it.
                other._claim()
            other._controller.note_zip_end(other._id, is_over=True)
        # A resumed `zip` may end after one batch or none. Tell its other loaders, or they could take that loop for a
        # `next(iter(loader))`, which a loader undoes after a load. Their epochs are not marked as over, since an
        # iterator that the `zip` reads through a wrapper, such as a progress bar, may still be read afterwards.
        for other in self._of_other_loaders(_read_together(zip, self) if is_resumed and epoch.given <= 1 else ()):
            other._controller.note_zip_end(other._id, is_over=False)
        for other in self._of_other_loaders(alive(_OPEN) if epoch.given > 1 else ()):
            if other._epoch is not None and other._epoch.given - epoch.given in (0, 1):
                other._epoch.note_others_end()

    def _of_other_loaders(self, found: Iterable[object]) -> list[LoaderIterator]:
        return [each for each in found if type(each) is LoaderIterator and each._controller is not self._controller]

    def _own(self, epoch: Epoch) -> None:
        """When this iterator is freed, have the controller stop `epoch`'s workers, unless they are persistent.

        This replaces the finalizer for any epoch that the iterator read before.
        """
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
        # `gc` cannot list a running generator's variables, so assume that such a generator is reading `iterator`.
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
    """Whether nothing but a `zip` refers to this iterator. A loader subclass's `__iter__` may have stored it too."""
    return sys.getrefcount(member()) == 2  # One reference is the `zip`'s, and one is this call's argument.


def _instances_of(kind: type, since: int | None) -> list[Any]:
    """Return the live objects of that type. Searching all objects takes 20 ms, so it tries to search only new ones.

    `since` is `_count_collections()` from before the wanted object was made. If that has not changed, the object is
    still in one of the garbage collector's two young generations.
    """
    objects = gc.get_objects(0) + gc.get_objects(1) if since is not None else []
    if since != _count_collections():  # Checked second, since building the list above may trigger a collection.
        objects = gc.get_objects()
    is_of_kind = map(operator.is_, map(type, objects), itertools.repeat(kind))  # faster than a loop
    return list(itertools.compress(objects, is_of_kind))


def _count_collections() -> int:
    """Return how many garbage collections have moved objects into the oldest generation."""
    return sum(generation["collections"] for generation in gc.get_stats()[1:])


def _may_wrap(part: Any) -> bool:
    """Whether an object may wrap an iterator: an iterator, a generator's frame, a `__dict__` or a `zip`'s tuple."""
    # `cycle(iterators.values())` repeats the iterators themselves, and not their batches, so it is harmless.
    if type(part) in _CONTAINER_ITERATORS:
        return False
    is_small = type(part) in (dict, tuple) and len(part) < _MAX_ATTRIBUTES
    return is_small or issubclass(type(part), Iterator | types.FrameType)
