"""Packs token sequences into rows of one length."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import StateError, check_integer
from .base import BaseNode, State
from .best_fit import choose_row, slack_of
from .sequences import Fill, Layout, Segment
from .snapshots import Deferred, Snapshot
from .stage import Step

_LENGTH = operator.attrgetter("length")
_PATIENCE = 31  # rows that may pass over the oldest sequence because it fits badly


class Packer(Step[dict[str, Any]]):
    """Rows of `length` tokens, as dicts of int64 tensors. An item is a sequence, or a dict that has one under `key`.

    "tokens" holds the sequences end to end. "segment_ids" numbers those in a row from 1, with 0 for padding.
    "positions" counts from 0 in each segment. Each piece of a sequence that is cut is a segment.

    Args:
        split: Fills every row, by cutting the sequence at its end. If False, a sequence that does not fit
            begins the next row, and is cut only if it is longer than a row.
        eos_id: Is added to the end of every sequence.
        pad_id: Fills what is left of a row.
        drop_last: Drops the row that is not full when the source ends.
        buffer_size: Fills each row with the sequences that fit it best, out of this many. Whatever `split` says,
            none is then cut unless it is longer than a row. A row takes the oldest, unless that leaves a gap of over
            0.8% and it has been left out fewer than 31 times. Raise it where many sequences nearly fill a row.
        key: Of the tokens, in an item and in a row.
        fields: Further keys that have a value for each token, each with the value that pads it, which also gives its
            type. With `eos_id`, a pair: `{"labels": (-100, eos_id), "loss_mask": (False, True)}`.
        origin: An item's key, or a function of it, that names it. "origins" then has the name of each segment:
            integers in a tensor that is padded with -1, or text with a line for each.

    Examples:
        >>> row = next(Packer(IterableWrapper([[7, 8], [9]]), length=4))
        >>> {name: values.tolist() for name, values in row.items()}
        {'tokens': [7, 8, 9, 0], 'segment_ids': [1, 1, 2, 0], 'positions': [0, 1, 0, 0]}
    """

    _kind = "packer"
    _waiting: list[Segment]  # the oldest first
    _passed_over: int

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
        if (self.length, self.pad_id, self.eos_id) != self._laid_out_for:  # as a warm-up of the length changes it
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
        waiting = self._waiting
        if waiting[0].length > self.length:
            return [self._cut(0, self.length)]
        lengths = list(map(_LENGTH, waiting))
        too_long = None
        if max(lengths) > self.length:
            too_long = next(place for place, length in enumerate(lengths) if length > self.length)
        chosen = choose_row(lengths, self.length, needs_first=too_long is not None or self._passed_over >= _PATIENCE)
        self._passed_over = 0 if 0 in chosen else self._passed_over + 1
        segments = [waiting[place] for place in chosen]
        room = self.length - sum(lengths[place] for place in chosen)
        if room > slack_of(self.length) and too_long is not None:  # It has to be cut anyway.
            segments.append(self._cut(too_long, room))
        for place in reversed(chosen):
            del waiting[place]
        return segments

    def _cut(self, place: int, length: int) -> Segment:
        head, self._waiting[place] = self._waiting[place].cut(length)
        return head

    def _save(self) -> dict[str, Snapshot]:
        waiting = tuple(self._waiting)
        layout = self._layout
        if len(layout.columns) == 1 and layout.origin is None and not self.buffer_size:
            return super()._save() | {"waiting": Deferred(lambda: [each.columns[0].tolist() for each in waiting])}
        segments = Deferred(lambda: _joined(waiting))
        return super()._save() | {"keys": self._keys(), "segments": segments, "passed_over": self._passed_over}

    def _restore(self, state: State | None) -> None:
        if state is not None:
            self._check(state, False)
        super()._restore(state)
        self._passed_over = state.get("passed_over", 0) if state else 0
        if state and "segments" in state:
            self._waiting = _parted(state["segments"], [column.padding.dtype for column in self._layout.columns])
        else:
            self._waiting = [
                Segment.of([np.array(each, np.int64)], None) for each in (state["waiting"] if state else ())
            ]

    def _check(self, state: State, is_replayed: bool) -> list[str]:
        saved = list(state.get("keys", ()))
        if saved != self._keys():
            raise StateError(
                f"the state is of a Packer that kept {saved or 'nothing'} beside the tokens, and this one keeps "
                f"{self._keys() or 'nothing'}. Pass fields= and origin= as they were"
            )
        return []

    def _keys(self) -> list[str]:
        fields = [column.key for column in self._layout.columns[1:]]
        return fields if self._layout.origin is None else [*fields, "origins"]


def _joined(segments: Sequence[Segment]) -> State:
    """One array for each column, since a buffer is saved after every batch."""
    columns = [np.concatenate(parts) for parts in zip(*(segment.columns for segment in segments), strict=True)]
    return {
        "columns": list(map(_narrowed, columns)),
        "lengths": [segment.length for segment in segments],
        "origins": [segment.origin for segment in segments],
    }


def _narrowed(column: Any) -> Any:
    if column.dtype.kind != "i":
        return column
    least, most = int(column.min()), int(column.max())
    fitting = (kind for kind in (np.uint16, np.int32) if np.iinfo(kind).min <= least and most <= np.iinfo(kind).max)
    return column.astype(next(fitting, np.int64))


def _parted(saved: State, dtypes: Sequence[Any]) -> list[Segment]:
    ends = np.cumsum(saved["lengths"])[:-1]
    columns = [np.split(column.astype(dtype), ends) for column, dtype in zip(saved["columns"], dtypes, strict=False)]
    return list(map(Segment.of, zip(*columns, strict=True), saved["origins"]))
