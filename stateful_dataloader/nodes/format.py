"""The saved form of a pipeline's state: the root's state under a version, a checksum and a rank."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from ..checkpoint import values
from ..errors import StateError
from ..ranks import Rank
from .base import State

FORMAT = "stateful_dataloader.nodes"
VERSION = 3  # 1 has other fingerprints, as a replayed source's state says, and neither 1 nor 2 knows its rank


def label(root: Any) -> State:
    return {"format": FORMAT, "version": VERSION, "root": root}


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == FORMAT


def unlabel(state: Any) -> Any:
    if not (is_state(state) and "root" in state):
        found = f"a dict with the keys {reprlib.repr(list(state))}" if isinstance(state, Mapping) else type(state)
        raise StateError(f"not a pipeline's state: expected what nodes.Loader.state_dict() returns, found {found}")
    if state.get("version") not in range(1, VERSION + 1):
        raise StateError(
            f"the pipeline's state has format version {state.get('version')!r} and this release reads {VERSION}; "
            "upgrade stateful_dataloader"
        )
    return state["root"]


def encode(root: State, rank: Rank) -> State:
    packed = values.pack(root)
    return label(packed) | {"checksum": values.digest(packed), "rank": list(rank)}


def rank_in(state: Mapping[str, Any]) -> Rank | None:
    """None if the format is older than that."""
    if state["version"] < 3:
        return None
    rank = state.get("rank")
    if not (isinstance(rank, list | tuple) and [type(number) for number in rank] == [int, int]):
        raise StateError(f"the pipeline's state is damaged: its rank is {rank!r}. Use an earlier checkpoint")
    return Rank(*rank)


def decode(state: Any) -> Any:
    """The root's state, sharing nothing with `state`."""
    packed = unlabel(state)
    try:
        found = values.digest(packed)
    except (KeyError, TypeError) as error:
        raise StateError(f"the pipeline's state is damaged: {error!r}. Use an earlier checkpoint") from error
    if found != state.get("checksum"):
        raise StateError(
            f"the pipeline's state is damaged: its checksum is {found}, saved as {state.get('checksum')!r}. "
            "Use an earlier checkpoint"
        )
    return values.unpack(packed)
