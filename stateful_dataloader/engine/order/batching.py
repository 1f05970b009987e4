"""Which sampler a loader reads, and how its indices become batches."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...checkpoint.records import SamplerState, new_record
from ...protocols import is_stateful, order_of, shares_order
from ..messages import Task
from ..settings import Settings
from .known_samplers import SeekableOrder, seekable_order


@dataclass
class Batching:
    """Reading `sampler` in this way gives the batches that torch's loader would ask the dataset for."""

    sampler: Any
    size: int = 1
    drop_last: bool = False
    lazy: bool = False  # torch would not call `iter(sampler)` before it wants the first index
    as_one_index: bool = False  # the dataset is indexed with the whole list
    yields_batches: bool = False

    @functools.cached_property
    def seekable(self) -> SeekableOrder | None:
        """Its order, if the loader can compute that itself."""
        return None if self.yields_batches and not shares_order(self.sampler) else seekable_order(self.sampler)

    def task(
        self, worker: int, indices: Any, places: Sequence[int] | None, positions: Sequence[int], origin: Any = None
    ) -> Task:
        return new_record(Task, (worker, [indices] if self.as_one_index else indices, places, positions, origin, False))

    @property
    def counts_batches(self) -> bool:
        """A position stands for a whole batch, and not for a sample."""
        return self.yields_batches and self.seekable is not None

    def put_back(self, state: SamplerState, tasks: Sequence[Task]) -> SamplerState:
        """`state` as if `tasks`, which were pulled, had not been handed out."""
        if self.seekable is None:
            return self._put_back_indices(state, tasks)
        first = tasks[0].positions[0]
        count = sum(len(task.positions) for task in tasks)
        if first + count + len(state.undelivered) == state.pulled:
            return state._replace(pulled=first, undelivered=())
        positions = [position for task in tasks for position in task.positions]
        return state._replace(undelivered=(*positions, *state.undelivered))

    def _put_back_indices(self, state: SamplerState, tasks: Sequence[Task]) -> SamplerState:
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


def batching_of(settings: Settings) -> Batching:
    outer = settings.index_sampler
    is_batched = settings.batch_sampler is not None
    if order_of(outer) is torch.utils.data.BatchSampler.__iter__ and not is_stateful(outer):
        # Doing its work here is what lets an epoch go on with another batch size.
        return Batching(outer.sampler, outer.batch_size, outer.drop_last, lazy=True, as_one_index=not is_batched)
    return Batching(outer, yields_batches=is_batched)


# What the scheduler asks of a sampler, whichever way it is read.


class SamplerReader(ABC):
    """Turns one epoch of a sampler into tasks. `state` is as of the last pull that succeeded."""

    batching: Batching
    state: SamplerState

    @abstractmethod
    def start(self) -> None:
        """Do what `iter(sampler)` does under torch."""

    @abstractmethod
    def resume(self) -> None:
        """Bring the sampler back to `state`."""

    @abstractmethod
    def pull(self, worker: int) -> Task | None:
        """The next batch's task, or None at the end."""

    @abstractmethod
    def skip(self, batches: int) -> tuple[int, int]:
        """Pass over batches. Returns how many batches and samples there were."""

    @abstractmethod
    def may_run_ahead(self) -> bool:
        """Whether the next pull may come earlier than under torch, with no effect on any order."""

    def refreshed(self) -> SamplerState:
        """`state` with a snapshot of the sampler as it stands."""
        return self.state
