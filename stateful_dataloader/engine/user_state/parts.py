"""Brings an iterable to where an earlier epoch left it, when only its state at that moment is known."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import Sampler

from ...checkpoint.equality import is_equal
from ...checkpoint.fingerprint import fingerprint
from ...errors import StateError
from ...introspection.probing import call_or_default
from ...protocols import read_epoch
from ..messages import END
from .search import Search

ENDED_TWICE = (
    "{} was saved after its last item. Once loaded, it found nothing left and ran the code after its loop a second "
    "time, which changed its state, as `self.epoch += 1` would"
)
REWIND = "Have it rewind when it runs out, as with `self.position = 0` after its loop"


class BoundaryRestore:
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
            return [call_or_default(fingerprint(part), copy.deepcopy, part) for part in (item, self._show())]

        is_last = self.is_at_end()
        return is_equal(second_step(anew=False), second_step(anew=True))

    def _step(self) -> Any:
        self._load()
        return next(iter(self._iterable), END)


# The stateful parts that a search has found in a user's object: those that no `state_dict()` around them covers.


class Parts:
    """Their states go by their paths. One for a part that does not exist yet is `awaited`, and waits for it."""

    def __init__(self, search: Search, role: str) -> None:
        self.awaited: dict[str, Any] = {}
        self._search = search
        self._role = role

    @property
    def found(self) -> dict[str, Any]:
        return self._search.findings.parts

    def has_source(self) -> bool:
        """One of them is read from, and so has a position that is bound up with the iterator around it."""
        return any(map(_is_source, self.found.values()))

    def has_any_inside(self) -> bool:
        """In the target, and not only in `collate_fn`."""
        return any(path.startswith(f"{self._role}/") for path in self.found)

    def read(self, with_sources: bool = True) -> dict[str, Any]:
        self._search.poll()
        if self.awaited.keys() & self.found.keys():
            self.load(self.awaited)
        states = dict(self.awaited)
        for path, part in self.found.items():
            if with_sources or not _is_source(part):
                try:
                    states[path] = part.state_dict()
                except NotImplementedError:  # a base class's, which means that it has none
                    continue
                except Exception as error:
                    raise StateError(f"the state_dict() of {path} raised {error!r}") from error
        return {path: state for path, state in states.items() if state is not None}

    def load(self, states: dict[str, Any]) -> None:
        self._search.poll()
        self.awaited = {path: state for path, state in states.items() if path not in self.found}
        for path, state in states.items():
            if path in self.found:
                self.found[path].load_state_dict(state)

    def settle(self, states: dict[str, Any], after_end: bool) -> None:
        """`load`, between epochs. `after_end` says that the object around them had been read to its end."""
        self._search.poll()
        others = {}
        for path, state in states.items():
            part: Any = self.found.get(path)
            if part is not None and _shows(part, state):
                continue
            if not (after_end and _is_source(part)):
                others[path] = state
                continue
            settling = BoundaryRestore(part, functools.partial(_load_copy, part, state), part.state_dict)
            if not settling.is_at_end():
                settling.settle(ended=False)
            elif not _shows(part, state, keys_in_any_order=True):  # A JSON writer may have sorted them.
                raise StateError(
                    f"cannot resume exactly: {ENDED_TWICE.format(path)}. "
                    f"{REWIND}, or give the {self._role} a state_dict() of its own"
                )
        self.load(others)

    def read_epochs(self) -> dict[str, int]:
        shown = {path: read_epoch(part) for path, part in self._search.findings.with_epoch.items()}
        return {path: epoch for path, epoch in shown.items() if epoch is not None}

    def put_epochs(self, epochs: dict[str, int]) -> None:
        """Outer parts come first, and may pass theirs on."""
        for path, part in self._search.findings.with_epoch.items():
            if path in epochs and read_epoch(part) != epochs[path]:
                part.set_epoch(epochs[path])


def _is_source(part: object) -> bool:
    kind = type(part)
    if issubclass(kind, Sampler):
        return True
    return hasattr(kind, "__iter__") and (hasattr(kind, "__next__") or not _is_indexed(kind))


def _is_indexed(kind: type) -> bool:
    """Every one of torch's streams inherits a `__getitem__` that only raises."""
    method = getattr(kind, "__getitem__", None)
    return method is not None and not str(getattr(method, "__module__", "")).startswith("torch.utils.data.")


def _shows(part: Any, state: Any, keys_in_any_order: bool = False) -> bool:
    try:
        return is_equal(part.state_dict(), state, keys_in_any_order)
    except Exception:  # It is fair to have no state before the first `iter()`.
        return False


def _load_copy(part: Any, state: Any) -> None:
    part.load_state_dict(copy.deepcopy(state))
