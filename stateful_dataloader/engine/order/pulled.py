"""An order that a user's sampler yields. The sampler is a stream of indices, so a lane runs it.

Its state is the sampler as it stands, ahead of the trainer, together with the indices that it has yielded
and that are not yet delivered. Nothing is pulled twice, so samplers that adapt to training resume too.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...state.protocol import is_stateful
from ...state.records import Place
from ...state.track import Track, advance, open_track
from ..epochs import samplers_of
from ..hosts.inline import make_local_lane
from ..lanes.source import Source
from ..messages import Open, Opening, Reply, Task
from ..program import Program
from ..settings import Recipe, Settings
from .base import Layout, Order

_STEP = Task(0)


class _Wrapper:
    """A sampler without state around one that has it. The inner state means something between passes only."""

    def __init__(self, outer: Iterable[Any], inner: Any) -> None:
        self._outer = outer
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outer)


def sampler_source(settings: Settings, layout: Layout) -> Source:
    sampler = layout.sampler
    if not is_stateful(sampler):
        inner = [link for link in samplers_of(settings).values() if is_stateful(link)]
        sampler = _Wrapper(sampler, inner[-1]) if inner else sampler
    return Source(sampler, "sampler")


class PulledOrder(Order):
    def __init__(
        self,
        layout: Layout,
        place: Place,
        source: Source,
        program: Program,
        recipe: Recipe,
        opening: Opening,
        warn: Callable[[str], None],
    ) -> None:
        """`recipe` is the dataset's."""
        pull_size = place.pull_size or layout.size
        self.layout, self.place = layout, place._replace(pull_size=pull_size, track=place.track or Track())
        self._track = place.track or Track()
        self._rank, self._world_size, self._seeded = recipe.rank, recipe.world_size, recipe.seeded
        own_recipe = Recipe(
            source.target,
            is_stream=True,
            batched=True,
            batch_size=pull_size,
            collate_fn=self._keep_batches if layout.yields_batches else list,
            seeded=recipe.seeded,
            interval="auto",
            resume="auto" if recipe.resume == "replay" else recipe.resume,
            carries=True,
            role="sampler",
        )
        self._lane = make_local_lane(own_recipe, source, program)
        self._lane.reporter.object_state_holds_inside = not isinstance(source.target, _Wrapper)
        self._opening, self._warn = Opening(opening.number, opening.seed), warn
        self._pulled, self._positions, self._keys = place.pulled, list(place.owed), list(place.keys or ())
        self._in_step = False

    @staticmethod
    def _keep_batches(batches: list[Any]) -> list[Any]:
        # A batch sampler may refill one list, or yield iterators.
        return [list(batch) if isinstance(batch, Iterator) else copy.copy(batch) for batch in batches]

    def start(self) -> None:
        if not self.layout.lazy:
            self._open(None)

    def resume(self) -> None:
        track = self._track
        self._open(track if track.opened or track.ended else track._replace(ended=True))

    def pull(self, lane: int) -> Task | None:
        size = self.layout.size
        while len(self._keys) < size and not self._track.ended:
            self._step()
        task = None
        if self._keys and not (self.layout.drop_last and len(self._keys) < size):
            keys, positions = self._keys[:size], self._positions[:size]
            del self._keys[:size], self._positions[:size]
            if self.layout.yields_batches:
                keys, positions = keys[0], list(range(positions[0], positions[0] + max(1, len(keys[0]))))
            places = [at * self._world_size + self._rank for at in positions] if self._seeded else None
            task = self._task(lane, keys, places, positions)
        self._publish()
        return task

    def skip(self, batches: int) -> tuple[int, int]:
        skipped = samples = 0
        while skipped < batches and (task := self.pull(0)):
            skipped, samples = skipped + 1, samples + len(task.positions)
        return skipped, samples

    def saved(self, place: Place, pending: Sequence[Task]) -> Place:
        positions: list[int] = []
        keys: list[Any] = []
        for task in pending:
            if self.layout.yields_batches:
                positions.append(task.positions[0])
                keys.append(task.indices)
            else:
                positions += task.positions
                keys += task.indices[0] if self.layout.as_one_index else task.indices
        return place._replace(owed=(*positions, *place.owed), keys=[*keys, *(place.keys or ())] or None)

    def live_place(self) -> Place:
        return self.place if self._in_step else self.place._replace(track=self._lane.refreshed(self._track))

    def _publish(self) -> None:
        self._in_step = False
        self.place = self.place._replace(
            pulled=self._pulled, owed=tuple(self._positions), keys=self._keys[:] or None, track=self._track
        )

    def _open(self, track: Track | None) -> None:
        reply = self._checked(self._lane.handle(Open(0, self._opening, track)))
        if reply.report:
            self._track = open_track(self._track, reply.report)
        self._publish()

    def _step(self) -> None:
        if not self._track.opened:
            self._open(None)
        self._in_step = True  # and stays so if the sampler raises, so that a checkpoint tries again
        reply = self._lane.handle(_STEP)
        assert reply.report is not None
        self._track = advance(self._track, reply.report)
        if reply.report.problem:
            self._warn(f"No snapshot could be taken: {reply.report.problem}. Training goes on.")
        keys = self._checked(reply).batch or []
        self._keys += keys
        if self.layout.yields_batches and keys:
            self._positions.append(self._pulled)
            self._pulled += max(1, len(keys[0]))
        else:
            self._positions += range(self._pulled, self._pulled + len(keys))
            self._pulled += len(keys)

    def _checked(self, reply: Reply) -> Reply:
        if reply.warning:
            self._warn(reply.warning)
        if reply.failure:
            raise reply.failure.take()
        return reply
