"""torch's DataPipes."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from ..engine.adapter import StateAdapter
from ..ranks import Rank, process_rank


class DataPipesAdapter(StateAdapter):
    """Treats DataPipes as torch's loader does: shards them by worker and rank, and gives all ranks one shuffle seed."""

    def is_sharded_by_loader(self) -> bool:
        return isinstance(self._target, IterDataPipe)

    def shard(self, worker: int, num_workers: int, rank: Rank) -> None:
        pipe: Any = self._target
        if isinstance(self._target, IterDataPipe | MapDataPipe):
            count = max(1, num_workers) * rank.world_size
            graph_settings.apply_sharding(pipe, count, worker * rank.world_size + rank.rank)

    def agree_on_seed(self, seed: int) -> int:
        if not self.is_sharded_by_loader() or process_rank().world_size == 1:
            return seed
        shared = torch.tensor(seed)
        dist.broadcast(shared, src=0, group=_cpu_group(dist.group.WORLD))
        return int(shared)

    def apply_seed(self, seed: int) -> None:
        if self.is_sharded_by_loader():
            graph_settings.apply_random_seed(self._target, torch.Generator().manual_seed(seed))


@functools.lru_cache(maxsize=1)
def _cpu_group(world: object) -> Any:
    """Return a gloo group of all ranks. `world` is only a cache key: a new default group needs a new gloo group."""
    return dist.new_group(backend="gloo")
