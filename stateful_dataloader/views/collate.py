"""`numpy_collate`, which makes batches of NumPy arrays for JAX and other frameworks than torch."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

_NUMERIC = (np.ndarray, np.generic, torch.Tensor, bool, int, float, complex)


def numpy_collate(samples: Sequence[Any]) -> Any:
    """A `collate_fn` that makes NumPy batches, and keeps the samples' dicts, tuples, lists and dataclasses.

    Numbers, tensors and anything that converts to an array are stacked. Other values, such as strings, are collected in
    a list. A list inside a sample is collated item by item, as in torch, so give token sequences as arrays.

    With JAX, use `worker_method="thread"`, which avoids forking a process that has threads.

    Examples:
        >>> numpy_collate([{"x": 1, "name": "a"}, {"x": 2, "name": "b"}])
        {'x': array([1, 2]), 'name': ['a', 'b']}
        >>> numpy_collate([[1, 2], [3, 4]])
        [array([1, 3]), array([2, 4])]
    """
    if not len(samples):
        raise ValueError("numpy_collate needs at least one sample")
    return _collate(samples, "sample")


def _collate(samples: Sequence[Any], path: str) -> Any:
    """Collate one part of every sample. `path` names that part in errors, as in `sample['image']`."""
    first = samples[0]
    if _is_array(first):
        return _stack(samples, path)
    if isinstance(first, Mapping):
        _check_alike([set(s) if isinstance(s, Mapping) else type(s) for s in samples], path, "keys")
        columns = {key: _collate([sample[key] for sample in samples], f"{path}[{key!r}]") for key in first}
        if not isinstance(first, MutableMapping):
            return columns
        mapping = copy.copy(first)
        mapping.update(columns)
        return mapping
    if isinstance(first, list | tuple):
        _check_alike([len(s) if isinstance(s, list | tuple) else type(s) for s in samples], path, "length")
        parts = [_collate(column, f"{path}[{index}]") for index, column in enumerate(zip(*samples, strict=True))]
        if hasattr(first, "_fields"):  # a named tuple
            return type(first)(*parts)
        return type(first)(parts)
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        _check_alike([type(sample) for sample in samples], path, "type")
        record = copy.copy(first)
        for field in dataclasses.fields(first):
            column = [getattr(sample, field.name) for sample in samples]
            object.__setattr__(record, field.name, _collate(column, f"{path}.{field.name}"))  # It may be frozen.
        return record
    return list(samples)


def _is_array(value: object) -> bool:
    converts = isinstance(value, _NUMERIC) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return converts and not isinstance(value, str | bytes)


def _stack(samples: Sequence[Any], path: str) -> Any:
    arrays = [s.numpy(force=True) if isinstance(s, torch.Tensor) else np.asarray(s) for s in samples]
    shapes = [array.shape if _is_array(s) else type(s) for array, s in zip(arrays, samples, strict=True)]
    _check_alike(shapes, path, "shape")
    return np.stack(arrays)


def _check_alike(traits: list[Any], path: str, trait: str) -> None:
    """Raise `ValueError` unless all samples agree. `traits` has each one's keys, length, type or shape."""
    for number, other in enumerate(traits):
        if other != traits[0]:
            raise ValueError(
                f"cannot collate {path}: it has the {trait} {traits[0]} in the first sample, but is {other} in "
                f"sample {number}. Pad or crop the samples, or pass another collate_fn"
            )
