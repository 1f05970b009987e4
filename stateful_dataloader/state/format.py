"""The saved form of a checkpoint, and the checks on the way back in.

The records' annotations are the schema. The loader's own part is JSON data under a checksum; users'
values lie beside it, each under its path, and the loader's part holds their checksums.
"""

from __future__ import annotations

import base64
import functools
import json
import reprlib
import types
import typing
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import StateError
from . import values
from .frozen import Frozen, freeze
from .records import Checkpoint
from .track import MAX_LEAD_INS, Count

FORMAT = "stateful_dataloader"
VERSION = 1
MAX_ITEMS = 1 << 24  # in one list of the loader's own part
_MAX_NUMBER = 1 << 64
_MAX_PATH_DEPTH = MAX_LEAD_INS + 8
_UNSAVED = frozenset({"before", "problem", "pending"})


class Saved(NamedTuple):
    """One rank's checkpoint, or every rank's. Ranks that differ only in number are merged into one entry."""

    checkpoints: tuple[Checkpoint, ...]
    merged: bool = False


def is_state(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("format"), str) and value["format"] == FORMAT


def encode(saved: Saved) -> dict[str, Any]:
    user: dict[str, Any] = {}
    if saved.merged:
        key, own = "ranks", _writer(tuple[Checkpoint, ...])(saved.checkpoints, "ranks", user)
    else:
        key, own = "loader", _writer(Checkpoint)(saved.checkpoints[0], "loader", user)
    return {"format": FORMAT, "version": VERSION, "checksum": _checksum(own), key: own, "user": user}


def decode(state: Any) -> Saved:
    if not isinstance(state, Mapping):
        raise StateError(f"not a loader's state: expected a dict from state_dict(), found {_show(state)}")
    if not is_state(state):
        raise StateError(
            f"not a loader's state: expected 'format' to be {FORMAT!r}, found {_show(state.get('format'))} "
            f"in a dict with the keys {_show(list(state))}"
        )
    version = _Reader({}).read(Count, _field(state, "version", "the state"), "version")
    if version != VERSION:
        advice = "it is newer, so upgrade stateful_dataloader" if version > VERSION else "none was ever written"
        raise StateError(f"the state has format version {version} and this release reads {VERSION}: {advice}")
    key = "ranks" if "ranks" in state else "loader"
    own, user = _field(state, key, "the state"), _field(state, "user", "the state")
    if not isinstance(user, Mapping):
        raise _impossible("user", "a dict", user)
    read = _Reader(user).read(tuple[Checkpoint, ...] if key == "ranks" else Checkpoint, own, key)
    expected, found = _field(state, "checksum", "the state"), _checksum(own)
    if type(expected) is not int or expected != found:
        raise _damaged(key, expected, found)
    return Saved(read, merged=True) if key == "ranks" else Saved((read,))


def _checksum(own: Any) -> int:
    return zlib.crc32(json.dumps(own, sort_keys=True, default=dict).encode())


@functools.cache
def _schema(record: type) -> dict[str, Any]:
    hints = typing.get_type_hints(record, include_extras=True)
    return {name: kind for name, kind in hints.items() if name not in _UNSAVED}


def _without_none(kind: Any) -> Any:
    """The type inside `kind | None`, or None if `kind` is not optional."""
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        return next(option for option in typing.get_args(kind) if option is not type(None))
    return None


_Writer = Callable[[Any, str, dict[str, Any]], Any]


@functools.cache
def _writer(kind: Any) -> _Writer:
    """Built once for each type, since some trainers save after every batch."""
    kind = _without_none(kind) or kind
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or kind is Frozen:
        return _write_user_value
    if kind is bytes:
        return lambda data, path, user: base64.b64encode(data).decode()
    if origin is dict:
        write = _writer(arguments[1])
        return lambda mapping, path, user: {key: write(part, path, user) for key, part in mapping.items()}
    if origin in (tuple, list):
        write = _writer(arguments[0])
        return lambda parts, path, user: [write(part, f"{path}/{i}", user) for i, part in enumerate(parts)]
    if hasattr(kind, "_fields"):
        return functools.partial(_write_record, kind)
    return lambda value, path, user: value


@functools.cache
def _field_writers(record: type) -> list[tuple[str, _Writer]]:
    return [(name, _writer(kind)) for name, kind in _schema(record).items()]


def _write_record(kind: type, record: Any, path: str, user: dict[str, Any]) -> dict[str, Any]:
    written = {}
    for name, write in _field_writers(kind):
        value = getattr(record, name)
        plain = value is None or isinstance(value, int | str)
        written[name] = value if plain else write(value, f"{path}/{name}", user)
    return written


def _write_user_value(value: Any, path: str, user: dict[str, Any]) -> int:
    user[path] = values.pack((value if isinstance(value, Frozen) else freeze(value)).thaw())
    return values.digest(user[path])


class _Reader:
    def __init__(self, user: Mapping[str, Any]) -> None:
        self._user = user

    def read(self, kind: Any, value: Any, path: str) -> Any:
        inner = _without_none(kind)
        if value is None and (inner or kind is Any):
            return None
        kind = inner or kind
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if kind is Any or kind is Frozen:
            unpacked = self._user_value(self.read(Count, value, path), path)
            return freeze(unpacked) if kind is Frozen else unpacked
        if hasattr(kind, "_fields"):
            return self._record(kind, value, path)
        if origin is dict:
            if not isinstance(value, Mapping) or not all(type(key) is str for key in value):
                raise _impossible(path, "a dict with names for keys", value)
            return {key: self.read(arguments[1], part, f"{path}/{key}") for key, part in value.items()}
        if origin in (tuple, list):
            if not isinstance(value, list | tuple) or len(value) > MAX_ITEMS:
                raise _impossible(path, f"a list of at most {MAX_ITEMS} items", value)
            return origin(self.read(arguments[0], part, f"{path}/{i}") for i, part in enumerate(value))
        return _read_scalar(kind, value, path)

    def _record(self, kind: Any, value: Any, path: str) -> Any:
        if not isinstance(value, Mapping):
            raise _impossible(path, "a dict", value)
        if path.count("/") > _MAX_PATH_DEPTH:
            raise StateError(f"{path} is nested more than {_MAX_PATH_DEPTH} levels deep")
        schema = _schema(kind)
        fields = {name: self.read(schema[name], _field(value, name, path), f"{path}/{name}") for name in schema}
        if len(value) != len(schema):
            raise _impossible(path, f"only the fields {list(schema)}", [key for key in value if key not in schema])
        return kind(**fields)

    def _user_value(self, expected: int, path: str) -> Any:
        packed = _field(self._user, path, "user")
        try:
            found = values.digest(packed)
            if found == expected:
                return values.unpack(packed)
        except StateError:
            raise
        except Exception as error:
            raise StateError(f"user[{path!r}] in the state cannot be read: {error!r}") from error
        raise _damaged(f"user[{path!r}]", expected, found)


def _read_scalar(kind: Any, value: Any, path: str) -> Any:
    if kind is bytes:
        try:
            return base64.b64decode(str.encode(value), validate=True)
        except (TypeError, ValueError):
            raise _impossible(path, "base64 text", value) from None
    if typing.get_origin(kind) is typing.Literal:
        choices: Sequence[str] = typing.get_args(kind)
        valid, expected = type(value) is str and value in choices, f"one of {choices}"
    elif kind is bool:
        valid, expected = type(value) is bool, "True or False"
    else:
        least = -_MAX_NUMBER if kind is int else 0
        valid = type(value) is int and least <= value < _MAX_NUMBER
        expected = f"a whole number from {'-2**64' if least else 0} to below 2**64"
    if not valid:
        raise _impossible(path, expected, value)
    return value


def _field(mapping: Mapping[str, Any], name: str, path: str) -> Any:
    if name not in mapping:
        raise StateError(f"the field {name!r} is missing from {path}, which has {_show(list(mapping))}")
    return mapping[name]


def _impossible(path: str, expected: str, found: object) -> StateError:
    return StateError(f"the state's field {path} is impossible: expected {expected}, found {_show(found)}")


def _damaged(path: str, expected: object, found: int) -> StateError:
    return StateError(
        f"the state was changed after it was saved: {path} should have the checksum {_show(expected)}, "
        f"but has {found}. Load another checkpoint; with torch.distributed.checkpoint, use DistributedState"
    )


def _show(value: object) -> str:
    if type(value) is int and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxlevel, shortener.maxlist = 2, 12
    return shortener.repr(value)
