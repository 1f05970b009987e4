"""Packs token sequences into rows of one length."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..integers import check_integer
from .base import BaseNode, State
from .snapshots import Deferred, Snapshot
from .stage import Step

_Tokens = NDArray[np.int64]


class Packer(Step[dict[str, torch.Tensor]]):
    """Rows of `length` tokens, as dicts of three int64 tensors.

    "tokens" holds the sequences end to end. "segment_ids" numbers those in a row from 1, with 0 for padding.
    "positions" counts from 0 in each segment.

    Args:
        split: Fills every row, by cutting the sequence at its end. If False, a sequence that does not fit
            begins the next row, and is cut only if it is longer than a row.
        eos_id: Is added to the end of every sequence.
        pad_id: Fills what is left of a row.
        drop_last: Drops the last row of a pass if it is not full.
    """

    _kind = "packer"

    def __init__(
        self,
        source: BaseNode[Any],
        length: int,
        *,
        split: bool = True,
        eos_id: int | None = None,
        pad_id: int = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(source)
        self.length = check_integer("length", length, least=1)
        self.split = split
        self.drop_last = drop_last
        self.eos_id = None if eos_id is None else check_integer("eos_id", eos_id)
        self.pad_id = check_integer("pad_id", pad_id)

    def next(self) -> dict[str, torch.Tensor]:
        waiting = self._waiting  # arrays of our own, which nothing writes to
        total = sum(map(len, waiting))
        try:
            while total < self.length:
                tokens = self._read(next(self.source))
                if len(tokens):
                    waiting.append(tokens)
                    total += len(tokens)
        except StopIteration:
            if self.drop_last or not waiting:
                waiting.clear()
                raise
        return self._row(self._take())

    def _read(self, sequence: Any) -> _Tokens:
        tokens = np.asarray(sequence)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise TypeError(
                f"Packer needs flat sequences of integer tokens, got {reprlib.repr(sequence)}; "
                "put a Mapper before it that returns them"
            )
        ending = np.array([] if self.eos_id is None else [self.eos_id], np.int64)
        return np.concatenate([tokens.astype(np.int64, copy=False), ending])

    def _take(self) -> list[_Tokens]:
        waiting = self._waiting
        room = self.length
        whole = 0
        while whole < len(waiting) and len(waiting[whole]) <= room:
            room -= len(waiting[whole])
            whole += 1
        segments = waiting[:whole]
        del waiting[:whole]
        if waiting and room and (self.split or not segments):
            segments.append(waiting[0][:room])
            waiting[0] = waiting[0][room:]
        return segments

    def _row(self, segments: list[_Tokens]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(segment) for segment in segments])
        ends = lengths.cumsum()
        used = ends[-1]
        tokens = np.full(self.length, self.pad_id, np.int64)
        segment_ids = np.zeros_like(tokens)
        positions = np.zeros_like(tokens)
        tokens[:used] = np.concatenate(segments)
        segment_ids[:used] = np.repeat(np.arange(1, len(segments) + 1), lengths)
        positions[:used] = np.arange(used) - np.repeat(ends - lengths, lengths)
        row = {"tokens": tokens, "segment_ids": segment_ids, "positions": positions}
        return {name: torch.from_numpy(values) for name, values in row.items()}

    def _save(self) -> dict[str, Snapshot]:
        waiting = tuple(self._waiting)
        return super()._save() | {"waiting": Deferred(lambda: [tokens.tolist() for tokens in waiting])}

    def _restore(self, state: State | None) -> None:
        super()._restore(state)
        waiting = state["waiting"] if state else ()
        self._waiting: list[_Tokens] = [np.array(tokens, np.int64) for tokens in waiting]
