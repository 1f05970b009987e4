"""What `iter(loader)` returns."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .controller import Controller
from .epoch import Epoch
from .lifecycle import Ticket
from .settings import Settings


class LoaderIterator(Iterator[Any]):
    """A handle on one epoch. It holds no position of its own, and dropping it stops that epoch's workers."""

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
        self._stop_on_drop: weakref.finalize[Any, Any] | None = None
        self._reset(loader)

    @property
    def is_out_of_date(self) -> bool:
        return not self._controller.accepts(self._ticket)

    @property
    def keeps_workers(self) -> bool:
        return self._settings.persistent_workers

    def __next__(self) -> Any:
        if not self._controller.accepts(self._ticket):
            raise RuntimeError(
                "this iterator was made before load_state_dict() or close(), and is out of date; "
                "call iter(loader) again"
            )
        if self._is_busy:
            raise RuntimeError("this iterator is already inside next(); threads that share one must take turns")
        self._is_busy = True
        try:
            while True:
                epoch = self._epoch or self._claim()
                # Not `next(epoch)`: a signal handler may run as a call returns, and the batch is committed by then.
                for batch in epoch:
                    return batch
                self._controller.end(epoch)
                if not epoch.gave_way:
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
        self._settings = self._settings_for(loader)
        self._epoch = None
        self._ticket, self._opened = self._controller.open(self._settings)
        if self._opened is not None:
            self._own(self._opened)

    def _claim(self) -> Epoch:
        epoch = self._controller.claim(self._ticket, self._settings, self._opened)
        if epoch is not self._opened:
            self._own(epoch)
        self._epoch = epoch
        return epoch

    def _own(self, epoch: Epoch) -> None:
        if self._stop_on_drop:
            self._stop_on_drop.detach()
        self._stop_on_drop = weakref.finalize(self, _stop, epoch, os.getpid())
        self._stop_on_drop.atexit = False


def _stop(epoch: Epoch, pid: int) -> None:
    if os.getpid() == pid:  # and not in a forked child, which owns none of it
        epoch.stop()
