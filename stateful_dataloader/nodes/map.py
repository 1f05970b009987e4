"""Applies a function to each item: inline, or on the loader's pools of threads and processes."""

from __future__ import annotations

import multiprocessing
import reprlib
from collections import deque
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal

from ..engine.crew import Crew
from ..engine.hosts import Pool, ThreadPool, start_processes
from ..engine.lanes.failure import Failure
from ..engine.lanes.worker_info import running
from ..engine.messages import Task
from ..engine.settings import Recipe
from .ahead import END, Ledger, Read, ReadAhead
from .base import BaseNode, State, T
from .snapshots import Snapshot
from .stage import Clock, Placement, at_least, call, process_rank, snapshot_of


class ParallelMapper(ReadAhead[T]):
    """`map_fn` of each item, computed by `num_workers` threads or processes, or inline if that is 0.

    Args:
        in_order: If False, results may come as soon as they are ready.
        max_concurrent: How many tasks may be read and not yet delivered. The default is two for each worker.
        snapshot_frequency: How many tasks lie between two snapshots of the source; 0 for none.
        prebatch: How many items make one task. More than one pays when items are cheap.
        seed: With the rank, the pass and an item's position, seeds a process's three global generators for that
            item, or a thread's `get_worker_info().generator`. The default is drawn once from torch's generator.
        max_worker_restarts: How often a dead process is replaced for one task.
    """

    _lanes_in_order: deque[int]  # of the tasks in flight
    _results: deque[Read]  # of the task being delivered
    _last: Read | None  # the source's end or error, which waits for all that came before it
    _kind = "mapper"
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
        self.map_fn, self.num_workers = map_fn, at_least(0, "num_workers", num_workers)
        self.in_order, self.method, self.multiprocessing_context = in_order, method, multiprocessing_context
        self.max_concurrent, self.prebatch, self.seed = max_concurrent, prebatch, seed
        self.max_worker_restarts = at_least(0, "max_worker_restarts", max_worker_restarts)
        self._task_size = 1 if prebatch is None else at_least(1, "prebatch", prebatch)
        self._window = 2 * self.num_workers
        if max_concurrent is not None and num_workers:
            self._window = at_least(1, "max_concurrent", max_concurrent)
        context = multiprocessing_context if method == "process" else None
        self._context = multiprocessing.get_context(context) if isinstance(context, str) else context
        self._clock = Clock(seed)
        super().__init__(source, snapshot_frequency, self._window * self._task_size, stride=self._task_size)
        if num_workers and not in_order:
            self._demand_order()

    def next(self) -> T:
        self._clock.started = True
        if self.num_workers:
            return super().next()
        reader = self._reader
        assert reader is not None
        if self._ledger.delivered or self._ledger.ahead:  # The state may be from workers, which read ahead.
            reader.skip_delivered()
        try:
            item = next(self.source)
        except StopIteration:
            raise
        except Exception:
            reader.position += 1
            raise
        reader.position += 1
        return call(self.map_fn, item)

    def _fetch(self) -> Read:
        if not self._results:
            self._fill()
            if not self._lanes_in_order:
                last, self._last = self._last, None
                assert last is not None
                return last
            self._collect()
        result = self._results.popleft()
        if not self._results:
            self._fill()
        return result

    def _fill(self) -> None:
        assert self._reader is not None
        while self._last is None and len(self._lanes_in_order) < self._window:
            items, places = [], []
            for _ in range(self._task_size):
                read = self._reader.read()
                if read.item is END or read.error is not None:
                    self._last = read
                    break
                items.append(read.item)
                places.append(read.position)
            if items:
                crew = self._crew or self._hire()
                loads = list(map(len, crew.owed))
                lane = loads.index(min(loads))
                self._submit(crew, Task(lane, items, places))
                self._lanes_in_order.append(lane)

    def _submit(self, crew: Crew, task: Task) -> None:
        try:
            crew.submit(task)
        except Exception as error:
            raise TypeError(
                f"cannot send {reprlib.repr(task.indices)} to a worker process: {error!r}. "
                'Items must be picklable; otherwise use method="thread"'
            ) from error

    def _collect(self) -> None:
        assert self._crew is not None
        task, reply = self._crew.collect(self._lanes_in_order[0] if self.in_order or self._keeps_order else None)
        self._lanes_in_order.remove(task.lane)
        if reply.failure:  # The task could not travel, which costs each of its items, as their own errors would.
            error = reply.failure.take()
            self._results += [Read(position, None, error) for position in task.places or ()]
            return
        for position, result in zip(task.places or (), reply.batch, strict=True):
            failed = type(result) is Failure
            self._results.append(Read(position, None, result.take()) if failed else Read(position, result))

    def _hire(self) -> Crew:
        workers, seed = self.num_workers, self._clock.key(0 if self._placement else process_rank()[0])
        recipe = Recipe(_Mapping(self.map_fn), batched=True, workers=workers, base_seed=seed, seeded=True)
        pool: Pool
        if self.method == "thread":
            pool = ThreadPool(recipe, workers, self._draw_warning())
        elif multiprocessing.current_process().daemon:
            raise RuntimeError(
                'a ParallelMapper with method="process" cannot run in a loader\'s worker, which may not start '
                "processes. Use a Mapper there, since the loader's workers already run in parallel"
            )
        else:
            pool = start_processes(recipe, workers, self._context)
        return self._start_workers(pool, workers, self.max_worker_restarts, seed)

    def _save(self) -> dict[str, Snapshot]:
        saved = super()._save() | {"clock": self._clock.save()}
        if self.num_workers:
            return saved
        assert self._reader is not None
        position, ahead = self._reader.position, self._ledger.ahead
        delivered = max(position, self._ledger.delivered)
        while delivered in ahead:
            delivered += 1
        later = tuple(other for other in ahead if other > delivered)
        return saved | Ledger(snapshot_of(self.source), position, delivered, later)._asdict()

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        self._clock.restore(state, needs_seed=self.num_workers > 0)
        self._lanes_in_order, self._results, self._last = deque(), deque(), None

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


class _Mapping:
    """A dataset, for the pool, whose indices are the items. An error costs its item, and not the whole task."""

    def __init__(self, map_fn: Callable[[Any], Any]) -> None:
        self._map_fn = map_fn

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._map_fn(item)
        except Exception as error:
            worker = running.lane and running.lane.info
            return Failure(error, f"while mapping {reprlib.repr(item)}", worker.id if worker else None)
