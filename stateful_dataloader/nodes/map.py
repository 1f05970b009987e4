"""Applies a function to each item: inline, or on the loader's pools of threads and processes."""

from __future__ import annotations

import multiprocessing
import reprlib
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal

from ..engine.failure import Failure
from ..engine.messages import END, Task
from ..engine.pools import Pool, Supervisor, ThreadPool, start_processes
from ..errors import check_integer
from ..ranks import launched_rank
from .ahead import Committed, Read, ReadAhead
from .base import BaseNode, State, T
from .map_worker import MapWorkers
from .snapshots import Snapshot
from .stage import Clock, Placement, call, snapshot_of


class ParallelMapper(ReadAhead[T]):
    """`map_fn` of each item, computed by `num_workers` threads or processes, or inline if that is 0.

    The source is read in the thread that calls `next()`, so if that is slow, add a `Prefetcher`. A state loads on any
    number of workers, and with the arguments below changed.

    Args:
        in_order: If False, results may come as soon as they are ready. That has no effect where a later step resumes
            by reading items again: in a loader's dataset, after a `Mixture`, or before a node that has `prebatch`,
            `in_order=False` or a `snapshot_frequency` other than 1.
        method: "thread", or "process", which needs picklable items and results.
        multiprocessing_context: "fork", "spawn" or "forkserver".
        max_concurrent: How many tasks may be read and not yet delivered. The default is two for each worker.
        snapshot_frequency: How many tasks lie between two snapshots of the source; 0 for none.
        prebatch: How many items make one task. More than one pays when items are cheap.
        seed: With the rank, the epoch and an item's position, seeds a process's three global generators for that
            item, or a thread's `get_worker_info().generator`. The default is drawn once from torch's generator.
        max_worker_restarts: How often a dead process is replaced for one task.
    """

    _workers_in_order: deque[int]  # of the tasks in flight
    _results: deque[Read]  # of the task being delivered
    _last: Read | None  # the source's end or error, which waits for all that came before it
    _kind = "mapper"
    _IDLE = ReadAhead._IDLE | {"_results": None, "_last": None}
    _GLOBAL_DRAW = (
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
        self._window = 2 * self.num_workers
        if max_concurrent is not None and num_workers:
            self._window = check_integer("max_concurrent", max_concurrent, least=1)
        context = multiprocessing_context if method == "process" else None
        self._context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self._clock = Clock(seed)
        super().__init__(source, snapshot_frequency, self._window * self._task_size, stride=self._task_size)
        if num_workers and not in_order:
            self._demand_order()

    def next(self) -> T:
        self._clock.start()
        if self.num_workers:
            return super().next()
        assert self._reader is not None
        return call(self.map_fn, self._reader.read_plainly())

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
        assert self._reader is not None
        while self._last is None and len(self._workers_in_order) < self._window:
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
        assert self._supervisor is not None
        awaited = self._workers_in_order[0] if self.in_order or self._keeps_order else None
        task, reply = self._supervisor.collect(awaited)
        self._workers_in_order.remove(task.worker)
        if reply.failure:  # The task could not travel, which costs each of its items, as their own errors would.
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
        rank = 0 if self._placement else launched_rank().rank  # A placed clock's seed differs by rank already.
        seed = self._clock.key(rank)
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

    def _save(self) -> dict[str, Snapshot]:
        saved = super()._save() | {"clock": self._clock.save()}
        if self.num_workers:
            return saved
        assert self._reader is not None
        position = self._reader.position
        ahead = self._committed.ahead
        delivered = max(position, self._committed.delivered)
        while delivered in ahead:
            delivered += 1
        later = tuple(other for other in ahead if other > delivered)
        return saved | Committed(snapshot_of(self.source), position, delivered, later)._asdict()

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
    """`map_fn` of each item, computed when the item is asked for."""
    return ParallelMapper(source, map_fn, num_workers=0)


class Compose:
    """One function that applies `fns` from first to last. It pickles if they do."""

    def __init__(self, fns: Iterable[Callable[[Any], Any]]) -> None:
        self.fns = list(fns)

    def __call__(self, item: Any) -> Any:
        for function in self.fns:
            item = function(item)
        return item
