"""The threads that keep a worker's reads in flight."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from .awaiting import all_awaited, awaited
from .context import WorkerContext, current_sample, running
from .loads import Load
from .peek_watch import PeekWatch
from .sample import Sample

_HEAD_START = 0.2  # seconds, at the most
_UNWATCHED = contextlib.nullcontext()


class Read:
    """One call of the dataset. Once it has been made, it has a `value` or an `error`."""

    __slots__ = ("error", "load", "sample", "seconds", "value", "watch")

    def __init__(self, load: Load, sample: Sample, watch: PeekWatch | None) -> None:
        self.load = load
        self.sample = sample
        self.watch = watch
        self.value: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0

    def make(self) -> None:
        token = current_sample.set(self.sample)
        started = perf_counter()
        try:
            with self._watched():
                self.value = self.load.read()
            self.value = all_awaited(self.value, self._awaited) if self.load.is_batch else self._awaited(self.value)
        except BaseException as error:  # It is raised in its turn.
            self.error = error
        finally:
            self.seconds = perf_counter() - started
            current_sample.reset(token)

    def _awaited(self, value: Any) -> Any:
        return awaited(value, self._watched)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return _UNWATCHED if self.watch is None else self.watch.watching()


class Job:
    """The reads for one batch. Those of a job that `is_dropped` are not begun."""

    def __init__(self, reads: dict[int, Read]) -> None:
        self.reads = reads  # by offset
        self.is_dropped = self.has_begun_in_thread = False
        self.has_grad = torch.is_grad_enabled()  # which each thread has for itself
        self._count = len(reads)
        self._ended: list[None] = []  # Appending needs no lock.

    @property
    def is_done(self) -> bool:
        return len(self._ended) == self._count

    def count_end(self) -> None:
        self._ended.append(None)


_Reads = queue.SimpleQueue[tuple[Job, Read] | None]


class Readers:
    """They take reads in the order given. They are daemons, so a read that never returns holds up no exit.

    The first read of all is made in the worker's own thread, with a head start, so that a dataset can set itself up.
    """

    def __init__(self, most: int, context: WorkerContext) -> None:
        self._most = most
        self._context = context
        self._reads = _Reads()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.first_has_ended = threading.Event()
        self.pid = os.getpid()
        weakref.finalize(self, _dismiss, self._threads, self._reads).atexit = False

    def begin(self, job: Job, apart_from: Read | None = None) -> None:
        for read in job.reads.values():
            if read is apart_from:
                continue
            self._reads.put((job, read))
            if len(self._threads) < self._most:
                self._add_thread()

    def wait(self, seconds: float) -> None:
        """Until some job is done."""
        with contextlib.suppress(queue.Empty):
            self._news.get(timeout=seconds)
        while not self._news.empty():
            self._news.get()

    def _add_thread(self) -> None:
        is_last = len(self._threads) == self._most - 1  # The worker's own thread has its place until then.
        hold_back = functools.partial(self.first_has_ended.wait, None if is_last else _HEAD_START)
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(_serve, hold_back, self._reads, self._news, self._context),
            name=f"{threading.current_thread().name}-reader",
            daemon=True,
        )
        thread.start()
        self._threads.append(thread)


def _serve(
    hold_back: Callable[[], object], reads: _Reads, news: queue.SimpleQueue[None], context: WorkerContext
) -> None:
    hold_back()
    running.context = context
    while (item := reads.get()) is not None:
        job, read = item
        if not job.is_dropped:
            job.has_begun_in_thread = True
            torch.set_grad_enabled(job.has_grad)
            read.make()
        job.count_end()
        if job.is_done:
            news.put(None)
        del item, job, read  # or the sample would stay alive until the next one


def _dismiss(threads: list[threading.Thread], reads: _Reads) -> None:
    for _ in range(len(threads) + 1):  # A Ctrl-C may have kept one out of the list.
        reads.put(None)
