"""The stateful parts that a search has found in a user's object: those that no `state_dict()` around them covers."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch.utils.data import Sampler

from ...checkpoint.equality import is_equal
from ...errors import StateError
from ...protocols import read_epoch
from ..search import Search
from .settling import ENDED_TWICE, REWIND, Settling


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
            settling = Settling(part, functools.partial(_load_copy, part, state), part.state_dict)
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
