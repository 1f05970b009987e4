"""The kinds of field that a codec describes its format with. Each writes JSON data, and checks what it reads.

Users' values lie beside that data, each under its field's path, and the field holds the value's checksum.
"""

from __future__ import annotations

import base64
import functools
import json
import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import StateError
from . import values
from .frozen import Frozen, freeze

MAX_ITEMS = 1 << 24  # in one list
MAX_DEPTH = 16
_MAX_NUMBER = 1 << 64


class Field:
    """`read` gives back what `write` was given, or raises a `StateError` that names the path."""

    is_plain = False  # its value is JSON data already

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return value

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        raise NotImplementedError


class Flag(Field):
    """True or False, and no number that stands for one."""

    is_plain = True

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if type(saved) is not bool:
            raise impossible(path, "True or False", saved)
        return saved


class Integer(Field):
    """A whole number of at most 64 bits."""

    is_plain = True

    def __init__(self, signed: bool) -> None:
        self._least = -_MAX_NUMBER if signed else 0
        self._expected = f"a whole number from {'-2**64' if signed else 0} to below 2**64"

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if type(saved) is not int or not self._least <= saved < _MAX_NUMBER:
            raise impossible(path, self._expected, saved)
        return saved


class Choice(Field):
    """One of a few words."""

    is_plain = True

    def __init__(self, *words: str) -> None:
        self._words = words

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if type(saved) is not str or saved not in self._words:
            raise impossible(path, f"one of {self._words}", saved)
        return saved


class Name(Field):
    """Any text."""

    is_plain = True

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if type(saved) is not str:
            raise impossible(path, "a name", saved)
        return saved


class Bytes(Field):
    """Saved as base64 text."""

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return _base64(value)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        try:
            return base64.b64decode(str.encode(saved), validate=True)
        except (TypeError, ValueError):
            raise impossible(path, "base64 text", saved) from None


@functools.lru_cache(maxsize=8)  # The main process's generators seldom move between two checkpoints.
def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


FLAG = Flag()
COUNT = Integer(signed=False)
INTEGER = Integer(signed=True)
BYTES = Bytes()


class OrNone(Field):
    """Another field, or None."""

    def __init__(self, field: Field) -> None:
        self.is_plain = field.is_plain
        self._field = field

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return None if value is None else self._field.write(value, path, user)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        return None if saved is None else self._field.read(saved, path, user)


class Later(Field):
    """A field that is defined further on, for a record that holds another of its own kind."""

    def __init__(self, get: Callable[[], Field]) -> None:
        self._get = get

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return self._get().write(value, path, user)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        return self._get().read(saved, path, user)


class Items(Field):
    """At most `MAX_ITEMS` of one field, saved as a list."""

    def __init__(self, field: Field, container: Callable[[Any], Sequence[Any]] = tuple) -> None:
        self._field = field
        self._container = container

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        if self._field.is_plain or not value:
            return list(value)
        return [self._field.write(part, f"{path}/{index}", user) for index, part in enumerate(value)]

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if not isinstance(saved, list | tuple) or len(saved) > MAX_ITEMS:
            raise impossible(path, f"a list of at most {MAX_ITEMS} items", saved)
        return self._container(self._field.read(part, f"{path}/{index}", user) for index, part in enumerate(saved))


class Row(Field):
    """A named tuple whose members are all one plain field, saved as a list."""

    def __init__(self, kind: Any, field: Field) -> None:
        self._kind = kind
        self._members = Items(field)

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return list(value)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        members = self._members.read(saved, path, user)
        if len(members) != len(self._kind._fields):
            raise impossible(path, f"a list of {self._kind._fields}", saved)
        return self._kind(*members)


class ByName(Field):
    """A dict from any names to one field."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        if self._field.is_plain or not value:
            return dict(value)
        return {name: self._field.write(part, f"{path}/{name}", user) for name, part in value.items()}

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if not isinstance(saved, Mapping) or not all(type(name) is str for name in saved):
            raise impossible(path, "a dict with names for keys", saved)
        return {name: self._field.read(part, f"{path}/{name}", user) for name, part in saved.items()}


class IfAny(Field):
    """A field that is seldom used. A record leaves it out when it is empty, and then reads it as its default."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return self._field.write(value, path, user)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        return self._field.read(saved, path, user)


class UserValue(Field):
    """Something that a dataset or sampler returned. It is read back as a `Frozen` if `frozen`."""

    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        frozen = value if isinstance(value, Frozen) else freeze(value)
        user[path] = values.pack(frozen.thaw())
        return values.digest(user[path])

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        value = self._unpack(COUNT.read(saved, path, user), path, required(user, path, "user"))
        return freeze(value) if self._frozen else value

    def _unpack(self, expected: int, path: str, packed: Any) -> Any:
        try:
            found = values.digest(packed)
            if found == expected:
                return values.unpack(packed)
        except StateError:
            raise
        except Exception as error:
            raise StateError(f"user[{path!r}] in the state cannot be read: {error!r}") from error
        raise damaged(f"user[{path!r}]", expected, found)


class TaskField(Field):
    """A batch's indices and places. Whole numbers are saved as they are, and anything else as a user's value."""

    _plain = Items(OrNone(Items(INTEGER, list)), list)
    _users = UserValue(frozen=False)

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        indices, places = value
        if (
            type(indices) is list
            and {int}.issuperset(map(type, indices))
            and max(map(abs, indices), default=0) < _MAX_NUMBER
        ):
            return [indices[:], places and list(places)]
        return self._users.write(value, path, user)

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        return (self._users if type(saved) is int else self._plain).read(saved, path, user)


class AsText(Field):
    """A field that seldom changes between two saves, as JSON text. The last text is used again if it can be."""

    def __init__(self, field: Field) -> None:
        self._field = field
        self._last: tuple[object, str] = (None, "")

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        last, text = self._last
        if value is not last:
            count = len(user)
            text = json.dumps(self._field.write(value, path, user), separators=(",", ":"))
            self._last = (value if len(user) == count else None), text
        return text

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        try:
            parsed = json.loads(saved)
        except (TypeError, ValueError, RecursionError):
            raise impossible(path, "JSON text", saved) from None
        return self._field.read(parsed, path, user)


class Record(Field):
    """A dict with only these keys. Each keyword is a saved name, with the attribute and the field that it holds.

    An attribute may be a dotted path. `make` is then given it by its last name.
    """

    def __init__(self, make: Callable[..., Any], /, **fields: tuple[str, Field]) -> None:
        self._make = make
        self._fields = fields
        self._usual = {name: entry for name, entry in fields.items() if not isinstance(entry[1], IfAny)}
        self._seldom = [
            (name, operator.attrgetter(attribute), field)
            for name, (attribute, field) in fields.items()
            if name not in self._usual
        ]
        self._get_parts = operator.attrgetter(*(attribute for attribute, _ in self._usual.values()))
        # Most fields are saved as they are, and some trainers save after every step.
        self._converted = [(name, field) for name, (_, field) in self._usual.items() if not field.is_plain]

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        saved = dict(zip(self._usual, self._get_parts(value), strict=True))
        for name, field in self._converted:
            if saved[name] is not None:
                saved[name] = field.write(saved[name], f"{path}/{name}", user)
        for name, get, field in self._seldom:
            if part := get(value):
                saved[name] = field.write(part, f"{path}/{name}", user)
        return saved

    def read(self, saved: Any, path: str, user: Mapping[str, Any]) -> Any:
        if not isinstance(saved, Mapping):
            raise impossible(path, "a dict", saved)
        if path.count("/") > MAX_DEPTH:
            raise StateError(f"{path} is nested more than {MAX_DEPTH} levels deep")
        attributes = {}
        for name, (attribute, field) in self._fields.items():
            if name in saved or name in self._usual:
                keyword = attribute.rpartition(".")[2]
                attributes[keyword] = field.read(required(saved, name, path), f"{path}/{name}", user)
        unknown = [name for name in saved if name not in self._fields]
        if unknown:
            raise impossible(path, f"only the fields {list(self._fields)}", unknown)
        return self._make(**attributes)


def required(mapping: Mapping[str, Any], name: str, path: str) -> Any:
    if name not in mapping:
        raise StateError(f"the field {name!r} is missing from {path}, which has {show(list(mapping))}")
    return mapping[name]


def impossible(path: str, expected: str, found: object) -> StateError:
    return StateError(f"the state's field {path} is impossible: expected {expected}, found {show(found)}")


def damaged(path: str, expected: object, found: int) -> StateError:
    return StateError(
        f"the state was changed after it was saved: {path} should have the checksum {show(expected)}, "
        f"but has {found}. Load another checkpoint"
    )


def show(value: object) -> str:
    if type(value) is int and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    shortener.maxlist = 12
    return shortener.repr(value)
