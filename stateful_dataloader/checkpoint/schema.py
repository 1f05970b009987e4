"""The field types that `format.py` is written in. Each turns a value into JSON data, and checks what it reads back.

Types nest. A field's path, such as "loader/state/turn", names it in error messages:

    field = OrNone(Items(COUNT))
    field.write((3, 5), "holes", {})        # [3, 5]
    field.read([3, -1], "holes", Source())  # StateError: the state's field holes/1 is impossible: ...

What a dataset or a sampler returned need not be JSON data. So it goes into a separate dict, `user`, under its field's
path, and the field itself holds only the value's checksum.
"""

from __future__ import annotations

import base64
import functools
import json
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, NamedTuple

from ..errors import StateError
from . import values
from .frozen import Frozen, freeze

# Limits on what is read, so that a damaged state is refused quickly.
MAX_ITEMS = 1 << 24  # items in one list
MAX_DEPTH = 16  # levels in the path of a record
_MAX_NUMBER = 1 << 64


class Source(NamedTuple):
    """What `Field.read` needs to know about the state that it is reading."""

    # The state's "user" dict: the values that datasets and samplers returned, keyed by the paths of their fields.
    user: Mapping[str, Any] = {}
    # For an earlier format: each record's keys, by attribute name. An attribute that has no key gets its default.
    old_keys: Mapping[type, Mapping[str, str]] = {}


class Field:
    """The base class of field types."""

    is_plain = False  # Whether values are JSON data already, so that a container may skip `write`.

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        """Return `value` as JSON data. Any dataset's or sampler's state in it goes into `user`, keyed by its path."""
        return value

    def read(self, saved: Any, path: str, source: Source) -> Any:
        """Return the value that `write` was given, or raise a `StateError` that names `path`."""
        raise NotImplementedError


class Flag(Field):
    """True or False. The numbers 0 and 1 are refused."""

    is_plain = True

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if type(saved) is not bool:
            raise impossible(path, "True or False", saved)
        return saved


class Integer(Field):
    """A whole number of at most 64 bits."""

    is_plain = True

    def __init__(self, signed: bool) -> None:
        self._least = -_MAX_NUMBER if signed else 0
        self._expected = f"a whole number from {'-2**64' if signed else 0} to below 2**64"

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if type(saved) is not int or not self._least <= saved < _MAX_NUMBER:
            raise impossible(path, self._expected, saved)
        return saved


class Choice(Field):
    """One of a fixed set of strings."""

    is_plain = True

    def __init__(self, *words: str) -> None:
        self._words = words

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if type(saved) is not str or saved not in self._words:
            raise impossible(path, f"one of {self._words}", saved)
        return saved


class Text(Field):
    """Any string."""

    is_plain = True

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if type(saved) is not str:
            raise impossible(path, "a name", saved)
        return saved


class Bytes(Field):
    """Bytes, saved as base64 text."""

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return _base64(value)

    def read(self, saved: Any, path: str, source: Source) -> Any:
        try:
            return base64.b64decode(str.encode(saved), validate=True)
        except (TypeError, ValueError):
            raise impossible(path, "base64 text", saved) from None


@functools.lru_cache(maxsize=8)  # The main process's generators seldom change between two saves.
def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


FLAG = Flag()
COUNT = Integer(signed=False)
INTEGER = Integer(signed=True)
TEXT = Text()
BYTES = Bytes()


class OrNone(Field):
    """A value of the given field type, or None."""

    def __init__(self, field: Field) -> None:
        self.is_plain = field.is_plain
        self.inner = field

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return None if value is None else self.inner.write(value, path, user)

    def read(self, saved: Any, path: str, source: Source) -> Any:
        return None if saved is None else self.inner.read(saved, path, source)


class Later(Field):
    """A forward reference to a field type, for a record that can contain another of its own class."""

    def __init__(self, get: Callable[[], Field]) -> None:
        self._get = get

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return self._get().write(value, path, user)

    def read(self, saved: Any, path: str, source: Source) -> Any:
        return self._get().read(saved, path, source)


class Items(Field):
    """A sequence of at most `MAX_ITEMS` values of one type. It is saved as a list, and read as a `container`."""

    def __init__(self, field: Field, container: Callable[[Any], Sequence[Any]] = tuple) -> None:
        self._field = field
        self._container = container

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        if self._field.is_plain or not value:
            return list(value)
        return [self._field.write(part, f"{path}/{index}", user) for index, part in enumerate(value)]

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if not isinstance(saved, list | tuple) or len(saved) > MAX_ITEMS:
            raise impossible(path, f"a list of at most {MAX_ITEMS} items", saved)
        return self._container(self._field.read(part, f"{path}/{index}", source) for index, part in enumerate(saved))


class Row(Field):
    """A named tuple whose members all have the same plain field type, saved as a list."""

    def __init__(self, kind: Any, field: Field) -> None:
        self._kind = kind
        self._members = Items(field)

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        return list(value)

    def read(self, saved: Any, path: str, source: Source) -> Any:
        members = self._members.read(saved, path, source)
        if len(members) != len(self._kind._fields):
            raise impossible(path, f"a list of {self._kind._fields}", saved)
        return self._kind(*members)


class ByName(Field):
    """A dict from strings to values of one field type."""

    def __init__(self, field: Field) -> None:
        self._field = field

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        if self._field.is_plain or not value:
            return dict(value)
        return {name: self._field.write(part, f"{path}/{name}", user) for name, part in value.items()}

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if not isinstance(saved, Mapping) or not all(type(name) is str for name in saved):
            raise impossible(path, "a dict with names for keys", saved)
        return {name: self._field.read(part, f"{path}/{name}", source) for name, part in saved.items()}


class IfAny(Later):
    """An optional field. A `Record` leaves it out if its value is falsy, so its default must be falsy too."""

    def __init__(self, field: Field) -> None:
        super().__init__(lambda: field)


class UserValue(Field):
    """A value that a dataset or a sampler returned. It is saved in `user[path]`, and the field holds its checksum.

    With `frozen=True` it is read back as a `Frozen`, an immutable pickle.
    """

    def __init__(self, frozen: bool) -> None:
        self._frozen = frozen

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        frozen = value if isinstance(value, Frozen) else freeze(value)
        user[path] = values.pack(frozen.thaw())
        return values.digest(user[path])

    def read(self, saved: Any, path: str, source: Source) -> Any:
        value = self._unpack(COUNT.read(saved, path, source), path, required(source.user, path, "user"))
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
    """A batch's `[indices, their offsets in the epoch's order]`. Indices other than ints make it a `UserValue`."""

    _plain = Items(OrNone(Items(INTEGER, list)), list)
    _user_value = UserValue(frozen=False)

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        indices, places = value
        if (
            type(indices) is list
            and {int}.issuperset(map(type, indices))
            and max(map(abs, indices), default=0) < _MAX_NUMBER
        ):
            return [indices[:], places and list(places)]
        return self._user_value.write(value, path, user)

    def read(self, saved: Any, path: str, source: Source) -> Any:
        return (self._user_value if type(saved) is int else self._plain).read(saved, path, source)


class AsText(Field):
    """A field that is saved as one string of JSON.

    This is for speed. If the value is the very same object as at the previous save, that save's string is reused.
    """

    def __init__(self, field: Field) -> None:
        self._field = field
        self._last: tuple[object, str] = (None, "")

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        last, text = self._last
        if value is not last:
            count = len(user)
            text = json.dumps(self._field.write(value, path, user), separators=(",", ":"))
            # Do not reuse the text if `write` also added entries to `user`, or the next save would lack them.
            self._last = (value if len(user) == count else None), text
        return text

    def read(self, saved: Any, path: str, source: Source) -> Any:
        try:
            parsed = json.loads(saved)
        except (TypeError, ValueError, RecursionError):
            raise impossible(path, "JSON text", saved) from None
        return self._field.read(parsed, path, source)


class Flattened(NamedTuple):
    """Marks a record whose fields are saved directly in the dict of the record that holds it."""

    record: Record


class SavedAs(NamedTuple):
    """Marks a field whose key differs from its attribute's name."""

    key: str
    field: Field


NEVER_SAVED: Final = None  # Marks an attribute that is left out of a state, and has its default after a load.


class Record(Field):
    """A named tuple, saved as a dict. Each keyword is one of its attributes, with the field type that saves it.

    Every attribute must be listed, so that a new one cannot silently be left out of checkpoints.
    """

    def __init__(self, kind: Any, /, **fields: Field | Flattened | SavedAs | None) -> None:
        if mismatched := fields.keys() ^ set(kind._fields):
            raise TypeError(
                f"{kind.__name__} and its format disagree about {sorted(mismatched)}. In checkpoint/format.py, list "
                "each of the record's attributes with a field type or as NEVER_SAVED"
            )
        for name, field in fields.items():
            if isinstance(field, IfAny) and kind._field_defaults.get(name, True):
                raise TypeError(f"{kind.__name__}.{name} is left out when it is falsy, so it needs a falsy default")
        self._kind = kind
        self._flattened = {name: field.record for name, field in fields.items() if isinstance(field, Flattened)}
        self._fields: dict[str, Field] = {}
        self._keys: dict[str, str] = {}
        for name, field in fields.items():
            if isinstance(field, Field | SavedAs):
                self._keys[name], self._fields[name] = field if isinstance(field, SavedAs) else (name, field)

        # Precompute what `write` needs, since some trainers save after every step: one getter for all required
        # attributes, one for all optional ones, and a list of the fields that are not JSON data already.
        entries = list(self._entries())
        always = [(key, name, field) for key, name, field in entries if not isinstance(field, IfAny)]
        optional = [(key, name, field) for key, name, field in entries if isinstance(field, IfAny)]
        self._required_keys = [key for key, _, _ in always]
        self._get_required = _getter([name for _, name, _ in always])
        self._to_convert = [
            (key, field.inner if isinstance(field, OrNone) else field) for key, _, field in always if not field.is_plain
        ]
        self._optional = [(key, field) for key, _, field in optional]
        self._get_optional = _getter([name for _, name, _ in optional])

    def _entries(self, prefix: str = "") -> Iterator[tuple[str, str, Field]]:
        """Yield the key, the dotted attribute name and the type of each field in the saved dict."""
        for name, field in self._fields.items():
            yield self._keys[name], prefix + name, field
        for name, record in self._flattened.items():
            yield from record._entries(f"{prefix}{name}.")

    def write(self, value: Any, path: str, user: dict[str, Any]) -> Any:
        saved = dict(zip(self._required_keys, self._get_required(value), strict=True))
        for key, field in self._to_convert:
            if (part := saved[key]) is not None:
                saved[key] = field.write(part, f"{path}/{key}", user)
        if self._optional and any(parts := self._get_optional(value)):
            for (key, field), part in zip(self._optional, parts, strict=True):
                if part:
                    saved[key] = field.write(part, f"{path}/{key}", user)
        return saved

    def read(self, saved: Any, path: str, source: Source) -> Any:
        if not isinstance(saved, Mapping):
            raise impossible(path, "a dict", saved)
        if path.count("/") > MAX_DEPTH:
            raise StateError(f"{path} is nested more than {MAX_DEPTH} levels deep")
        known: set[str] = set()
        value = self._read_fields(saved, path, source, known)
        if unknown := [key for key in saved if key not in known]:
            raise impossible(path, f"only the fields {sorted(known)}", unknown)
        return value

    def _read_fields(self, saved: Mapping[str, Any], path: str, source: Source, known: set[str]) -> Any:
        """Build the record from `saved`, and add to `known` every key that the record may have there."""
        attributes = {}
        for name, key in source.old_keys.get(self._kind, self._keys).items():
            field = self._fields[name]
            known.add(key)
            if key in saved or not isinstance(field, IfAny):
                attributes[name] = field.read(required(saved, key, path), f"{path}/{key}", source)
        for name, record in self._flattened.items():
            attributes[name] = record._read_fields(saved, path, source, known)
        return self._kind(**attributes)


def _getter(names: list[str]) -> Callable[[Any], Sequence[Any]]:
    """Return a function that gets these attributes as a sequence. `attrgetter` does that only for two or more."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return lambda value: [operator.attrgetter(name)(value) for name in names]


def required(mapping: Mapping[str, Any], name: str, path: str) -> Any:
    if name not in mapping:
        raise StateError(f"the field {name!r} is missing from {path}, which has {show(list(mapping))}")
    return mapping[name]


def impossible(path: str, expected: str, found: object) -> StateError:
    """Return the error for a field whose value has the wrong type or is out of range."""
    return StateError(f"the state's field {path} is impossible: expected {expected}, found {show(found)}")


def damaged(path: str, expected: object, found: int) -> StateError:
    """Return the error for a checksum that does not match."""
    return StateError(
        f"the state was changed after it was saved: {path} should have the checksum {show(expected)}, "
        f"but has {found}. Load another checkpoint"
    )


def show(value: object) -> str:
    """Return a short `repr` for an error message, however large or deeply nested the value is."""
    if type(value) is int and value.bit_length() > 256:
        return f"a number of {value.bit_length()} bits"
    shortener = reprlib.Repr()
    shortener.maxlevel = 2
    shortener.maxlist = 12
    return shortener.repr(value)
