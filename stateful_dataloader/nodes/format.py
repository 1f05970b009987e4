"""The three forms that a pipeline's state takes: a snapshot, a state, and a saved state.

A *state* is the dict that a node's `reset` takes. It holds the states of the node's sources.

A *snapshot* records a state, but is cheap to take and never changes afterwards. A node that reads ahead takes one
for every item and uses almost none of them, so the costly work waits until `thaw` turns one into a state:

    pending = [1, 2]
    snapshot = {"count": 2, "pending": frozen_copy(pending, "a pending item")}
    pending.clear()
    thaw(snapshot)  # {"count": 2, "pending": [1, 2]}

A *saved state* is what users get from `Loader.state_dict()`. `encode` makes it from the state of the last node.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..checkpoint import values
from ..checkpoint.codec import is_sealed, seal, unseal
from ..checkpoint.frozen import Frozen, freeze
from ..checkpoint.schema import required
from ..errors import StateError
from ..ranks import Rank

State = dict[str, Any]
Snapshot = Any  # an immutable value, a `Frozen`, a `Deferred`, or a dict, list or tuple of snapshots

FORMAT = "stateful_dataloader.nodes"
# The format version that `with_header` writes. It puts "root" at the top level, which later versions do not.
_HEADER_VERSION = 3
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})


class Deferred(NamedTuple):
    """A piece of a node's state that is computed only if it is needed. `thaw` must always return the same value."""

    thaw: Callable[[], Any]


def frozen_copy(value: object, what: str) -> Snapshot:
    """Return a snapshot of a value that may be changed in place later. `what` names it if it cannot be pickled."""
    if type(value) in _IMMUTABLE:
        return value
    try:
        return freeze(value)
    except Exception as error:
        return unsavable(f"{what} cannot be pickled: {error!r}")


def unsavable(problem: str) -> Deferred:
    """Return a placeholder that raises only when a state is built from it, so a run that never saves is unaffected."""

    def refuse() -> None:
        raise StateError(f"no checkpoint can be taken: {problem}")

    return Deferred(refuse)


def thaw(snapshot: Snapshot) -> Any:
    """Turn a snapshot into a state that shares nothing mutable with it. Tuples become lists."""
    if isinstance(snapshot, Frozen | Deferred):
        return snapshot.thaw()
    if isinstance(snapshot, dict):
        return {key: thaw(part) for key, part in snapshot.items()}
    if isinstance(snapshot, tuple | list):
        return [thaw(part) for part in snapshot]
    return snapshot


def encode(root: State, rank: Rank) -> State:
    """Return what `nodes.Loader.state_dict()` gives: the last node's state with a version, a checksum and the rank."""
    packed = values.pack(root)
    return seal(FORMAT, {"root": packed, "checksum": values.digest(packed), "rank": list(rank)})


def decode(state: Any) -> Any:
    """Verify the checksum of what `encode` made, and return the last node's state as a copy."""
    packed = root_in(state)
    try:
        found = values.digest(packed)
    except (KeyError, TypeError) as error:
        raise StateError(f"the pipeline's state is damaged: {error!r}. Use an earlier checkpoint") from error
    saved = unseal(state)[1].get("checksum")
    if found != saved:
        raise StateError(
            f"the pipeline's state is damaged: its checksum is {found}, saved as {saved!r}. Use an earlier checkpoint"
        )
    return values.unpack(packed)


def rank_in(state: Mapping[str, Any]) -> Rank | None:
    """Return the rank that saved `state`, or None for versions 1 and 2, which did not record it."""
    version, body = unseal(state)
    if version < 3:
        return None
    rank = body.get("rank")
    if not (isinstance(rank, list | tuple) and [type(number) for number in rank] == [int, int]):
        raise StateError(f"the pipeline's state is damaged: its rank is {rank!r}. Use an earlier checkpoint")
    return Rank(*rank)


def is_state(value: object) -> bool:
    """Whether `value` is marked as a pipeline's state, of any version."""
    return is_sealed(FORMAT, value)


def with_header(root: Any) -> State:
    """Return the state of a pipeline that is a loader's dataset. It has no checksum, since the loader adds its own."""
    return {"format": FORMAT, "version": _HEADER_VERSION, "root": root}


def root_in(state: Any) -> Any:
    """Return the last node's state from what `with_header` or `encode` made, without unpacking or checking it."""
    if not is_state(state):
        found = f"a dict with the keys {reprlib.repr(list(state))}" if isinstance(state, Mapping) else type(state)
        raise StateError(f"not a pipeline's state: expected what nodes.Loader.state_dict() returns, found {found}")
    return required(unseal(state)[1], "root", "the pipeline's state")
