"""Under a mixture, a source is dealt out to its readers differently in each of its passes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..streams import ShardedStream


class Turn(NamedTuple):
    """Which of those passes this is."""

    number: int
    first_count: int  # of a stream's shards, when the mixture began


@dataclass(frozen=True)
class StreamInTurn:
    """One such pass of a stream."""

    stream: ShardedStream[Any]
    turn: Turn
    seed: int  # the same for all readers

    def __iter__(self) -> Iterator[Any]:
        return self.stream._iterate_cycle(self.turn.number, self.turn.first_count, self.seed)
