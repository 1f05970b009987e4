"""Finds the data-parallel ranks in a process group or a device mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..ranks import Rank, process_rank

if TYPE_CHECKING:
    Group: TypeAlias = dist.ProcessGroup | DeviceMesh | None


def data_parallel_rank(group: Group = None, dim: str | Sequence[str] | None = None) -> Rank:
    """This process's rank among those that read different data, and their number: 0 and 1 in a single process.

    Peers that hold parts of one model must read the same data. So give these two to the stream or the sampler, and
    `seed` to the loader for the same augmentations.

    Args:
        group: A process group or a device mesh. By default, all processes.
        dim: The mesh's data-parallel dimension, such as "dp", or several, such as ("replicate", "shard").
    """
    if dim is None:
        members = process_group(group)
        if members is None:
            return process_rank()
        return Rank(dist.get_rank(members), dist.get_world_size(members))
    if not isinstance(group, DeviceMesh):
        raise TypeError(f"dim={dim!r} names a dimension of a DeviceMesh, but group is a {type(group).__name__}")
    names = [dim] if isinstance(dim, str) else list(dim)
    if not names or len(set(names)) < len(names) or not set(names) <= set(group.mesh_dim_names or ()):
        raise ValueError(f"dim must name dimensions of the mesh, {group.mesh_dim_names}, once each, got {dim!r}")
    rank = 0
    world_size = 1
    for name in names:
        along = data_parallel_rank(group.get_group(name))
        rank = rank * along.world_size + along.rank
        world_size = world_size * along.world_size
    return Rank(rank, world_size)


def process_group(group: Group) -> dist.ProcessGroup | None:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"the mesh has {group.ndim} dimensions, {group.mesh_dim_names}, and which is data-parallel "
                'cannot be guessed. Pass that one alone, as in mesh["dp"]'
            )
        return group.get_group()
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a DeviceMesh, or a process group that this process is in, got {group!r}")
    return group
