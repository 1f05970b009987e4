"""A place in a user's iterable, found again from the iterable's own state or by a checked replay."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.frozen import freeze
from ..checkpoint.generators import GeneratorSet, States, global_generators
from ..checkpoint.migrate import checksum_in
from ..compat import ADAPTERS
from ..engine.messages import END
from ..engine.pools.heartbeat import busy_is_progress
from ..engine.user_state.parts import BoundaryRestore
from ..engine.user_state.state import UserState
from ..engine.worker.replay import replay
from ..errors import DATA_ERRORS, ResumeWarning, ShardUnavailable, StateError, replaying_errors
from ..introspection.probing import is_spent_generator
from ..protocols import is_stateful, takes_back
from .base import State
from .snapshots import Snapshot, thaw, unsavable

_PRIME = 2**30 - 35
_ENDED = "The data has changed, or it can be iterated only once"
_DIFFERS = (
    "Give it state_dict() and load_state_dict() that cover its randomness, or pass verify=False to go on regardless"
)


class Cursor:
    """One pass. `iter()` is called for its first item, so until then the iterable is as the last pass left it."""

    def __init__(self, iterable: Any, generators: GeneratorSet, watch_globals: bool, earlier: str | None) -> None:
        self.steps = 0
        self.ended = False
        self.global_draws: States = {}  # the global generators that the first step moved, as they were before
        self._user = UserState(iterable, type(iterable).__name__, ADAPTERS)
        self._generators = generators
        self._watch_globals = watch_globals
        self._earlier = earlier  # how the last pass stopped: "ended", "left", or None if there was none
        self._iterator: Iterator[Any] | None = None
        self._opening: States = {}
        # Some libraries' streams have a state that cannot say where they are.
        self._trusts_state = not self._user.adapters.why_replayed()
        self._has_state = self._trusts_state and is_stateful(iterable)
        self._epochs: dict[str, int] = {}  # such streams' counts of passes, as this one began
        self._checksum = 0
        self._failed: tuple[int, ...] = ()
        self._loaded: Snapshot = None  # Many iterables show their old state until they are read from.
        self._cut_off: dict[str, Snapshot] | None = None  # the place to go back to, after an outage

    def step(self) -> Any:
        if self.ended:
            raise StopIteration
        if self._cut_off is not None:
            self._iterator = None
            self.restore(thaw(self._cut_off), verify=True)
            self._cut_off = None
        try:
            item = self._first_step() if self._loaded or self._iterator is None else next(self._iterator)
        except StopIteration:
            self.ended = True
            raise
        except ShardUnavailable:
            if not takes_back(self._iterator):  # Only our own iterators are sure to go on where they were.
                self._cut_off = self.save()
            raise
        except DATA_ERRORS:
            # A generator that has raised is finished, so a resume tries that item again. Others go on.
            if self._iterator is not None and not is_spent_generator(self._iterator):
                self._failed = (*self._failed, self.steps)
                self.steps += 1
            raise
        self.steps += 1
        if not self._has_state:
            self._checksum = _fold((item,), self._checksum)
        return item

    def take(self, count: int) -> list[Any]:
        """Up to `count` steps at once, or none. Only for an iterable that raises no error of its own."""
        if self._has_state or self._iterator is None or self.ended:
            return []
        items = list(itertools.islice(self._iterator, count))
        self._checksum = _fold(items, self._checksum)
        self.steps += len(items)
        self.ended = len(items) < count
        return items

    def leave(self) -> str | None:
        """Give the iterable up for the next pass, and say how this one stopped."""
        if self._loaded is not None and self._iterator is not None:
            parts = self._loaded.thaw()
            if "object" in parts:
                self._settle(parts, ended=False)
        stopped = self._earlier
        if self.ended:
            stopped = "ended"
        elif self._iterator is not None:
            stopped = "left"
        self._iterator = None
        return stopped

    def save(self) -> dict[str, Snapshot]:
        inside = self.steps > 0 and not self.ended
        return self._cut_off or {
            "steps": self.steps,
            "ended": self.ended,
            "earlier": self._earlier,
            "objects": self._loaded or self._capture(inside),
            "generators": self._opening if inside else self._generators.read(),
            "global_draws": self.global_draws if inside else {},
            "checksum": self._checksum,
            "fingerprints": 2,  # their format
            "failed": self._failed,
        }

    def restore(self, state: State, verify: bool) -> None:
        parts = state["objects"] or {}
        self._earlier = state["earlier"]
        self._checksum = state["checksum"]
        if state["ended"] or not state["steps"]:
            if "object" in parts and (state["ended"] or self._earlier):
                self._settle(parts, ended=state["ended"] or self._earlier == "ended")
            else:
                self._load_object(parts)
            self._generators.write(state["generators"])
        else:
            self._generators.write(state["generators"])
            with _globals_at(state["global_draws"]), busy_is_progress():
                self._load_object(parts)
                self._iterate()
                self._user.load_iterator(copy.deepcopy(parts), self._iterator)
                if not parts.keys() & {"object", "iterator"}:
                    self._replay(state, verify)
        self.steps = state["steps"]
        self.ended = state["ended"]
        self._failed = tuple(state["failed"])
        self.global_draws = dict(state["global_draws"])
        self._loaded = freeze(parts) if parts else None

    def _first_step(self) -> Any:
        """Of the pass, or after a load."""
        self._loaded = None
        if self._iterator is None:
            return self._open()
        with busy_is_progress():
            return next(self._iterator)

    def _open(self) -> Any:
        watched = GeneratorSet(global_generators() if self._watch_globals else {})
        before = watched.read()
        self._user.before_epoch()
        item = next(self._iterate())
        self.global_draws = {name: before[name] for name, state in watched.read().items() if state != before[name]}
        return item

    def _iterate(self) -> Iterator[Any]:
        self._opening = self._generators.read()
        self._epochs = self._user.adapters.read_epochs()
        iterator: Iterator[Any] = iter(self._user.target)
        self._iterator = iterator
        self._has_state = self._trusts_state and self._user.has_state(iterator)
        return iterator

    def _capture(self, inside: bool) -> Snapshot:
        if not self._has_state or (self._user.adapters.starts_afresh() and not inside):
            epochs = self._epochs if inside else self._user.adapters.read_epochs()
            return {"epochs": epochs} if epochs else None
        try:
            return self._user.capture(self._iterator if inside else None)
        except StateError as error:
            is_new = not (self.steps or self._earlier)  # It is fair to have no state before the first `iter()`.
            return None if is_new else unsavable(str(error))

    def _load_object(self, parts: State) -> None:
        self._user.load_object(copy.deepcopy(parts))

    def _replay(self, state: State, verify: bool) -> None:
        iterator = self._iterator
        assert iterator is not None
        failed = set(state["failed"])

        def make(step: int) -> Any:
            if step not in failed:
                item = next(iterator, END)
                return END if item is END else (item,)
            with replaying_errors():
                next(iterator)
            return ()

        found = replay(make, state["steps"], f"items of {self._user.role}", _fold)
        self._checksum = found.checksum
        if problem := found.problem(checksum_in(state) if verify else None):
            raise StateError(f"cannot resume exactly: {problem}. {_ENDED if found.made < found.wanted else _DIFFERS}")
        if verify and (gap := found.gap()):
            warnings.warn(gap, ResumeWarning, stacklevel=2)

    def _settle(self, parts: State, ended: bool) -> None:
        """Leave the iterable as a pass that stopped at `parts` left it."""

        def show() -> Any:
            snapshot = self._user.try_capture()
            return snapshot and snapshot.thaw()

        BoundaryRestore(self._user.target, functools.partial(self._load_object, parts), show).settle(ended)


def _fold(items: Iterable[Any], checksum: int, unread: set[str] | None = None) -> int:
    # Most items are a sampler's indices, for which a fingerprint would cost more than all the rest.
    for item in items:
        if type(item) is int:
            checksum = (checksum * 31 + item + 1) % _PRIME
            continue
        checksum = fingerprint(item, checksum, unread)
    return checksum


@contextlib.contextmanager
def _globals_at(states: States) -> Iterator[None]:
    generators = GeneratorSet(global_generators())
    with generators.kept(states):
        generators.write(states)
        yield
