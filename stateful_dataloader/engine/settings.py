"""What the engine is told: by the loader for each pass, and in turn what it tells each lane."""

from __future__ import annotations

from collections.abc import Callable
from multiprocessing.context import BaseContext
from typing import Any, Literal, NamedTuple

import torch

Interval = int | Literal["auto"] | None
Resume = Literal["auto", "state", "replay", "best_effort"]
WorkerMethod = Literal["multiprocessing", "thread"]
OnError = Literal["raise", "skip"]


class Settings(NamedTuple):
    """The loader's attributes of the same names, as they stood when a pass began."""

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
    snapshot_every_n_steps: Interval
    seed: int | None
    resume: Resume
    worker_method: WorkerMethod
    max_worker_restarts: int
    on_error: OnError
    device: torch.device | str | int | None

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, torch.utils.data.IterableDataset)


def unchanged(value: Any) -> Any:
    return value


class Recipe(NamedTuple):
    """All that a host needs to make lanes. Under `spawn` it is pickled."""

    dataset: Any
    is_stream: bool = False
    batched: bool = False  # `collate_fn` takes a list of samples, not one
    batch_size: int = 1  # of a stream
    drop_last: bool = False
    collate_fn: Callable[[Any], Any] = unchanged
    worker_init_fn: Callable[[int], None] | None = None
    workers: int = 0  # the number of lanes, or 0 for one that stands in for no worker
    base_seed: int = 0
    seeded: bool = False  # `seed=` was given
    rank: int = 0
    world_size: int = 1
    interval: Interval = "auto"
    resume: Resume = "auto"
    skip_errors: bool = False
    carries: bool = False  # the lanes outlive a pass, so what they end with matters
    role: str = "dataset"  # for messages
