"""Reads a `ShardedSampler`. Only its order, once built, says how long it is and how large its batches are."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ..messages import Task
from .samplers import Take
from .seekable import SeekableReader


class ShardedReader(SeekableReader):
    """A position is one of the sampler's items, and so a whole batch if it is a batch sampler."""

    _first_samples: list[int] | None = None  # of each batch of the global order, which seed the samples

    def start(self) -> None:
        if self._counter is not None and not self.state.pulled:
            self.state = self.state._replace(pulled=self._counter._start_count())

    def pull(self, worker: int) -> Task | None:
        task = super().pull(worker)
        if task is None or not self.batching.yields_batches:
            return task
        [indices] = task.indices
        places: Sequence[int] | None = None
        if task.places is not None and self._first_samples is not None:
            places = range(self._first_samples[task.places[0]], self._first_samples[task.places[0] + 1])
        return task._replace(indices=indices, places=places)

    def skip(self, batches: int) -> tuple[int, int]:
        if not (batches and self.batching.yields_batches):
            return super().skip(batches)
        tasks = list(itertools.islice(iter(lambda: self.pull(0), None), batches))
        return len(tasks), sum(len(task.indices) for task in tasks)

    def _draw_order(self) -> tuple[Take, bytes | None]:
        order = self.batching.sampler._global_order(self._epoch)
        self._order = self._order._replace(length=order.length, kind="shuffled" if order.held is None else "sampled")
        if not self.state.length or self._has_batch_left():  # Otherwise the next epoch's weights may be in place.
            self.state = self.state._replace(length=order.length)
            self._measure()
        if self.batching.yields_batches and self._seed is not None:
            self._first_samples = list(itertools.accumulate((max(1, len(each)) for each in order.held), initial=0))
        return order.take, None
