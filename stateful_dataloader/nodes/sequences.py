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
_MAPPINGS = (dict, Mapping)  # The first is quicker to test for.
_WORDS = {"b": "booleans", "i": "integer tokens", "f": "numbers"}
_KINDS = {"b": "b", "i": "iub", "f": "fiub"}


class Segment(NamedTuple):
    """A sequence or a piece of one. The tokens are its first column, and nothing writes to any."""

    columns: list[NDArray[Any]]
    length: int  # of each
    origin: int | str | None

    @classmethod
    def of(cls, columns: Sequence[NDArray[Any]], origin: int | str | None) -> Segment:
        return cls(list(columns), len(columns[0]), origin)

    def cut(self, at: int) -> tuple[Segment, Segment]:
        head = Segment([column[:at] for column in self.columns], at, self.origin)
        return head, Segment([column[at:] for column in self.columns], self.length - at, self.origin)


class Column(NamedTuple):
    """One value for each token. Its type is that of its padding, so that it is the same in every row."""

    key: str
    padding: NDArray[Any]  # a whole row of it
    ending: NDArray[Any]  # what is added to every sequence
    kinds: str  # NumPy's letters for the types that it takes

    def read(self, values: Any) -> NDArray[Any]:
        array = np.asarray(values)
        if array.ndim != 1 or (array.dtype.kind not in self.kinds and array.size):
            raise TypeError(
                f"Packer needs flat sequences of {_WORDS[self.padding.dtype.kind]} for {self.key!r}, "
                f"got {reprlib.repr(values)}; put a Mapper before it that returns them"
            )
        return np.concatenate((array, self.ending), dtype=self.padding.dtype, casting="unsafe")


class Layout:
    """The columns of a row, and where an item has them."""

    def __init__(
        self,
        length: int,
        pad_id: int,
        eos_id: int | None,
        key: str,
        fields: Mapping[str, Fill],
        origin: Hashable | Callable[[Any], int | str] | None,
    ) -> None:
        names = [*_OWN_KEYS, key, *fields]
        if taken := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"the row has a {taken!r} already; give that field another name")
        fills = {key: pad_id if eos_id is None else (pad_id, eos_id), **fields}
        self.columns = [_column(name, fill, length, eos_id is not None) for name, fill in fills.items()]
        self.columns[0] = self.columns[0]._replace(kinds="iu")
        self.origin = origin
        self._keys = frozenset(fills)
        self._counting = np.arange(length, dtype=np.int64)
        self._zeros = np.zeros(length, np.int64)

    def segment_of(self, item: Any) -> Segment:
        is_mapping = isinstance(item, _MAPPINGS)
        if is_mapping and self._keys <= item.keys():
            columns = [column.read(item[column.key]) for column in self.columns]
        elif not is_mapping and len(self.columns) == 1:
            columns = [self.columns[0].read(item)]
        else:
            keys = [column.key for column in self.columns]
            raise TypeError(
                f"Packer needs flat sequences of integer tokens, or dicts with the keys {keys}, "
                f"got {reprlib.repr(item)}"
            )
        if len(columns) > 1 and len(set(map(len, columns))) > 1:
            lengths = {column.key: len(item[column.key]) for column in self.columns}
            raise ValueError(f"Packer needs one value of each field for each token, but the lengths are {lengths}")
        return Segment(columns, len(columns[0]), None if self.origin is None else self._origin_of(item))

    def row_of(self, segments: Sequence[Segment]) -> dict[str, Any]:
        """Each tensor takes one call of NumPy's, since those calls are most of a row's cost."""
        lengths = [segment.length for segment in segments]
        used = sum(lengths)
        row = {}
        for number, column in enumerate(self.columns):
            row[column.key] = _tensor_of([*(segment.columns[number] for segment in segments), column.padding[used:]])
        ids = np.array([*range(1, len(segments) + 1), 0], np.int64)
        row["segment_ids"] = torch.from_numpy(ids.repeat([*lengths, len(self._zeros) - used]))
        row["positions"] = _tensor_of([*(self._counting[:length] for length in lengths), self._zeros[used:]])
        return row if self.origin is None else row | {"origins": _origins_of(segments, len(self._zeros))}

    def _origin_of(self, item: Any) -> int | str:
        if not (callable(self.origin) or (isinstance(item, _MAPPINGS) and self.origin in item)):
            raise TypeError(f"Packer needs dicts with the key {self.origin!r}, got {reprlib.repr(item)}")
        origin = call(self.origin, item) if callable(self.origin) else item[self.origin]
        if isinstance(origin, str) and "\n" not in origin:
            return origin
        if isinstance(origin, numbers.Integral) and 0 <= int(origin) < 1 << 63:
            return int(origin)
        raise TypeError(f"an origin must be an integer from 0 to 2**63 - 1, or one line of text, got {origin!r}")


def _tensor_of(parts: list[NDArray[Any]]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(parts))


def _column(key: str, fill: Fill, length: int, has_ending: bool) -> Column:
    pad, *ending = fill if isinstance(fill, tuple | list) else (fill,)
    are_numbers = all(isinstance(value, numbers.Real) for value in (pad, *ending))
    if not are_numbers or len(ending) > 1 or (has_ending and not ending):
        expected = "a pair of numbers: for padding, and for the eos_id token" if has_ending else "a number, for padding"
        raise ValueError(f"fields[{key!r}] must be {expected}, got {fill!r}")
    dtype: Any = np.float32
    if all(isinstance(value, numbers.Integral) for value in (pad, *ending)):
        dtype = np.bool_ if isinstance(pad, bool) else np.int64
    padding = np.full(length, pad, dtype)
    return Column(key, padding, np.array(ending if has_ending else [], dtype), _KINDS[padding.dtype.kind])


def _origins_of(segments: Sequence[Segment], length: int) -> torch.Tensor | str:
    """In a form that `default_collate` takes, though rows differ in how many there are."""
    origins = [segment.origin for segment in segments]
    if any(isinstance(origin, str) for origin in origins):
        return "\n".join(map(str, origins))
    padded = np.full(length, -1, np.int64)
    padded[: len(origins)] = np.array(origins)
    return torch.from_numpy(padded)
