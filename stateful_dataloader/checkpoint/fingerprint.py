"""A cheap checksum of a batch or a shard, which is the same in every process.

A resume compares fingerprints to see whether a replay has given the same data as the saved run:

    fingerprint({"x": torch.ones(2), "y": 1}) == fingerprint({"y": 1, "x": torch.ones(2)})
    fingerprint([1, 2]) != fingerprint([2, 1])

An object is read as pickle would save it, so a batch has the same fingerprint in a worker and in the main process.
Large values are only sampled, because a replay that goes wrong changes whole samples, not single bytes. Saved states
hold these numbers, so the results must never change.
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

LOW_HALF = 0xFFFFFFFF  # the mask for the low 32 bits
MAX_DEPTH = 48
MAX_OBJECTS = 200_000

# To keep a fingerprint cheap, anything larger than these limits is only sampled, at a regular stride.
_SAMPLED_BYTES = 8192  # bytes of a tensor, an array or a buffer
_SAMPLED_ITEMS = 4096  # items of a list that holds more than scalars
_SAMPLED_ROWS = 256  # rows of an Arrow table

_HUGE_BYTES = 1 << 30
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SHOWN_AS_TEXT = ("pathlib", "datetime", "decimal", "uuid")  # modules whose objects are fingerprinted by `str()`


def fingerprint(value: Any, checksum: int = 0, unread: set[str] | None = None) -> int:
    """Return the 32-bit fingerprint of `value`, continuing from `checksum`.

    A part that cannot be read, such as a tensor on a GPU, is left out, and a description of it is added to `unread`.
    The rest of the value still counts.
    """
    return _Reader(set() if unread is None else unread).read(value, checksum)


def describe_unread(unread: Iterable[str]) -> str:
    return f"no fingerprint can be taken of {' or '.join(sorted(unread))}"


class _Reader:
    """Walks one value to fingerprint it. It skips cycles, and stops at `MAX_OBJECTS` and `MAX_DEPTH`."""

    __slots__ = ("_inside", "_objects", "_unread")

    def __init__(self, unread: set[str]) -> None:
        self._unread = unread
        self._inside: list[int] = []  # the ids of the objects that enclose the one being read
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
        if array.dtype.names:  # Go field by field, since the padding in a structured array may hold anything.
            return self._in_order([array[name] for name in array.dtype.names], checksum)
        if array.dtype.hasobject:
            return self._in_order(array.reshape(-1).tolist(), checksum)
        return of_memory(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)

    def _of_unusual_tensor(self, tensor: torch.Tensor, checksum: int) -> int:
        if tensor.is_nested or tensor.layout is not torch.strided:
            return self._in_order(dense_parts(tensor.detach()), checksum)
        if tensor.is_meta or not tensor.numel():
            return _of_scalars(tuple(tensor.shape), checksum)
        if not tensor.is_cpu:  # Reading the tensor would make the trainer wait for the device.
            self._unread.add(f"a tensor on {tensor.device.type}")
            return checksum
        bare = tensor.int_repr() if tensor.is_quantized else tensor.as_subclass(torch.Tensor)
        bare = bare.detach().resolve_conj().resolve_neg()
        if not is_plain(bare):
            raise TypeError("it has no memory of its own")
        return self.read(bare, checksum)


def _of_scalars(value: Any, checksum: int) -> int:
    return zlib.crc32(marshal.dumps(value, 2), checksum)  # Later marshal versions can give equal values unequal bytes.


def _in_any_order(checksums: Iterable[int], checksum: int) -> int:
    """Combine checksums regardless of order, since the order of a set, or of a dict built from one, varies by run."""
    # CRCs are linear, so a plain sum could be equal for {"a": 1, "b": 2} and {"a": 2, "b": 1}. Squaring avoids that.
    return chain(checksum, sum(part * part >> 16 for part in checksums) & LOW_HALF)


def _parts_of(value: Any) -> Sequence[Any]:
    """Return the simpler values to fingerprint in place of `value`."""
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
    if hasattr(kind, "__array_interface__"):  # such as a PIL image
        return [np.asarray(value)]
    if package == "pyarrow" and hasattr(kind, "to_pylist"):  # Arrow's pickles depend on slicing and chunking.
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
    """Return the data that pickle would save of `value`, or its buffer or attributes if it cannot be pickled."""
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
    own = [part for part in arguments if part is not type(value)]  # Omit the class, which may get renamed.
    return [own, state, list(items or ()), dict(pairs or ())]


# The building blocks, which `migrate/fingerprint_1.py` uses too


def chain(checksum: int, part: int) -> int:
    """Return `checksum` extended by the 32-bit number `part`."""
    return zlib.crc32(part.to_bytes(4, "little"), checksum)


def widened(low: int, high: int) -> int:
    """Pack two 32-bit checksums into one number. The high half is never 0, so it cannot equal a 32-bit one."""
    return (high or 1) << 32 | low


def of_plain_tensor(tensor: torch.Tensor, checksum: int) -> int:
    """Return `checksum` extended by the size and the sampled bytes of an ordinary dense CPU tensor."""
    if tensor.nbytes > _HUGE_BYTES:  # Undo any `expand()`, or else `contiguous()` could run out of memory.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    size = tensor.nbytes
    return _of_sample(every_nth_byte(tensor.contiguous(), _stride(size)), size, checksum)


def dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return dense tensors that together hold the data of a sparse, nested or MKL-DNN tensor."""
    parts = sparse_parts(tensor)
    if parts:
        return parts
    if tensor.is_nested:
        return tensor.unbind()
    return (tensor.to_dense(),)


def of_memory(memory: memoryview, checksum: int) -> int:
    """Return `checksum` extended by the size and the sampled bytes of `memory`."""
    size = memory.nbytes
    if size > _SAMPLED_BYTES:
        memory = np.frombuffer(memory, np.uint8)[:: _stride(size)].copy().data
    return _of_sample(memory, size, checksum)


def _stride(size: int) -> int:
    # An even stride could land on the same byte of every element, such as a byte of an int64 that is always zero. An
    # odd one reaches each of an element's byte positions in turn.
    return size // _SAMPLED_BYTES * 2 + 1 if size > _SAMPLED_BYTES else 1


def _of_sample(sample: bytes | memoryview, size: int, checksum: int) -> int:
    return zlib.crc32(sample, chain(checksum, size & LOW_HALF))
