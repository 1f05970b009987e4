"""Nodes that read their source in a thread."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..engine.hosts import ThreadPool
from ..engine.lanes.worker_info import running
from ..engine.messages import Task
from ..engine.settings import Recipe, unchanged
from ..transport.staging import Stager
from .ahead import END, Read, ReadAhead, Reader
from .base import BaseNode, T
from .stage import at_least

_READ_ONE = Task(0, [None])


class Prefetcher(ReadAhead[T]):
    """Runs everything before it in a thread, up to `prefetch_factor` items ahead.

    It takes a snapshot of the source every `snapshot_frequency` items, or none if that is 0. A resume reads
    the items since the last one again.
    """

    _kind = "prefetcher"
    _GLOBAL_DRAW = (
        "A node before a Prefetcher or PinMemory drew from a global random generator. The trainer shares those, "
        'so the draws will not resume exactly: make them in a ParallelMapper with method="process".'
    )

    def __init__(self, source: BaseNode[T], prefetch_factor: int, snapshot_frequency: int = 1) -> None:
        self.prefetch_factor = at_least(1, "prefetch_factor", prefetch_factor)
        super().__init__(source, snapshot_frequency, lookahead=self.prefetch_factor)
        self._finish: Callable[[Any], Any] = unchanged

    def _fetch(self) -> Read:
        crew = self._crew
        if crew is None:
            assert self._reader is not None
            recipe = Recipe(_Reading(self._reader, self._finish), workers=1)
            crew = self._start_workers(ThreadPool(recipe, 1, self._draw_warning()), 1)
            for _ in range(self.prefetch_factor):
                crew.submit(_READ_ONE)
        _, reply = crew.collect(0)
        if reply.failure:
            raise reply.failure.take()
        crew.submit(_READ_ONE)
        read: Read = reply.batch
        return read


class PinMemory(Prefetcher[T]):
    """Copies the tensors of each item to pinned memory, in a thread. With no accelerator it only warns."""

    def __init__(self, source: BaseNode[T], pin_memory_device: str = "", snapshot_frequency: int = 1) -> None:
        super().__init__(source, 1, snapshot_frequency)
        accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
        if pin_memory_device and accelerator and torch.device(pin_memory_device).type != accelerator.type:
            raise ValueError(f"pin_memory_device is {pin_memory_device!r}, but torch pins for {accelerator.type!r}")
        stager = Stager(pin_memory=True)
        if stager.has_work:
            self._finish = functools.partial(_pinned, stager)


def _pinned(stager: Stager, item: Any) -> Any:
    return stager.deliver(stager.stage_in_thread(item))


class _Reading:
    """A dataset, for the pool, whose every sample is the reader's next item."""

    def __init__(self, reader: Reader, finish: Callable[[Any], Any]) -> None:
        # Weakly, so that dropping the pipeline stops the source's workers without waiting for the collector.
        self._reader, self._finish = weakref.ref(reader), finish
        self._lane = running.lane

    def __getitem__(self, _: None) -> Read | None:
        # Sources must see the loader's worker, if there is one, and not this thread.
        running.lane, running.reads_ahead = self._lane, True
        if (reader := self._reader()) is None:
            return None
        with reader.lock:
            if reader.dismissed:
                return None
            read = reader.read()
        if self._finish is unchanged or read.item is END or read.error is not None:
            return read
        return read._replace(item=self._finish(read.item))
