"""Brings an iterable to where an earlier epoch left it, when only its state at that moment is known."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from ...checkpoint.equality import is_equal
from ...checkpoint.fingerprint import fingerprint
from ...probing import unless_it_raises
from ..replay import END

ENDED_TWICE = (
    "{} was saved after its last item. Once loaded, it found nothing left and ran the code after its loop a second "
    "time, which changed its state, as `self.epoch += 1` would"
)
REWIND = "Have it rewind when it runs out, as with `self.position = 0` after its loop"


class Settling:
    """Loading is not enough. One iterable starts every epoch afresh unless a load is waiting, which must then be
    used up. Another keeps one position from epoch to epoch, which must stay. Only trying tells them apart.
    """

    def __init__(self, iterable: Any, load: Callable[[], None], show: Callable[[], Any]) -> None:
        """`load` gives it the state, and `show` returns the one that it has."""
        self._iterable = iterable
        self._load = load
        self._show = show

    def settle(self, ended: bool) -> None:
        """`ended` says that the state is known to be an exhausted iterable's."""
        if ended:
            if self._step() is not END:  # It keeps its position.
                self._load()
        elif self._continues():
            self._load()
        else:
            self._step()

    def is_at_end(self) -> bool:
        """If so, it has been settled."""
        return self._step() is END

    def _continues(self) -> bool:
        """Whether a new iterator goes on where the last one was left."""

        def second_step(anew: bool) -> list[Any]:
            if is_last:  # There both kinds end and begin again, so try them in the epoch after.
                self._step()
            else:
                self._load()
            iterator = iter(self._iterable)
            next(iterator, END)
            if anew:
                del iterator  # lets a generator's `finally` run, as leaving a loop would
                iterator = iter(self._iterable)
            item = next(iterator, END)
            # What cannot be copied cannot be compared later, so its fingerprint has to do.
            return [unless_it_raises(fingerprint(part), copy.deepcopy, part) for part in (item, self._show())]

        is_last = self.is_at_end()
        return is_equal(second_step(anew=False), second_step(anew=True))

    def _step(self) -> Any:
        self._load()
        return next(iter(self._iterable), END)
