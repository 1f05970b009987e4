"""Turns checkpoints into the dict that `state_dict()` returns, and back.

    {
        "format": "stateful_dataloader",
        "version": 4,
        "rank_0": ({
            "checksum": 2893514190,  # of the value under "loader"
            "loader": {...},  # JSON data, as `format.py` describes. A merged state has a list under "ranks" instead.
            "user": {"loader/state/workers/0/user_state": ...},  # what datasets and samplers returned
        },),
    }

The three outer keys are the *envelope*, which a pipeline of nodes uses too, and the dict in the tuple is the *body*.
The envelope is shaped for `torch.distributed.checkpoint`, which loads only the keys that a fresh loader's state has,
and keeps one process's value for each key. It does not look inside a tuple, so the keys that it sees never change, and
"rank_<n>" gives each process a key of its own. `decode` accepts any rank's key in any process.
"""

from __future__ import annotations

import json
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

from ..errors import StateError
from ..ranks import process_rank
from .format import CHECKPOINT
from .migrate import OldCheckpoint
from .records import Saved
from .schema import COUNT, Items, Source, damaged, impossible, required, show

FORMAT = "stateful_dataloader"
# The format version that is written. When you raise it, teach `migrate/` to read the previous version, and run
# `python -m tests.fixtures.write_states`.
VERSION = 4

_RANK_PREFIX = "rank_"
_NEVER_SEEN = object(), b"", -1, -1
_to_json = json.JSONEncoder(sort_keys=True, default=dict, check_circular=False).encode


def encode(saved: Saved, user: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return `saved` as a state dict. If `user` is given, it is filled with the states of datasets and samplers."""
    user = {} if user is None else user
    if saved.merged:
        key = "ranks"
        data = Items(CHECKPOINT).write(saved.checkpoints, key, user)
    else:
        key = "loader"
        data = CHECKPOINT.write(saved.checkpoints[0], key, user)
    checksum = _checksum(data) if saved.merged else _checksum_of_loader(data)
    return seal(FORMAT, {"checksum": checksum, key: data, "user": user}, saved.merged)


def decode(state: Any) -> Saved:
    """Read a state of any format version. Raise `StateError` if it is damaged, or is not a loader's state."""
    _require_state(state)
    version, body = unseal(state)
    field = CHECKPOINT if version == VERSION else OldCheckpoint(version)
    merged = "ranks" in body
    key = "ranks" if merged else "loader"
    data = required(body, key, "the state")
    user = required(body, "user", "the state")
    if not isinstance(user, Mapping):
        raise impossible("user", "a dict", user)
    # Read the fields before checking the checksum. Then the error names the damaged field, and nothing huge or
    # circular is ever turned into JSON.
    source = Source(user)
    checkpoints = Items(field).read(data, key, source) if merged else (field.read(data, key, source),)
    expected = required(body, "checksum", "the state")
    found = _checksum(data)
    if type(expected) is not int or expected != found:
        raise damaged(key, expected, found)
    return Saved(checkpoints, merged, was_migrated=version < VERSION)


def is_state(value: object) -> bool:
    """Whether `value` is labelled as a loader's state. It may still be damaged."""
    return is_sealed(FORMAT, value)


def _require_state(state: Any) -> None:
    if not isinstance(state, Mapping):
        raise StateError(f"not a loader's state: expected a dict from state_dict(), found {show(state)}")
    if not is_state(state):
        raise StateError(
            f"not a loader's state: expected 'format' to be {FORMAT!r}, found {show(state.get('format'))} "
            f"in a dict with the keys {show(list(state))}"
        )


def _checksum(data: Any) -> int:
    """Return the CRC-32 of `data` as JSON with sorted keys."""
    return zlib.crc32(_to_json(data).encode())


class _RepeatedChecksum:
    """Computes `_checksum(data)`, but reuses the JSON of each field that is unchanged since the previous call.

    Some trainers save after every step, and between two such saves only a few counts change. `inner` names the fields
    that are dicts to be cached field by field in the same way.
    """

    def __init__(self, **inner: _RepeatedChecksum) -> None:
        self._inner = inner
        # For each key: a copy of its last value, the field as JSON, and the running checksum before and after that.
        self._last: dict[str, tuple[object, bytes, int, int]] = {}

    def __call__(self, data: dict[str, Any], checksum: int = 0) -> int:
        opening = "{"
        for key in sorted(data):
            value = data[key]
            if type(value) is int:
                checksum = zlib.crc32(f'{opening}"{key}": {value}'.encode(), checksum)
            elif key in self._inner and value:
                checksum = self._inner[key](value, zlib.crc32(f'{opening}"{key}": '.encode(), checksum))
            else:
                last, text, before, after = self._last.get(opening + key, _NEVER_SEEN)
                if value != last:
                    last = pickle.loads(pickle.dumps(value))  # A copy, since the user may change the saved state.
                    text, before = f'{opening}"{key}": {_to_json(value)}'.encode(), -1
                if before != checksum:
                    after = zlib.crc32(text, checksum)
                    self._last[opening + key] = last, text, checksum, after
                checksum = after
            opening = ", "
        return zlib.crc32(b"}", checksum)


_checksum_of_loader = _RepeatedChecksum(state=_RepeatedChecksum(sampler=_RepeatedChecksum()))


# The outer keys of a state: "format", "version" and "rank_<n>"


def seal(kind: str, body: dict[str, Any], is_merged: bool = False) -> dict[str, Any]:
    """Wrap `body` as `{"format": kind, "version": VERSION, "rank_0": (body,)}`, with this process's rank in the key.

    The tuple makes `torch.distributed.checkpoint` save `body` as one value. A merged state is the same in every
    process, so its key is "rank_all". It gets a list, since `DistributedState` puts the whole state in a tuple.
    """
    key, wrapped = (f"{_RANK_PREFIX}all", [body]) if is_merged else (f"{_RANK_PREFIX}{process_rank().rank}", (body,))
    return {"format": kind, "version": VERSION, key: wrapped}


def is_sealed(kind: str, value: object) -> bool:
    """Whether `value` is a dict whose "format" is `kind`."""
    return isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == kind


def unseal(state: Mapping[str, Any]) -> tuple[int, Mapping[str, Any]]:
    """Return a state's format version and the dict that `seal` wrapped. In versions 1 to 3 that is the state itself."""
    version: int = COUNT.read(required(state, "version", "the state"), "version", Source())
    if not 1 <= version <= VERSION:
        advice = "it is newer, so upgrade stateful_dataloader" if version else "none was ever written"
        raise StateError(f"the state has format version {version} and this release reads {VERSION}: {advice}")
    if version < VERSION:
        return version, state
    keys = [key for key in state if isinstance(key, str) and key.startswith(_RANK_PREFIX)]
    if len(keys) != 1:
        raise StateError(
            f"expected one rank's state, under one key such as 'rank_0', found the keys {show(list(state))}. If that "
            "is a distributed checkpoint which was made into one file, keep only this rank's key"
        )
    wrapped = state[keys[0]]
    if not (isinstance(wrapped, tuple | list) and len(wrapped) == 1 and isinstance(wrapped[0], Mapping)):
        raise impossible(keys[0], "a tuple that holds one dict", wrapped)
    return version, wrapped[0]
