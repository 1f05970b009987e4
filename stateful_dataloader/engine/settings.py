"""`Settings`: the loader's arguments, as the immutable record that the engine works from."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

from ..introspection.probing import attribute
from ..ranks import Rank
from .adapter import AdapterTypes

MAX_FAILURES_IN_A_ROW = 100  # of samples, under `on_error="skip"`

Interval = int | Literal["auto"] | None
Resume = Literal["auto", "state", "replay", "best_effort"]
WorkerMethod = Literal["multiprocessing", "thread"]
OnError = Literal["raise", "skip"]

_MAX_WRAPPERS = 8  # the longest chain of samplers inside each other that is followed


class Partitions(NamedTuple):
    """How a `Partitioned` stream is split. Each of this rank's copies is a worker, and several may share a process."""

    copies: int  # the number of copies of the stream, over all ranks
    rank: Rank
    pool_size: int  # the user's `num_workers`: how many processes or threads run this rank's copies


class Settings(NamedTuple):
    """The loader's arguments at one moment. An epoch keeps the settings that it started with."""

    # The arguments of torch's loader:
    dataset: Any
    batch_size: int | None
    sampler: Any
    batch_sampler: Any
    num_workers: int
    collate_fn: Callable[[Any], Any]
    pin_memory: bool
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: BaseContext | None
    generator: torch.Generator | None
    prefetch_factor: int | None
    persistent_workers: bool
    pin_memory_device: str
    in_order: bool

    # The arguments that this package adds:
    snapshot_every_n_steps: Interval
    seed: int | None
    resume: Resume
    worker_method: WorkerMethod
    max_worker_restarts: int
    on_error: OnError
    device: torch.device | str | int | None
    threads_per_worker: int
    max_workers: int | None
    stall_timeout: float | None

    # Filled in by the loader:
    adapters: AdapterTypes  # the classes that handle other libraries' datasets
    reported_length: int | None  # the length that `len(loader)` has reported for a stream, if it was called
    partitions: Partitions | None = None
    may_prefetch_more: bool = False  # The user gave no `prefetch_factor`, so the loader may exceed the default of 2.

    @classmethod
    def for_single_samples(cls, stream: Any, convert: Callable[[Any], Any], adapters: AdapterTypes) -> Settings:
        """Return settings that read `stream` one sample at a time in this process, without checkpoints."""
        unset: dict[str, Any] = dict.fromkeys(cls._fields)
        given = cls(**unset)._replace(dataset=stream, collate_fn=convert, adapters=adapters)
        return given._replace(num_workers=0, resume="replay", max_worker_restarts=0, threads_per_worker=1)

    @property
    def pool_size(self) -> int:
        """The most processes or threads to start."""
        return self.partitions.pool_size if self.partitions else self.num_workers

    @property
    def checks_itself(self) -> bool:
        """Whether a resume makes an already delivered batch again, to compare it with the saved run's."""
        return self.resume != "state"

    @property
    def worker_options(self) -> tuple[object, ...]:
        """The arguments added by this package that take effect only when the workers and their pool are started."""
        snapshots = self.snapshot_every_n_steps, self.resume
        faults = self.on_error, self.max_worker_restarts, self.stall_timeout
        return *snapshots, *faults, self.worker_method, self.threads_per_worker, self.max_workers

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def index_sampler(self) -> Any:
        """The sampler that gives each batch's indices: the batch sampler if there is one."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def samplers(self) -> dict[str, Any]:
        """`index_sampler` and the samplers that it wraps, innermost first, by the names that they are saved under."""
        return samplers_in(self.index_sampler)


def samplers_in(outermost: Any) -> dict[str, Any]:
    """Return `outermost` and the samplers that it wraps. The innermost is "sampler", the next "sampler_wrapper_1"."""
    chain: list[Any] = []
    link = outermost
    while link is not None and len(chain) < _MAX_WRAPPERS:
        chain.insert(0, link)
        inner = attribute(link, "batch_sampler")
        link = attribute(link, "sampler") if inner is None else inner
    return {f"sampler_wrapper_{depth}" if depth else "sampler": link for depth, link in enumerate(chain)}
