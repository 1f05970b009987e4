"""What the loader tells the engine."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

from ..introspection.probing import attribute
from ..ranks import Rank
from .adapter import AdapterTypes

Interval = int | Literal["auto"] | None
Resume = Literal["auto", "state", "replay", "best_effort"]
WorkerMethod = Literal["multiprocessing", "thread"]
OnError = Literal["raise", "skip"]

_MAX_WRAPPERS = 8  # around a sampler


class Partitions(NamedTuple):
    """A stream runs in this many copies over all ranks. Those of this rank are its logical workers."""

    copies: int
    rank: Rank
    pool_size: int  # the processes or threads that the user asked for


class Settings(NamedTuple):
    """The loader's arguments as they stood at one moment. An epoch keeps those that it started with."""

    # torch's:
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

    # Ours:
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

    # No arguments:
    adapters: AdapterTypes
    reported_length: int | None  # of a stream, if `len(loader)` has asked for it
    partitions: Partitions | None = None
    may_prefetch_more: bool = False  # `prefetch_factor` was left to us, though torch has filled it in

    @classmethod
    def of_samples(cls, stream: Any, convert: Callable[[Any], Any], adapters: AdapterTypes) -> Settings:
        """For reading a stream sample by sample, in this process and with no state."""
        unset: dict[str, Any] = dict.fromkeys(cls._fields)
        given = cls(**unset)._replace(dataset=stream, collate_fn=convert, adapters=adapters)
        return given._replace(num_workers=0, resume="replay", max_worker_restarts=0, threads_per_worker=1)

    @property
    def pool_size(self) -> int:
        """The most processes or threads to start."""
        return self.partitions.pool_size if self.partitions else self.num_workers

    @property
    def checks_itself(self) -> bool:
        """A resume makes a delivered batch again."""
        return self.resume != "state"

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def index_sampler(self) -> Any:
        """The one that gives each batch's indices."""
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    @property
    def samplers(self) -> dict[str, Any]:
        """That one and those that it wraps, by the names that they are saved under. The innermost is first."""
        return samplers_in(self.index_sampler)


def samplers_in(outermost: Any) -> dict[str, Any]:
    chain: list[Any] = []
    link = outermost
    while link is not None and len(chain) < _MAX_WRAPPERS:
        chain.insert(0, link)
        inner = attribute(link, "batch_sampler")
        link = attribute(link, "sampler") if inner is None else inner
    return {f"sampler_wrapper_{depth}" if depth else "sampler": link for depth, link in enumerate(chain)}
