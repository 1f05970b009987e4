"""Rebuilds a batch, with its types kept, around the parts that can move to a device."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import UserString
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

# Sequences that hold no tensor, and things whose `to()` is not about devices, such as an array with a unit.
_INERT = (str, bytes, bytearray, memoryview, range, UserString, np.ndarray, type)


def map_movable(function: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor, and to each other object that has a `to()` of its own.

    A container in which nothing changes is given back as it is.
    """
    if isinstance(value, _INERT):
        return value
    if callable(getattr(type(value), "to", None)):
        return function(value)
    if isinstance(value, Mapping):
        names = list(value)
        parts = list(value.values())
        rebuild = _rebuild_mapping
    elif isinstance(value, Sequence):
        names = list(range(len(value)))
        parts = list(value)
        rebuild = _rebuild_sequence
    elif dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        parts = [getattr(value, name) for name in names]
        rebuild = _rebuild_record
    else:
        return value
    mapped = [map_movable(function, part) for part in parts]
    if all(map(operator.is_, parts, mapped)):
        return value
    return rebuild(value, dict(zip(names, mapped, strict=True)))


def _rebuild_mapping(value: Any, parts: dict[Any, Any]) -> Any:
    try:
        if isinstance(value, MutableMapping):
            return _updated(value, parts)
        return type(value)(parts)
    except TypeError:
        return parts  # Its constructor is its own. torch's pinning gives a dict then, too.


def _rebuild_sequence(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, MutableSequence):
        return _updated(value, parts)
    try:
        if hasattr(value, "_fields"):
            return type(value)(*parts.values())
        return type(value)(list(parts.values()))
    except TypeError:
        return list(parts.values())


def _rebuild_record(value: Any, parts: dict[Any, Any]) -> Any:
    record = copy.copy(value)
    for name, part in parts.items():
        object.__setattr__(record, name, part)  # It may be frozen.
    return record


def _updated(container: Any, parts: dict[Any, Any]) -> Any:
    updated = copy.copy(container)
    for key, part in parts.items():
        updated[key] = part
    return updated
