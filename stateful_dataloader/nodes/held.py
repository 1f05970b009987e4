"""The random generators that a user's function or iterable holds, which the node that runs it saves.

    held = Held(Augment())  # a function with `self.rng = random.Random(0)`
    states = held.read()  # {"code/rng:Random": b"..."}
    held.write(states)

They are part of the node's snapshot, so even if a later node reads ahead, they are saved as of the last delivered item.
In a `StatefulDataLoader`'s dataset, that loader saves their present states itself, also between epochs. A node there
saves only the earlier states that it needs: from the start of an iteration to be replayed, or before it read ahead.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..checkpoint.generators import States
from ..engine.user_state.private_generators import PrivateGenerators
from ..engine.user_state.search import Search
from ..errors import logger

_MISSING = (
    "This resume may not be exact: the state has the random generator %s, which %r does not hold yet. That is harmless "
    "if it seeds a new one for each item or epoch. Otherwise make it in __init__."
)


class Held:
    """Reads and sets the random generators inside `code`, a user's function or iterable, even those it makes later."""

    def __init__(self, code: object) -> None:
        self.code = code
        self._search = search = Search({"code": code})
        search.start(search.roots, (), is_foreign=lambda part: True, starts_afresh=lambda part: False)
        self._generators = PrivateGenerators(search)
        self._as_found = self._generators.read()

    def __reduce__(self) -> tuple[Any, ...]:
        return Held, (self.code,)  # A copy must find the generators anew, in its own copy of `code`.

    @property
    def found(self) -> dict[str, Any]:
        """The generators themselves, by name."""
        search = self._search
        if search.watch.has_changed():  # quicker than calling `poll` outright; this runs for every item read ahead
            search.poll()
        return search.findings.generators

    def read(self) -> States:
        return self._generators.read() if self.found else {}

    def write(self, states: States) -> None:
        """Set the generators in `states`, and write a log line if one of them does not exist."""
        if missing := states.keys() - self.found.keys():
            logger.warning(_MISSING, min(missing), self.code)
        self._generators.write({name: states[name] for name in states.keys() - missing})

    def drawn(self) -> set[str]:
        """Return the names of the generators that have changed state, or been created, since this `Held` was built."""
        return {name for name, state in self.read().items() if state != self._as_found.get(name)}

    def is_saved_by(self, save: Callable[[], object], name: str) -> bool:
        """Whether the result of `save()` depends on the generator `name`, which is briefly reseeded to find out."""
        before = save()
        with self._generators.kept():
            self._generators.seed([name], 0)
            return save() != before
