"""Lends a dataset's private generators to a sampler that holds the dataset, if it turns out to draw from them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...checkpoint.generators import States
from ...checkpoint.worker_state import WorkerState
from ..worker import UserState


class Loan:
    """While it `is_open`, the sampler has them all. From its first step on, it has only those that it has moved.

    The others are the dataset's augmentations, which a sampler's replay would have to log at every step.
    """

    def __init__(self, sampler: UserState, dataset: UserState, state: WorkerState) -> None:
        self._private = sampler.private
        self._private.borrow(dataset.private if sampler.search.met_outside else None)
        self._moved: set[str] = set()
        if state.steps and not state.ended:
            self._private.keep_borrowed(state.generators.keys() | state.generators_at_iter.keys())
        self.is_open = not state.steps and bool(self._private.read_borrowed())

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = self._private.read_borrowed()
        yield
        self._moved.update(name for name, state in self._private.read_borrowed().items() if state != before[name])

    def settle(self, state: WorkerState) -> WorkerState:
        """`state` without those that go back."""
        self.is_open = False
        returned = self._private.keep_borrowed(self._moved)

        def kept(states: States) -> States:
            return {name: generator for name, generator in states.items() if name not in returned}

        draws = state.draws and list(map(kept, state.draws))
        at_iter = kept(state.generators_at_iter)
        return state._replace(generators=kept(state.generators), generators_at_iter=at_iter, draws=draws)
