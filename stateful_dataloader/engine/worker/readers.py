"""The threads that keep a worker's reads in flight, and the event loop for those that are coroutines."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import os
import queue
import sys
import threading
import weakref
from time import perf_counter
from typing import Any

import torch

from .context import WorkerContext, current_sample, running
from .loads import Load
from .sample import Sample

_PEEKS = frozenset({"initial_seed", "get_rng_state"})  # in torch.random


class Read:
    """One call of the dataset. Once it has been made, it has a `value` or an `error`."""

    __slots__ = ("error", "has_peeked", "load", "sample", "seconds", "value")

    def __init__(self, load: Load, sample: Sample) -> None:
        self.load = load
        self.sample = sample
        self.value: Any = None
        self.error: BaseException | None = None
        self.seconds = 0.0
        self.has_peeked = False

    def make_watched(self) -> None:
        """A read may use torch's generator and leave it as it was, through its seed or under `fork_rng`."""

        def watch(frame: Any, event: str, argument: object) -> None:
            if frame.f_code.co_name in _PEEKS and frame.f_globals is vars(torch.random):
                self.has_peeked = True

        before = sys.getprofile()
        if before is None:  # A profiler's could not be put back.
            sys.setprofile(watch)
        try:
            self.make()
        finally:
            if before is None:
                sys.setprofile(None)

    def make(self) -> None:
        token = current_sample.set(self.sample)
        started = perf_counter()
        try:
            value = self.load.read()
            self.value = _awaited(value) if inspect.iscoroutine(value) else value
        finally:
            self.seconds = perf_counter() - started
            current_sample.reset(token)


class Job:
    """The reads for one batch. Those of a job that `is_dropped` are not begun."""

    def __init__(self, reads: dict[int, Read], watched: Read | None) -> None:
        self.reads = reads  # by offset
        self.watched = watched
        self.is_dropped = False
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
    """They take reads in the order given. They are daemons, so a read that never returns holds up no exit."""

    def __init__(self, most: int, context: WorkerContext) -> None:
        self._most = most
        self._context = context
        self._reads = _Reads()
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.pid = os.getpid()
        weakref.finalize(self, _dismiss, self._threads, self._reads).atexit = False

    def begin(self, job: Job) -> None:
        for read in job.reads.values():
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
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(_serve, self._reads, self._news, self._context),
            name=f"{threading.current_thread().name}-reader",
            daemon=True,
        )
        thread.start()
        self._threads.append(thread)


def _serve(reads: _Reads, news: queue.SimpleQueue[None], context: WorkerContext) -> None:
    running.context = context
    while (item := reads.get()) is not None:
        job, read = item
        if not job.is_dropped:
            _make(job, read)
        job.count_end()
        if job.is_done:
            news.put(None)
        del item, job, read  # or the sample would stay alive until the next one


def _make(job: Job, read: Read) -> None:
    torch.set_grad_enabled(job.has_grad)
    try:
        if read is job.watched:
            read.make_watched()
        else:
            read.make()
    except BaseException as error:  # It is raised in its turn.
        read.error = error


def _dismiss(threads: list[threading.Thread], reads: _Reads) -> None:
    for _ in range(len(threads) + 1):  # A Ctrl-C may have kept one out of the list.
        reads.put(None)


_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process


def _awaited(coroutine: Any) -> Any:
    return asyncio.run_coroutine_threadsafe(coroutine, _loops.get(os.getpid()) or _start_loop()).result()


def _start_loop() -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a dataset's connections belong to the loop that opened them."""
    made = asyncio.new_event_loop()
    loop = _loops.setdefault(os.getpid(), made)
    if loop is made:
        threading.Thread(target=loop.run_forever, name="stateful_dataloader-loop", daemon=True).start()
    else:  # Another reader was quicker.
        made.close()
    return loop
