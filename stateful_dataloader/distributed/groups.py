"""Process groups: finding the data-parallel rank in one, and running this package's collectives on one."""

from __future__ import annotations

import pickle
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .. import torch_private
from ..ranks import Rank, process_rank

if TYPE_CHECKING:
    Group: TypeAlias = dist.ProcessGroup | DeviceMesh | None

# For each of the user's groups, the gloo group with the same members that `Collectives` has made.
_private_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def data_parallel_rank(group: Group = None, dim: str | Sequence[str] | None = None) -> Rank:
    """Return `(rank, world_size)` among the processes that read different data. In a single process that is (0, 1).

    Under tensor or pipeline parallelism, processes that hold parts of one model must read the same data. So pass these
    two numbers to the stream or the sampler, and pass `seed` to the loader so that the augmentations match too.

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
    """Check a `group` argument, and turn a one-dimensional mesh into its process group. None means all processes."""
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


class Collectives:
    """Runs collectives among the members of a process group, without disturbing the user's own on that group.

    Collectives on one group must come in the same order on every rank. `dcp.async_save` runs its collectives in a
    thread, so on a shared group ours would interleave with them differently on each rank, and hang. Ours therefore run
    on a separate gloo group with the same members.

    Making that group is itself a collective, so all members must construct this object at the same point. A `group` of
    None means all processes.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        group = group or dist.group.WORLD
        assert group is not None
        backends = dist.get_backend_config(group)
        self._device = collective_device(group, backends)
        if "cpu:gloo" in backends and group not in _private_groups:
            _private_groups[group] = torch_private.new_gloo_group_like(group)
        # Without a gloo backend, use the user's group itself. That is safe, since `async_save` refuses such a group.
        self._group = _private_groups.get(group, group)

    def reduce(self, numbers: list[int], operation: Any = dist.ReduceOp.SUM) -> list[int]:
        """All-reduce each of `numbers`, and return the results."""
        tensor = torch.tensor(numbers, device=self._device)
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        self._group.allreduce([tensor], options).wait()
        return tensor.tolist()

    def gather(self, value: object) -> list[Any]:
        """Return every member's `value` on the group's rank 0, and an empty list on the other ranks."""
        data = pickle.dumps(value)
        [size] = self.reduce([len(data)], dist.ReduceOp.MAX)
        own = self._as_tensor(data.ljust(size))  # Sizes must be equal, and unpickling ignores the padding.
        gathered = [torch.empty_like(own) for _ in range(self._group.size())] if self._group.rank() == 0 else []
        self._group.gather([gathered] if gathered else [], [own], dist.GatherOptions()).wait()
        return list(map(_unpickled, gathered))

    def broadcast(self, value: object) -> Any:
        """Return the `value` of the group's rank 0 on every member."""
        data = pickle.dumps(value) if self._group.rank() == 0 else b""
        [size] = self.reduce([len(data)])
        tensor = self._as_tensor(data.ljust(size))
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return _unpickled(tensor)

    def _as_tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)


def collective_device(group: Any, backends: str) -> torch.device | None:
    """Return the device on which the tensors of a collective on `group` must be.

    Under NCCL the group's bound device comes first, because a script may bind the group to its GPU and leave the
    current device at 0 on every rank.
    """
    if "cpu:" in backends:
        return torch.device("cpu")
    bound: torch.device | None = group.bound_device_id
    return bound or torch.accelerator.current_accelerator()


def _unpickled(tensor: torch.Tensor) -> Any:
    return pickle.loads(tensor.cpu().numpy().tobytes())
