"""The reads that `threads_per_worker` overlaps, and the threads that make them. `overlap.py` decides when.

Loading a sample is split into the read, which may overlap with others, and the `View.map` functions after it, which run
in order and so may draw random numbers. For `Subset(View(files).map(augment), [7, 2])`:

    load = load_of(dataset, 0)    # `load.read()` is `files[7]`, and `load.functions` applies `augment`
    read = Read(load, sample, None)
    read.make()                   # in a reader thread
    read.finish().value           # in the worker's own thread: `augment(files[7])`
"""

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
from ..worker.context import WorkerContext, current_sample, running
from ..worker.fetch import is_plain_subset
from ..worker.sample import Sample

_HEAD_START = 0.2  # seconds after which other reads begin, even if a worker's first read has not ended
_UNWATCHED = contextlib.nullcontext()
# A function that mentions a name from each set, as in `torch.initial_seed()`, is assumed to read a global random
# generator's seed or state.
_GENERATOR_READERS = frozenset({"initial_seed", "get_rng_state", "fork_rng", "get_state", "getstate"})
_GENERATOR_OWNERS = frozenset({"random", "torch", "default_generator"})


class Load(NamedTuple):
    """A recipe for one sample or batch: passing `read()` through `functions` gives what indexing the dataset would."""

    read: Callable[[], Any]
    functions: Functions = ()
    kind: type | None = None  # the class of the innermost dataset, which `read` indexes
    is_batch: bool = False  # whether `read` loads several samples, by `__getitems__`


def load_of(dataset: Any, index: Any) -> Load:
    """Return the `Load` for `dataset[index]`, looking through `Subset`, `ConcatDataset` and our views."""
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
    """Return the `Load` for `dataset.__getitems__(indices)`, looking through `Subset` and our views."""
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
    """One call of the dataset. After `make`, it has a `value` or an `error`."""

    __slots__ = ("error", "load", "sample", "seconds", "value", "watch")

    def __init__(self, load: Load, sample: Sample, watch: GeneratorUseWatch | None) -> None:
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
        except BaseException as error:  # `finish` raises it in the worker's own thread, in the samples' order.
            self.error = error
        finally:
            self.seconds = perf_counter() - started
            current_sample.reset(token)

    def finish(self) -> Read:
        """Raise the read's error, or apply any `View.map` functions to its value. Runs in the worker's own thread."""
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
            self.error = None  # A reference cycle through the traceback would keep the workers alive.

    def _awaited(self, value: Any) -> Any:
        return awaited(value, self._watched)

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        return _UNWATCHED if self.watch is None else self.watch.watching()


class Job:
    """The reads for one batch."""

    def __init__(self, reads: dict[int, Read]) -> None:
        self.reads = reads  # by the sample's offset in the batch
        self.is_dropped = self.has_begun_in_thread = False
        self._has_grad = torch.is_grad_enabled()  # Grad mode is per thread, so the reader threads must copy it.
        self._count = len(reads)
        self._ended: list[None] = []  # one entry for each read that has ended; unlike `+= 1`, appending needs no lock

    @property
    def is_done(self) -> bool:
        return len(self._ended) == self._count

    def drop(self) -> None:
        """Have the threads skip those of this job's reads that they have not begun."""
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
    """Up to `most` threads that run queued reads in order. They are daemons, so a hung read cannot block the exit.

    The worker makes its very first read itself, and these threads hold back briefly meanwhile, so that a dataset that
    sets itself up on first use can do so undisturbed.
    """

    def __init__(self, most: int, context: WorkerContext) -> None:
        self._most = most
        self._context = context
        self._reads = _Reads()
        self._done_jobs: queue.SimpleQueue[None] = queue.SimpleQueue()  # gets an item whenever a job is done
        self._threads: list[threading.Thread] = []
        self.first_has_ended = threading.Event()
        self.pid = os.getpid()
        weakref.finalize(self, _dismiss, self._threads, self._reads).atexit = False

    def begin(self, job: Job, apart_from: Read | None = None) -> None:
        """Queue the job's reads, except `apart_from`, which the caller makes itself, and start threads as needed."""
        for read in job.reads.values():
            if read is apart_from:
                continue
            self._reads.put((job, read))
            if len(self._threads) < self._most:
                self._add_thread()

    def wait(self, seconds: float) -> None:
        """Wait until some job is done, or for at most `seconds`."""
        with contextlib.suppress(queue.Empty):
            self._done_jobs.get(timeout=seconds)
        while not self._done_jobs.empty():
            self._done_jobs.get()

    def _add_thread(self) -> None:
        # New threads wait up to `_HEAD_START` seconds for the very first read, which the worker makes itself. The last
        # thread waits without a limit, or there could be one more read at once than `threads_per_worker`.
        is_last = len(self._threads) == self._most - 1
        hold_back = functools.partial(self.first_has_ended.wait, None if is_last else _HEAD_START)
        thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(_serve, hold_back, self._reads, self._done_jobs, self._context),
            name=f"{threading.current_thread().name}-reader",
            daemon=True,
        )
        thread.start()
        self._threads.append(thread)


def _serve(
    hold_back: Callable[[], object], reads: _Reads, done_jobs: queue.SimpleQueue[None], context: WorkerContext
) -> None:
    """The loop of a reader thread.

    It must hold no reference to its `Readers`, since the threads end only when that object is garbage-collected.
    """
    hold_back()
    running.context = context
    while (item := reads.get()) is not None:
        job, read = item
        job.make_in_thread(read)
        if job.is_done:
            done_jobs.put(None)
        del item, job, read  # Otherwise the sample would stay in memory until the next read.


def _dismiss(threads: list[threading.Thread], reads: _Reads) -> None:
    # Each None ends one thread. Send one extra, in case Ctrl-C came between starting a thread and listing it.
    for _ in range(len(threads) + 1):
        reads.put(None)


class GeneratorUseWatch:
    """Detects code that uses a global random generator but leaves its state unchanged, so that no comparison shows it.

    Such code reads the generator's seed, as `torch.initial_seed()` does, or draws and then puts the state back.
    """

    def __init__(self) -> None:
        self.has_seen_use = False
        self.was_blind = False  # True if a running profiler prevented watching, so that a use was only assumed.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Set `has_seen_use` if this thread, inside the block, calls a function that may read a generator's state.

        A profile hook looks for names such as `get_state` in the code of each Python function that is called. It cannot
        wait for the call of `get_state` itself, since some of NumPy's functions do not trigger profile hooks.
        """
        if sys.getprofile() is not None:  # A profiler is running, and its hook could not be put back afterwards.
            self.has_seen_use = self.was_blind = True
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
            self.has_seen_use |= not (_GENERATOR_READERS.isdisjoint(names) or _GENERATOR_OWNERS.isdisjoint(names))
