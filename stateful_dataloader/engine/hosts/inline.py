"""Runs lanes in the trainer's own thread, each step at the moment that its reply is asked for."""

from __future__ import annotations

from collections import deque

from ...state.generators import WorkerGenerators
from ..lanes.fetch import Cancellation
from ..lanes.lane import Lane
from ..lanes.scope import Scope
from ..lanes.source import Source
from ..messages import Reply, Request
from ..program import Program
from ..settings import Recipe
from .pool import Pool, copy_dataset, make_lane


def make_local_lane(recipe: Recipe, source: Source, program: Program) -> Lane:
    """A lane that works on the user's own object, not on a copy."""
    scope = Scope(WorkerGenerators() if recipe.seeded else None, borrowed=True, program=program)
    return make_lane(0, recipe, source, scope, Cancellation())


class InlinePool(Pool):
    def __init__(self, recipe: Recipe, source: Source, program: Program) -> None:
        self.lanes = [_stand_in(number, recipe) for number in range(recipe.workers)] or [
            make_local_lane(recipe, source, program)
        ]
        self._requests: list[deque[Request]] = [deque() for _ in self.lanes]

    def send(self, request: Request) -> None:
        self._requests[request.lane].append(request)

    def receive(self, lane: int | None, timeout: float | None) -> Reply | None:
        assert lane is not None
        return self.lanes[lane].handle(self._requests[lane].popleft())

    def close(self) -> None:
        self.lanes.clear()


def _stand_in(number: int, recipe: Recipe) -> Lane:
    dataset = copy_dataset(recipe.dataset, "the saved workers finish their epoch in the main process")
    scope = Scope(WorkerGenerators(), borrowed=True)
    return make_lane(number, recipe, Source(dataset, recipe.role), scope, Cancellation())
