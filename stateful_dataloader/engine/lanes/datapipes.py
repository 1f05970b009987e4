"""What torch's loader does for DataPipes alone: one shuffle seed for all ranks, and sharding."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings


def distributed_rank() -> tuple[int, int]:
    """This process's rank and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def agree_on(seed: int) -> int:
    if distributed_rank()[1] == 1:
        return seed
    shared = torch.tensor(seed)
    dist.broadcast(shared, src=0, group=_cpu_group(dist.group.WORLD))
    return int(shared)


@functools.lru_cache(maxsize=1)
def _cpu_group(world: object) -> Any:
    return dist.new_group(backend="gloo")


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


def shard_pipe(dataset: Any, worker: int, workers: int, rank: int, world_size: int) -> None:
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        graph_settings.apply_sharding(dataset, max(1, workers) * world_size, worker * world_size + rank)
