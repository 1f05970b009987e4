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

from ...errors import logger
from ..messages import Task
from ..order import SamplerReader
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

    def next_for(self, task: Task) -> Task:
        """Return `task` with other samples. Call it again if those fail too. Raises once there are no others."""
        self._untried = self._untried or self._candidates(task)
        if (candidate := next(self._untried, None)) is None:
            raise RuntimeError(_NO_STAND_IN)
        logger.warning("A batch lost all its samples, so another is loaded in its place to keep the epoch's length.")
        return task._replace(indices=candidate[0], places=candidate[1])

    def note_done(self, task: Task, is_delivered: bool) -> None:
        """Note that the epoch moves past `task`."""
        self._untried = None
        if is_delivered and self._reader.batching.seekable is None and len(task.indices):
            self.spare = [task.indices, task.places]

    def _candidates(self, task: Task) -> Iterator[Any]:
        """Yield `[indices, their offsets]` of the batches before `task`, latest first, and then of those after it."""
        if self.spare is not None:
            yield self.spare
        later = itertools.takewhile(bool, map(self._prefetcher.upcoming, itertools.count(1)))
        for other in itertools.chain(self._reader.batches_before(task), later):
            assert other is not None
            yield [other.indices, other.places]
