"""A user's dataset or sampler, and every call that takes or restores its state."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from ...checkpoint.frozen import Frozen, freeze
from ...errors import StateError
from ...protocols import has_epoch, is_stateful, read_epoch, sharding_of
from ...transport.codec import find_unpicklable
from ..adapter import AdapterTypes, AllAdapters
from .held_generators import Held, find_followed, with_present

Parts = dict[str, Any]


class WaitingLoad(NamedTuple):
    """A state that was loaded into the object, which has not been read from since.

    Many datasets only note such a state. They show their old one, and use the new one when they are iterated.
    """

    snapshot: Frozen
    shown: Frozen | None  # what the object showed just after the load
    held: frozenset[Held] = frozenset()  # the global generators in both
    after_end: bool = False  # the snapshot is of an exhausted stream


class UserState:
    """The only caller of one object's `state_dict` and `load_state_dict`, and of its iterator's.

    A snapshot is a dict with the state of the "object", of its "iterator", or of both. It also has the "epochs" that
    the adapters find inside the object.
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
        self._is_shared = is_shared

    def has_state(self, iterator: object = None) -> bool:
        return is_stateful(self.target) or is_stateful(iterator)

    def starts_afresh(self) -> bool:
        """Nothing in it carries over from one epoch to the next."""
        return self.adapters.starts_afresh() or sharding_of(self.target) is not None

    # Capturing:

    def capture(self, iterator: Any = None) -> Frozen | None:
        """Take a snapshot, between epochs if there is no `iterator`. Raises `StateError` if it cannot."""
        is_meaningless = self.adapters.starts_afresh() if iterator is None else self.adapters.shows_last_epoch()
        if is_meaningless:
            return None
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

    def waiting_load(self) -> WaitingLoad | None:
        """The waiting state, if it holds generators and the user has not changed the object since."""
        waiting = self.waiting
        if waiting is None or not waiting.held:
            return None
        return waiting if with_present(waiting.snapshot, waiting.held).matches(self.try_capture()) else None

    # Restoring:

    def load_object(self, parts: Parts) -> None:
        self.adapters.write_epochs(parts.get("epochs", {}))
        if "object" in parts:
            self._load(self.target, parts["object"], f"the {self.role}")

    def load_iterator(self, parts: Parts, iterator: Any) -> None:
        if "iterator" in parts:
            self._load(iterator, parts["iterator"], f"the {self.role}'s iterator")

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

    def put_epoch(self, epoch: int | None) -> None:
        if self._is_shared:  # The trainer has set it, and by now may have set the next.
            return
        if epoch is not None and has_epoch(self.target) and read_epoch(self.target) != epoch:
            self.target.set_epoch(epoch)

    # Reading:

    def before_epoch(self) -> None:
        """To be called before an epoch that starts from its beginning."""
        self.adapters.look_again()
        self.adapters.at_boundary()
        self.adapters.before_epoch()

    def note_iterated(self) -> None:
        self.was_iterated = True

    def note_moved(self) -> None:
        self.waiting = None

    def _read(self, iterator: Any) -> Frozen | None:
        parts: Parts = {"epochs": self.adapters.read_epochs() or None}
        try:
            if self.target is not iterator and is_stateful(self.target):
                parts["object"] = self.target.state_dict()
            if is_stateful(iterator):
                parts["iterator"] = iterator.state_dict()
        except Exception as error:
            raise StateError(f"the {self.role}'s state_dict() raised {error!r}") from error
        parts = {name: state for name, state in parts.items() if state is not None}
        try:
            return freeze(parts) if parts else None
        except Exception as error:
            path = find_unpicklable(parts, "").partition("]")[2]
            raise StateError(f"the {self.role}'s state_dict(){path} cannot be pickled: {error!r}") from error

    def _load(self, owner: Any, state: Any, name: str) -> None:
        if not is_stateful(owner):
            raise StateError(
                f"the checkpoint has a state for {name}, but {type(owner).__name__} has no "
                "state_dict() and load_state_dict()"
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
        self.load_object(snapshot.thaw())
        self.waiting = None
        self.waiting = WaitingLoad(snapshot, self.try_capture(), held, after_end)


def _still_shows(waiting: WaitingLoad, shown: Frozen | None) -> bool:
    if waiting.shown == shown:
        return True
    if not waiting.held or waiting.shown is None or shown is None:
        return False
    return with_present(waiting.shown, waiting.held).matches(with_present(shown, waiting.held))
