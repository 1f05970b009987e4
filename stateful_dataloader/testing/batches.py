"""Reduces batches to checksums, so that a long run can be kept in memory and compared field by field.

The batch `{"image": tensor of shape (4, 3, 32, 32), "name": ["a", "b", "c", "d"]}` becomes two `Field`s, under the
paths `batch['image']` and `batch['name']`. Each has four checksums, one for each sample.
"""

from __future__ import annotations

import dataclasses
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from ..checkpoint.fingerprint import fingerprint
from ..introspection.probing import attribute

_MAX_DEPTH = 16  # Whatever is nested deeper in a batch is taken as one field.
_SHOWN_VALUES = 8
_SCALARS = (type(None), bool, int, float, str, bytes, np.generic)


class Field(NamedTuple):
    """A summary of one tensor, array or other leaf of a batch. Equal data gives an equal summary in any process."""

    layout: str  # an array's dtype and shape, or the name of any other value's type
    rows: tuple[int, ...]  # a checksum of each row, which is usually one sample
    shown: str = ""  # the first few values, for an error message


class Batch(NamedTuple):
    """A batch's place in the run, and a summary of each field. Two runs agree at a batch if these are equal."""

    epoch: int
    number: int  # counted from 1 in each epoch
    fields: dict[str, Field]  # by path, such as batch['label']

    @property
    def samples(self) -> list[tuple[int, ...]]:
        """The checksums of each sample. If the fields have unequal numbers of rows, the batch is one sample."""
        columns = [field.rows for field in self.fields.values()]
        if len(set(map(len, columns))) == 1:
            return list(zip(*columns, strict=True))
        return [sum(columns, ())]

    def differing_fields(self, other: Batch) -> list[str]:
        return [path for path in self.fields | other.fields if self.fields.get(path) != other.fields.get(path)]


def record(batch: Any, epoch: int, number: int) -> Batch:
    """Summarise `batch`, which is batch `number` of `epoch`."""
    return Batch(epoch, number, {path: _field(leaf) for path, leaf in _leaves(batch, "batch", _MAX_DEPTH)})


def _leaves(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    parts = _children(value) if depth else []
    if not parts:
        yield path, value
    for step, part in parts:
        yield from _leaves(part, path + step, depth - 1)


def _children(value: Any) -> list[tuple[str, Any]]:
    """Return the values inside `value`, each with the text that accesses it, such as "['label']". [] for a leaf."""
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", part) for name, part in zip(value._fields, value, strict=True)]
    if isinstance(value, list | tuple):
        if all(isinstance(part, _SCALARS) for part in value):
            return []  # Plain values, such as a list of strings, are one field with a row for each.
        return [(f"[{index}]", part) for index, part in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__") or callable(value):
        return []
    return [(f".{name}", part) for name, part in (attribute(value, "__dict__") or {}).items()]


def _field(value: Any) -> Field:
    kind = type(value).__name__
    if isinstance(value, torch.Tensor) and value.is_meta:
        return Field(f"{value.dtype} of shape {tuple(value.shape)}, with no data", ())
    if isinstance(value, torch.Tensor) and value.is_nested:
        return Field(kind, tuple(zlib.crc32(_bytes_of(part).tobytes()) for part in value.unbind()))
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.dequantize() if value.is_quantized else value.to_dense()
        return _array_field(value, _bytes_of(value))
    if hasattr(type(value), "__array_interface__") and not isinstance(value, _SCALARS):
        array = np.asarray(value)
        if not array.dtype.hasobject:
            return _array_field(array, np.frombuffer(array.tobytes(), np.uint8))
        value = array.tolist()
    rows = value if isinstance(value, list | tuple) else [value]
    is_plain = all(isinstance(row, _SCALARS) for row in rows)  # Another object's repr may hold its address.
    shown = reprlib.repr(value) if is_plain else f"a {kind}"
    return Field(kind, tuple(map(fingerprint, rows)), shown)


def _bytes_of(tensor: torch.Tensor) -> Any:
    flat = tensor.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy()


def _array_field(array: Any, data: Any) -> Field:
    """Summarise a tensor or a NumPy `array`, whose bytes are in the flat NumPy array `data`."""
    shape = tuple(array.shape)
    flat = array.reshape(-1)
    row_count = shape[0] if shape else 1
    rows = data.reshape(row_count, -1) if len(data) else ()
    shown = str(flat[:_SHOWN_VALUES].tolist())
    if len(flat) > _SHOWN_VALUES:
        shown = f"{shown[:-1]}, ...]"
    return Field(f"{array.dtype} of shape {shape}", tuple(map(zlib.crc32, rows)), shown)
