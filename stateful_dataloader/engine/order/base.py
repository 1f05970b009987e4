"""What every order does, and how a loader's samplers map onto one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...sampler import BatchSampler
from ...state.protocol import is_stateful
from ...state.records import Place
from ..messages import Task
from ..settings import Settings
from .tables import Table, table_for


class Layout(NamedTuple):
    """The sampler to read, and how its indices become batches."""

    sampler: Any
    table: Table | None  # if the loader can compute the sampler's order
    size: int = 1
    drop_last: bool = False
    lazy: bool = False  # torch would not call `iter(sampler)` before it wants the first index
    as_one_index: bool = False  # the dataset is indexed with the whole list
    yields_batches: bool = False


def layout_of(settings: Settings) -> Layout:
    batched = settings.batch_sampler is not None
    outer = settings.batch_sampler if batched else settings.sampler
    batching = (torch.utils.data.BatchSampler.__iter__, BatchSampler.__iter__)
    if getattr(type(outer), "__iter__", None) in batching and not is_stateful(outer):
        # Doing its work here is what lets a pass go on with another batch size.
        table = table_for(outer.sampler)
        return Layout(outer.sampler, table, outer.batch_size, outer.drop_last, lazy=True, as_one_index=not batched)
    return Layout(outer, None, yields_batches=True) if batched else Layout(outer, table_for(outer))


class Order(ABC):
    layout: Layout
    place: Place  # as of the last pull that succeeded

    @abstractmethod
    def start(self) -> None:
        """Do what `iter(sampler)` does under torch."""

    @abstractmethod
    def resume(self) -> None:
        """Bring the sampler back to `place`."""

    @abstractmethod
    def pull(self, lane: int) -> Task | None:
        """The next batch's task, or None at the end."""

    @abstractmethod
    def skip(self, batches: int) -> tuple[int, int]:
        """Pass over batches. Returns how many batches and samples there were."""

    @abstractmethod
    def saved(self, place: Place, pending: Sequence[Task]) -> Place:
        """`place` with the `pending` tasks put back."""

    def live_place(self) -> Place:
        """`place` with a snapshot of the sampler as it stands."""
        return self.place

    def _task(self, lane: int, indices: Any, places: Sequence[int] | None, positions: Sequence[int]) -> Task:
        return Task(lane, [indices] if self.layout.as_one_index else indices, places, positions)
