"""The fingerprint function of format 1. Saved checksums of shards still depend on it, so it must never change."""

from __future__ import annotations

import dataclasses
import marshal
import zlib
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ...introspection.probing import raise_unless_it_recurs
from ...transport.tensors import is_plain
from ..fingerprint import chain, dense_parts, of_memory, of_plain_tensor

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MAX_DEPTH = 8


def fingerprint_1(value: Any, checksum: int = 0, depth: int = _MAX_DEPTH) -> int:
    """Return `checksum` extended by `value`. A part that cannot be read is left out, and the rest still counts."""
    try:
        return _of_value(value, checksum, depth)
    except Exception as error:
        raise_unless_it_recurs(error, _of_value, value, checksum, depth)
        return checksum


def _of_value(value: Any, checksum: int, depth: int) -> int:
    kind = type(value)
    if kind in _SCALARS or (kind in (list, tuple) and _SCALARS.issuperset(map(type, value))):
        return zlib.crc32(marshal.dumps(value, 2), checksum)  # Later marshal versions depend on object identity.
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, checksum)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
        return of_memory(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data, checksum)
    if isinstance(value, set | frozenset):
        return chain(checksum, sum(fingerprint_1(part, 0, depth - 1) for part in list(value)) & 0xFFFFFFFF)
    if depth <= 0:
        return checksum
    # Copy the container first, since a background thread may be changing it.
    for part in list(_parts(value)):
        checksum = fingerprint_1(part, checksum, depth - 1)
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
    if hasattr(type(value), "__array_interface__"):  # such as a PIL image
        return [np.asarray(value)]
    if type(value).__module__.split(".")[0] in ("pathlib", "datetime", "decimal", "uuid"):
        return [str(value)]
    if callable(value):
        return ()
    return getattr(value, "__dict__", {}).values()


def _of_tensor(tensor: torch.Tensor, checksum: int) -> int:
    if not is_plain(tensor):
        if tensor.is_cpu and tensor.layout is not torch.strided:
            return fingerprint_1(dense_parts(tensor.detach()), checksum)
        if tensor.is_cpu:
            tensor = tensor.as_subclass(torch.Tensor).detach()
        if not is_plain(tensor):
            return checksum
    return of_plain_tensor(tensor, checksum)
