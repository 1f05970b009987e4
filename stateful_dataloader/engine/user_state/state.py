"""A user's dataset or sampler, and every call that takes or restores its state."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ...checkpoint.frozen import Frozen, freeze
from ...errors import StateError
from ...introspection.probing import has_method
from ...protocols import has_epoch, has_position, is_stateful, read_epoch, sharding_of
from ...transport.codec import find_unpicklable
from ..adapter import AdapterTypes, AllAdapters
from .embedded_generators import Held, find_followed, with_present
from .parts import Parts
from .private_generators import PrivateGenerators
from .sampler_attributes import ChangedAttributes
from .search import Search

Thawed = dict[str, Any]


class WaitingLoad(NamedTuple):
    """A state that was loaded into the object, which has not been read from since.

    Many datasets only note such a state. They show their old one, and use the new one when they are iterated.
    """

    snapshot: Frozen
    shown: Frozen | None  # what the object showed just after the load
    held: frozenset[Held] = frozenset()  # the global generators in both
    after_end: bool = False  # the snapshot is of an exhausted stream


class UserState:
    """The only caller of one object's `state_dict` and `load_state_dict`, and of those of its iterator and its parts.

    A snapshot is a dict with the states of any of the "object", its "iterator" and its "parts". It also has the
    "epochs" that the adapters find inside the object, and a sampler's "attributes".
    Nothing is searched until `look_in` is called.
    """

    def __init__(
        self,
        target: Any,
        role: str,
        adapters: AdapterTypes,
        waiting: WaitingLoad | None = None,
        is_shared: bool = False,
    ) -> None:
        """`waiting` is that of the object that `target` was copied from. One that `is_shared` is the trainer's own."""
        self.target = target
        self.role = role
        self.adapters = AllAdapters(target, adapters)
        self.was_iterated = False
        self.waiting = waiting
        self.search = Search({role: None})
        self.private = PrivateGenerators(self.search)
        self.parts = Parts(self.search, role)
        self.attributes: ChangedAttributes | None = None  # of a sampler that has no `state_dict()`
        self.first_uses: list[Any] = []  # the tasks that made generators or parts
        self.made_at_first_use: set[str] = set()  # their names
        self.is_set_up = False  # by a sample that was loaded for that alone
        self._adapter_types = adapters
        self.is_shared = is_shared
        self._aim: tuple[list[object], ...] = ([], [], [])  # what `look_in` was last given

    def for_copy(self, made: dict[int, Any]) -> UserState:
        """The same for a copy of the object. `made` has the copies, by the ids of their originals."""
        user = UserState(made[id(self.target)], self.role, self._adapter_types, self.waiting)
        user.was_iterated = self.was_iterated
        outside, taken = ([made.get(id(each), each) for each in group] for group in self._aim[1:])
        collate_fn = self.search.roots.get("collate_fn")  # A worker may have taken its search over, and have no aim.
        user.look_in(made.get(id(collate_fn), collate_fn), outside, taken)
        return user

    def look_in(
        self, collate_fn: object = None, outside: Collection[object] = (), taken: Collection[object] = ()
    ) -> None:
        """Search the object and `collate_fn`. What is `outside` is not entered, and parts that are `taken` are left."""
        aim = [collate_fn], list(outside), list(taken)
        if all(
            len(new) == len(old) and all(map(operator.is_, new, old)) for new, old in zip(aim, self._aim, strict=True)
        ):
            self.search.refresh()
            return
        self._aim = aim
        roots = {self.role: self.target} | ({} if collate_fn is None else {"collate_fn": collate_fn})
        is_foreign = functools.partial(_is_among, list(taken))
        self.search.aim(roots, outside, is_foreign, functools.partial(_starts_afresh, self._adapter_types))

    @property
    def outside(self) -> tuple[object, ...]:
        """What its search does not enter, such as a sampler's dataset."""
        return tuple(self._aim[1])

    def has_state(self, iterator: object = None) -> bool:
        return self.has_own_state(iterator) or bool(self.parts.found or self.parts.awaited)

    def carries_over(self) -> bool:
        """Something in it, other than a generator, passes from one epoch to the next."""
        return self.has_state() or bool(self.attributes and self.attributes.known)

    def has_own_state(self, iterator: object = None) -> bool:
        return is_stateful(self.target) or (iterator is not None and is_stateful(iterator))

    def starts_afresh(self) -> bool:
        """Nothing in it carries over from one epoch to the next."""
        return self.adapters.starts_afresh() or sharding_of(self.target) is not None

    # Capturing:

    def capture(self, iterator: Any = None) -> Frozen | None:
        """Take a snapshot, between epochs if there is no `iterator`. Raises `StateError` if it cannot."""
        is_meaningless = self.adapters.starts_afresh() if iterator is None else self.adapters.shows_last_epoch()
        if is_meaningless:
            return self._read(None, only_parts=True) if iterator is None else None
        shown = self._read(iterator)
        if self.waiting is not None and _still_shows(self.waiting, shown):
            return with_present(self.waiting.snapshot, self.waiting.held)
        return shown

    def try_capture(self, iterator: Any = None) -> Frozen | None:
        """For moments when it is fair to have no state yet, such as before the first `iter()`."""
        try:
            return self.capture(iterator)
        except StateError:
            return None

    def try_capture_position(self) -> Frozen | None:
        """The object's own state as it shows it, even where that means nothing between epochs."""
        try:
            return self._read(None)
        except StateError:
            return None

    def capture_beside_iterator(self) -> Frozen | None:
        """Only what the trainer may change in mid-epoch: parts that nothing iterates, and a sampler's attributes."""
        try:
            parts = self.parts.read(with_sources=False) if self.parts.found else None
            attributes = self.attributes and self.attributes.read_moved()
            states = {name: state for name, state in {"parts": parts, "attributes": attributes}.items() if state}
            return self._freeze(states) if states else None
        except StateError:
            return None

    def waiting_load(self) -> WaitingLoad | None:
        """The waiting state, if it holds generators and the user has not changed the object since."""
        waiting = self.waiting
        if waiting is None or not waiting.held:
            return None
        return waiting if with_present(waiting.snapshot, waiting.held).matches(self.try_capture()) else None

    # Restoring:

    def load_object(self, states: Thawed) -> None:
        self._load_own(states)
        if "parts" in states or self.parts.awaited:
            self.parts.load(states.get("parts", {}))

    def load_iterator(self, states: Thawed, iterator: Any) -> None:
        if "iterator" in states:
            self._load(iterator, states["iterator"], f"the {self.role}'s iterator")

    def settle(
        self, snapshot: Frozen | None, after_end: bool = False, present_generators: Collection[str] = ()
    ) -> None:
        """Bring the object to a snapshot that was taken between epochs, unless it is there already.

        If its state holds any of the global generators in `present_generators`, it is given them as they stand.
        """
        if snapshot is not None:
            self._settle(snapshot, after_end, present_generators)
        self.adapters.at_boundary()

    def renew_waiting_load(self) -> None:
        """Just before `iter()`, where a dataset that had only noted its generators would set them back."""
        waiting = self.waiting_load()
        if waiting is not None:
            self._load_between_epochs(with_present(waiting.snapshot, waiting.held), waiting.held, waiting.after_end)

    def note_loaded(self, snapshot: Frozen, iterator: Any = None) -> None:
        self.waiting = None
        self.waiting = WaitingLoad(snapshot, self.try_capture(iterator))

    def put_epoch(self, epoch: int | None, part_epochs: dict[str, int]) -> None:
        if self.is_shared:  # The trainer has set it, and by now may have set the next.
            return
        if epoch is not None and has_epoch(self.target) and read_epoch(self.target) != epoch:
            self.target.set_epoch(epoch)
        if part_epochs:
            self.parts.put_epochs(part_epochs)

    # Reading:

    def before_epoch(self) -> None:
        """To be called before an epoch that starts from its beginning."""
        self.adapters.look_again()
        self.adapters.at_boundary()
        self.adapters.before_epoch()

    def note_iterated(self) -> None:
        self.was_iterated = True
        if self.attributes is not None:
            self.attributes.begin()

    def note_moved(self) -> None:
        self.waiting = None

    def _read(self, iterator: Any, only_parts: bool = False) -> Frozen | None:
        states = {} if only_parts else self._read_own(iterator)
        if self.parts.found or self.parts.awaited:
            # An iterator with a state answers for the streams that it reads.
            states["parts"] = self.parts.read(with_sources=not is_stateful(iterator)) or None
        states = {name: state for name, state in states.items() if state is not None}
        return self._freeze(states) if states else None

    def _read_own(self, iterator: Any) -> Thawed:
        states: Thawed = {"epochs": self.adapters.read_epochs() or None}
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
        if self.attributes is not None:
            self.attributes.write(states.get("attributes", {}))
        if "object" in states and not _holds_its_data(self.target):  # Loading that would overwrite its samples.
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
        held = frozenset(part for part in find_followed(present, self.try_capture) if part.name in present_generators)
        snapshot = with_present(snapshot, held)
        if not (held and snapshot.matches(present)):
            self._load_between_epochs(snapshot, held, after_end)

    def _load_between_epochs(self, snapshot: Frozen, held: frozenset[Held], after_end: bool) -> None:
        states = snapshot.thaw()
        self._load_own(states)
        self.parts.settle(states.get("parts", {}), after_end)
        self.waiting = None
        self.waiting = WaitingLoad(snapshot, self.try_capture(), held, after_end)


def _is_among(objects: list[object], value: object) -> bool:
    return any(value is each for each in objects)


def _starts_afresh(adapters: AdapterTypes, part: object) -> bool:
    return isinstance(part, IterableDataset) and AllAdapters(part, adapters).starts_afresh()


def _holds_its_data(target: object) -> bool:
    return has_method(target, "state_dict") and not has_position(target) and has_method(target, "keys")


def _still_shows(waiting: WaitingLoad, shown: Frozen | None) -> bool:
    if waiting.shown == shown:
        return True
    if not waiting.held or waiting.shown is None or shown is None:
        return False
    return with_present(waiting.shown, waiting.held).matches(with_present(shown, waiting.held))
