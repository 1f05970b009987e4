"""`Packer`, which packs token sequences into rows of one length.

`Layout` reads each item into a `Segment`, `Packer` chooses the segments for a row, and `Layout` writes the row. With
rows of 8 tokens and sequences of 5, 4 and 3, the first row holds:

    split=True      the 5, and three tokens of the 4
    split=False     the 5, and padding
    buffer_size=3   the 5 and the 3, as `choose_row` decides
"""

from __future__ import annotations

import functools
import numbers
import operator
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import StateError, check_integer
from .base import BaseNode, OneSourceNode, call_user_fn
from .format import Deferred, Snapshot, State

Fill = float | tuple[float, float]  # a field's padding value, alone or with its value for the `eos_id` token

# A gap of up to this fraction of a row is accepted. Filling it would use up a short sequence that later rows need more.
_SLACK = 0.008
_PATIENCE = 31  # how many rows in succession may leave out the oldest waiting sequence because it fits badly
_OWN_KEYS = ("segment_ids", "positions", "origins")
_LENGTH = operator.attrgetter("length")
_MAPPINGS = (dict, Mapping)  # `dict` comes first because `isinstance` is quicker for it.
# By the `dtype.kind` of a column: what errors call its values, and the kinds that it accepts from an item.
_WORDS = {"b": "booleans", "i": "integer tokens", "f": "numbers"}
_KINDS = {"b": "b", "i": "iub", "f": "fiub"}


class Packer(OneSourceNode[dict[str, Any]]):
    """Packs token sequences into rows of `length` tokens. An item is a sequence, or a dict that has one under `key`.

    A row is a dict of int64 tensors. "tokens" holds the sequences end to end. "segment_ids" numbers the sequences in
    the row from 1, with 0 for padding. "positions" counts from 0 in each of them. When a sequence is cut, each piece
    counts as a sequence of its own.

    Args:
        split: Fills every row, by cutting the sequence that does not fit. If False, that sequence begins the next row,
            and is cut only if it is longer than a row.
        eos_id: A token to add at the end of every sequence.
        pad_id: The token that fills what is left of a row.
        drop_last: Drops the row that is not full when the source ends.
        buffer_size: Fills each row with the sequences that fit it best, out of this many. Only a sequence that is
            longer than a row is then cut, whatever `split` says. A row includes the oldest sequence unless that would
            leave over 0.8% of it empty, and no sequence is passed over for that reason more than 31 times. Use a
            larger buffer if many sequences nearly fill a row.
        key: The key of the tokens, in an item and in a row.
        fields: Other keys of an item that have one value for each token. Each maps to its padding value, which also
            sets its dtype. With `eos_id`, each maps to a pair of the padding and the value for that token:
            `{"labels": (-100, eos_id), "loss_mask": (False, True)}`.
        origin: The key of an item's name, or a function that returns its name. A row then has "origins", with the name
            of each sequence in it: a tensor padded with -1 if the names are integers, or else text with one per line.

    Examples:
        >>> row = next(Packer(IterableWrapper([[7, 8], [9]]), length=4))
        >>> {name: values.tolist() for name, values in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
    """

    _kind = "packer"
    _waiting: list[Segment]  # sequences that have been read and are in no row yet, oldest first
    _passed_over: int  # how many rows in succession have left out the oldest waiting sequence

    def __init__(
        self,
        source: BaseNode[Any],
        length: int,
        *,
        split: bool = True,
        eos_id: int | None = None,
        pad_id: int = 0,
        drop_last: bool = False,
        buffer_size: int = 0,
        key: str = "tokens",
        fields: Mapping[str, Fill] | None = None,
        origin: Hashable | Callable[[Any], int | str] | None = None,
    ) -> None:
        super().__init__(source)
        self.length = check_integer("length", length, least=1)
        self.split = split
        self.drop_last = drop_last
        self.eos_id = None if eos_id is None else check_integer("eos_id", eos_id)
        self.pad_id = check_integer("pad_id", pad_id)
        self.buffer_size = check_integer("buffer_size", buffer_size, least=0)
        self._make_layout = functools.partial(Layout, key=key, fields=fields or {}, origin=origin)
        self._lay_out()

    def next(self) -> dict[str, Any]:
        if (self.length, self.pad_id, self.eos_id) != self._laid_out_for:  # reassigned, as in a length warm-up
            self._lay_out()
        waiting = self._waiting
        total = sum(map(_LENGTH, waiting))
        try:
            while total < self.length or len(waiting) < self.buffer_size:
                segment = self._layout.segment_of(next(self.source))
                if segment.length:
                    waiting.append(segment)
                    total += segment.length
        except StopIteration:
            if not waiting or (self.drop_last and total < self.length):
                waiting.clear()
                raise
        segments = self._take_best() if self.buffer_size else self._take_in_order()
        return self._layout.row_of(segments)

    def _lay_out(self) -> None:
        self._laid_out_for = self.length, self.pad_id, self.eos_id
        self._layout = self._make_layout(*self._laid_out_for)

    def _take_in_order(self) -> list[Segment]:
        """Remove and return the oldest sequences that fit a row, and a piece of the next one if it may be cut."""
        waiting = self._waiting
        room = self.length
        whole = 0
        while whole < len(waiting) and waiting[whole].length <= room:
            room -= waiting[whole].length
            whole += 1
        segments = waiting[:whole]
        del waiting[:whole]
        if waiting and room and (self.split or not segments):
            segments.append(self._cut(0, room))
        return segments

    def _take_best(self) -> list[Segment]:
        """Remove and return the waiting sequences that fill a row best."""
        waiting = self._waiting
        if waiting[0].length > self.length:
            return [self._cut(0, self.length)]
        lengths = list(map(_LENGTH, waiting))
        too_long = None
        if max(lengths) > self.length:
            too_long = next(index for index, length in enumerate(lengths) if length > self.length)
        chosen = choose_row(lengths, self.length, needs_first=too_long is not None or self._passed_over >= _PATIENCE)
        self._passed_over = 0 if 0 in chosen else self._passed_over + 1
        segments = [waiting[index] for index in chosen]
        room = self.length - sum(lengths[index] for index in chosen)
        # A sequence that is longer than a row must be cut anyway, so a piece of it fills the gap.
        if room > slack_of(self.length) and too_long is not None:
            segments.append(self._cut(too_long, room))
        for index in reversed(chosen):
            del waiting[index]
        return segments

    def _cut(self, index: int, length: int) -> Segment:
        """Cut the first `length` tokens off the waiting sequence at `index`, and return them. The rest stays there."""
        head, self._waiting[index] = self._waiting[index].cut(length)
        return head

    def _function(self) -> object:
        return self._make_layout if callable(self._layout.origin) else None

    def _save(self) -> dict[str, Snapshot]:
        waiting = tuple(self._waiting)
        layout = self._layout
        # Plain packing saves lists of tokens, which survive JSON. With fields, origins or a buffer, arrays are saved.
        if len(layout.columns) == 1 and layout.origin is None and not self.buffer_size:
            return super()._save() | {"waiting": Deferred(lambda: [each.columns[0].tolist() for each in waiting])}
        segments = Deferred(lambda: _pack_segments(waiting))
        return super()._save() | {"keys": self._keys(), "segments": segments, "passed_over": self._passed_over}

    def _restore(self, state: State | None) -> None:
        if state is not None:
            self._check_own_state(state, False)
        super()._restore(state)
        self._passed_over = state.get("passed_over", 0) if state else 0
        if state and "segments" in state:
            self._waiting = _unpack_segments(
                state["segments"], [column.padding.dtype for column in self._layout.columns]
            )
        else:
            self._waiting = [
                Segment.of([np.array(each, np.int64)], None) for each in (state["waiting"] if state else ())
            ]

    def _check_own_state(self, state: State, is_replayed: bool) -> list[str]:
        saved = list(state.get("keys", ()))
        if saved != self._keys():
            raise StateError(
                f"the state is of a Packer that kept {saved or 'nothing'} beside the tokens, and this one keeps "
                f"{self._keys() or 'nothing'}. Pass fields= and origin= as they were"
            )
        return []

    def _keys(self) -> list[str]:
        """Return the keys that `fields` and `origin` add to a row."""
        fields = [column.key for column in self._layout.columns[1:]]
        return fields if self._layout.origin is None else [*fields, "origins"]


def _pack_segments(segments: Sequence[Segment]) -> State:
    """Return the sequences as a state. Their tokens, and each field, are joined into one array to make saves cheap."""
    columns = [np.concatenate(parts) for parts in zip(*(segment.columns for segment in segments), strict=True)]
    return {
        "columns": list(map(_narrowed, columns)),
        "lengths": [segment.length for segment in segments],
        "origins": [segment.origin for segment in segments],
    }


def _narrowed(column: Any) -> Any:
    """Return an integer column in the smallest of uint16, int32 and int64 that holds it, to keep the state small."""
    if column.dtype.kind != "i":
        return column
    least, most = int(column.min()), int(column.max())
    fitting = (kind for kind in (np.uint16, np.int32) if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    return column.astype(next(fitting, np.int64))


def _unpack_segments(saved: State, dtypes: Sequence[Any]) -> list[Segment]:
    """Return the sequences that `_pack_segments` saved, with each column in its own dtype again."""
    ends = np.cumsum(saved["lengths"])[:-1]
    columns = [np.split(column.astype(dtype), ends) for column, dtype in zip(saved["columns"], dtypes, strict=False)]
    return list(map(Segment.of, zip(*columns, strict=True), saved["origins"]))


def choose_row(lengths: Sequence[int], length: int, needs_first: bool) -> list[int]:
    """Return the indices of the sequences for a row of `length` tokens. The first of `lengths` must fit in a row.

    The first sequence is included if that leaves an acceptable gap, or if `needs_first`. Otherwise the best fit wins.
    """
    room = length - lengths[0]
    chosen = [0]
    if room > slack_of(length):
        others = lengths[1:]
        longest = max((each for each in others if each <= room), default=0)
        fillers = [others.index(longest)] if room - longest <= slack_of(length) else best_fit(others, room)
        chosen += [1 + index for index in fillers]
    if needs_first or length - sum(lengths[index] for index in chosen) <= slack_of(length):
        return chosen
    return best_fit(lengths, length)


def best_fit(lengths: Sequence[int], room: int) -> list[int]:
    """Return the indices of the lengths whose sum comes nearest to `room` without passing it.

    Among equally good choices it prefers long sequences, since short ones are needed to fill later rows.
    """
    candidates = sorted((index for index, length in enumerate(lengths) if length <= room), key=lambda at: -lengths[at])
    within_room = (2 << room) - 1
    sums = [1]  # Bit n of entry k says that some of the first k candidates add up to n.
    for index in candidates:
        sums.append((sums[-1] | sums[-1] << lengths[index]) & within_room)
        if sums[-1] >> room:  # an exact fit
            break
    # Work back from the best sum. A candidate is needed if those before it cannot make up what is left.
    left = sums[-1].bit_length() - 1
    chosen = []
    for before in reversed(range(len(sums) - 1)):
        if not sums[before] >> left & 1:
            chosen.append(candidates[before])
            left -= lengths[candidates[before]]
    return sorted(chosen)


def slack_of(length: int) -> int:
    """Return the size of the gap that is acceptable in a row of `length` tokens."""
    return int(_SLACK * length)


class Segment(NamedTuple):
    """A sequence, or a piece of one. Snapshots share its arrays, so they must never be written to."""

    columns: list[NDArray[Any]]  # the tokens, and then each of the Packer's `fields`
    length: int  # the number of tokens, which is the length of every column
    origin: int | str | None

    @classmethod
    def of(cls, columns: Sequence[NDArray[Any]], origin: int | str | None) -> Segment:
        return cls(list(columns), len(columns[0]), origin)

    def cut(self, at: int) -> tuple[Segment, Segment]:
        head = Segment([column[:at] for column in self.columns], at, self.origin)
        return head, Segment([column[at:] for column in self.columns], self.length - at, self.origin)


class Column(NamedTuple):
    """The tokens, or a field with one value for each token. The padding value sets its dtype in every row."""

    key: str
    padding: NDArray[Any]  # a whole row of the padding value
    ending: NDArray[Any]  # the value for the `eos_id` token, or empty if there is no such token
    kinds: str  # the values of NumPy's `dtype.kind` that an item may have in this column

    def read(self, values: Any) -> NDArray[Any]:
        """Check one item's values, and return a copy in the column's dtype, plus the value for any `eos_id`."""
        array = np.asarray(values)
        if array.ndim != 1 or (array.dtype.kind not in self.kinds and array.size):
            raise TypeError(
                f"Packer needs flat sequences of {_WORDS[self.padding.dtype.kind]} for {self.key!r}, "
                f"got {reprlib.repr(values)}; put a Mapper before it that returns them"
            )
        return np.concatenate((array, self.ending), dtype=self.padding.dtype, casting="unsafe")


class Layout:
    """Turns items into segments, and segments into rows, for one setting of a `Packer`'s arguments."""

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
        self.columns[0] = self.columns[0]._replace(kinds="iu")  # Tokens cannot be booleans.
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
        """Return the padded row of `segments`. Each tensor takes just one NumPy call, as call overhead dominates."""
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
        origin = call_user_fn(self.origin, item) if callable(self.origin) else item[self.origin]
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
    """Return the segments' names as one padded tensor or one string, so that `default_collate` can batch any rows."""
    origins = [segment.origin for segment in segments]
    if any(isinstance(origin, str) for origin in origins):
        return "\n".join(map(str, origins))
    padded = np.full(length, -1, np.int64)
    padded[: len(origins)] = np.array(origins)
    return torch.from_numpy(padded)
