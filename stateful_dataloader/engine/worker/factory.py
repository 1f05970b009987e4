"""Makes workers for each place where they can run: a process, a thread, or the trainer's own thread.

A worker process has its own dataset, from the fork or a pickle. Threads, and several workers in one process, need deep
copies if reading changes the dataset. Most of this file decides who gets a copy.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ... import torch_private
from ...checkpoint.generators import WorkerGenerators
from ...errors import SaveTimeMessage
from ...protocols import is_stateful
from ..adapter import AdapterTypes
from ..messages import Reply, Request
from ..pools import Cancellation, Handler, Where
from ..rng.main import MainRng
from ..user_state.copies import copy_of
from ..user_state.search import InheritedSearch
from ..user_state.state import UserState, WaitingLoad
from .batch_maker import BatchMaker
from .config import WorkerConfig
from .context import WorkerContext, make_contexts
from .shard_context import share_among_copies
from .worker import Worker

_DUPLICATED = (
    "every thread worker would yield the whole stream, because the dataset never asked which worker it is. "
    "Shard it with stateful_dataloader.get_worker_info(): torch's function is per process and returns None here"
)
_SHARED_PARTS = (
    "Thread workers share the dataset's stateful parts, because it cannot be copied. A resume is exact only if those "
    "do not change as they are read. Make locks and open files on first use, or define __deepcopy__."
)


def make_local_worker(
    config: WorkerConfig, user: UserState, rng: MainRng, maker_class: type[BatchMaker] = BatchMaker
) -> Worker:
    """Return a worker that runs in the main process, on the user's own dataset or sampler and not on a copy."""
    own = WorkerGenerators() if config.seeded else None
    context = WorkerContext(own, is_borrowed=True, seeds_each_sample=config.seeds_each_sample, main=rng)
    return Worker(0, config, user, context, Cancellation(), False, maker_class)


class WorkerFactory(NamedTuple):
    """Makes a pool's workers where they will run. Each gets a copy of the dataset if reading changes it."""

    config: WorkerConfig
    subject: Any  # the dataset
    adapters: AdapterTypes
    waiting_load: WaitingLoad | None  # a state that was loaded into the dataset and not used yet; copies inherit it
    has_state: bool  # whether the dataset, or an object inside it, has a `state_dict()`
    copies_collate_fn: bool  # whether `collate_fn` holds state or generators, and so is copied with the dataset
    search: InheritedSearch  # the generators and stateful objects already found in the dataset; a fork can reuse it
    maker_class: type[BatchMaker]

    @property
    def size(self) -> int:
        return self.config.num_workers

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        """Return the workers with these `numbers`, which all run in the calling process or thread."""
        config = self.config
        # A worker numbered `num_workers` or higher is an extra one, started under `max_workers`. Its
        # `get_worker_info()` reports `max_workers` as the number of workers, so that `id < num_workers` still holds.
        if numbers[0] >= config.num_workers:
            config = config._replace(num_workers=config.max_workers or 0)
        objects = {number: self._objects_for(where, is_first=number == numbers[0]) for number in numbers}
        datasets = {config.shown_id(number): dataset for number, (dataset, _) in objects.items()}
        shared = self._generators_of_the_trainer() if where is Where.THREAD else []
        contexts = make_contexts(
            datasets,
            config.shown_workers,
            config.base_seed,
            where,
            config.seeds_each_sample,
            bool(config.partitions),
            config.max_workers is not None,
        )
        if config.partitions:
            share_among_copies(contexts.values())
            if where is Where.PROCESS:
                torch_private.set_worker_info(contexts[min(contexts)].torch_info)
        handlers: list[Handler] = []
        for number, (dataset, collate_fn) in objects.items():
            context = contexts[config.shown_id(number)]
            is_shared = where is Where.THREAD and dataset is self.subject
            user = UserState(dataset, config.role, self.adapters, self.waiting_load, is_shared)
            if where is Where.PROCESS and user.target is self.subject and self.search.search is not None:
                user.search.take_over(self.search.search)
            else:
                user.search_in(collate_fn, outside=shared)
            own_config = config._replace(collate_fn=collate_fn)
            worker = Worker(number, own_config, user, context, cancellation, where is Where.PROCESS, self.maker_class)
            if is_shared and self.has_state:
                context.say(SaveTimeMessage(_SHARED_PARTS))
            has_other_threads = where is Where.THREAD and config.is_stream and config.shown_workers > 1
            must_shard = has_other_threads and not user.adapters.is_sharded_by_loader()
            handlers.append(_ShardingCheck(worker, context) if must_shard else worker)
        return handlers

    def _objects_for(self, where: Where, is_first: bool) -> tuple[Any, Any]:
        """Return one worker's dataset and `collate_fn`, copied if the worker cannot share them.

        A worker process already has a copy of both. Its first worker uses that, and any others get further copies.
        """
        if self.config.partitions and (where is Where.INLINE or not is_first):
            return self._copies("a partitioned stream runs several times in one process")
        if where is Where.INLINE:
            return self._copies("the saved workers finish their epoch in the main process")
        if where is Where.PROCESS and not is_first:
            return self._copies("several saved workers finish their epoch in one process")
        if where is Where.THREAD and (self.config.is_stream or self.has_state):
            try:
                return self._copies("thread workers each keep their own place in the data")
            except TypeError:
                if self.config.is_stream or is_stateful(self.subject):
                    raise
        return self.subject, self.config.collate_fn

    def _copies(self, reason: str) -> tuple[Any, Any]:
        """Return a copy of the dataset, and its `collate_fn`. `reason` opens the error message if copying fails."""
        collate_fn = self.config.collate_fn
        if self.copies_collate_fn:
            # Copied together, since one may refer to the other.
            dataset, collate_fn = _copy((self.subject, collate_fn), reason)
            return dataset, collate_fn
        return _copy(self.subject, reason), collate_fn

    def _generators_of_the_trainer(self) -> list[object]:
        """Return the generators that the trainer's own dataset and `collate_fn` hold.

        Thread workers do not save these generators: all the threads draw from them at once, so none could restore them.
        """
        user = UserState(self.subject, self.config.role, self.adapters)
        user.search_in(self.config.collate_fn)
        return list(user.search.findings.generators.values())


class _ShardingCheck:
    """Wraps a thread worker, and raises if its stream yields a batch without having asked which worker it is.

    torch's `get_worker_info()` returns None in a thread, so a stream that shards by it would repeat all the data.
    """

    def __init__(self, worker: Worker, context: WorkerContext) -> None:
        self._worker = worker
        self._context = context

    def handle(self, request: Request) -> Reply:
        reply = self._worker.handle(request)
        if reply.samples and not self._context.info_was_read:
            raise RuntimeError(_DUPLICATED)
        return reply


def _copy(dataset: Any, reason: str) -> Any:
    try:
        return copy_of(dataset)
    except Exception as error:
        raise TypeError(
            f"{reason}, so each needs its own copy of the dataset, but copy.deepcopy raised {error!r}. "
            "Open files and make locks on first use instead of in __init__, or define __deepcopy__"
        ) from error
