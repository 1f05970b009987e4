"""Nodes that read their source in a thread."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ..engine.failure import Failure
from ..engine.messages import END, Reply, Request, Task
from ..engine.pools import Cancellation, Handler, InlinePool, ThreadPool, Where
from ..engine.worker.context import running
from ..errors import DATA_ERRORS, check_integer
from ..transport.staging import Stager
from .ahead import Read, ReadAhead, Reader
from .base import BaseNode, T

_READ_ONE = Task(0)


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
        self.prefetch_factor = check_integer("prefetch_factor", prefetch_factor, least=1)
        super().__init__(source, snapshot_frequency, lookahead=self.prefetch_factor)
        self._finish: Callable[[Any], Any] | None = None

    def _fetch(self) -> Read:
        supervisor = self._supervisor
        if supervisor is None:
            assert self._reader is not None
            worker = _ReadWorker(self._reader, self._finish)
            # A partition shares its process with others, whose worker info and generators a thread would see.
            is_partition = running.context is not None and running.context.is_partition
            pool = InlinePool([worker]) if is_partition else ThreadPool(worker, 1, self._on_global_draw())
            supervisor = self._start_workers(pool, 1)
            for _ in range(self.prefetch_factor):
                supervisor.submit(_READ_ONE)
        _, reply = supervisor.collect(0)
        if reply.failure:
            raise reply.failure.take()
        supervisor.submit(_READ_ONE)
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


class _ReadWorker:
    """Answers each request with the reader's next item. There is only ever one, so it is its own factory."""

    size = 1
    subject = None

    def __init__(self, reader: Reader, finish: Callable[[Any], Any] | None) -> None:
        # Weakly, so that dropping the pipeline stops the source's workers without waiting for the collector.
        self._reader = weakref.ref(reader)
        self._finish = finish
        self._context = running.context

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        return [self]

    def handle(self, request: Request) -> Reply:
        if self._context is None or not self._context.is_partition:
            running.read_ahead_for(self._context)  # Sources must see the loader's worker, if there is one.
        try:
            return Reply(request.worker, self._read(), samples=1)
        except DATA_ERRORS as error:
            return Reply(request.worker, failure=Failure(error, "while reading ahead", request.worker))

    def _read(self) -> Read | None:
        reader = self._reader()
        if reader is None:
            return None
        with reader.lock:
            if reader.dismissed:
                return None
            read = reader.read()
        if self._finish is None or read.item is END or read.error is not None:
            return read
        return read._replace(item=self._finish(read.item))
