"""The collectives of this package, on a group that nothing else uses.

Collectives on one group must come in the same order on every rank. `dcp.async_save` runs its own in a thread, so ours
would meet them in an order of chance, and hang.
"""

from __future__ import annotations

import pickle
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .. import torch_private

_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


class OwnGroup:
    """It has the members of `group`, which all make it at the same point. None stands for all processes."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        group = group or dist.group.WORLD
        assert group is not None
        backends = dist.get_backend_config(group)
        self._device = device_for(group, backends)
        if "cpu:gloo" in backends and group not in _groups:
            _groups[group] = torch_private.new_gloo_group_like(group)
        # `async_save` refuses a group that has only NCCL, so that one can be shared.
        self._group = _groups.get(group, group)

    def reduce(self, numbers: list[int], operation: Any = dist.ReduceOp.SUM) -> list[int]:
        tensor = torch.tensor(numbers, device=self._device)
        options = dist.AllreduceOptions()
        options.reduceOp = operation
        self._group.allreduce([tensor], options).wait()
        return tensor.tolist()

    def gather(self, value: object) -> list[Any]:
        """Every member's value on the first, and an empty list on the others."""
        data = pickle.dumps(value)
        [size] = self.reduce([len(data)], dist.ReduceOp.MAX)
        own = self._as_tensor(data.ljust(size))  # A pickle says where it ends.
        gathered = [torch.empty_like(own) for _ in range(self._group.size())] if self._group.rank() == 0 else []
        self._group.gather([gathered] if gathered else [], [own], dist.GatherOptions()).wait()
        return list(map(_unpickled, gathered))

    def broadcast(self, value: object) -> Any:
        """The first member's value."""
        data = pickle.dumps(value) if self._group.rank() == 0 else b""
        [size] = self.reduce([len(data)])
        tensor = self._as_tensor(data.ljust(size))
        self._group.broadcast([tensor], dist.BroadcastOptions()).wait()
        return _unpickled(tensor)

    def _as_tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)


def device_for(group: Any, backends: str) -> torch.device | None:
    """Under NCCL a program may bind the group to its GPU, and leave the current device at 0 on every rank."""
    if "cpu:" in backends:
        return torch.device("cpu")
    bound: torch.device | None = group.bound_device_id
    return bound or torch.accelerator.current_accelerator()


def _unpickled(tensor: torch.Tensor) -> Any:
    return pickle.loads(tensor.cpu().numpy().tobytes())
