"""Turns checkpoints into what `state_dict()` returns, and back."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

from ..errors import StateError
from ..ranks import process_rank
from .format import CHECKPOINT
from .migrate import OldCheckpoint
from .records import Saved
from .schema import COUNT, Items, damaged, impossible, required, show

# The outside of every saved state, a loader's or a pipeline's:
#
#     {"format": "stateful_dataloader", "version": 4, "rank_0": (body,)}
#
# `torch.distributed.checkpoint` loads into the keys of a fresh loader's state, and keeps one process's value for each
# key. It takes a tuple as one value. So the keys are the same before the first batch and after it, and each process
# has a key of its own. Any process can load any state, whatever that key is.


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


FORMAT = "stateful_dataloader"
_GAP = "\0generators"
_to_json = json.JSONEncoder(sort_keys=True, default=dict, check_circular=False).encode


def is_state(value: object) -> bool:
    return is_sealed(FORMAT, value)


def encode(saved: Saved) -> dict[str, Any]:
    user: dict[str, Any] = {}
    if saved.merged:
        key = "ranks"
        own = Items(CHECKPOINT).write(saved.checkpoints, key, user)
    else:
        key = "loader"
        own = CHECKPOINT.write(saved.checkpoints[0], key, user)
    return seal(FORMAT, {"checksum": _checksum(own), key: own, "user": user}, saved.merged)


def decode(state: Any) -> Saved:
    _require_state(state)
    version, state = unseal(state)
    codec = CHECKPOINT if version == VERSION else OldCheckpoint(version)
    merged = "ranks" in state
    key = "ranks" if merged else "loader"
    own = required(state, key, "the state")
    user = required(state, "user", "the state")
    if not isinstance(user, Mapping):
        raise impossible("user", "a dict", user)
    # Read first, so that the error names the field, and nothing absurd is ever turned into JSON.
    checkpoints = Items(codec).read(own, key, user) if merged else (codec.read(own, key, user),)
    expected = required(state, "checksum", "the state")
    found = _checksum(own)
    if type(expected) is not int or expected != found:
        raise damaged(key, expected, found)
    return Saved(checkpoints, merged, was_migrated=version < VERSION)


def _require_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"not a loader's state: expected a dict from state_dict(), found {show(state)}")
    if not is_state(state):
        raise StateError(
            f"not a loader's state: expected 'format' to be {FORMAT!r}, found {show(state.get('format'))} "
            f"in a dict with the keys {show(list(state))}"
        )


def _checksum(own: Any) -> int:
    if type(own) is not dict or not own["generators"]:
        return zlib.crc32(_to_json(own).encode())
    # The same text. Most of it is generators, which seldom change between two saves.
    before, _, after = _to_json(own | {"generators": _GAP}).partition(_to_json(_GAP))
    generators = _as_json(tuple(own["generators"].items()))
    return zlib.crc32(after.encode(), zlib.crc32(generators, zlib.crc32(before.encode())))


@functools.lru_cache(maxsize=4)
def _as_json(items: tuple[tuple[str, str], ...]) -> bytes:
    return _to_json(dict(items)).encode()
