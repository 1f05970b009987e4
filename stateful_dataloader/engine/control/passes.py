"""Keeps track of a loader's live passes, and hands their facts to the rules in `following.py`."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator

from ...checkpoint.generators import derive_seed
from . import following
from .epoch import Epoch
from .following import Pass


class Passes:
    """A weak set of `Epoch` objects. In its methods, `followed` is the one that the loader's state follows."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._pid = os.getpid()
        # The number of the last other pass to give a batch, and the followed pass's number and fetch count then.
        self._last_other: tuple[int, int, int] | None = None
        # Where the followed pass stood when a pass aside was last opened, and how many had been opened there before.
        self._asides = (Pass(), 0)

    def __iter__(self) -> Iterator[Epoch]:
        return iter(list(self._all))

    def add(self, epoch: Epoch) -> None:
        self._all.add(epoch)

    def stop(self) -> None:
        for epoch in self:
            epoch.stop()

    def stop_unless_forked(self) -> None:
        """Stop all passes, except in a forked child, where the workers are its parent's."""
        if os.getpid() == self._pid:
            self.stop()

    def described(self, followed: Epoch, generation: int) -> Epoch:
        """Return the pass that a save describes. Passes of another `generation` are from before a load or a close."""
        others = self._others(followed, generation)
        return others.get(following.described(followed.facts, list(others)), followed)

    def rivals(self, followed: Epoch, generation: int) -> set[int]:
        """Return the numbers of the passes that may yet take the state back."""
        return {each.number for each in following.rivals(followed.facts, list(self._others(followed, generation)))}

    def has_open_one(self) -> bool:
        """Whether some pass has given a batch, can give more, and may still take the state back."""
        return any(each.is_open and each.given and not each.is_overtaken for each in self)

    def last_to_step(self, followed: Epoch) -> Pass:
        """Return the facts of the pass that was last asked for a batch."""
        if self._last_other is not None and self._last_other[1:] == (followed.number, followed.status.fetches):
            return next((each.facts for each in self if each.number == self._last_other[0]), followed.facts)
        return followed.facts

    def note_step(self, other: Epoch, followed: Epoch) -> None:
        self._last_other = other.number, followed.number, followed.status.fetches

    def step_aside(self, followed: Epoch) -> None:
        """Stop following `followed`. If it is final, older passes lose their chance to take the state back."""
        for other in self:
            if other.number < followed.number:
                other.set_overtaken(following.overtakes(followed.facts, other.facts))
        followed.step_aside()

    def forget_steps(self) -> None:
        self._last_other = None

    def overtake_all_but(self, loaded: Epoch) -> None:
        for other in self:
            other.set_overtaken(other is not loaded)
        self.forget_steps()

    def variant_of_aside(self, followed: Epoch) -> int:
        """Return a seed for a new pass aside. It depends on where the loop stands, so a resumed run gets the same."""
        where, count = self._asides
        count = count + 1 if where == followed.facts else 0
        self._asides = followed.facts, count
        state = followed.status.state
        return derive_seed(state.config.epoch, state.batches, state.finished, count)

    def _others(self, followed: Epoch, generation: int) -> dict[Pass, Epoch]:
        return {each.facts: each for each in self if each is not followed and each.iterator_id.generation == generation}
