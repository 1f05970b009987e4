"""Makes workers for each of the places where they can run."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from ...checkpoint.generators import WorkerGenerators
from ...protocols import is_stateful
from ..adapter import AdapterTypes
from ..messages import Reply, Request
from ..pools import Cancellation, Handler, Where
from ..program_generators import ProgramGenerators
from .config import WorkerConfig
from .context import WorkerContext, make_contexts
from .user_state import UserState, WaitingLoad
from .worker import Worker

_DUPLICATED = (
    "every thread worker would yield the whole stream, because the dataset never asked which worker it is. "
    "Shard it with stateful_dataloader.get_worker_info(): torch's function is per process and returns None here"
)


def make_local_worker(config: WorkerConfig, user: UserState, program: ProgramGenerators) -> Worker:
    """A worker in the main process, on the user's own object and not on a copy."""
    own = WorkerGenerators() if config.seeded else None
    context = WorkerContext(own, is_borrowed=True, seeds_each_sample=config.seeds_each_sample, program=program)
    return Worker(0, config, user, context, Cancellation(), in_own_process=False)


class WorkerFactory(NamedTuple):
    """Every worker that it makes has a dataset that no other worker's place in the data can disturb."""

    config: WorkerConfig
    subject: Any  # the dataset
    adapters: AdapterTypes
    waiting_load: WaitingLoad | None  # which each copy inherits

    @property
    def size(self) -> int:
        return self.config.num_workers

    def make(self, numbers: range, where: Where, cancellation: Cancellation) -> list[Handler]:
        config = self.config
        datasets = {number: self._dataset_for(where, is_first=number == numbers[0]) for number in numbers}
        contexts = make_contexts(datasets, config.num_workers, config.base_seed, where, config.seeds_each_sample)
        handlers: list[Handler] = []
        for number, context in contexts.items():
            is_shared = where is Where.THREAD and datasets[number] is self.subject
            user = UserState(datasets[number], config.role, self.adapters, self.waiting_load, is_shared)
            worker = Worker(number, config, user, context, cancellation, in_own_process=where is Where.PROCESS)
            has_rivals = where is Where.THREAD and config.is_stream and config.num_workers > 1
            must_shard = has_rivals and not user.adapters.is_sharded_by_loader()
            handlers.append(_MustShard(worker, context) if must_shard else worker)
        return handlers

    def _dataset_for(self, where: Where, is_first: bool) -> Any:
        dataset = self.subject
        if where is Where.INLINE:
            return _copy(dataset, "the saved workers finish their epoch in the main process")
        if where is Where.PROCESS and not is_first:
            return _copy(dataset, "several saved workers finish their epoch in one process")
        if where is Where.THREAD and (self.config.is_stream or is_stateful(dataset)):
            return _copy(dataset, "thread workers each keep their own place in the data")
        return dataset


class _MustShard:
    """A thread worker that gives no batch unless its stream has asked which worker it is."""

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
        return copy.deepcopy(dataset)
    except Exception as error:
        raise TypeError(
            f"{reason}, so each needs its own copy of the dataset, but copy.deepcopy raised {error!r}. "
            "Open files and make locks on first use instead of in __init__, or define __deepcopy__"
        ) from error
