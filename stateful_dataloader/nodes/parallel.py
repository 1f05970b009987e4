"""Nodes that work in threads or processes, on the same pools as the loader's workers.

`ParallelMapper` reads its source in the caller's thread and sends the items to workers. `Prefetcher` does the
opposite, and moves the reading itself to a thread. They are often used together:

    paths = IterableWrapper(["a.jpg", "b.jpg"])
    images = Prefetcher(ParallelMapper(paths, decode, num_workers=4), prefetch_factor=8)

Both get their saving and resuming from `ReadAhead`.
"""

from __future__ import annotations

import functools
import multiprocessing
import reprlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

from ..checkpoint.generators import GlobalGenerators
from ..engine.failure import Failure
from ..engine.messages import END, Reply, Request, Task
from ..engine.pools import (
    Cancellation,
    Cancelled,
    Handler,
    InlinePool,
    Pool,
    Supervisor,
    ThreadPool,
    Where,
    start_processes,
)
from ..engine.worker.context import WorkerContext, make_contexts, running
from ..errors import DATA_ERRORS, Advice, check_integer, logger
from ..ranks import launched_rank
from ..transport.staging import Stager
from .ahead import Read, ReadAhead, Reader
from .base import BaseNode, PassClock, call_user_fn, snapshot_of
from .format import Snapshot, State
from .graph import Placement, T
from .held import Held

_READ_ONE = Task(0)  # asks a `Prefetcher`'s worker for one more item
_IN_STEP = (
    "A Prefetcher in the loader's dataset does not read ahead: a node before it holds a random generator ({}), which "
    "the loader saves after each batch. Give the loader workers instead, or put the Prefetcher before that node."
)
_HELD_DRAW = (
    "A random generator that map_fn holds has moved while workers ran it. Workers share or copy it, so its draws will "
    "not resume unless map_fn seeds it for each item: use stateful_dataloader.get_worker_info().generator."
)


class ParallelMapper(ReadAhead[T]):
    """Applies `map_fn` to each item, in `num_workers` threads or processes, or in the caller's thread if that is 0.

    The source is read in the thread that calls `next()`, so put a `Prefetcher` after a slow source. A saved state can
    be loaded with any number of workers, and with the arguments below changed.

    Args:
        in_order: If False, results may come as soon as they are ready. This is ignored wherever a resume depends on the
            order of the items: in a loader's dataset, after a `Mixture`, or before a node that has `prebatch`,
            `in_order=False` or a `snapshot_frequency` other than 1.
        method: "thread" or "process". Processes need items and results that can be pickled.
        multiprocessing_context: "fork", "spawn" or "forkserver".
        max_concurrent: How many tasks may be read and not yet delivered. A task is one item, or `prebatch` items. The
            default is two for each worker.
        snapshot_frequency: The source's state is copied once in this many tasks, or never if it is 0. A resume reads
            the items since the last copy again.
        prebatch: How many items go to a worker as one task. More than one pays when items are cheap to map.
        seed: Before each item, a process's torch, NumPy and Python generators, or a thread's
            `get_worker_info().generator`, are seeded from this, the rank, the epoch and the item's position. The
            default is drawn once from torch's global generator.
        max_worker_restarts: How many times a dead process is replaced for any one task.
    """

    _workers_in_order: deque[int]  # for each task (a group of items) sent and not collected, its worker; oldest first
    _results: deque[Read]  # the undelivered results of the task that was collected last
    _last: Read | None  # the source's end or error, held back until every item before it has been delivered
    _has_warned = False
    _draws_globally: bool | None = None  # whether `map_fn`'s first call without workers drew from a global generator
    _kind = "mapper"
    _RESET_IN_COPIES = ReadAhead._RESET_IN_COPIES | {"_results": None, "_last": None}
    _GLOBAL_DRAW_WARNING = (
        "map_fn drew from a global random generator in a thread. Threads share those, so the draws will not "
        'resume exactly: use stateful_dataloader.get_worker_info().generator, or method="process".'
    )

    def __init__(
        self,
        source: BaseNode[Any],
        map_fn: Callable[[Any], T],
        num_workers: int,
        in_order: bool = True,
        method: Literal["thread", "process"] = "thread",
        multiprocessing_context: str | BaseContext | None = None,
        max_concurrent: int | None = None,
        snapshot_frequency: int = 1,
        prebatch: int | None = None,
        *,
        seed: int | None = None,
        max_worker_restarts: int = 3,
    ) -> None:
        if method not in ("thread", "process"):
            raise ValueError(f'method must be "thread" or "process", got {method!r}')
        self.map_fn = map_fn
        self.num_workers = check_integer("num_workers", num_workers, least=0)
        self.in_order = in_order
        self.method = method
        self.multiprocessing_context = multiprocessing_context
        self.max_concurrent = max_concurrent
        self.prebatch = prebatch
        self.seed = seed
        self.max_worker_restarts = check_integer("max_worker_restarts", max_worker_restarts, least=0)
        self._task_size = 1 if prebatch is None else check_integer("prebatch", prebatch, least=1)
        self._max_tasks = 2 * self.num_workers  # the most tasks in flight
        if max_concurrent is not None and num_workers:
            self._max_tasks = check_integer("max_concurrent", max_concurrent, least=1)
        context = multiprocessing_context if method == "process" else None
        self._context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self._clock = PassClock(seed)
        super().__init__(source, snapshot_frequency, self._max_tasks * self._task_size, task_size=self._task_size)
        if num_workers and not in_order:
            self._demand_order()

    def next(self) -> T:
        self._clock.start()
        if self.num_workers:
            return super().next()
        assert self._reader is not None
        item = self._reader.read_without_snapshot()
        return self._map_first(item) if self._draws_globally is None else call_user_fn(self.map_fn, item)

    def _map_first(self, item: Any) -> T:
        """Map the node's very first item, and note whether that draws from a global generator."""
        generators = GlobalGenerators()
        before = generators.read()
        result = call_user_fn(self.map_fn, item)
        self._draws_globally = generators.read() != before
        return result

    def _fetch(self) -> Read:
        if not self._results:
            self._fill()
            if not self._workers_in_order:
                last = self._last
                self._last = None
                assert last is not None
                return last
            self._collect()
        result = self._results.popleft()
        if not self._results:
            self._fill()
        return result

    def _fill(self) -> None:
        """Send items to the workers in groups (tasks), until `_max_tasks` are in flight or the source ends or fails."""
        assert self._reader is not None
        while self._last is None and len(self._workers_in_order) < self._max_tasks:
            items = []
            places = []
            for _ in range(self._task_size):
                read = self._reader.read()
                if read.item is END or read.error is not None:
                    self._last = read
                    break
                items.append(read.item)
                places.append(read.position)
            if items:
                supervisor = self._supervisor or self._start_pool()
                worker = supervisor.least_busy_worker()
                self._submit(supervisor, Task(worker, items, places))
                self._workers_in_order.append(worker)

    def _submit(self, supervisor: Supervisor, task: Task) -> None:
        try:
            supervisor.submit(task)
        except Exception as error:
            raise TypeError(
                f"cannot send {reprlib.repr(task.indices)} to a worker process: {error!r}. "
                'Items must be picklable; otherwise use method="thread"'
            ) from error

    def _collect(self) -> None:
        """Wait for the oldest group of items sent to a worker, or any if order is free, and queue the results."""
        assert self._supervisor is not None
        awaited = self._workers_in_order[0] if self.in_order or self._keeps_order else None
        task, reply = self._supervisor.collect(awaited)
        self._workers_in_order.remove(task.worker)
        if reply.warnings and not self._has_warned:
            self._has_warned = True
            logger.warning(reply.warnings[0])
        if reply.failure:  # The task or its reply could not be sent, so each of its items gets that error.
            error = reply.failure.take()
            self._results += [Read(position, None, error) for position in task.places or ()]
            return
        for position, result in zip(task.places or (), reply.batch, strict=True):
            if type(result) is Failure:
                self._results.append(Read(position, None, result.take()))
            else:
                self._results.append(Read(position, result))

    def _start_pool(self) -> Supervisor:
        workers = self.num_workers
        rank = 0 if self._placement else launched_rank().rank  # A loader seeds each rank differently already.
        seed = self._clock.pass_seed(rank)
        factory = MapWorkers(self.map_fn, workers, seed)
        pool: Pool
        if self.method == "thread":
            pool = ThreadPool(factory, workers, self._on_global_draw())
        elif multiprocessing.current_process().daemon:
            raise RuntimeError(
                'a ParallelMapper with method="process" cannot run in a loader\'s worker, which may not start '
                "processes. Use a Mapper there, since the loader's workers already run in parallel"
            )
        else:
            pool = start_processes(factory, workers, self._context)
        return self._start_workers(pool, workers, self.max_worker_restarts)

    def _held_in_source(self) -> Held | None:
        return Held(self.source) if self._is_in_dataset and self.num_workers else None

    def _function(self) -> object:
        return None if self.num_workers else self.map_fn

    def _save(self) -> dict[str, Snapshot]:
        saved = super()._save() | {"clock": self._clock.save()}
        if self.num_workers:
            return saved
        # Without workers, `next` does not update `_committed`, for speed. So work out here what has been delivered.
        assert self._reader is not None
        position = self._reader.position
        ahead = self._committed.ahead
        delivered = max(position, self._committed.delivered)
        while delivered in ahead:
            delivered += 1
        later = tuple(other for other in ahead if other > delivered)
        return saved | {
            "source": snapshot_of(self.source),
            "taken_at": position,
            "delivered": delivered,
            "ahead": later,
            "ended": False,
        }

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._clock.restore(state, needs_seed=self.num_workers > 0)
        self._workers_in_order = deque()
        self._results = deque()
        self._last = None

    def _place(self, placement: Placement) -> None:
        super()._place(placement)
        self._clock.place(placement)


def Mapper(source: BaseNode[Any], map_fn: Callable[[Any], T]) -> ParallelMapper[T]:
    """Return a node that applies `map_fn` to each item when that item is asked for."""
    return ParallelMapper(source, map_fn, num_workers=0)


class Compose:
    """A function that applies `fns` from first to last. It can be pickled if they can."""

    def __init__(self, fns: Iterable[Callable[[Any], Any]]) -> None:
        self.fns = list(fns)

    def __call__(self, item: Any) -> Any:
        for function in self.fns:
            item = function(item)
        return item


class MapWorkers(NamedTuple):
    """Makes a `ParallelMapper`'s workers. They keep no state, so a dead one's items are just sent to a new one."""

    subject: Callable[[Any], Any]  # the `map_fn`; worker pools call the user's object `subject`
    size: int  # the number of workers
    seed: int

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        contexts = make_contexts(dict.fromkeys(numbers), self.size, self.seed, where, seeds_each_sample=True)
        for context in contexts.values():
            context.begin_epoch(0, self.seed)
        return [_MapWorker(self.subject, context, cancellation) for context in contexts.values()]


class _MapWorker:
    """Applies `map_fn` to the items of each `Task`. Its `indices` hold the items, and its `places` their positions.

    The generators are seeded from each item's position in the source, whichever worker gets it. An error costs only
    that item.
    """

    def __init__(self, map_fn: Callable[[Any], Any], context: WorkerContext, cancellation: Cancellation) -> None:
        self._map_fn = map_fn
        self._context = context
        self._cancellation = cancellation
        self._held = Held(map_fn)

    def handle(self, request: Request) -> Reply:
        assert isinstance(request, Task)
        results = self._context.run(self._map_all, request)
        return Reply(request.worker, results, len(results), warnings=(_HELD_DRAW,) if self._held.drawn() else ())

    def _map_all(self, task: Task) -> list[Any]:
        results = []
        for item, place in zip(task.indices, task.places or (), strict=True):
            if self._cancellation.requested:
                raise Cancelled
            self._context.seed_for("sample", place)
            try:
                results.append(self._map_fn(item))
            except DATA_ERRORS as error:
                results.append(Failure(error, f"while mapping {reprlib.repr(item)}", task.worker))
        return results


class Prefetcher(ReadAhead[T]):
    """Runs the nodes before it in a background thread, up to `prefetch_factor` items ahead.

    It copies the source's state once in `snapshot_frequency` items, or never if that is 0. A resume reads the items
    since the last copy again.

    In a `StatefulDataLoader`'s dataset, it does not read ahead if the nodes before it hold a random generator. That
    loader saves the generator after each batch, so no thread may be drawing from it. Give the loader workers instead.
    """

    _kind = "prefetcher"
    _GLOBAL_DRAW_WARNING = (
        "A node before a Prefetcher or PinMemory drew from a global random generator. The trainer shares those, "
        'so the draws will not resume exactly: make them in a ParallelMapper with method="process".'
    )

    def __init__(self, source: BaseNode[T], prefetch_factor: int, snapshot_frequency: int = 1) -> None:
        self.prefetch_factor = check_integer("prefetch_factor", prefetch_factor, least=1)
        super().__init__(source, snapshot_frequency, lookahead=self.prefetch_factor)
        self._finish: Callable[[Any], Any] | None = None  # applied to each item in the thread; `PinMemory` sets it

    def _fetch(self) -> Read:
        is_first = self._supervisor is None
        supervisor = self._supervisor or self._start_reading()
        _, reply = supervisor.collect(0)
        if reply.failure:
            raise reply.failure.take()
        if not is_first:
            supervisor.submit(_READ_ONE)
        elif self._is_threaded and self._must_keep_in_step():
            # Reading the first item created a random generator in the source, which the loader saves after each batch.
            # Stop the thread, so that later items are read only on demand.
            self._stop_workers()
        else:
            for _ in range(self.prefetch_factor):
                supervisor.submit(_READ_ONE)
        read: Read = reply.batch
        return read

    def _start_reading(self) -> Supervisor:
        """Start the worker, and ask it for only one item. `_fetch` asks for more once that one has come."""
        assert self._reader is not None
        self._is_threaded = not self._must_keep_in_step()
        worker = _ReadWorker(self._reader, self._finish, self._is_threaded)
        pool = ThreadPool(worker, 1, self._on_global_draw()) if self._is_threaded else InlinePool([worker])
        supervisor = self._start_workers(pool, 1)
        supervisor.submit(_READ_ONE)
        return supervisor

    def _must_keep_in_step(self) -> bool:
        """Whether reading ahead in a thread is unsafe, because a loader uses the source's generators between batches.

        A loader that runs this pipeline saves and sets any generators that the source holds. `Partitioned` also swaps
        the global generators and the worker info, as it runs several copies of the pipeline in turn.
        """
        context = running.context
        if context is None or context.private is None:
            return False
        if not context.is_partition and (generators := Held(self.source).found):
            context.say(Advice(_IN_STEP.format(min(generators).removeprefix("code/").partition(":")[0])))
            return True
        return context.is_partition


class PinMemory(Prefetcher[T]):
    """Copies the tensors of each item to pinned memory, in a background thread. With no accelerator it only warns."""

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
    """A `Prefetcher`'s only worker, which answers each request with the reader's next item.

    A pool gets its workers from a factory, so this class also has a factory's `size`, `subject` and `make`.
    """

    size = 1
    subject = None

    def __init__(self, reader: Reader, finish: Callable[[Any], Any] | None, is_threaded: bool) -> None:
        # A weak reference, so that dropping the pipeline stops the source's workers without a garbage collection.
        self._reader = weakref.ref(reader)
        self._finish = finish
        self._context = running.context
        self._is_threaded = is_threaded

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        return [self]

    def handle(self, request: Request) -> Reply:
        if self._is_threaded:
            # If the pipeline runs in a loader's worker, make this thread count as that worker for the source nodes.
            running.read_ahead_for(self._context)
        try:
            return Reply(request.worker, self._read(), samples=1)
        except DATA_ERRORS as error:
            return Reply(request.worker, failure=Failure(error, "while reading ahead", request.worker))

    def _read(self) -> Read | None:
        """Return the next item, error or end, or None if the `Prefetcher` is gone or has stopped using this reader."""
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
