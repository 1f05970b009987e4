"""What can be told about a user's function from its code, where its effects cannot be seen."""

from __future__ import annotations

import bisect
import contextlib
import contextvars
import functools
import numbers
import operator
import os
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple, NoReturn, TypeGuard

import torch
from torch.utils.data import ConcatDataset

from ...protocols import Functions, splits_loading
from ..worker.awaiting import all_awaited, awaited
from ..worker.context import Sample, WorkerContext, current_sample, running
from ..worker.fetch import is_plain_subset

_HEAD_START = 0.2  # seconds, at the most
_UNWATCHED = contextlib.nullcontext()
_GENERATOR_READERS = frozenset({"initial_seed", "get_rng_state", "fork_rng", "get_state", "getstate"})
_GENERATOR_OWNERS = frozenset({"random", "torch", "default_generator"})


class Load(NamedTuple):
    """Passing what `read` gives through `functions` is what indexing the dataset does."""

    read: Callable[[], Any]
    functions: Functions = ()
    kind: type | None = None  # of the dataset that is read
    is_batch: bool = False


def load_of(dataset: Any, index: Any) -> Load:
    if is_plain_subset(dataset) and not isinstance(index, list):
        return load_of(dataset.dataset, dataset.indices[index])
    if _is_concatenation(dataset) and isinstance(index, numbers.Integral) and 0 <= int(index) < len(dataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return load_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    if splits_loading(dataset) and not isinstance(index, slice):
        source, position, functions = dataset._source_of(index)
        inner = load_of(source, position)
        return inner._replace(functions=inner.functions + functions)
    return Load(functools.partial(operator.getitem, dataset, index), (), type(dataset))


def load_of_many(dataset: Any, indices: Sequence[Any]) -> Load:
    """The same for a dataset that has `__getitems__`."""
    if is_plain_subset(dataset):
        return load_of_many(dataset.dataset, [dataset.indices[index] for index in indices])
    if splits_loading(dataset):
        read, functions = dataset._source_of_many(indices)
        return Load(read, tuple(functools.partial(_map_list, function) for function in functions), is_batch=True)
    return Load(functools.partial(dataset.__getitems__, indices), is_batch=True)


def _map_list(function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
    return [awaited(function(item)) for item in items]


def _is_concatenation(dataset: object) -> TypeGuard[ConcatDataset[Any]]:
    return getattr(type(dataset), "__getitem__", None) is ConcatDataset.__getitem__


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

    def finish(self) -> Read:
        if self.error is not None:
            self.raise_error()
        token = current_sample.set(self.sample)
        try:
            for function in self.load.functions:
                self.value = awaited(function(self.value))
        finally:
            current_sample.reset(token)
        return self

    def raise_error(self) -> NoReturn:
        assert self.error is not None
        try:
            raise self.error
        finally:
            self.error = None  # A cycle through the traceback would keep the workers alive.

    def _awaited(self, value: Any) -> Any:
        return awaited(value, self._watched)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return _UNWATCHED if self.watch is None else self.watch.watching()


class Job:
    """The reads for one batch. Those of a job that `is_dropped` are not begun."""

    def __init__(self, reads: dict[int, Read]) -> None:
        self.reads = reads  # by offset
        self.is_dropped = self.has_begun_in_thread = False
        self._has_grad = torch.is_grad_enabled()  # which each thread has for itself
        self._count = len(reads)
        self._ended: list[None] = []  # Appending needs no lock.

    @property
    def is_done(self) -> bool:
        return len(self._ended) == self._count

    def drop(self) -> None:
        self.is_dropped = True

    def make_in_thread(self, read: Read) -> None:
        if not self.is_dropped:
            self.has_begun_in_thread = True
            torch.set_grad_enabled(self._has_grad)
            read.make()
        self.count_end()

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
        job.make_in_thread(read)
        if job.is_done:
            news.put(None)
        del item, job, read  # or the sample would stay alive until the next one


def _dismiss(threads: list[threading.Thread], reads: _Reads) -> None:
    for _ in range(len(threads) + 1):  # A Ctrl-C may have kept one out of the list.
        reads.put(None)


class PeekWatch:
    """Code may use a global generator and leave it as it was: through its seed, or by putting its state back."""

    def __init__(self) -> None:
        self.has_peeked = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The functions that this thread calls meanwhile. Some of NumPy's report no call, so names are looked for."""
        if sys.getprofile() is not None:  # A profiler's hook could not be put back.
            yield
            return
        sys.setprofile(self._note)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _note(self, frame: types.FrameType, event: str, argument: object) -> None:
        if event == "call":
            names = frame.f_code.co_names
            self.has_peeked |= not (_GENERATOR_READERS.isdisjoint(names) or _GENERATOR_OWNERS.isdisjoint(names))
