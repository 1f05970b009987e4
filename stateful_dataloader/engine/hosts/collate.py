"""Has `default_collate` stack straight into the arena, in a worker process only.

Left alone, it makes a new shared-memory file for every tensor of every batch. Changing its registry also
speeds up users' collate functions that call it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import torch_private
from ...transport.arena import MIN_SHARED_BYTES, Arena


def collate_into(arena: Arena) -> None:
    registry = torch_private.collate_functions()
    stock = registry[torch.Tensor]
    if not torch_private.is_stock_collate(stock):
        return

    def stack(tensors: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        if first.is_nested or first.layout is not torch.strided:
            return stock(tensors, collate_fn_map=collate_fn_map)  # for its error
        parts: Any = tensors
        if type(first) is not torch.Tensor or not first.is_cpu or first.requires_grad or first.is_quantized:
            return torch.stack(parts)
        size, shape = len(tensors) * first.nbytes, (len(tensors), *first.shape)
        memory = arena.allocate(size) if size >= MIN_SHARED_BYTES else None
        if memory is None:
            return torch.stack(parts, out=first.new_empty(shape))
        return torch.stack(parts, out=torch.frombuffer(memory, dtype=first.dtype).resize_(shape))

    registry[torch.Tensor] = stack
