"""Takes and restores the state of one user's dataset or sampler.

A *snapshot* is a pickled dict with up to six entries:

| key          | value                                                                  |
|--------------|------------------------------------------------------------------------|
| "object"     | the object's own `state_dict()`                                        |
| "iterator"   | the `state_dict()` of its iterator, in mid-epoch                       |
| "parts"      | the states of the stateful objects inside it, by path                  |
| "epochs"     | the epoch counters that a third-party stream leaves out of its state   |
| "hidden"     | what a third-party dataset without `state_dict()` keeps                |
| "attributes" | the plain attributes that a sampler without `state_dict()` has changed |

A worker saves and resumes a stream in mid-epoch like this:

    snapshot = user.capture(iterator)
    # Later, with a new dataset:
    states = snapshot.thaw()
    user.load_object(states)
    iterator = iter(user.target)
    user.load_iterator(states, iterator)

Between epochs, `capture()` takes no iterator, and `settle(snapshot)` restores the object.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ...checkpoint.frozen import Frozen, freeze
from ...checkpoint.generators import GLOBAL_NAMES, GlobalGenerators
from ...errors import StateError
from ...introspection.probing import has_method
from ...protocols import has_epoch, has_position, is_stateful, read_epoch, sharding_of
from ...transport.codec import find_unpicklable
from ..adapter import AdapterTypes, AllAdapters
from .embedded_generators import EmbeddedGenerator, find_live_embedded, with_current_generators
from .parts import Parts
from .private_generators import PrivateGenerators
from .sampler_attributes import ChangedAttributes
from .search import Search
from .set_epoch_draws import BeforeCall

Thawed = dict[str, Any]


class WaitingLoad(NamedTuple):
    """A snapshot that was loaded into an object which has not been iterated since.

    Many datasets only put a loaded state aside, and apply it in `__iter__`. Until then their `state_dict()` returns the
    old state, so a save has to return the loaded snapshot instead.
    """

    snapshot: Frozen
    shown: Frozen | None  # a snapshot taken just after the load, to detect whether the object has changed since
    # The places in `snapshot` and `shown` that hold a global generator's state, such as `torch.get_rng_state()`.
    embedded: frozenset[EmbeddedGenerator] = frozenset()
    after_end: bool = False  # The snapshot is of an exhausted stream.


class UserState:
    """The only caller of `state_dict` and `load_state_dict` on one object, its iterator and the objects inside it.

    The objects and generators inside `target` are unknown until `search_in` is called.
    """

    def __init__(
        self,
        target: Any,
        role: str,
        adapters: AdapterTypes,
        waiting: WaitingLoad | None = None,
        is_shared: bool = False,
        attributes: ChangedAttributes | None = None,
    ) -> None:
        """Wrap `target`, whose `role` is the name that paths and messages use for it, such as "dataset".

        If `target` is a copy, `waiting` is any state that was loaded into the original and not yet iterated from.
        `is_shared` says that a thread worker is using the trainer's own object, and not a copy.
        """
        self.target = target
        self.role = role
        self.adapters = AllAdapters(target, adapters)
        self._has_hidden_state = self.adapters.has_hidden_state()
        self.was_iterated = False
        self.waiting = waiting
        self.search = Search({role: None})
        self.private = PrivateGenerators(self.search)
        self.parts = Parts(self.search, role)
        self.attributes = attributes  # set for a sampler that has no `state_dict()`
        # The indices of the batches in which the dataset created generators or stateful objects. A resume loads those
        # batches again, to create the objects.
        self.first_uses: list[Any] = []
        self.made_at_first_use: set[str] = set()  # the paths of the objects that the dataset created lazily
        self.is_set_up = False  # Whether one sample has been loaded only to trigger the dataset's lazy set-up.
        self._adapter_types = adapters
        self.is_shared = is_shared
        self._search_arguments: tuple[list[object], ...] = ([], [], [])  # the last arguments of `search_in`

    def for_copy(self, made: dict[int, Any]) -> UserState:
        """Return a `UserState` for a deep copy of the object. `made` maps the id of each original to its copy."""
        attributes = self.attributes and self.attributes.for_copy(made)
        user = UserState(made[id(self.target)], self.role, self._adapter_types, self.waiting, attributes=attributes)
        user.was_iterated = self.was_iterated
        outside, taken = ([made.get(id(each), each) for each in group] for group in self._search_arguments[1:])
        # A forked worker may inherit its `Search` and never call `search_in`, so take `collate_fn` from the search.
        collate_fn = self.search.roots.get("collate_fn")
        user.search_in(made.get(id(collate_fn), collate_fn), outside, taken)
        return user

    def search_in(
        self, collate_fn: object = None, outside: Collection[object] = (), taken: Collection[object] = ()
    ) -> None:
        """Search the object and `collate_fn` for generators and for objects with a state or an epoch.

        The objects in `outside` are not entered. Those in `taken` have their `state_dict()` saved by another
        `UserState`, so only their generators are saved here.
        """
        arguments = [collate_fn], list(outside), list(taken)
        if all(
            len(new) == len(old) and all(map(operator.is_, new, old))
            for new, old in zip(arguments, self._search_arguments, strict=True)
        ):
            self.search.refresh()
            return
        self._search_arguments = arguments
        roots = {self.role: self.target} | ({} if collate_fn is None else {"collate_fn": collate_fn})
        is_foreign = functools.partial(_is_among, list(taken))
        self.search.start(roots, outside, is_foreign, functools.partial(_starts_afresh, self._adapter_types))

    @property
    def outside(self) -> tuple[object, ...]:
        """The objects that are skipped when looking inside this one for state, such as a sampler's dataset."""
        return tuple(self._search_arguments[1])

    def has_state(self, iterator: object = None) -> bool:
        """Whether the object, `iterator` or anything inside the object has a `state_dict()` to save."""
        return self.has_own_state(iterator) or bool(self.parts.found or self.parts.awaited)

    def carries_over(self) -> bool:
        """Whether anything in the object, other than a random generator, passes from one epoch to the next."""
        return self.has_state() or bool(self.attributes and self.attributes.tracked)

    def has_own_state(self, iterator: object = None) -> bool:
        return self._has_hidden_state or is_stateful(self.target) or (iterator is not None and is_stateful(iterator))

    def starts_afresh(self) -> bool:
        """Whether the object is known to carry nothing over from one epoch to the next."""
        return self.adapters.starts_afresh() or sharding_of(self.target) is not None

    # Capturing:

    def capture(self, iterator: Any = None) -> Frozen | None:
        """Return a snapshot, or None if there is no state. Without `iterator`, it is a snapshot between epochs.

        Raises `StateError` if a `state_dict()` raises or returns something that cannot be pickled.
        """
        is_meaningless = self.adapters.starts_afresh() if iterator is None else self.adapters.state_is_stale()
        if is_meaningless:
            return self._read(None, only_parts=True) if iterator is None else None
        shown = self._read(iterator)
        if self.waiting is not None and _is_unchanged_since_load(self.waiting, shown):
            return with_current_generators(self.waiting.snapshot, self.waiting.embedded)
        return shown

    def try_capture(self, iterator: Any = None) -> Frozen | None:
        """Return a snapshot, or None if `state_dict()` fails, as it may before the object's first `iter()`."""
        try:
            return self.capture(iterator)
        except StateError:
            return None

    def try_capture_position(self) -> Frozen | None:
        """Return a snapshot of the object's current `state_dict()`, or None on failure.

        Unlike `capture()`, it also reads a third-party stream that starts every epoch afresh, which `capture()` skips.
        """
        try:
            return self._read(None)
        except StateError:
            return None

    def capture_beside_iterator(self) -> Frozen | None:
        """Return a snapshot of only what the trainer may change in mid-epoch, or None.

        It covers the inner objects that have a `state_dict()` and are not iterated, such as a transform, and a
        sampler's plain attributes.
        """
        try:
            parts = self.parts.read(with_sources=False) if self.parts.found else None
            attributes = self.attributes and self.attributes.read_changed_containers()
            states = {name: state for name, state in {"parts": parts, "attributes": attributes}.items() if state}
            return self._freeze(states) if states else None
        except StateError:
            return None

    def waiting_load(self) -> WaitingLoad | None:
        """Return the last loaded snapshot, if it includes a global generator's state, such as `torch.get_rng_state()`.

        Return None if it includes none, or if the object has been iterated or changed since that load.
        """
        waiting = self.waiting
        if waiting is None or not waiting.embedded:
            return None
        return (
            waiting if with_current_generators(waiting.snapshot, waiting.embedded).matches(self.try_capture()) else None
        )

    # Restoring:

    def load_object(self, states: Thawed) -> None:
        """Load all of an unpickled snapshot but the iterator's state. Call this before `iter()`."""
        self._load_own(states)
        if "parts" in states or self.parts.awaited:
            self.parts.load(states.get("parts", {}))

    def load_iterator(self, states: Thawed, iterator: Any) -> None:
        if "iterator" in states:
            self._load(iterator, states["iterator"], f"the {self.role}'s iterator")

    def settle(
        self, snapshot: Frozen | None, after_end: bool = False, present_generators: Collection[str] = ()
    ) -> None:
        """Load a snapshot that was taken between epochs into the object, unless it is in that state already.

        `after_end` says that the snapshot is of an exhausted stream. `present_generators` names global generators that
        the load must leave as they are. If the snapshot includes their states, as from `torch.get_rng_state()`, those
        are first replaced by the current ones.
        """
        if snapshot is not None:
            self._settle(snapshot, after_end, present_generators)
        self.adapters.at_boundary()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Restore the object's state after the `with` block, if the block has changed it. Use only between epochs."""
        snapshot = self.try_capture()
        after_end = self.waiting is not None and self.waiting.after_end
        try:
            yield
        finally:
            if snapshot is not None and not snapshot.matches(self.try_capture()):
                with GlobalGenerators().kept():
                    self.settle(snapshot, after_end, GLOBAL_NAMES)

    def renew_waiting_load(self) -> None:
        """Load the last snapshot again, with any global generator states in it replaced by the current ones.

        Call this just before the first `iter()` after a load. A dataset that applies its loaded state only in
        `__iter__` would otherwise set the global generators back to where they were at the load.
        """
        waiting = self.waiting_load()
        if waiting is not None:
            self._load_between_epochs(
                with_current_generators(waiting.snapshot, waiting.embedded), waiting.embedded, waiting.after_end
            )

    def note_loaded(self, snapshot: Frozen, iterator: Any = None) -> None:
        """Record that `snapshot` has just been loaded, so that `capture` returns it until the object changes."""
        self.waiting = None  # so that the capture below asks the object, and does not return an earlier load
        self.waiting = WaitingLoad(snapshot, self.try_capture(iterator))

    def write_epoch(
        self,
        epoch: int | None,
        part_epochs: dict[str, int],
        again: Collection[str] = (),
        before_call: BeforeCall | None = None,
    ) -> None:
        """Call `set_epoch` on the object and on those inside it.

        An object that already reports the wanted epoch is skipped, unless `again` has its name. `before_call`
        gets the name of each object just before its call.
        """
        # A thread worker may use the script's own object, which the script may already have set to the next epoch.
        if self.is_shared:
            return
        if epoch is not None and has_epoch(self.target) and (read_epoch(self.target) != epoch or self.role in again):
            if before_call:
                before_call(self.role)
            self.target.set_epoch(epoch)
        if part_epochs:
            self.parts.write_epochs(part_epochs, again, before_call)

    # Iterating:

    def before_epoch(self) -> None:
        """Let the adapters for third-party streams prepare for a new epoch. Not for an epoch that is being resumed."""
        self.adapters.rescan()
        self.adapters.at_boundary()
        self.adapters.before_epoch()

    def note_first_use(self, paths: Iterable[str], tasks: list[Any]) -> None:
        """Record that the dataset created the generators or stateful objects at `paths` while it loaded samples.

        `tasks` has the indices of every batch so far that created such objects. A resume loads those batches again.
        """
        self.made_at_first_use.update(paths)
        self.first_uses = tasks

    def note_set_up(self) -> None:
        self.is_set_up = True

    def note_iterated(self) -> None:
        """Record that `iter()` is about to be called on the object."""
        self.was_iterated = True
        if self.attributes is not None:
            self.attributes.begin()

    def note_moved(self) -> None:
        """Forget the last loaded snapshot, because samples are being read or another snapshot is about to be loaded."""
        self.waiting = None

    def _read(self, iterator: Any, only_parts: bool = False) -> Frozen | None:
        states = {} if only_parts else self._read_own(iterator)
        if self.parts.found or self.parts.awaited:
            # An iterator with its own `state_dict()` saves the positions of the inner streams that it reads, so leave
            # those out here.
            states["parts"] = self.parts.read(with_sources=not is_stateful(iterator)) or None
        states = {name: state for name, state in states.items() if state is not None}
        return self._freeze(states) if states else None

    def _read_own(self, iterator: Any) -> Thawed:
        states: Thawed = {"epochs": self.adapters.read_epochs() or None}
        if self._has_hidden_state:
            states["hidden"] = self.adapters.read_hidden_state()
        if self.attributes is not None:
            states["attributes"] = self.attributes.read() or None
        try:
            if self.target is not iterator and is_stateful(self.target):
                states["object"] = self.target.state_dict()
            if is_stateful(iterator):
                states["iterator"] = iterator.state_dict()
        except Exception as error:
            raise StateError(f"the {self.role}'s state_dict() raised {error!r}") from error
        return states

    def _freeze(self, states: Thawed) -> Frozen:
        """Pickle `states`. If that fails, raise a `StateError` that names the entry which cannot be pickled."""
        try:
            return freeze(states)
        except Exception as error:
            owner, _, path = find_unpicklable(states, "").partition("]")
            what = f"the {self.role}'s state_dict(){path}"
            if owner == "['parts'":
                owner, _, path = path.partition("']")
                what = f"the state_dict(){path} of {owner[2:]}"
            raise StateError(f"{what} cannot be pickled: {error!r}") from error

    def _load_own(self, states: Thawed) -> None:
        self.adapters.write_epochs(states.get("epochs", {}))
        if "hidden" in states:
            self.adapters.write_hidden_state(states["hidden"])
        if self.attributes is not None:
            self.attributes.write(states.get("attributes", {}))
        # Skip a dict of tensors whose `state_dict()` returns its samples, since a load would overwrite them.
        if "object" in states and not _state_is_its_data(self.target):
            self._load(self.target, states["object"], f"the {self.role}")

    def _load(self, owner: Any, state: Any, name: str) -> None:
        if not has_method(owner, "load_state_dict"):
            raise StateError(
                f"the checkpoint has a state for {name}, but {type(owner).__name__} has no "
                "state_dict() and load_state_dict(). Give it those methods again"
            )
        owner.load_state_dict(state)
        self.adapters.after_load()

    def _settle(self, snapshot: Frozen, after_end: bool, present_generators: Collection[str]) -> None:
        present = self.try_capture()
        if snapshot.matches(present):
            return
        embedded = frozenset(
            part for part in find_live_embedded(present, self.try_capture) if part.name in present_generators
        )
        snapshot = with_current_generators(snapshot, embedded)
        if not (embedded and snapshot.matches(present)):
            self._load_between_epochs(snapshot, embedded, after_end)

    def _load_between_epochs(self, snapshot: Frozen, embedded: frozenset[EmbeddedGenerator], after_end: bool) -> None:
        states = snapshot.thaw()
        self._load_own(states)
        self.parts.settle(states.get("parts", {}), after_end)
        self.waiting = None  # so that the capture below asks the object, and does not return an earlier load
        self.waiting = WaitingLoad(snapshot, self.try_capture(), embedded, after_end)


def _is_among(objects: list[object], value: object) -> bool:
    return any(value is each for each in objects)


def _starts_afresh(adapters: AdapterTypes, part: object) -> bool:
    return isinstance(part, IterableDataset) and AllAdapters(part, adapters).starts_afresh()


def _state_is_its_data(target: object) -> bool:
    """Whether `target` is a dict of tensors whose `state_dict()` returns its samples and not a position."""
    return has_method(target, "state_dict") and not has_position(target) and has_method(target, "keys")


def _is_unchanged_since_load(waiting: WaitingLoad, shown: Frozen | None) -> bool:
    """Whether the object reports the same state as just after the load, apart from embedded global generators."""
    if waiting.shown == shown:
        return True
    if not waiting.embedded or waiting.shown is None or shown is None:
        return False
    return with_current_generators(waiting.shown, waiting.embedded).matches(
        with_current_generators(shown, waiting.embedded)
    )
