"""What a `ParallelMapper` runs on a pool."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from ..engine.failure import Failure
from ..engine.messages import Reply, Request, Task
from ..engine.pools import Cancellation, Cancelled, Handler, Where
from ..engine.worker.context import WorkerContext, make_contexts
from ..errors import DATA_ERRORS


class MapWorkers(NamedTuple):
    """Makes the handlers. They have no state, so a replacement needs nothing but the tasks again."""

    subject: Callable[[Any], Any]  # the function
    size: int
    seed: int

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        contexts = make_contexts(dict.fromkeys(numbers), self.size, self.seed, where, seeds_each_sample=True)
        for context in contexts.values():
            context.begin_epoch(0, self.seed)
        return [_MapWorker(self.subject, context, cancellation) for context in contexts.values()]


class _MapWorker:
    """A task's `indices` are its items. Each is seeded from its place, and an error costs only that item."""

    def __init__(self, map_fn: Callable[[Any], Any], context: WorkerContext, cancellation: Cancellation) -> None:
        self._map_fn = map_fn
        self._context = context
        self._cancellation = cancellation

    def handle(self, request: Request) -> Reply:
        assert isinstance(request, Task)
        results = self._context.run(self._map_all, request)
        return Reply(request.worker, results, len(results))

    def _map_all(self, task: Task) -> list[Any]:
        results = []
        for item, place in zip(task.indices, task.places or (), strict=True):
            if self._cancellation.requested:
                raise Cancelled
            self._context.seed_for("sample", place)
            try:
                results.append(self._map_fn(item))
            except DATA_ERRORS as error:
                results.append(Failure(error, f"while mapping {reprlib.repr(item)}", task.worker))
        return results
