"""Keeps track of a loader's live iterators, so that `following.py` can decide whose position to save."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator

from ...checkpoint.generators import derive_seed
from ..rng.collector import may_hold_a_lock
from . import following
from .epoch import Epoch
from .following import Pass
from .lifecycle import IteratorId


class Passes:
    """A weak set of `Epoch`s, one for each iterator. In the methods, `followed` is the one `state_dict()` saves."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Epoch] = weakref.WeakSet()
        self._pid = os.getpid()
        # Set when an iterator other than the one that `state_dict()` saves is asked for a batch. It holds that other
        # iterator's number, the saved iterator's number, and the saved iterator's count of `next()` calls at the time.
        self._last_other: tuple[int, int, int] | None = None
        # The training loop's position when an extra iterator, such as an evaluation's, was last opened, and how many
        # extra iterators had been opened at that same position before.
        self._asides = (Pass(), 0)
        # An iterator in a `zip` that ended because another input ran out, and its count of `next()` calls at the time.
        # Without `strict=True`, such an iterator gets no last `next()` to tell it that the loop is over.
        self.zip_end: tuple[IteratorId, int] | None = None

    def __iter__(self) -> Iterator[Epoch]:
        return iter(list(self._all))

    def add(self, epoch: Epoch) -> None:
        self._all.add(epoch)

    def stop(self) -> None:
        for epoch in self:
            epoch.stop()

    def stop_unless_forked(self) -> None:
        """Stop every iterator's workers, except in a forked child, where the workers are its parent's."""
        if os.getpid() != self._pid:
            return
        if not may_hold_a_lock():
            self.stop()
            return
        for epoch in self:
            epoch.close_workers(is_last_use=True)

    def described(self, followed: Epoch, generation: int) -> Epoch:
        """Return the `Epoch` that `state_dict()` saves: as a rule `followed`, which the newest iterator reads.

        If that iterator has been garbage-collected while an older loop can still go on, it is the older loop's. Only
        iterators of this `generation` count, since the others are from before a load or a `close()`.
        """
        others = self._others(followed, generation)
        return others.get(following.described(followed.facts, list(others)), followed)

    def rivals(self, followed: Epoch, generation: int) -> set[int]:
        """Return the numbers of the older iterators whose position a save would hold if they gave more batches."""
        return {each.number for each in following.rivals(followed.facts, list(self._others(followed, generation)))}

    def has_open_one(self) -> bool:
        """Whether some iterator has given a batch, can give more, and may yet be saved by `state_dict()`."""
        return any(each.is_open and each.given and not each.is_overtaken for each in self)

    def last_to_step(self, followed: Epoch) -> Pass:
        """Return the `Pass` record of the iterator that was last asked for a batch."""
        if self._last_other is not None and self._last_other[1:] == (followed.number, followed.status.fetches):
            return next((each.facts for each in self if each.number == self._last_other[0]), followed.facts)
        return followed.facts

    def note_step(self, other: Epoch, followed: Epoch) -> None:
        self._last_other = other.number, followed.number, followed.status.fetches

    def step_aside(self, followed: Epoch) -> None:
        """Note that `state_dict()` is about to describe another iterator than `followed`.

        If `followed` ran to its end or had `set_epoch` called for it, it was a training epoch. Older iterators are then
        marked, so that `state_dict()` never describes them again.
        """
        for other in self:
            if other.number < followed.number:
                other.set_overtaken(following.overtakes(followed.facts, other.facts))
        followed.step_aside()

    def note_zip_end(self, iterator_id: IteratorId, followed: Epoch) -> None:
        self.zip_end = iterator_id, followed.status.fetches

    def forget_zip_end(self) -> None:
        self.zip_end = None

    def forget_steps(self) -> None:
        self._last_other = None

    def overtake_all_but(self, loaded: Epoch) -> None:
        for other in self:
            other.set_overtaken(other is not loaded)
        self.forget_steps()

    def variant_of_aside(self, followed: Epoch) -> int:
        """Return a seed for an extra iterator, as for an evaluation inside the training loop.

        The seed depends on the position of the training loop, `followed`, so a resumed run gets the same seed.
        """
        where, count = self._asides
        count = count + 1 if where == followed.facts else 0
        self._asides = followed.facts, count
        state = followed.status.state
        return derive_seed(state.config.epoch, state.batches, state.finished, count)

    def _others(self, followed: Epoch, generation: int) -> dict[Pass, Epoch]:
        return {each.facts: each for each in self if each is not followed and each.iterator_id.generation == generation}
