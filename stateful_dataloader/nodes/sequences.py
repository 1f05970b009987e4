"""What a `Packer` makes of an item, and how it lays such sequences out in a row."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from .stage import call

Fill = float | tuple[float, float]  # for padding, or for padding and for the end-of-sequence token
_OWN_KEYS = ("segment_ids", "positions", "origins")


class Segment(NamedTuple):
    """A sequence or a piece of one. Its columns have one length, the tokens come first, and nothing writes to them."""

    columns: tuple[NDArray[Any], ...]
    origin: int | str | None

    @property
    def length(self) -> int:
        return len(self.columns[0])

    def cut(self, at: int) -> tuple[Segment, Segment]:
        head = tuple(column[:at] for column in self.columns)
        tail = tuple(column[at:] for column in self.columns)
        return Segment(head, self.origin), Segment(tail, self.origin)


class Column(NamedTuple):
    """One value for each token. Its type is that of `pad`, so that it is the same in every row."""

    key: str
    pad: float
    ending: NDArray[Any]  # what is added to every sequence

    def read(self, values: Any) -> NDArray[Any]:
        array = np.asarray(values)
        kinds = {"b": "b", "i": "iub", "f": "fiub"}[self.ending.dtype.kind]
        if array.ndim != 1 or (array.size and array.dtype.kind not in kinds):
            raise TypeError(
                f"Packer needs flat sequences of {self.ending.dtype} for {self.key!r}, got {reprlib.repr(values)}; "
                "put a Mapper before it that returns them"
            )
        return np.concatenate([array.astype(self.ending.dtype, copy=False), self.ending])


class Layout:
    """The columns of a row, and where an item has them."""

    def __init__(
        self,
        key: str,
        pad_id: int,
        eos_id: int | None,
        fields: Mapping[str, Fill],
        origin: Hashable | Callable[[Any], int | str] | None,
    ) -> None:
        if taken := [name for name in (key, *fields) if name in _OWN_KEYS] + [key] * (key in fields):
            raise ValueError(f"the row has a {taken[0]!r} already; give that field another name")
        fills = {key: pad_id if eos_id is None else (pad_id, eos_id), **fields}
        self.columns = [_column(name, fill, has_ending=eos_id is not None) for name, fill in fills.items()]
        self.origin = origin

    def segment_of(self, item: Any) -> Segment:
        if not isinstance(item, Mapping) and len(self.columns) == 1:
            return Segment((self.columns[0].read(item),), self._origin_of(item))
        keys = [column.key for column in self.columns]
        if not (isinstance(item, Mapping) and all(key in item for key in keys)):
            raise TypeError(f"Packer needs flat sequences, or dicts with the keys {keys}, got {reprlib.repr(item)}")
        columns = tuple(column.read(item[column.key]) for column in self.columns)
        if len(set(map(len, columns))) > 1:
            lengths = {key: len(item[key]) for key in keys}
            raise ValueError(f"Packer needs one value of each field for each token, but the lengths are {lengths}")
        return Segment(columns, self._origin_of(item))

    def row_of(self, segments: Sequence[Segment], length: int) -> dict[str, Any]:
        row = {column.key: np.full(length, column.pad, column.ending.dtype) for column in self.columns}
        lengths = np.array([segment.length for segment in segments])
        ends = lengths.cumsum()
        used = ends[-1]
        for number, values in enumerate(row.values()):
            values[:used] = np.concatenate([segment.columns[number] for segment in segments])
        row["segment_ids"] = np.zeros(length, np.int64)
        row["segment_ids"][:used] = np.repeat(np.arange(1, len(segments) + 1), lengths)
        row["positions"] = np.zeros(length, np.int64)
        row["positions"][:used] = np.arange(used) - np.repeat(ends - lengths, lengths)
        tensors: dict[str, Any] = {name: torch.from_numpy(values) for name, values in row.items()}
        return tensors if self.origin is None else tensors | {"origins": _origins_of(segments, length)}

    def _origin_of(self, item: Any) -> int | str | None:
        if self.origin is None:
            return None
        if not (callable(self.origin) or (isinstance(item, Mapping) and self.origin in item)):
            raise TypeError(f"Packer needs dicts with the key {self.origin!r}, got {reprlib.repr(item)}")
        origin = call(self.origin, item) if callable(self.origin) else item[self.origin]
        if isinstance(origin, numbers.Integral) and 0 <= int(origin) < 1 << 63:
            return int(origin)
        if isinstance(origin, str) and "\n" not in origin:
            return origin
        raise TypeError(f"an origin must be an integer from 0 to 2**63 - 1, or one line of text, got {origin!r}")


def _column(key: str, fill: Fill, has_ending: bool) -> Column:
    pad, *ending = fill if isinstance(fill, tuple | list) else (fill,)
    if not all(isinstance(value, numbers.Real) for value in (pad, *ending)) or len(ending) not in (has_ending, 1):
        expected = "a pair of numbers: for padding, and for the eos_id token" if has_ending else "a number, for padding"
        raise ValueError(f"fields[{key!r}] must be {expected}, got {fill!r}")
    dtype: Any = np.float32
    if all(isinstance(value, numbers.Integral) for value in (pad, *ending)):
        dtype = np.bool_ if isinstance(pad, bool) else np.int64
    return Column(key, pad, np.array(ending if has_ending else [], dtype))


def _origins_of(segments: Sequence[Segment], length: int) -> torch.Tensor | str:
    """In a form that `default_collate` takes, though rows differ in how many there are."""
    origins = [segment.origin for segment in segments]
    if any(isinstance(origin, str) for origin in origins):
        return "\n".join(map(str, origins))
    padded = np.full(length, -1, np.int64)
    padded[: len(origins)] = np.array(origins)
    return torch.from_numpy(padded)
