"""A loader's passes that are still alive. It gathers the facts that `following.py` decides by.

The `Controller` says which pass is followed, and hands that to each method here.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator

from ...checkpoint.generators import derive_seed
from . import following
from .epoch import Epoch
from .following import Pass


class Passes:
    """A pass leaves once neither an iterator nor the controller holds it."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._pid = os.getpid()
        # The last unfollowed pass to give a batch, with the followed pass and its count of fetches at that time.
        self._last_other: tuple[int, int, int] | None = None
        self._asides = (Pass(), 0)  # how many were opened since the followed pass stood there

    def __iter__(self) -> Iterator[Epoch]:
        return iter(list(self._all))

    def add(self, epoch: Epoch) -> None:
        self._all.add(epoch)

    def stop(self) -> None:
        for epoch in self:
            epoch.stop()

    def stop_if_own(self) -> None:
        """A forked child owns none of the workers."""
        if os.getpid() == self._pid:
            self.stop()

    # Which is the training run's:

    def described(self, followed: Epoch, generation: int) -> Epoch:
        """The one that a save describes. Those of another `generation` are from before a load or a close."""
        others = self._others(followed, generation)
        return others.get(following.described(followed.facts, list(others)), followed)

    def rivals(self, followed: Epoch, generation: int) -> set[int]:
        """The numbers of those that may yet take the state back."""
        return {each.number for each in following.rivals(followed.facts, list(self._others(followed, generation)))}

    def has_open_one(self) -> bool:
        """Whether some pass has given a batch, can give more, and may still take the state back."""
        return any(each.is_open and each.given and not each.is_overtaken for each in self)

    def last_to_step(self, followed: Epoch) -> Pass:
        if self._last_other is not None and self._last_other[1:] == (followed.number, followed.status.fetches):
            return next((each.facts for each in self if each.number == self._last_other[0]), followed.facts)
        return followed.facts

    def note_step(self, other: Epoch, followed: Epoch) -> None:
        self._last_other = other.number, followed.number, followed.status.fetches

    def step_aside(self, followed: Epoch) -> None:
        """Another is followed from now on."""
        for other in self:
            if other.number < followed.number:
                other.is_overtaken = following.overtakes(followed.facts, other.facts)
        followed.step_aside()

    def forget_steps(self) -> None:
        self._last_other = None

    def overtake_all_but(self, loaded: Epoch) -> None:
        for other in self:
            other.is_overtaken = other is not loaded
        self.forget_steps()

    def variant_of_aside(self, followed: Epoch) -> int:
        """What sets a further pass apart. It follows from where the loop stands, so a resumed run gets the same."""
        where, count = self._asides
        count = count + 1 if where == followed.facts else 0
        self._asides = followed.facts, count
        state = followed.status.state
        return derive_seed(state.config.epoch, state.batches, state.finished, count)

    def _others(self, followed: Epoch, generation: int) -> dict[Pass, Epoch]:
        return {each.facts: each for each in self if each is not followed and each.iterator_id.generation == generation}
