"""Two speed-ups of torch's `default_collate`, neither of which changes its result.

`collate_into` changes where a worker stacks tensors, and `fast_collate` skips type checks for the commonest samples.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, cat, stack, strided  # Looking these up in `torch` is slow, since it has a `__getattr__`.
from torch.utils.data import default_collate, get_worker_info

from .. import torch_private
from .arena import MIN_SHARED_BYTES, Arena
from .tensors import wrap


def collate_into(arena: Arena | None) -> None:
    """Make `default_collate` stack tensors straight into `arena`'s shared memory, or ordinary memory if it is None.

    In a worker, torch would otherwise make a new shared-memory file for every tensor of every batch. This changes
    torch's registry for the whole process, so call it only in a worker. Users' collate functions that call
    `default_collate` get faster too. A function that the user has registered for tensors is left in place.
    """
    registry = torch_private.collate_functions()
    if torch_private.is_stock_collate(registry[torch.Tensor]):
        registry[torch.Tensor] = _StackInto(arena, registry[torch.Tensor])


@contextlib.contextmanager
def collating_in_private_memory() -> Iterator[None]:
    """Make `default_collate` use ordinary memory inside the block, for a worker that runs in the main process.

    torch would take that worker for a separate process, and open a shared-memory file for each tensor, which uses up
    file descriptors.
    """
    registry = torch_private.collate_functions()
    before = registry[torch.Tensor]
    try:
        collate_into(None)
        yield
    finally:
        registry[torch.Tensor] = before


class _StackInto:
    """Replaces torch's function for collating tensors. The values are the same, and only their memory differs."""

    def __init__(self, arena: Arena | None, stock: Callable[..., Any]) -> None:
        self._arena = arena
        self._stock = stock

    def __call__(self, tensors: Any, *, collate_fn_map: Any = None) -> Any:
        first = tensors[0]
        if first.is_nested or first.layout is not torch.strided:
            # Nested and sparse tensors cannot be collated, so let torch raise its usual error.
            return self._stock(tensors, collate_fn_map=collate_fn_map)
        if type(first) is not torch.Tensor or not first.is_cpu or first.requires_grad or first.is_quantized:
            return torch.stack(tensors)
        size = len(tensors) * first.nbytes
        shape = (len(tensors), *first.shape)
        memory = self._arena.allocate(size) if self._arena and size >= MIN_SHARED_BYTES else None
        if memory is None:
            return torch.stack(tensors, out=first.new_empty(*shape))
        return torch.stack(tensors, out=wrap(memory, first.dtype, *shape))


def fast_collate(collate_fn: Callable[[Any], Any], is_sent: bool) -> Callable[[Any], Any]:
    """Return a faster equivalent of `collate_fn` if it is an unmodified `default_collate`, or else `collate_fn`.

    Pass `is_sent` if the batch goes to another process. It is rebuilt there, so its tensors may be mere views of bytes.
    """
    functions = torch_private.collate_functions().values()
    is_stock = all(torch_private.is_stock_collate(each) or type(each) is _StackInto for each in functions)
    if collate_fn is default_collate and is_stock and torch.empty(0).is_cpu:
        return _FastCollate(is_sent).collate
    return collate_fn


class _FastCollate:
    """Collates tensors, ints, and plain dicts and tuples directly, and leaves all else to `default_collate`.

    It reuses a buffer, so each worker needs its own.
    """

    def __init__(self, is_sent: bool) -> None:
        self._is_sent = is_sent
        self._count = 0  # how many ints the buffer holds

    def collate(self, samples: Sequence[Any]) -> Any:
        # Comparing exact types avoids the abstract-class checks that take half the time of a small batch.
        first = samples[0]
        kind = type(first)
        if kind is Tensor:
            if get_worker_info() is None and first.layout is strided and not first.is_nested:
                return stack(samples)  # type: ignore[arg-type]
            return torch_private.collate_functions()[kind](samples)
        if kind is dict:
            return {key: self.collate([sample[key] for sample in samples]) for key in first}
        if kind is tuple:
            try:
                columns = list(zip(*samples, strict=True))
            except (TypeError, ValueError):  # The samples' lengths differ, which `default_collate` reports.
                pass
            else:
                for place, column in enumerate(columns):
                    columns[place] = self.collate(column)
                return columns
        if kind is int:
            if len(samples) != self._count:
                self._make_buffer(len(samples))
            try:
                packed = self._pack(*samples)
            except (struct.error, TypeError):  # Some samples are not integers, or do not fit in 64 bits.
                pass
            else:
                if self._is_sent:
                    return torch.frombuffer(bytearray(packed), dtype=torch.int64)
                self._buffer[:] = packed
                return cat(self._numbers)  # a copy, and quicker than `clone()`
        return default_collate(samples)  # type: ignore[arg-type]

    def _make_buffer(self, count: int) -> None:
        self._count = 0  # If Ctrl-C interrupts this method, the next batch makes the buffer again.
        self._pack = struct.Struct(f"{count}q").pack
        if not self._is_sent:
            self._buffer = memoryview(bytearray(8 * count))
            self._numbers = (torch.frombuffer(self._buffer, dtype=torch.int64),)
        self._count = count
