"""A position in a user's iterable, and how it is found again.

An iterable or iterator with `state_dict()` is given its state back. Any other is *replayed*: read again from its start,
with a checksum to confirm that the items are the same. Either way, the iterable's random generators are first set as
they were before `iter()`, so that it repeats any shuffle.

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

from ..checkpoint.equality import is_equal
from ..checkpoint.fingerprint import fingerprint
from ..checkpoint.frozen import Frozen, freeze
from ..checkpoint.generators import GeneratorSet, States, differing, global_generators
from ..checkpoint.migrate import checksum_in
from ..compat import ADAPTERS
from ..engine.messages import END
from ..engine.pools.heartbeat import busy_is_progress
from ..engine.user_state.parts import BoundaryRestore
from ..engine.user_state.state import UserState
from ..engine.worker.context import running
from ..engine.worker.replay import replay
from ..errors import DATA_ERRORS, ResumeWarning, ShardUnavailable, StateError, logger, replaying_errors
from ..introspection.probing import attribute, is_spent_generator
from ..protocols import is_stateful, takes_back
from .format import Snapshot, State, thaw, unsavable
from .held import Held

_PRIME = 2**30 - 35  # the modulus of the checksum of integers
_ENDED = "The data has changed, or it can be iterated only once"
_DIFFERS = (
    "Give it state_dict() and load_state_dict() that cover its randomness, or pass verify=False to go on regardless"
)
_LEFT_OUT = (
    "This resume may not be exact: the state_dict() of %s leaves out its random generator %s. That is harmless if it "
    "only shuffles as it starts. If it draws for each item, add the generator to its state."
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
        is_in_dataset: bool = False,
    ) -> None:
        """Prepare to iterate `iterable` once, without calling `iter()` yet.

        Args:
            generators: The generators that the iterable is known to draw from, such as a sampler's `generator`.
            watch_globals: Whether to note the global generators that `iter()` and the first `next()` draw from.
            earlier: How the previous iteration stopped: "ended" at its end, "left" before that, or None if none ran.
            held: The generators inside the iterable, or None if they are not to be saved here.
            is_in_dataset: Whether the pipeline is a loader's dataset. That loader saves the generators in `held`, so
                they are saved here only for a replay, which needs them as they were just before `iter()`.
        """
        self.steps = 0  # items so far, and errors that the iterator survived
        self.ended = False
        # The global generators that `iter()` and the first `next()` drew from, with their states from before that.
        self.global_draws: States = {}
        self._user = UserState(iterable, type(iterable).__name__, ADAPTERS)
        self._generators = generators
        self._watch_globals = watch_globals
        self._earlier = earlier
        self.held = held
        self._is_in_dataset = is_in_dataset
        self._held_at_start: States = {}  # the states of `held` just before `iter()`
        # After a load: the states, at the save, of the generators in `held` that the saved run drew from since `iter()`
        self._drawn_before_load: States = {}
        self._iterator: Iterator[Any] | None = None
        self._generators_at_start: States = {}  # as they were just before `iter()`, where a replay starts
        # Some libraries' streams have a `state_dict()` that cannot say where they are, so they are replayed.
        self._trusts_state = not self._user.adapters.why_replayed()
        self._has_state = self._trusts_state and is_stateful(iterable)
        self._epochs: dict[str, int] = {}  # the epoch counters inside a library's stream, just before `iter()`
        # A checksum of the items so far, to verify a replay. Only kept if the iterable has no usable `state_dict()`.
        self._checksum = 0
        # The numbers of the `next()` calls that raised. A replay repeats those calls and ignores their errors.
        self._failed: tuple[int, ...] = ()
        # The iterable's own state as it was loaded, which `save` uses until the next read. Many iterables apply a load
        # only when they are read, and until then their `state_dict()` returns the old state.
        self._loaded: Snapshot = None
        self._reopen_at: dict[str, Snapshot] | None = None  # after a storage outage, the position to reopen at
        # The cursor's state from before the first item, where `_load_by_replay` starts. Kept only in a loader's
        # dataset, and only if that item drew from a random generator that the iterable's `state_dict()` leaves out.
        self._start: State | None = None

    @property
    def _saved_here(self) -> Held | None:
        """The random generators inside the iterable, or None if this cursor is not the one to save and restore them."""
        return None if self._is_in_dataset and self._has_state else self.held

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
                self._settle(objects, ended=False)
            # The load set the iterable's random generators as they were before `iter()`, and nothing has been read
            # since. Advance them to where the saved run had got to, which is where the next iteration should start.
            if self._saved_here:
                self._saved_here.write(self._drawn_before_load)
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
        if self._reopen_at:
            return self._reopen_at
        saved: dict[str, Snapshot] = {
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
        if inside and self._start is not None:
            saved["start"] = self._start
        if self._saved_here and (now := self._saved_here.read()):
            saved["held"] = self._held_at_start if inside else now
            now |= self._drawn_before_load if self._loaded else {}
            saved["drawn"] = {name: now[name] for name in now if inside and now[name] != self._held_at_start.get(name)}
        return saved

    def restore(self, state: State, verify: bool) -> None:
        """Go to `state`, which is `thaw(save())`. If items have to be read again, `verify` checks their checksum."""
        objects = state["objects"] or {}
        self._earlier = state["earlier"]
        self._drawn_before_load = dict(state.get("drawn", {}))
        self._checksum = state["checksum"]
        if state["ended"] or not state["steps"]:  # saved between two iterations
            if "object" in objects and (state["ended"] or self._earlier):
                self._settle(objects, ended=state["ended"] or self._earlier == "ended")
            else:
                self._load_object(objects)
            self._write_generators(state)
        else:
            has_own_state = bool(objects.keys() & {"object", "iterator"})
            self._write_generators(state)
            # Find the generators that `state_dict()` leaves out. Ask before the load and again after `iter()`, since
            # some iterables put a generator in their state at only one of those times.
            left_out = self._left_out(self._drawn_before_load) if has_own_state and self._saved_here else []
            with _globals_at(state["global_draws"]), busy_is_progress():
                self._load_object(objects)
                with _without_restart(self._user.target):
                    self._iterate()
                self._user.load_iterator(copy.deepcopy(objects), self._iterator)
                if not has_own_state:
                    self._replay(state, verify)
                if left_out := self._left_out(left_out):
                    logger.warning(_LEFT_OUT, self._user.role, left_out[0])
            self._held_at_start = dict(state.get("held", self._held_at_start))
        self.steps = state["steps"]
        self.ended = state["ended"]
        self._failed = tuple(state["failed"])
        self.global_draws = dict(state["global_draws"])
        self._loaded = freeze(objects) if objects else None
        self._start = state["start"] | {"objects": freeze(state["start"]["objects"])} if "start" in state else None

    def _first_step(self) -> Any:
        """Return the very first item, or the first after a load, which the iterable may take long to find."""
        if self._iterator is None:
            self._loaded = None
            return self._open()
        with busy_is_progress():
            if self._start is not None and not (running.context and running.context.is_testing_load):
                self._load_by_replay(thaw(self._start))
            self._loaded = None
            return next(self._iterator)

    def _load_by_replay(self, start: State) -> None:
        """Reach the loaded position by reading the iterable again from `start`, its state before the first item.

        This is for an iterable whose `state_dict()` leaves out a random generator. If it shuffles in `__iter__`, a
        plain load gives another order, because the generator has moved on since. The loader tests for that by making
        its last batch again, but that batch may have come from a buffer or another source.
        """
        saved = self.save()
        self._iterator = None
        try:
            self._iterator = self._replayed(start, thaw(saved))
        except BaseException:
            self._reopen_at = saved  # The iterable is somewhere in between, so the next step must start over.
            raise
        if self._iterator is None:
            logger.warning(_LEFT_OUT, self._user.role, min(start["held"]))
            self.restore(thaw(saved), verify=False)

    def _replayed(self, start: State, position: State) -> Iterator[Any] | None:
        """Return an iterator that has been read from `start` to `position`, and leave all generators as they were.

        Returns None if that does not reproduce the state at `position`, as when the script changed the iterable midway.
        """
        assert self.held is not None
        again = Cursor(self._user.target, self._generators, False, None, self.held, self._is_in_dataset)
        held = self.held.read()
        try:
            with GeneratorSet(global_generators()).kept():
                again.restore(start, verify=False)
                self.held.write(start["held"])
                with _globals_at(position["global_draws"]):
                    again._iterate()
                    again._replay(position, verify=False)
        except StateError:
            return None
        finally:
            self.held.write(held)
        return again._iterator if is_equal(thaw(again._capture(inside=True)), position["objects"]) else None

    def _open(self) -> Any:
        """Call `iter()` and return the first item, noting which global generators that drew from."""
        watched = GeneratorSet(global_generators() if self._watch_globals else {})
        before = watched.read()
        held = self.held.read() if self.held and self._is_in_dataset else {}
        start = self.save() if held else None
        self._user.before_epoch()
        item = next(self._iterate())
        # A resume can redo this iteration only if the iterable's starting state was captured, or it has no state.
        can_go_back = start and (isinstance(start["objects"], Frozen) or not is_stateful(self._user.target))
        if self.held and start and can_go_back and self._has_state:
            left_out = self._left_out(differing(held, self.held.read()))
            self._start = start | {"held": {name: held[name] for name in left_out}} if left_out else None
        self.global_draws = {name: before[name] for name, state in watched.read().items() if state != before[name]}
        return item

    def _iterate(self) -> Iterator[Any]:
        self._generators_at_start = self._generators.read()
        self._held_at_start = self._saved_here.read() if self._saved_here else {}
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

    def _write_generators(self, state: State) -> None:
        self._generators.write(state["generators"])
        if self._saved_here:
            self._saved_here.write(state.get("held", {}))

    def _left_out(self, generators: Iterable[str]) -> list[str]:
        """Return those of the named `generators` that the iterable's `state_dict()` does not depend on."""
        capture = functools.partial(self._user.try_capture, self._iterator)
        return [name for name in generators if self.held and not self.held.is_saved_by(capture, name)]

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
        """Load `objects`, the iterable's state where an earlier iteration stopped, so that `iter()` begins a new one.

        After only a `load_state_dict`, the next `iter()` might continue the earlier iteration instead. `ended` says
        whether that iteration had run to its end.
        """

        def show() -> Any:
            snapshot = self._user.try_capture()
            return snapshot and snapshot.thaw()

        # `BoundaryRestore` loads the state and reads trial items, possibly several times, and compares the results.
        # So each load also resets the iterable's random generators, to make every trial draw the same numbers.
        held = self.held or Held(self._user.target)
        before = held.read()

        def load() -> None:
            held.write(before)
            self._load_object(objects)

        # A loader restores the global generators itself, so in its dataset the trials must not move them. Without a
        # loader, the iterable's `load_state_dict` may set them. A prefetching thread must never put them back, since
        # the thread that owns them goes on drawing.
        keeps_globals = self._is_in_dataset and not running.reads_ahead
        with GeneratorSet(global_generators() if keeps_globals else {}).kept(), _without_restart(self._user.target):
            BoundaryRestore(self._user.target, load, show, draws=bool(before)).settle(ended)
        # Undo the trials' draws from the iterable's generators. There is no need if this cursor saves those generators,
        # because the caller then sets them from the loaded state.
        if self._saved_here is None:
            held.write(before)


@contextlib.contextmanager
def _without_restart(iterable: Any) -> Iterator[None]:
    """If `iterable` is another pipeline's `Loader`, turn off its `restart_on_stop_iteration` for the block.

    With that left on, a `Loader` restored after its last item would begin its next epoch, not end the saved one.
    """
    restarts = attribute(iterable, "restart_on_stop_iteration") is True
    if restarts:
        iterable.restart_on_stop_iteration = False
    try:
        yield
    finally:
        if restarts:
            iterable.restart_on_stop_iteration = True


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
