"""The saved form of a pipeline's state: the root's state under a version and a checksum."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from ..checkpoint import values
from ..errors import StateError
from .base import State

FORMAT = "stateful_dataloader.nodes"
VERSION = 2  # 1 differs only in its fingerprints, and a replayed source's state says which it has


def label(root: Any) -> State:
    return {"format": FORMAT, "version": VERSION, "root": root}


def unlabel(state: Any) -> Any:
    if not (isinstance(state, Mapping) and state.get("format") == FORMAT and "root" in state):
        found = f"a dict with the keys {reprlib.repr(list(state))}" if isinstance(state, Mapping) else type(state)
        raise StateError(f"not a pipeline's state: expected what nodes.Loader.state_dict() returns, found {found}")
    if state.get("version") not in range(1, VERSION + 1):
        raise StateError(
            f"the pipeline's state has format version {state.get('version')!r} and this release reads {VERSION}; "
            "upgrade stateful_dataloader"
        )
    return state["root"]


def encode(root: State) -> State:
    packed = values.pack(root)
    return label(packed) | {"checksum": values.digest(packed)}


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
