"""The random generators that a user's function or iterable holds, which the node that runs it saves.

    held = Held(Augment())  # a function with `self.rng = random.Random(0)`
    snapshot = held.save()  # {"generators": {"code/0/rng:Random": b"..."}}
    held.load(thaw(snapshot))

They are part of the node's snapshot, so behind a node that reads ahead they are saved as of the last delivered item.
In a `StatefulDataLoader`'s dataset the nodes leave them out, since that loader saves them itself, also between epochs.
"""

from __future__ import annotations

import copy
import warnings
from typing import Any

from ..checkpoint.generators import States
from ..engine.user_state.parts import Parts
from ..engine.user_state.private_generators import PrivateGenerators
from ..engine.user_state.search import Search
from ..errors import ResumeWarning, StateError
from .format import Snapshot, State, frozen_copy, unsavable


class Held:
    """The generators in `code`, and the functions and map-style datasets in it that have a `state_dict()`."""

    def __init__(self, code: object, with_generators: bool = True) -> None:
        self._with_generators = with_generators
        # In a tuple, because a search never counts its root among the stateful objects.
        self._search = Search({"code": (code,)})
        self._generators = PrivateGenerators(self._search)
        self._parts = Parts(self._search, "code")
        self._as_found: States | None = None  # the generators' states at the first search

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self.code, self._with_generators)  # A copy must search its own objects.

    @property
    def code(self) -> object:
        return self._search.target[0]

    @property
    def found(self) -> dict[str, Any]:
        """The generators themselves, by name, as of the last `find`."""
        return self._search.findings.generators

    def find(self) -> bool:
        """Bring the search up to date, and return whether it has found anything."""
        search = self._search
        if self._as_found is None:
            search.start(search.roots, (), is_foreign=_is_no_function, starts_afresh=lambda part: False)
            self._as_found = self._generators.read()
        elif search.watch.has_changed():  # quicker than `poll` alone, and this runs for every item read ahead
            search.poll()
        return bool(search.findings.generators or search.findings.parts)

    def read(self) -> States:
        return self._generators.read() if self._with_generators and self.find() else {}

    def write(self, states: States) -> None:
        """Set those of the generators in `states` that exist."""
        self._generators.write({name: states[name] for name in states.keys() & self.read().keys()})

    def has_drawn(self, name: str) -> bool:
        return self.read().get(name) != (self._as_found or {}).get(name)

    def save(self) -> dict[str, Snapshot]:
        """Return a snapshot, which is empty if there is nothing to save."""
        if not self.find():
            return {}
        saved: dict[str, Snapshot] = {}
        if generators := self.read():
            saved["generators"] = generators
        try:
            if self._parts.found and (parts := self._parts.read(with_sources=False)):
                saved["parts"] = frozen_copy(parts, "the state of a node's function")
        except StateError as error:
            saved["parts"] = unsavable(str(error))
        return saved

    def load(self, state: State) -> None:
        """Go to `state`, which is `thaw(save())`, and warn of anything in it that the code does not hold."""
        generators, parts = state.get("generators", {}), state.get("parts", {})
        self.find()
        self._parts.load({path: copy.deepcopy(parts[path]) for path in parts if path in self._parts.found})
        self.write(generators)
        if missing := (generators.keys() | parts.keys()) - self.found.keys() - self._parts.found.keys():
            warnings.warn(
                f"This resume may not be exact: the state has {', '.join(sorted(missing))}, which {self.code!r} does "
                "not hold now. If it makes that at its first call, make it in __init__ instead.",
                ResumeWarning,
                stacklevel=2,
            )


def _is_no_function(value: object) -> bool:
    """Whether a stateful object is not the node's to save, such as a data module that saves this very pipeline."""
    return not (callable(value) or hasattr(type(value), "__getitem__"))
