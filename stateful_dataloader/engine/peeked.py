"""A batch that was peeked at in a running epoch, and waits for the next fetch."""

from __future__ import annotations

from ..checkpoint.generators import States
from .rng import MainRng
from .scheduler import Delivery, Scheduler, Setback


class Peeked:
    """The scheduler has gone on from the committed state, and the generators have been put back."""

    def __init__(self, scheduler: Scheduler, rng: MainRng) -> None:
        """Raises what the fetch would."""
        before = rng.read()
        try:
            outcome = scheduler.next()
            after = rng.read()
        finally:
            rng.go_to(before)
        if isinstance(outcome, Setback):
            raise outcome.error
        moved = {name: state for name, state in after.generators.items() if state != before.generators.get(name)}
        self._rng = rng
        self._delivery = outcome
        self._before: States = {name: before.generators.get(name, b"") for name in moved}
        self._after = after._replace(generators=moved)

    def delivery(self) -> Delivery | None:
        """None at the end, or if the program has drawn from a generator that the batch was made with."""
        now = self._rng.read().generators
        return self._delivery if all(now.get(name, b"") == self._before[name] for name in self._before) else None

    def go_on(self) -> None:
        """The batch is being delivered."""
        self._rng.go_to(self._after)
