"""Deep copies of a dataset that share its large, fixed parts, as forked processes would.

Those are read-only arrays, Arrow's tables and arrays, and arrays and tensors that are mapped from a file.
"""

from __future__ import annotations

import bisect
import copy
import functools
import gc
import mmap
import sys
import types
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# `deepcopy` does not look into these either, and they lead to the whole program.
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType, weakref.ref)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_ARROW_TYPES = ("Table", "RecordBatch", "ChunkedArray", "Array", "Buffer")


def copy_of(dataset: T) -> T:
    fixed = FixedMemory()
    return copy.deepcopy(dataset, {id(part): part for part in _objects_in(dataset) if fixed.holds(part)})


class FixedMemory:
    """Says which values are read-only or mapped from a file. It is for one moment, since mappings come and go."""

    def __init__(self) -> None:
        arrow = sys.modules.get("pyarrow")
        self._arrow_types = tuple(getattr(arrow, name) for name in _ARROW_TYPES) if arrow else ()

    def holds(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            return not value.dtype.hasobject and self._holds_array(value)
        if issubclass(kind, torch.Tensor):
            return kind is torch.Tensor and self._holds_tensor(value)
        return issubclass(kind, self._arrow_types) or (kind is memoryview and value.readonly)

    def _holds_array(self, array: Any) -> bool:
        while isinstance(array.base, np.ndarray):  # A read-only view can still change through its base.
            array = array.base
        owner = array.base.obj if isinstance(array.base, memoryview) else array.base
        return isinstance(owner, mmap.mmap) or not array.flags.writeable or self._is_mapped(array.ctypes.data)

    def _holds_tensor(self, tensor: torch.Tensor) -> bool:
        is_dense = tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested
        return is_dense and not tensor.requires_grad and self._is_mapped(tensor.data_ptr())

    def _is_mapped(self, address: int) -> bool:
        return bool(bisect.bisect_right(self._edges, address) % 2)

    @functools.cached_property
    def _edges(self) -> list[int]:
        """The start and the end of each mapped file, in order. A tensor cannot say what it views, but Linux can."""
        if sys.platform != "linux":
            return []
        lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
        files = (fields for fields in lines if fields[5:] and fields[5].startswith(b"/") and not _is_memory(fields[5]))
        return [int(edge, 16) for fields in files for edge in fields[0].split(b"-")]


def _is_memory(path: bytes) -> bool:
    """Linux lists shared memory as files too. Such a tensor is often a counter or a cache, and no corpus."""
    return path.startswith((b"/dev/zero", b"/memfd:", b"/dev/shm/torch_", b"/SYSV", b"/anon_hugepage"))


def _objects_in(root: object) -> Iterator[object]:
    seen = {id(root)}
    waiting = [root]
    while waiting:
        value = waiting.pop()
        yield value
        for part in gc.get_referents(value):
            if type(part) not in _SCALARS and id(part) not in seen and not issubclass(type(part), _NOT_ENTERED):
                seen.add(id(part))
                waiting.append(part)
