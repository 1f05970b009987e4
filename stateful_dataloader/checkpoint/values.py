"""Converts users' values to and from a form that `torch.load(weights_only=True)` accepts.

JSON data and CPU tensors stay as they are. Other standard types become a dict that is tagged with `__type__`:

    pack({"step": 3, "seen": {7}})  # {"step": 3, "seen": {"__type__": "set", "parts": [7]}}

To support another type, add a rule to `_RULES`. Instances of users' own classes stay as objects, because turning them
into bytes would mean unpickling bytes from a state when it is loaded. `UnloadableCheck` warns of such objects.
"""

from __future__ import annotations

import array
import base64
import copy
import datetime
import decimal
import importlib
import io
import marshal
import pathlib
import random
import uuid
import warnings
import zlib
import zoneinfo
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ..errors import StateError
from ..introspection.probing import call_or_default
from ..transport.tensors import is_plain, memory_of
from .fingerprint import chain
from .generators import make_bit_generator

MAX_DEPTH = 100
_LONGEST_INT = 2032  # in bits. `torch.load` refuses an integer that pickles to more than 255 bytes.
_TAG = "__type__"
_SCALARS = frozenset({type(None), bool, int, float, str})
# The factories that a `defaultdict` may have. With any other, it is saved as an object.
_FACTORIES = {kind.__name__: kind for kind in (int, float, str, list, dict, set, deque)}


def pack(value: Any) -> Any:
    """Return the saved form of `value`. The result shares tensors and users' own objects with `value`."""
    return _PackingWalk(_pack)(value)


def unpack(packed: Any) -> Any:
    """Return the value that `pack` was given, as a copy that shares nothing with `packed`."""
    return _Walk(_unpack)(packed)


def digest(packed: Any) -> int:
    """Return a checksum of the saved form `packed`. It covers everything except users' own objects."""
    result = _Walk(_digest)(packed)
    if type(result) is tuple:
        return int(result[0])
    return zlib.crc32(repr(result).encode())


def is_standard(value: Any) -> bool:
    """Whether `value` consists only of types that `pack` knows, and so holds none of the user's own objects."""
    return (type(value) is list and _SCALARS.issuperset(map(type, value))) or not _foreign_parts(pack(value))


def _foreign_parts(packed: Any) -> list[Any]:
    """Return the objects in a saved form that are neither JSON data nor plain tensors."""
    found = []
    waiting = [packed]
    seen = set()
    while waiting:
        part = waiting.pop()
        kind = type(part)
        if kind is not list and kind is not dict:
            if kind not in _SCALARS and (kind is not torch.Tensor or vars(part)):
                found.append(part)
        elif id(part) not in seen:
            seen.add(id(part))
            inside = part.values() if kind is dict else part
            if not _SCALARS.issuperset(map(type, inside)):
                waiting += inside
    return found


class UnloadableCheck:
    """Warns if a state holds objects that plain `torch.load` will refuse.

    It warns once for each class, at the first save that holds an instance, so the user learns of it before any resume.
    """

    def __init__(self) -> None:
        self._tried: set[type] = set()

    def warn_of(self, packed: Any) -> None:
        untried = {type(part): part for part in _foreign_parts(packed) if type(part) not in self._tried}
        self._tried.update(untried)
        refused = [kind for kind, part in untried.items() if not call_or_default(False, _survives_torch_load, part)]
        if refused:
            names = ", ".join(sorted(f"{kind.__module__}.{kind.__qualname__}" for kind in refused))
            warnings.warn(
                f"Plain torch.load will refuse this state, because it holds {names}. Save plain values instead, or "
                "allow that with torch.serialization.add_safe_globals, or load with weights_only=False.",
                stacklevel=3,
            )


def _survives_torch_load(value: object) -> bool:
    """Return True if `value` can be saved and then loaded with `weights_only=True`. Otherwise raise."""
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    torch.load(file, weights_only=True)
    return True


# Walking a value:


def _has_huge_int(scalars: list[Any], kinds: set[type]) -> bool:
    """Whether an integer in `scalars` overflows a float. `kinds` is the set of the scalars' types.

    This is a quick test for integers that are too long for `torch.load`: each of those overflows a float, and one `sum`
    is faster than checking every length.
    """
    try:
        sum(scalars if len(kinds) == 1 else filter(int.__instancecheck__, scalars), 0.0)
    except OverflowError:
        return True
    return False


class _Walk:
    """Applies `visit` to a value. `visit` calls the walk again for the values inside it.

    Each object is visited once. If the value holds the same object twice, both places get the same result.
    """

    def __init__(self, visit: Callable[[Any, _Walk], Any]) -> None:
        self._visit = visit
        self._done: dict[int, tuple[Any, Any]] = {}
        self._depth = 0

    def __call__(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._done:
            self._depth += 1
            if self._depth > MAX_DEPTH:
                raise StateError(f"a state is nested more than {MAX_DEPTH} levels deep, or contains itself")
            self._done[id(value)] = value, self._visit(value, self)
            self._depth -= 1
        return self._done[id(value)][1]

    def each(self, parts: list[Any]) -> list[Any]:
        if _SCALARS.issuperset(map(type, parts)):
            return parts[:]
        return list(map(self, parts))


class _PackingWalk(_Walk):
    """A walk that also packs integers that are too long for `torch.load`, instead of passing them through."""

    def __call__(self, value: Any) -> Any:
        if type(value) is int and value.bit_length() > _LONGEST_INT:
            return _pack(value, self)
        return value if type(value) in _SCALARS else super().__call__(value)

    def each(self, parts: list[Any]) -> list[Any]:
        kinds = set(map(type, parts))
        if kinds <= _SCALARS and not (int in kinds and _has_huge_int(parts, kinds)):
            return parts[:]
        return list(map(self, parts))


def _is_tagged(value: Any) -> bool:
    return type(value) is dict and _TAG in value


def _pack(value: Any, walk: _Walk) -> Any:
    kind = type(value)
    if kind is list:
        return walk.each(value)
    if kind is dict and _TAG not in value and {str}.issuperset(map(type, value)):
        return dict(zip(value, walk.each(list(value.values())), strict=True))
    if (tag := _tag_of(value)) is None:
        return value
    return {_TAG: tag, "parts": walk.each(_RULES[tag].split(value))}


def _unpack(value: Any, walk: _Walk) -> Any:
    if type(value) is list:
        return walk.each(value)
    if _is_tagged(value):
        return _RULES[value[_TAG]].join(*walk.each(value["parts"]))
    if type(value) is dict:
        return dict(zip(value, walk.each(list(value.values())), strict=True))
    if type(value) is torch.Tensor:
        # `pack` leaves only CPU tensors untagged, but `torch.load(map_location=...)` may have moved this one.
        return value.to("cpu", copy=True)
    return copy.deepcopy(value)


def _digest(value: Any, walk: _Walk) -> tuple[int]:
    # Each result is wrapped in a tuple. Otherwise `[inner]` and `[n]` would get the same checksum whenever `n` is the
    # checksum of `inner`.
    if _is_tagged(value):
        parts = [walk(value[_TAG]), *walk.each(value["parts"])]
    elif type(value) is dict:
        keys = sorted(value)  # The checksum must survive a JSON writer that sorts keys.
        parts = ["dict", *keys, *walk.each([value[key] for key in keys])]
    elif type(value) is list:
        parts = walk.each(value)
    elif type(value) is torch.Tensor:
        return (_digest_tensor(value.detach().cpu()),)
    else:
        return (0,)
    if float in set(map(type, parts)):
        # Use the text of a float, since NaN has many bit patterns and all must give the same checksum.
        parts = [repr(part) if type(part) is float else part for part in parts]
    return (zlib.crc32(marshal.dumps(parts, 2)),)


def _digest_tensor(tensor: torch.Tensor) -> int:
    if not is_plain(tensor):
        return 0
    layout = zlib.crc32(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
    return chain(layout, zlib.crc32(memory_of(tensor.contiguous())))


# The rules for standard types:


class _Rule(NamedTuple):
    """How to save one type: `split` takes a value apart into simpler ones, and `join(*parts)` rebuilds it."""

    kind: type | str  # the class, or its name such as "pandas.Timestamp" if the library may not be installed
    split: Callable[[Any], list[Any]]
    join: Callable[..., Any]


def _flat_items(mapping: Any) -> list[Any]:
    return [part for item in mapping.items() for part in item]


def _paired(flat: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(flat[::2], flat[1::2], strict=True))


def _split_bytes(data: bytes) -> list[Any]:
    return [base64.b64encode(data).decode()]


def _split_array(value: Any) -> list[Any]:
    if value.dtype.hasobject:
        data: Any = value.reshape(-1).tolist()
    else:
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
    return [dtype_to_descr(value.dtype), list(value.shape), data]


def _join_array(description: Any, shape: list[int], data: Any) -> Any:
    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        return np.fromiter(data, dtype, len(data)).reshape(shape)
    return np.ndarray(shape, dtype, bytearray(data.cpu().numpy().tobytes()))


def _split_scalar(value: Any) -> list[Any]:
    return [dtype_to_descr(np.asarray(value).dtype), value.tobytes()]


def _join_python_generator(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _join_bits(state: dict[str, Any]) -> Any:
    bits = make_bit_generator(state["bit_generator"])
    bits.state = state
    return bits


def _join_numpy_generator(state: dict[str, Any], seeding: dict[str, Any] | None) -> np.random.Generator:
    # Rebuild the `SeedSequence` from `seeding` too, since it decides which children `Generator.spawn()` makes next.
    bits = type(_join_bits(state))(seeding and np.random.SeedSequence(**seeding))
    bits.state = state
    return np.random.Generator(bits)


def _split_numpy_generator(value: Any) -> list[Any]:
    sequence = getattr(value.bit_generator, "seed_seq", None)
    return [value.bit_generator.state, getattr(sequence, "state", None)]


def _join_random_state(state: dict[str, Any]) -> np.random.RandomState:
    generator = np.random.RandomState(_join_bits(state))
    generator.set_state(state)
    return generator


def _split_on_device(tensor: torch.Tensor) -> list[Any]:
    """Name the current GPU just "cuda", so that a rank which loads the state gets the tensor on its own GPU."""
    device = tensor.device
    is_current = device.index == torch.get_device_module(device).current_device()
    return [device.type if is_current else str(device), tensor.detach().cpu()]


def _join_on_device(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Put a tensor back on the GPU that it was saved from. It stays on the CPU if this machine lacks that GPU."""
    device = torch.device(name)
    return tensor.to(device) if (device.index or 0) < torch.get_device_module(device).device_count() else tensor


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _join_pytz(maker: str, *arguments: Any) -> Any:
    pytz = importlib.import_module("pytz")
    # `maker` comes from the saved state, so allow only the functions that pytz's own pickles call.
    return {"_p": pytz._p, "_UTC": pytz._UTC, "FixedOffset": pytz.FixedOffset}[maker](*arguments)


def _join_timestamp(moment: np.datetime64, zone: datetime.tzinfo | None) -> Any:
    timestamp = importlib.import_module("pandas").Timestamp(moment)
    return timestamp if zone is None else timestamp.tz_localize("UTC").tz_convert(zone)


_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo")

_RULES = {
    "tuple": _Rule(tuple, list, lambda *parts: parts),
    "set": _Rule(set, list, lambda *parts: set(parts)),
    "frozenset": _Rule(frozenset, list, lambda *parts: frozenset(parts)),
    "deque": _Rule(deque, lambda value: [value.maxlen, *value], lambda limit, *parts: deque(parts, limit)),
    "dict": _Rule(dict, _flat_items, lambda *flat: _paired(flat)),
    "OrderedDict": _Rule(OrderedDict, _flat_items, lambda *flat: OrderedDict(_paired(flat))),
    "Counter": _Rule(Counter, _flat_items, lambda *flat: Counter(_paired(flat))),
    "defaultdict": _Rule(
        defaultdict,
        lambda value: [value.default_factory.__name__, *_flat_items(value)],
        lambda factory, *flat: defaultdict(_FACTORIES[factory], _paired(flat)),
    ),
    "bytes": _Rule(bytes, _split_bytes, base64.b64decode),
    "bytearray": _Rule(bytearray, _split_bytes, lambda text: bytearray(base64.b64decode(text))),
    "array": _Rule(array.array, lambda value: [value.typecode, value.tobytes()], array.array),
    "complex": _Rule(complex, lambda value: [value.real, value.imag], complex),
    "range": _Rule(range, lambda value: [value.start, value.stop, value.step], range),
    "slice": _Rule(slice, lambda value: [value.start, value.stop, value.step], slice),
    "Path": _Rule(type(pathlib.Path()), lambda value: [str(value)], pathlib.Path),
    "Random": _Rule(random.Random, lambda value: [value.getstate()], _join_python_generator),
    "numpy.ndarray": _Rule(np.ndarray, _split_array, _join_array),
    "numpy.scalar": _Rule(
        np.generic, _split_scalar, lambda dtype, data: np.ndarray((), descr_to_dtype(dtype), data)[()]
    ),
    "numpy.Generator": _Rule(np.random.Generator, _split_numpy_generator, _join_numpy_generator),
    "numpy.RandomState": _Rule(
        np.random.RandomState, lambda value: [value.get_state(legacy=False)], _join_random_state
    ),
    "torch.Size": _Rule(torch.Size, list, lambda *parts: torch.Size(parts)),
    "torch.Generator": _Rule(
        torch.Generator,
        lambda value: [str(value.device), value.get_state()],
        lambda device, state: torch.Generator(device).set_state(state.cpu()),
    ),
    "tensor on a device": _Rule(torch.Tensor, _split_on_device, _join_on_device),
    # Types that a Parquet or JSON row can hold. "int" is only for integers that are too long for `torch.load`.
    "int": _Rule(int, lambda value: [hex(value)], lambda text: int(text, 16)),
    "Decimal": _Rule(decimal.Decimal, lambda value: [str(value)], decimal.Decimal),
    "UUID": _Rule(uuid.UUID, lambda value: [str(value)], uuid.UUID),
    "date": _Rule(datetime.date, _fields(*_DATE), datetime.date),
    "time": _Rule(datetime.time, _fields("fold", *_TIME), lambda fold, *parts: datetime.time(*parts, fold=fold)),
    "datetime": _Rule(
        datetime.datetime, _fields("fold", *_DATE, *_TIME), lambda fold, *parts: datetime.datetime(*parts, fold=fold)
    ),
    "timedelta": _Rule(datetime.timedelta, _fields("days", "seconds", "microseconds"), datetime.timedelta),
    "timezone": _Rule(datetime.timezone, lambda value: list(value.__getinitargs__()), datetime.timezone),
    "ZoneInfo": _Rule(zoneinfo.ZoneInfo, _fields("key"), zoneinfo.ZoneInfo),
    "pytz": _Rule("pytz", lambda value: [value.__reduce__()[0].__name__, *value.__reduce__()[1]], _join_pytz),
    "pandas.Timestamp": _Rule("pandas.Timestamp", _fields("asm8", "tzinfo"), _join_timestamp),
    "pandas.NaT": _Rule("pandas.NaTType", _fields(), lambda: importlib.import_module("pandas").NaT),
    "pandas.Timedelta": _Rule(
        "pandas.Timedelta", _fields("asm8"), lambda span: importlib.import_module("pandas").Timedelta(span)
    ),
}
_TAGS = {rule.kind: tag for tag, rule in _RULES.items()} | {np.memmap: "numpy.ndarray"}


def _tag_of(value: Any) -> str | None:
    """Return the key in `_RULES` for `value`, or None if no rule covers it."""
    kind = type(value)
    if kind is torch.Tensor:
        return None if value.is_cpu or value.is_meta else "tensor on a device"
    if kind is defaultdict and value.default_factory not in _FACTORIES.values():
        return None
    if tag := _TAGS.get(np.generic if isinstance(value, np.generic) else kind):
        return tag
    package = str(kind.__module__).partition(".")[0]
    return _TAGS.get(package if isinstance(value, datetime.tzinfo) else f"{package}.{kind.__name__}")
