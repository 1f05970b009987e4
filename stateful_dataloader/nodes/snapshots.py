"""Snapshots: states that are cheap to take, and that nothing changes afterwards.

A node that reads ahead takes one for every item and uses almost none. So a snapshot is a dict of immutable
values, other snapshots and *deferred* parts, and only `thaw` does the work of making it a state.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ..checkpoint.frozen import Frozen, freeze
from ..errors import StateError

Snapshot = Any

_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class Deferred(NamedTuple):
    """A part of a snapshot that is worked out only when thawed. It gives the same value whenever that is."""

    thaw: Callable[[], Any]


def unsavable(problem: str) -> Deferred:
    """Only a checkpoint fails. A pipeline that never takes one runs on."""

    def refuse() -> None:
        raise StateError(f"no checkpoint can be taken: {problem}")

    return Deferred(refuse)


def keep(value: object, what: str) -> Snapshot:
    """A snapshot of a value that its owner may go on to change."""
    if type(value) in _IMMUTABLE:
        return value
    try:
        return freeze(value)
    except Exception as error:
        return unsavable(f"{what} cannot be pickled: {error!r}")


def thaw(snapshot: Snapshot) -> Any:
    """The state, sharing nothing that can change with the snapshot."""
    if isinstance(snapshot, Frozen | Deferred):
        return snapshot.thaw()
    if isinstance(snapshot, dict):
        return {key: thaw(part) for key, part in snapshot.items()}
    if isinstance(snapshot, tuple | list):
        return [thaw(part) for part in snapshot]
    return snapshot
