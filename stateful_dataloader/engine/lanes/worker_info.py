"""What a dataset can learn about the lane that is running it."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class WorkerInfo:
    """torch's fields, and a generator that belongs to this worker alone and is part of the state."""

    id: int
    num_workers: int
    seed: int
    dataset: Any
    generator: torch.Generator


@dataclass(slots=True)
class LaneContext:
    info: WorkerInfo | None = None
    epoch: int = 0  # the loader's
    seed: int = 0  # of this pass: the same on all ranks under `seed=`, and otherwise this rank's base seed
    info_was_read: bool = False
    best_effort: bool = False


class _Running(threading.local):
    lane: LaneContext | None = None
    reads_ahead = False  # for a pipeline, while the thread that owns the generators goes on drawing from them


running = _Running()


def get_worker_info() -> WorkerInfo | None:
    """Like `torch.utils.data.get_worker_info()`, and right in thread workers too."""
    lane = running.lane
    if lane is not None and lane.info is not None:
        lane.info_was_read = True
        return lane.info
    info = torch.utils.data.get_worker_info()
    if info is None:
        return None
    return WorkerInfo(info.id, info.num_workers, info.seed, info.dataset, torch.default_generator)
