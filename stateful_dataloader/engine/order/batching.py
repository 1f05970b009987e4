"""The interface for reading a sampler, and the rule that turns its indices into batches.

A `SamplerReader` hands out one `Task` (a worker's list of indices to load) for each batch. Tasks are *pulled* ahead of
the trainer, for prefetching, so a checkpoint has to put back the ones that were not delivered. With `batch_size=4` and
one of torch's samplers:

    tasks = [reader.pull(0) for _ in range(3)]          # positions 0 to 11, so `reader.state.pulled` is 12
    reader.batching.put_back(reader.state, tasks[1:])   # Only one batch was delivered, so this has `pulled` at 4.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...checkpoint.records import SamplerState, new_record
from ...protocols import is_stateful, order_of, shares_order
from ..messages import Task
from ..settings import Settings
from .known_samplers import SeekableOrder, seekable_order


class SamplerReader(ABC):
    """Reads one epoch of a sampler, a batch of indices at a time. `state` is as of the last `pull` that succeeded."""

    batching: Batching
    state: SamplerState

    @abstractmethod
    def start(self) -> None:
        """Begin a new epoch, with the effects that `iter(sampler)` has under torch."""

    @abstractmethod
    def resume(self) -> None:
        """Bring the sampler to `state`, to go on with a loaded or interrupted epoch."""

    @abstractmethod
    def pull(self, worker: int) -> Task | None:
        """Return the `Task` that asks `worker` to load the next batch's indices, or None at the end of the epoch."""

    @abstractmethod
    def skip(self, batches: int) -> tuple[int, int]:
        """Leave out up to `batches` batches. Return how many batches and samples were skipped."""

    @abstractmethod
    def may_run_ahead(self) -> bool:
        """Whether the next indices can be taken earlier than under torch, without changing any order or random draw."""

    def check_first_batch(self, is_left: bool = False) -> None:  # noqa: B027
        """Make the saved epoch's first batch of indices again, and warn or log if it differs from the saved one.

        This is done only if the sampler will not go on with that epoch: it is exhausted, or the loop has left the
        epoch (`is_left`), as after a `break`. A sampler that does go on is checked as it resumes.
        """

    def batches_before(self, task: Task) -> Iterator[Task]:
        """Yield the tasks for this rank's batches before `task`, latest first, if they can be computed."""
        return iter(())

    def keep_signals(self, batches: int) -> None:  # noqa: B027
        """Keep queued only the signals of the last `batches` batches pulled. See `StateAdapter.read_signals`."""

    def refreshed(self) -> SamplerState:
        """Return `state` with the sampler's own state read again, as the trainer may have changed it since `pull`."""
        return self.state


@dataclass
class Batching:
    """Which sampler to read, and how to group its items, to get the batches that torch's loader would."""

    sampler: Any
    size: int = 1  # how many of the sampler's items make one batch
    drop_last: bool = False
    lazy: bool = False  # torch would not call `iter(sampler)` until it needs the first index.
    # The dataset is indexed with the whole list, as when a `BatchSampler` is passed as `sampler=`.
    as_one_index: bool = False
    yields_batches: bool = False  # Each of the sampler's items is a whole batch.

    @functools.cached_property
    def seekable(self) -> SeekableOrder | None:
        """The sampler's order, if the loader can compute it without iterating the sampler."""
        return None if self.yields_batches and not shares_order(self.sampler) else seekable_order(self.sampler)

    def task(
        self, worker: int, indices: Any, places: Sequence[int] | None, positions: Sequence[int], origin: Any = None
    ) -> Task:
        """Return the request for `worker` to load one batch. `new_record` is a faster way to call `Task(...)`."""
        indices = [indices] if self.as_one_index else indices
        return new_record(Task, (worker, indices, places, positions, origin, 0, False))

    @property
    def counts_batches(self) -> bool:
        """Whether positions in the sampler's state count whole batches, and not single samples."""
        return self.yields_batches and self.seekable is not None

    def put_back(self, state: SamplerState, tasks: Sequence[Task]) -> SamplerState:
        """Return `state` with the prefetched `tasks` marked as undelivered, so that a resume makes them again."""
        if self.seekable is None:
            return self._put_back_indices(state, tasks)
        first = tasks[0].positions[0]
        count = sum(len(task.positions) for task in tasks)
        # `pulled` counts the indices taken from the order. If the undelivered ones are exactly the last of those,
        # lowering the count is enough, and they need not be listed.
        if first + count + len(state.undelivered) == state.pulled:
            return state._replace(pulled=first, undelivered=())
        positions = [position for task in tasks for position in task.positions]
        return state._replace(undelivered=(*positions, *state.undelivered))

    def _put_back_indices(self, state: SamplerState, tasks: Sequence[Task]) -> SamplerState:
        """Mark `tasks` as undelivered for a sampler that cannot seek, by keeping their indices in the state."""
        positions: list[int] = []
        indices: list[Any] = []
        for task in tasks:
            if self.yields_batches:
                positions.append(task.positions[0])
                indices.append(task.indices)
            else:
                positions += task.positions
                indices += task.indices[0] if self.as_one_index else task.indices
        indices += state.undelivered_indices or ()
        undelivered = (*positions, *state.undelivered)
        return state._replace(undelivered=undelivered, undelivered_indices=indices or None, origin=tasks[0].origin)


def torchs_batch_sampler(settings: Settings) -> Any:
    """Return the loader's outermost sampler if it only groups indices as torch's `BatchSampler` does, or else None."""
    outer = settings.index_sampler
    return outer if order_of(outer) is torch.utils.data.BatchSampler.__iter__ and not is_stateful(outer) else None


def batching_of(settings: Settings) -> Batching:
    """Return how to read the loader's sampler."""
    outer = settings.index_sampler
    is_batched = settings.batch_sampler is not None
    if torchs_batch_sampler(settings) is not None:
        # Read the sampler inside torch's `BatchSampler`, so that an epoch can resume with another batch size.
        return Batching(outer.sampler, outer.batch_size, outer.drop_last, lazy=True, as_one_index=not is_batched)
    return Batching(outer, yields_batches=is_batched)
