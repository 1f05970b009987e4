"""What `iter(loader)` returns."""

from __future__ import annotations

import gc
import inspect
import itertools
import operator
import os
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ..errors import StateError
from .controller import Controller
from .epoch import Epoch
from .lifecycle import Ticket
from .settings import Settings

_WRAPPERS = 8  # objects between a `zip` or an `itertools.cycle` and this iterator
_ATTRIBUTES = 16
_CONTAINERS: tuple[Any, ...] = (), {}, {}.values(), {}.items()
_OVER_CONTAINERS = tuple(type(iter(each)) for each in _CONTAINERS)
_CYCLED = (
    "cannot resume exactly: itertools.cycle(loader) would repeat the rest of the interrupted epoch for ever, and never "
    "the batches before it. Use loader.cycle(), which also shuffles each epoch anew"
)


class LoaderIterator(Iterator[Any]):
    """A handle on one pass. It holds no position of its own, and dropping it stops that pass's workers."""

    _ticket: Ticket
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

    def __next__(self) -> Any:
        controller = self._controller
        if not controller.accepts(self._ticket):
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
                    if epoch.first_status.state.batches:
                        self._end_resumed(epoch)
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
        self._ticket, self._opened = self._controller.open(settings)
        if self._opened is not None:
            self._own(self._opened)
        else:
            self._collections = _count_collections()

    def _go_on_from_load(self) -> None:
        has_begun = self._epoch is not None and self._epoch.given
        if has_begun or self._loads == self._controller.loads:
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        self._open(self._settings)

    def _claim(self) -> Epoch:
        if self._opened is None and self._controller.resumes_in_mid_epoch:
            # Looking among all objects takes 20 ms or more, so this looks among those younger than the iterator.
            is_young = _count_collections() == self._collections
            if self._read_with(itertools.cycle, generation=0 if is_young else None):
                raise StateError(_CYCLED)
        epoch = self._controller.claim(self._ticket, self._settings, self._opened)
        if epoch is not self._opened:
            self._own(epoch)
        self._epoch = epoch
        return epoch

    def _end_resumed(self, epoch: Epoch) -> None:
        """The rest of an interrupted epoch has ended."""
        if self._read_with(itertools.cycle):  # A cycle over a generator is older than this, so `_claim` has missed it.
            raise StateError(_CYCLED)
        # `zip` now leaves its other iterators. If they have given one batch or none, they must not pass for looks.
        for other in self._read_with(zip) if epoch.given <= 1 else ():
            if type(other) is LoaderIterator and other._controller is not self._controller:
                other._controller.note_zip_end(other._ticket)

    def _read_with(self, kind: type, generation: int | None = None) -> list[Any]:
        """Asks the garbage collector for an object of this `kind` that reads this iterator. Returns all it reads."""
        objects = gc.get_objects(generation)
        is_of_kind = map(operator.is_, map(type, objects), itertools.repeat(kind))  # faster than a loop
        readers = list(itertools.compress(objects, is_of_kind))
        del objects
        for reader in readers:
            found: list[Any] = []
            holders = [reader]
            for _ in range(_WRAPPERS):
                holders = [part for part in gc.get_referents(*holders) if _may_wrap(part)]
                found += holders
            # A generator that is running does not show what it holds.
            if any(part is self or (inspect.isgenerator(part) and part.gi_running) for part in found):
                return found
        return []

    def _own(self, epoch: Epoch) -> None:
        if self._on_drop:
            self._on_drop.detach()
        self._on_drop = weakref.finalize(self, _drop, self._controller, epoch, os.getpid())
        self._on_drop.atexit = False


def _may_wrap(part: Any) -> bool:
    """A dict may be a wrapper's attributes, and a tuple the iterators of a `zip`."""
    if type(part) in _OVER_CONTAINERS:  # That cycle goes over iterators or their names, and not over batches.
        return False
    return issubclass(type(part), Iterator | types.FrameType) or (
        type(part) in (dict, tuple) and len(part) < _ATTRIBUTES
    )


def _count_collections() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())


def _drop(controller: Controller, epoch: Epoch, pid: int) -> None:
    if os.getpid() == pid:  # and not in a forked child, which owns none of it
        controller.drop(epoch)
