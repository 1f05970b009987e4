"""A cheap checksum of a batch or a shard that is the same in every process.

An object counts as what its pickle would hold, so a batch has one fingerprint on both sides of a worker's channel.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import marshal
import os
import types
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..introspection.probing import attributes_of, call_or_default, raise_unless_it_recurs
from ..transport.tensors import every_nth_byte, is_plain, sparse_parts

# The checksums that fingerprints are made of. Saved states depend on these numbers, so they never change.
#
# A replay that goes wrong gives other samples, not one other byte, so large buffers are only sampled.


LOW_HALF = 0xFFFFFFFF
_SAMPLED_BYTES = 8192
_HUGE = 1 << 30  # bytes


def chain(checksum: int, part: int) -> int:
    return zlib.crc32(part.to_bytes(4, "little"), checksum)


def widened(low: int, high: int) -> int:
    """Two checksums as one number, whose high half is never 0."""
    return (high or 1) << 32 | low


def of_plain_tensor(tensor: torch.Tensor, checksum: int) -> int:
    if tensor.nbytes > _HUGE:  # It may be expanded, and too large to fill out.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    size = tensor.nbytes
    return _of_sample(every_nth_byte(tensor.contiguous(), _stride(size)), size, checksum)


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    parts = sparse_parts(tensor)
    if parts:
        return parts
    if tensor.is_nested:
        return tensor.unbind()
    return (tensor.to_dense(),)


def of_memory(memory: memoryview, checksum: int) -> int:
    size = memory.nbytes
    if size > _SAMPLED_BYTES:
        memory = np.frombuffer(memory, np.uint8)[:: _stride(size)].copy().data
    return _of_sample(memory, size, checksum)


def _stride(size: int) -> int:
    # An odd stride visits every byte of an element, not only the high ones that are mostly zero.
    return size // _SAMPLED_BYTES * 2 + 1 if size > _SAMPLED_BYTES else 1


def _of_sample(sample: bytes | memoryview, size: int, checksum: int) -> int:
    return zlib.crc32(sample, chain(checksum, size & LOW_HALF))


MAX_DEPTH = 48
MAX_OBJECTS = 200_000
_SAMPLED_ITEMS = 4096  # of a list of objects
_SAMPLED_ROWS = 256  # of a table
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SHOWN_AS_TEXT = ("pathlib", "datetime", "decimal", "uuid")


def fingerprint(value: Any, checksum: int = 0, unread: set[str] | None = None) -> int:
    """A part that cannot be read is left out, and is described in `unread`. The parts beside it still count."""
    return _Reader(set() if unread is None else unread).read(value, checksum)


def describe_unread(unread: Iterable[str]) -> str:
    return f"no fingerprint can be taken of {' or '.join(sorted(unread))}"


class _Reader:
    """One value's reading. It ends within the limits, whatever the value's size or its cycles."""

    __slots__ = ("_inside", "_objects", "_unread")

    def __init__(self, unread: set[str]) -> None:
        self._unread = unread
        self._inside: list[int] = []  # the objects around the one that is being read
        self._objects = 0

    def read(self, value: Any, checksum: int) -> int:
        kind = type(value)
        if kind in _SCALARS:
            return _of_scalars(value, checksum)
        if kind is torch.Tensor and is_plain(value):
            return of_plain_tensor(value, _of_scalars(tuple(value.shape), checksum))
        if id(value) in self._inside:
            return checksum
        self._objects += 1
        if self._objects > MAX_OBJECTS or len(self._inside) >= MAX_DEPTH:
            self._unread.add(f"what lies beyond {MAX_OBJECTS:,} objects or {MAX_DEPTH} levels")
            return checksum
        self._inside.append(id(value))
        try:
            return self._of_value(value, checksum)
        except Exception as error:
            raise_unless_it_recurs(error, self._of_value, value, checksum)
            self._unread.add(f"an object of type {kind.__qualname__}")
            return checksum
        finally:
            self._inside.pop()

    def _of_value(self, value: Any, checksum: int) -> int:
        if type(value) in (list, tuple):
            return self._in_order(value, checksum)
        # Containers are copied, since a background thread may be changing them.
        if isinstance(value, dict | Mapping):
            return _in_any_order([self.read(part, self.read(key, 0)) for key, part in list(value.items())], checksum)
        if isinstance(value, set | frozenset):
            return _in_any_order([self.read(part, 0) for part in list(value)], checksum)
        if isinstance(value, torch.Tensor):
            return self._of_unusual_tensor(value, checksum)
        if isinstance(value, np.ndarray | np.generic):
            return self._of_array(np.asarray(value), checksum)
        if isinstance(value, bytearray | memoryview):
            return of_memory(memoryview(bytes(value)), checksum)
        return self._in_order(_parts_of(value), checksum)

    def _in_order(self, parts: Sequence[Any], checksum: int) -> int:
        if _SCALARS.issuperset(map(type, parts)):
            return _of_scalars(list(parts), checksum)
        checksum = chain(checksum, len(parts) & LOW_HALF)
        for part in parts[:: 1 + len(parts) // _SAMPLED_ITEMS]:
            checksum = self.read(part, checksum)
        return checksum

    def _of_array(self, array: Any, checksum: int) -> int:
        checksum = _of_scalars(array.shape, checksum)
        if array.dtype.names:  # The padding between its fields may hold anything.
            return self._in_order([array[name] for name in array.dtype.names], checksum)
        if array.dtype.hasobject:
            return self._in_order(array.reshape(-1).tolist(), checksum)
        return of_memory(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)

    def _of_unusual_tensor(self, tensor: torch.Tensor, checksum: int) -> int:
        if tensor.is_nested or tensor.layout is not torch.strided:
            return self._in_order(dense_parts(tensor.detach()), checksum)
        if tensor.is_meta or not tensor.numel():
            return _of_scalars(tuple(tensor.shape), checksum)
        if not tensor.is_cpu:  # Reading it would make the trainer wait for the device.
            self._unread.add(f"a tensor on {tensor.device.type}")
            return checksum
        bare = tensor.int_repr() if tensor.is_quantized else tensor.as_subclass(torch.Tensor)
        bare = bare.detach().resolve_conj().resolve_neg()
        if not is_plain(bare):
            raise TypeError("it has no memory of its own")
        return self.read(bare, checksum)


def _of_scalars(value: Any, checksum: int) -> int:
    return zlib.crc32(marshal.dumps(value, 2), checksum)  # Later versions also encode identity.


def _in_any_order(checksums: Iterable[int], checksum: int) -> int:
    """The order of a set, and of a dict that was built from one, differs from process to process."""
    return chain(checksum, sum(part * part >> 16 for part in checksums) & LOW_HALF)  # A plain sum is nearly linear.


def _parts_of(value: Any) -> Sequence[Any]:
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, enum.Enum) or package in _SHOWN_AS_TEXT:
        return [str(value)]
    if isinstance(value, type | types.ModuleType):
        return [value.__name__]
    if isinstance(value, types.FunctionType | types.MethodType | functools.partial):
        return _of_callable(value)
    if hasattr(kind, "__array_interface__"):  # images
        return [np.asarray(value)]
    if package == "pyarrow" and hasattr(kind, "to_pylist"):  # Its pickle depends on how it was sliced and chunked.
        return [len(value), value.take(_sampled_rows(value)).to_pylist()]
    if package in ("pandas", "polars") and hasattr(kind, "to_numpy"):
        return [list(getattr(value, "columns", ())), value.to_numpy()]
    return _of_pickle(value)


def _sampled_rows(table: Any) -> Any:
    return np.arange(0, len(table), 1 + len(table) // _SAMPLED_ROWS)


def _of_callable(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    closed_over = [cell.cell_contents for cell in value.__closure__ or ()]
    return [value.__name__, value.__defaults__, value.__kwdefaults__, closed_over]


def _of_pickle(value: Any) -> Sequence[Any]:
    reduced: Any = call_or_default(None, type(value).__reduce_ex__, value, 4)
    if reduced is None:
        with contextlib.suppress(TypeError):
            return [memoryview(value)]
        if attributes := attributes_of(value):
            return [attributes]
        raise TypeError("it has no pickle and no attributes")
    if isinstance(reduced, str):
        return [reduced]
    arguments = reduced[1]
    state, items, pairs = (*reduced[2:], None, None, None)[:3]
    own = [part for part in arguments if part is not type(value)]  # Class names are not compared.
    return [own, state, list(items or ()), dict(pairs or ())]
