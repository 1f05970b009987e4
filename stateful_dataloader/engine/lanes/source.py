"""A user's dataset or sampler, and the calls that take and restore its state."""

from __future__ import annotations

from typing import Any

from ...errors import StateError
from ...probing import has_method
from ...state.frozen import Frozen, freeze
from ...state.protocol import is_stateful
from ...transport.codec import find_unpicklable
from ..epochs import read_epoch
from .third_party import Quirks


class Source:
    """A snapshot is a dict with the state of the "object", of its "iterator", or of both.

    It also has the "epochs" of any third-party streams that the object holds.
    """

    def __init__(self, target: Any, role: str) -> None:
        self.target, self.role = target, role
        self.quirks = Quirks(target)
        self.was_iterated = False
        self.was_loaded = False  # and has not been read from since
        self.may_be_spent = False  # what it was loaded with is the state of an exhausted pass
        self._loaded: tuple[Frozen | None, Frozen] | None = None

    def has_state(self, iterator: object = None) -> bool:
        return is_stateful(self.target) or is_stateful(iterator)

    def capture(self, iterator: Any = None) -> Frozen | None:
        """Take a snapshot, between passes if there is no `iterator`. Raises `StateError` if it cannot."""
        if self.quirks.is_bare if iterator is None else self.quirks.shows_last_pass:
            return None
        parts: dict[str, Any] = {"epochs": self.quirks.read_epochs() or None}
        try:
            if self.target is not iterator and is_stateful(self.target):
                parts["object"] = self.target.state_dict()
            if is_stateful(iterator):
                parts["iterator"] = iterator.state_dict()
        except Exception as error:
            raise StateError(f"the {self.role}'s state_dict() raised {error!r}") from error
        parts = {name: state for name, state in parts.items() if state is not None}
        try:
            snapshot = freeze(parts) if parts else None
        except Exception as error:
            path = find_unpicklable(parts, "").partition("]")[2]
            raise StateError(f"the {self.role}'s state_dict(){path} cannot be pickled: {error!r}") from error
        # Many datasets only note a loaded state, and go on showing their old one until they are iterated.
        if self._loaded and self._loaded[0] == snapshot:
            return self._loaded[1]
        return snapshot

    def try_capture(self, iterator: Any = None) -> Frozen | None:
        """For moments when it is fair to have no state yet, such as before the first `iter()`."""
        try:
            return self.capture(iterator)
        except StateError:
            return None

    def load(self, parts: dict[str, Any], name: str, target: Any) -> None:
        if name == "object":
            self.quirks.write_epochs(parts.get("epochs", {}))
        if name not in parts:
            return
        if not is_stateful(target):
            owner = f"the {self.role}" if name == "object" else f"the {self.role}'s iterator"
            raise StateError(
                f"the checkpoint has a state for {owner}, but {type(target).__name__} has no "
                "state_dict() and load_state_dict()"
            )
        target.load_state_dict(parts[name])
        self.quirks.note_positions()

    def note_loaded(self, snapshot: Frozen, iterator: Any = None) -> None:
        self._loaded, self.was_loaded = None, True
        self._loaded = self.try_capture(iterator), snapshot

    def note_moved(self) -> None:
        self._loaded, self.was_loaded, self.may_be_spent = None, False, False

    def settle(self, snapshot: Frozen | None, after_end: bool = False) -> None:
        """Bring the object to a snapshot that was taken between passes, unless it is there already."""
        if snapshot is not None and not snapshot.matches(self.try_capture()):
            self.load(snapshot.thaw(), "object", self.target)
            self.note_loaded(snapshot)
            self.may_be_spent = after_end
        self.quirks.note_boundary()

    def begin_pass(self) -> None:
        """To be called before a pass that starts from its beginning."""
        self.quirks.survey()
        self.quirks.note_boundary()
        self.quirks.follow_shared_epochs()

    def put_epoch(self, epoch: int | None) -> None:
        if epoch is not None and has_method(self.target, "set_epoch") and read_epoch(self.target) != epoch:
            self.target.set_epoch(epoch)
