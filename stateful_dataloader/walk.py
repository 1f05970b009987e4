"""Finds the objects that a user's dataset holds, within limits, without running its code."""

from __future__ import annotations

import itertools
import types
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from .probing import attribute

_MAX_DEPTH = 12
_MAX_OBJECTS = 20_000
_MAX_PARTS = 1024  # of one container
_CODE = (type, types.ModuleType, types.FunctionType, torch.nn.Module)
_OPAQUE = (str, bytes, int, float, torch.Tensor, *_CODE, *weakref.ProxyTypes)  # a dead proxy raises when looked at


def walk(root: Any) -> Iterator[tuple[str, Any]]:
    """The objects that `root` holds, nearest first."""
    waiting = deque([("", root, 0)])
    seen = {id(root)}
    while waiting:
        path, value, depth = waiting.popleft()
        yield path, value
        limit = _MAX_PARTS if depth < _MAX_DEPTH else 0
        # A copy, since a background thread may be changing the container.
        parts = list(itertools.islice(_parts_of(value), limit))
        for name, part in parts:
            if not issubclass(type(part), _OPAQUE) and id(part) not in seen and len(seen) < _MAX_OBJECTS:
                seen.add(id(part))
                waiting.append((f"{path}/{name}", part, depth + 1))


def _parts_of(value: Any) -> Iterator[tuple[Any, Any]]:
    if issubclass(type(value), list | tuple):
        return enumerate(value)
    parts = value if issubclass(type(value), dict) else attribute(value, "__dict__")
    return iter(dict.items(parts) if isinstance(parts, dict) else ())
