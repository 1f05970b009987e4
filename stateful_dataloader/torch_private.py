"""Every private torch name that the package uses, so that a torch upgrade has one place to break."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import collate, pin_memory, signal_handling, worker


def make_worker_info(id: int, num_workers: int, seed: int, dataset: object) -> Any:
    """Build what `torch.utils.data.get_worker_info()` returns."""
    build: Any = worker.WorkerInfo
    return build(id=id, num_workers=num_workers, seed=seed, dataset=dataset)


def set_worker_info(info: Any) -> None:
    worker._worker_info = info


def collate_functions() -> dict[Any, Callable[..., Any]]:
    """The registry that `default_collate` reads: documented, though it lives in a private module."""
    return collate.default_collate_fn_map


def is_stock_collate(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", None) == collate.__name__


def pin(batch: Any) -> Any:
    """Pin a batch by torch's rules, which honour a batch's own `pin_memory()` method."""
    return pin_memory.pin_memory(batch)


def report_fatal_signals() -> None:
    """Have a worker print a line when it hits a segmentation fault or a bus error."""
    handlers: Any = signal_handling
    handlers._set_worker_signal_handlers()


profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
