"""The outside of every saved state, a loader's or a pipeline's:

    {"format": "stateful_dataloader", "version": 4, "rank_0": (body,)}

`torch.distributed.checkpoint` loads into the keys of a fresh loader's state, and keeps one process's value for each
key. It takes a tuple as one value. So the keys are the same before the first batch and after it, and each process
has a key of its own. Any process can load any state, whatever that key is.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import StateError
from ..ranks import process_rank
from .schema import COUNT, impossible, required, show

VERSION = 4  # the one that is written
_PREFIX = "rank_"


def seal(kind: str, body: dict[str, Any], is_merged: bool = False) -> dict[str, Any]:
    """A merged state is the same in every process. `DistributedState` wraps it, so it needs no tuple."""
    key, wrapped = (f"{_PREFIX}all", [body]) if is_merged else (f"{_PREFIX}{process_rank().rank}", (body,))
    return {"format": kind, "version": VERSION, key: wrapped}


def is_sealed(kind: str, value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == kind


def unseal(state: Mapping[str, Any]) -> tuple[int, Mapping[str, Any]]:
    """Its version and its body. Before version 4, a state was its own body."""
    version: int = COUNT.read(required(state, "version", "the state"), "version", {})
    if not 1 <= version <= VERSION:
        advice = "it is newer, so upgrade stateful_dataloader" if version else "none was ever written"
        raise StateError(f"the state has format version {version} and this release reads {VERSION}: {advice}")
    if version < VERSION:
        return version, state
    keys = [key for key in state if isinstance(key, str) and key.startswith(_PREFIX)]
    if len(keys) != 1:
        raise StateError(
            f"expected one rank's state, under one key such as 'rank_0', found the keys {show(list(state))}. If that "
            "is a distributed checkpoint which was made into one file, keep only this rank's key"
        )
    wrapped = state[keys[0]]
    if not (isinstance(wrapped, tuple | list) and len(wrapped) == 1 and isinstance(wrapped[0], Mapping)):
        raise impossible(keys[0], "a tuple that holds one dict", wrapped)
    return version, wrapped[0]
