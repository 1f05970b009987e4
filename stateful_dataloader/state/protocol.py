"""The two methods that make an object checkpointable."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from ..probing import attribute, has_method


@runtime_checkable
class Stateful(Protocol):
    """A dataset, sampler or iterator that can say where it is, and go back there."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None: ...


def is_stateful(value: object) -> bool:
    save = attribute(value, "state_dict")
    return callable(save) and has_method(value, "load_state_dict") and not needs_arguments(save)


def needs_arguments(method: object) -> bool:
    """A `state_dict` that cannot be called bare, such as litdata's, belongs to some other protocol."""
    return inspect.ismethod(method) and _needs_more_than_self(method.__func__)


@functools.lru_cache(maxsize=256)
def _needs_more_than_self(function: Callable[..., object]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return True
    return False
