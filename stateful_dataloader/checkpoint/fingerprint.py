"""A cheap checksum of a batch that is the same in every process, for checking a replay.

A replay that goes wrong gives other samples, not one other byte, so large buffers are only sampled.
"""

from __future__ import annotations

import dataclasses
import marshal
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..probing import raise_unless_it_recurs
from ..transport.tensors import every_nth_byte, is_plain, sparse_parts

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SAMPLED_BYTES = 8192
_MAX_DEPTH = 8


def chain(checksum: int, part: int) -> int:
    return zlib.crc32(part.to_bytes(4, "little"), checksum)


def fingerprint(value: Any, checksum: int = 0, depth: int = _MAX_DEPTH) -> int:
    """A part that cannot be read is left out, and the parts beside it still count."""
    try:
        return _of_value(value, checksum, depth)
    except Exception as error:
        raise_unless_it_recurs(error, _of_value, value, checksum, depth)
        return checksum


def _of_value(value: Any, checksum: int, depth: int) -> int:
    kind = type(value)
    if kind in _SCALARS or (kind in (list, tuple) and _SCALARS.issuperset(map(type, value))):
        return zlib.crc32(marshal.dumps(value, 2), checksum)  # later versions also encode identity
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, checksum)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        return _of_memory(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, checksum)
    if isinstance(value, set | frozenset):
        return chain(checksum, sum(fingerprint(part, 0, depth - 1) for part in list(value)) & 0xFFFFFFFF)
    if depth <= 0:
        return checksum
    # A copy, since a background thread may be changing the container.
    for part in list(_parts(value)):
        checksum = fingerprint(part, checksum, depth - 1)
    return checksum


def _parts(value: Any) -> Any:
    if isinstance(value, range | slice):
        return [value.start, value.stop, value.step]
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, list | tuple | deque):
        return value
    if isinstance(value, np.ndarray):
        return [value.tolist()]
    if isinstance(value, bytearray):
        return [bytes(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if hasattr(type(value), "__array_interface__"):  # images
        return [np.asarray(value)]
    if type(value).__module__.split(".")[0] in ("pathlib", "datetime", "decimal", "uuid"):
        return [str(value)]
    if callable(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def _of_tensor(tensor: torch.Tensor, checksum: int) -> int:
    if not is_plain(tensor):
        if tensor.is_cpu and tensor.layout is not torch.strided:
            return fingerprint(_dense_parts(tensor.detach()), checksum)
        if tensor.is_cpu:
            tensor = tensor.as_subclass(torch.Tensor).detach()
        if not is_plain(tensor):
            return checksum
    size = tensor.nbytes
    return _of_sample(every_nth_byte(tensor.contiguous(), _stride(size)), size, checksum)


def _dense_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    parts = sparse_parts(tensor)
    if parts:
        return parts
    if tensor.is_nested:
        return tensor.unbind()
    return (tensor.to_dense(),)


def _of_memory(memory: memoryview, checksum: int) -> int:
    size = memory.nbytes
    if size > _SAMPLED_BYTES:
        memory = np.frombuffer(memory, np.uint8)[:: _stride(size)].copy().data
    return _of_sample(memory, size, checksum)


def _stride(size: int) -> int:
    # An odd stride visits every byte of an element, not only the high ones that are mostly zero.
    return size // _SAMPLED_BYTES * 2 + 1 if size > _SAMPLED_BYTES else 1


def _of_sample(sample: bytes | memoryview, size: int, checksum: int) -> int:
    return zlib.crc32(sample, chain(checksum, size & 0xFFFFFFFF))
