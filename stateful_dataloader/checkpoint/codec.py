"""Turns checkpoints into what `state_dict()` returns, and back."""

from __future__ import annotations

import functools
import json
import zlib
from collections.abc import Mapping
from typing import Any

from ..errors import StateError
from .envelope import VERSION, is_sealed, seal, unseal
from .format import CHECKPOINT
from .migrate import OldCheckpoint
from .records import Saved
from .schema import Items, damaged, impossible, required, show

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
