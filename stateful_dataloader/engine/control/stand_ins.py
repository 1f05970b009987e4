"""Finds the samples that take the place of a batch which has lost all of its own under `on_error="skip"`.

Such a batch is usually left out. But if a framework or another rank counts on the epoch's length, it gets a *stand-in*:
the samples of the latest earlier batch, or of the next one if there is none. With samples 0 and 3 broken:

    the sampler's batches    [0] [1] [2] [3] [4]
    the delivered ones       [1] [1] [2] [2] [4]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ...checkpoint import values
from ...errors import logger
from ..messages import Task
from ..order import SamplerReader
from ..settings import MAX_FAILURES_IN_A_ROW
from .prefetcher import IndexPrefetcher

_NO_STAND_IN = (
    'A batch has lost all its samples under on_error="skip", and no other can take its place. It cannot be left out, '
    "since another rank or the training framework counts on the epoch's length. Mend the samples that the log names"
)


class StandIns:
    """The stand-ins of one map-style epoch."""

    def __init__(self, reader: SamplerReader, prefetcher: IndexPrefetcher, spare: Any) -> None:
        # `[indices, their offsets]` of the latest delivered batch, if the reader cannot compute them. It is saved.
        self.spare = spare
        self._reader = reader
        self._prefetcher = prefetcher
        self._untried: Iterator[Any] | None = None  # the candidates that are left for the batch that is due
        self._failures = 0  # how many samples of its candidates have failed
        self._latest: Task | None = None  # the latest delivered batch
        self._was_stand_in = False  # whether the previous batch was `_latest`, and a stand-in

    @property
    def is_searching(self) -> bool:
        """Whether the batch that is due has been given a stand-in."""
        return self._untried is not None

    def next_for(self, task: Task) -> Task:
        """Return `task` with other samples. Call it again if those fail too. Raises once there are no others."""
        if self._untried is None:
            logger.warning("A batch lost all its samples, so another takes its place to keep the epoch's length.")
            self._untried, self._failures = self._candidates(task), 0
        else:
            self._failures += len(task.indices)
        if self._failures >= MAX_FAILURES_IN_A_ROW or (other := next(self._untried, None)) is None:
            raise RuntimeError(_NO_STAND_IN)
        return task._replace(indices=other[0], places=other[1])

    def note_done(self, task: Task, is_delivered: bool) -> None:
        """Note that the epoch moves past `task`."""
        self._was_stand_in, self._untried = is_delivered and self.is_searching, None
        if is_delivered and len(task.indices):
            self._latest = task
            if self._reader.batching.seekable is None and values.is_standard(task.indices):
                self.spare = [task.indices, task.places]

    def _candidates(self, task: Task) -> Iterator[Any]:
        """Yield `[indices, their offsets]` of the batches before `task`, latest first, and then of those after it."""
        latest = self._latest
        if self.spare is not None:
            yield self.spare
        elif latest and self._was_stand_in and self._reader.batching.seekable and _comes_just_after(task, latest):
            yield [latest.indices, latest.places]  # The search below would end there again.
        later = itertools.takewhile(bool, map(self._prefetcher.upcoming, itertools.count(1)))
        # Indices that are the user's objects cannot be saved. So they come last, where a resume can only raise.
        for other in filter(None, itertools.chain(self._reader.batches_before(task), later, [latest])):
            yield [other.indices, other.places]


def _comes_just_after(task: Task, other: Task) -> bool:
    return len(task.positions) == len(other.positions) and task.positions[0] == other.positions[-1] + 1
