"""The saved form of a pipeline's state: the root's state under a version, a checksum and a rank."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

from ..checkpoint import values
from ..checkpoint.codec import is_sealed, seal, unseal
from ..checkpoint.schema import required
from ..errors import StateError
from ..ranks import Rank
from .base import State

FORMAT = "stateful_dataloader.nodes"
_LABEL_VERSION = 3  # the last that had no envelope


def label(root: Any) -> State:
    """For a pipeline that is a loader's dataset, whose state the loader packs and checks."""
    return {"format": FORMAT, "version": _LABEL_VERSION, "root": root}


def is_state(value: object) -> bool:
    return is_sealed(FORMAT, value)


def unlabel(state: Any) -> Any:
    if not is_state(state):
        found = f"a dict with the keys {reprlib.repr(list(state))}" if isinstance(state, Mapping) else type(state)
        raise StateError(f"not a pipeline's state: expected what nodes.Loader.state_dict() returns, found {found}")
    return required(unseal(state)[1], "root", "the pipeline's state")


def encode(root: State, rank: Rank) -> State:
    packed = values.pack(root)
    return seal(FORMAT, {"root": packed, "checksum": values.digest(packed), "rank": list(rank)})


def rank_in(state: Mapping[str, Any]) -> Rank | None:
    """None if the format is older than that."""
    version, body = unseal(state)
    if version < 3:
        return None
    rank = body.get("rank")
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
    saved = unseal(state)[1].get("checksum")
    if found != saved:
        raise StateError(
            f"the pipeline's state is damaged: its checksum is {found}, saved as {saved!r}. Use an earlier checkpoint"
        )
    return values.unpack(packed)
