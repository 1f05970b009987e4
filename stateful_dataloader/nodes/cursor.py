"""A position in a user's iterable, and how it is found again.

An iterable or iterator with `state_dict()` is given its state back. Any other is *replayed*: read again from its start,
with a checksum to confirm that the items are the same. The generators that it holds are saved twice: as they are, and
as they were before `iter()`, where a replay starts.

    cursor = Cursor("abc", GeneratorSet({}), watch_globals=False, earlier=None)
    cursor.step()  # "a"
    state = thaw(cursor.save())  # {"steps": 1, "checksum": ..., ...}

    resumed = Cursor("abc", GeneratorSet({}), watch_globals=False, earlier=None)
    resumed.restore(state, verify=True)  # reads "a" again, and compares the checksums
    resumed.step()  # "b"

The loader's search for generators and stateful objects does not look inside this module's classes (see
`introspection/references.py`). Moving a class in or out changes the paths in saved states.
"""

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
from ..errors import DATA_ERRORS, ResumeWarning, ShardUnavailable, StateError, logger, replaying_errors
from ..introspection.probing import is_spent_generator
from ..protocols import is_stateful, takes_back
from .format import Snapshot, State, thaw, unsavable
from .held import Held

_PRIME = 2**30 - 35  # the modulus of the checksum of integers
_ENDED = "The data has changed, or it can be iterated only once"
_DIFFERS = (
    "Give it state_dict() and load_state_dict() that cover its randomness, or pass verify=False to go on regardless"
)


class Cursor:
    """A position, which can be saved and restored, in one pass over an iterable: from `iter()` to `StopIteration`.

    `iter()` is not called until the first item is asked for, so until then the iterable is as the last pass left it.
    """

    def __init__(
        self,
        iterable: Any,
        generators: GeneratorSet,
        watch_globals: bool,
        earlier: str | None,
        held: Held | None = None,
    ) -> None:
        """Prepare to iterate `iterable` once, without calling `iter()` yet.

        Args:
            generators: The generators that the iterable is known to draw from, such as a sampler's `generator`.
            watch_globals: Whether to note the global generators that `iter()` and the first `next()` draw from.
            earlier: How the previous iteration stopped: "ended" at its end, "left" before that, or None if none ran.
            held: The generators inside the iterable, or None if they are not to be saved here.
        """
        self.steps = 0  # items so far, and errors that the iterator survived
        self.ended = False
        # The global generators that `iter()` and the first `next()` drew from, with their states from before that.
        self.global_draws: States = {}
        self._user = UserState(iterable, type(iterable).__name__, ADAPTERS)
        self._generators = generators
        self._watch_globals = watch_globals
        self._earlier = earlier
        self._held = held
        # How the pass began: the iterable's state ("objects"), and its generators "before" and "after" the first item.
        self._start: dict[str, Snapshot] = {}
        self._iterator: Iterator[Any] | None = None
        self._generators_at_start: States = {}  # as they were just before `iter()`, where a replay starts
        # Some libraries' streams have a `state_dict()` that cannot say where they are, so they are replayed.
        self._trusts_state = not self._user.adapters.why_replayed()
        self._has_state = self._trusts_state and is_stateful(iterable)
        self._epochs: dict[str, int] = {}  # the epoch counters inside a library's stream, just before `iter()`
        self._checksum = 0  # of the items so far, if the iterable has no state, for checking a replay
        self._failed: tuple[int, ...] = ()  # the numbers of the `next()` calls that raised, which a replay skips
        # The loaded state, which `save` returns until the next read. Many iterables apply a load only when they are
        # read, and until then their `state_dict()` returns the old state.
        self._loaded: Snapshot = None
        self._reopen_at: dict[str, Snapshot] | None = None  # after a storage outage, the position to reopen at

    def step(self) -> Any:
        """Return the next item, or raise `StopIteration` or the iterable's error."""
        if self.ended:
            raise StopIteration
        if self._reopen_at is not None:
            self._iterator = None
            self.restore(thaw(self._reopen_at), verify=True)
            self._reopen_at = None
        try:
            item = self._first_step() if self._loaded or self._iterator is None else next(self._iterator)
        except StopIteration:
            self.ended = True
            raise
        except ShardUnavailable:
            if not takes_back(self._iterator):  # Only our own iterators are sure to survive an outage.
                self._reopen_at = self.save()
            raise
        except DATA_ERRORS:
            # A Python generator is finished once it has raised, so its step is not counted and a resume tries it again.
            # Any other iterator goes on to its next item.
            if self._iterator is not None and not is_spent_generator(self._iterator):
                self._failed = (*self._failed, self.steps)
                self.steps += 1
            raise
        self.steps += 1
        if not self._has_state:
            self._checksum = _add_to_checksum((item,), self._checksum)
        return item

    def take(self, count: int) -> list[Any]:
        """Return up to `count` items at once, for speed, from an iterable that never raises.

        Returns `[]` if the caller must use `step` instead: before the first item, after the end, or if the iterable has
        a state of its own.
        """
        if self._has_state or self._iterator is None or self.ended:
            return []
        items = list(itertools.islice(self._iterator, count))
        self._checksum = _add_to_checksum(items, self._checksum)
        self.steps += len(items)
        self.ended = len(items) < count
        return items

    def leave(self) -> str | None:
        """Stop this iteration, and return how it stopped, which is the `earlier` argument of the next `Cursor`."""
        if self._loaded is not None and self._iterator is not None:
            objects = self._loaded.thaw()
            # A position that was loaded and never read from must not make the next iteration start in the middle.
            if "object" in objects:
                held = self._read_held()
                self._settle(objects, ended=False)
                self._write_held(held)
        stopped = self._earlier
        if self.ended:
            stopped = "ended"
        elif self._iterator is not None:
            stopped = "left"
        self._iterator = None
        return stopped

    def save(self) -> dict[str, Snapshot]:
        """Return a snapshot of the position. In mid-iteration, generators are saved as they were before `iter()`."""
        inside = self.steps > 0 and not self.ended
        saved = self._reopen_at or {
            "steps": self.steps,
            "ended": self.ended,
            "earlier": self._earlier,
            "objects": self._loaded or self._capture(inside),
            "generators": self._generators_at_start if inside else self._generators.read(),
            "global_draws": self.global_draws if inside else {},
            "checksum": self._checksum,
            "fingerprints": 2,  # the version of the checksum. States that lack this key are replayed unchecked.
            "failed": self._failed,
        }
        # Inside a pass, the generators are of no use without `_start`, which a state from an older release lacks.
        if self._held and (now := self._held.read()) and not self._reopen_at and (self._start or not inside):
            saved["held"] = {"now": now, **(self._start if inside else {})}
        return saved

    def restore(self, state: State, verify: bool) -> None:
        """Go to `state`, which is `thaw(save())`. If items have to be read again, `verify` checks their checksum."""
        objects = state["objects"] or {}
        held = state.get("held", {})
        now = held.get("now", {})
        before = held.get("before", now)
        if before.keys() - self._read_held().keys():
            self._make_generators()
        self._earlier = state["earlier"]
        self._checksum = state["checksum"]
        if state["ended"] or not state["steps"]:  # saved between two iterations
            if "object" in objects and (state["ended"] or self._earlier):
                self._settle(objects, ended=state["ended"] or self._earlier == "ended")
            else:
                self._load_object(objects)
            self._generators.write(state["generators"])
            self._write_held(now)
        else:
            with busy_is_progress():
                if not objects.keys() & {"object", "iterator"}:
                    with self._entered(state, objects, before):
                        self._replay(state, verify)
                    self._write_held(now)
                elif now == before or self._state_covers_held(state):
                    with self._entered(state, objects, now):
                        pass
                else:
                    self._replay_despite_state(state, verify)
            self._start = {key: freeze(held[key]) for key in held if key != "now"}
        self.steps = state["steps"]
        self.ended = state["ended"]
        self._failed = tuple(state["failed"])
        self.global_draws = dict(state["global_draws"])
        self._loaded = freeze(objects) if objects else None

    def _first_step(self) -> Any:
        """Return the very first item, or the first after a load, which the iterable may take long to find."""
        self._loaded = None
        if self._iterator is None:
            return self._open()
        with busy_is_progress():
            return next(self._iterator)

    def _open(self) -> Any:
        """Call `iter()` and return the first item, noting which global generators that drew from."""
        watched = GeneratorSet(global_generators() if self._watch_globals else {})
        before = watched.read()
        if self._held:
            self._start = {"objects": self._capture(inside=False), "before": self._held.read(), "after": {}}
        self._user.before_epoch()
        item = next(self._iterate())
        if self._held:
            self._start["after"] = self._held.read()
        self.global_draws = {name: before[name] for name, state in watched.read().items() if state != before[name]}
        return item

    def _iterate(self) -> Iterator[Any]:
        self._generators_at_start = self._generators.read()
        self._epochs = self._user.adapters.read_epochs()
        iterator: Iterator[Any] = iter(self._user.target)
        self._iterator = iterator
        self._has_state = self._trusts_state and self._user.has_state(iterator)
        return iterator

    def _capture(self, inside: bool) -> Snapshot:
        """Return a snapshot of the iterable's own state, and of its iterator's if `inside` an iteration."""
        if not self._has_state or (self._user.adapters.starts_afresh() and not inside):
            epochs = self._epochs if inside else self._user.adapters.read_epochs()
            return {"epochs": epochs} if epochs else None
        try:
            return self._user.capture(self._iterator if inside else None)
        except StateError as error:
            is_new = not (self.steps or self._earlier)  # `state_dict()` may raise before the first `iter()`.
            return None if is_new else unsavable(str(error))

    def _load_object(self, objects: State) -> None:
        self._user.load_object(copy.deepcopy(objects))

    def _read_held(self) -> States:
        return self._held.read() if self._held else {}

    def _write_held(self, states: States) -> None:
        if self._held and states:
            self._held.write(states)

    def _make_generators(self) -> None:
        """Read one item and drop it, so that an iterable which makes its generators at first use has them."""
        if self._held:
            with _globals_at(GeneratorSet(global_generators()).read()), replaying_errors():
                next(iter(self._user.target), END)

    @contextlib.contextmanager
    def _entered(self, state: State, objects: State, held: States) -> Iterator[Iterator[Any]]:
        """Set the generators, load `objects` and call `iter()`. In the block, the global generators are as saved."""
        self._iterator = None
        self._generators.write(state["generators"])
        self._write_held(held)
        with _globals_at(state["global_draws"]):
            self._load_object(objects)
            iterator = self._iterate()
            self._user.load_iterator(copy.deepcopy(objects), iterator)
            yield iterator

    def _state_covers_held(self, state: State) -> bool:
        """Whether the iterable goes on from its own state in the same way, whatever its generators were set to.

        If not, it may need them as they are now, to draw for each item, or as they began, to repeat a shuffle.
        """

        def next_from(generators: States) -> tuple[int, States]:
            """Return the next item's fingerprint, and the generators after it."""
            item = None
            with self._entered(state, state["objects"], generators) as iterator, replaying_errors():
                item = next(iterator, None)
            return fingerprint(item), self._read_held()

        before, after, now = (state["held"][key] for key in ("before", "after", "now"))
        try:
            (item, one), (other_item, other) = next_from(before), next_from(now)
        except StateError:  # The iterable's own check of its resume has failed.
            return False
        used = [name for name in now if (one.get(name), other.get(name)) != (before.get(name), now[name])]
        # One that `__iter__` seeds is back where the first item left it. That is right only if no later item draws.
        may_draw_later = [name for name in used if now[name] != after.get(name) or state["steps"] == 1]
        is_set_back = any(one.get(name) == after.get(name) for name in may_draw_later)
        return item == other_item and all(one.get(name) == other.get(name) for name in used) and not is_set_back

    def _replay_despite_state(self, state: State, verify: bool) -> None:
        """Read the pass again from its start, since `state_dict()` leaves out a generator. It must end as saved."""
        held = state["held"]
        start = held["objects"] or {}
        problem = f"the state_dict() of {self._user.role} leaves out a random generator that it draws from"
        if state["steps"] > 1:  # After one item, a stream with a complete state may be replayed too.
            logger.warning("Replaying %d items to resume, since %s", state["steps"], problem)
        self._iterator = None
        if "object" in start and self._earlier:
            self._settle(start, ended=self._earlier == "ended")
            start = {}
        with self._entered(state, start, held["before"]):
            self._replay(state, verify=False)
        self._checksum = state["checksum"]
        drawn = self._read_held().items() - held["before"].items()
        if verify and not (drawn <= held["now"].items() and freeze(state["objects"]).matches(self._capture(True))):
            raise StateError(f"cannot resume exactly: {problem}, and a replay ends elsewhere. {_DIFFERS}")
        self._write_held(held["now"])

    def _replay(self, state: State, verify: bool) -> None:
        """Read and discard the saved number of items. Raises `StateError` if there are fewer, or they differ."""
        iterator = self._iterator
        assert iterator is not None
        failed = set(state["failed"])

        def make(step: int) -> Any:
            """Read one item again, and return it as `(item,)` for the checksum, or END if the iterable has run out.

            A `next()` that raised in the saved run added nothing to the checksum, so it is repeated and gives `()`.
            """
            if step not in failed:
                item = next(iterator, END)
                return END if item is END else (item,)
            with replaying_errors():
                next(iterator)
            return ()

        found = replay(make, state["steps"], f"items of {self._user.role}", _add_to_checksum)
        self._checksum = found.checksum
        if problem := found.problem(checksum_in(state) if verify else None):
            raise StateError(f"cannot resume exactly: {problem}. {_ENDED if found.made < found.wanted else _DIFFERS}")
        if verify and (gap := found.gap()):
            warnings.warn(gap, ResumeWarning, stacklevel=2)

    def _settle(self, objects: State, ended: bool) -> None:
        """Load `objects`, the iterable's state where an earlier pass stopped, so that `iter()` begins the next pass.

        A plain load could make the next `iter()` continue the old pass. `ended` says that it had run to its end.
        """

        def show() -> Any:
            snapshot = self._user.try_capture()
            return snapshot and snapshot.thaw()

        BoundaryRestore(self._user.target, functools.partial(self._load_object, objects), show).settle(ended)


def _add_to_checksum(items: Iterable[Any], checksum: int, unread: set[str] | None = None) -> int:
    """Return `checksum` extended by `items`. Types that it cannot cover are added to `unread`."""
    for item in items:
        if type(item) is int:  # For speed: a fingerprint of a sampler's index would cost more than reading it.
            checksum = (checksum * 31 + item + 1) % _PRIME
            continue
        checksum = fingerprint(item, checksum, unread)
    return checksum


@contextlib.contextmanager
def _globals_at(states: States) -> Iterator[None]:
    """Set the global generators that `states` names for the length of the block, and then put them back."""
    generators = GeneratorSet(global_generators())
    with generators.kept(states):
        generators.write(states)
        yield
