"""Which shard a position stands for, and which of its rows a reader keeps."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..checkpoint.generators import derive_seed
from ..protocols import Sharding
from ..sampler.permutation import Permutation

MAX_READERS_OF_A_ROW = 16  # each of which parses it, though only one keeps it


class EpochDeal:
    """Positions count through one order of all shards, and a shard has one reader."""

    readers_of_a_row = 1

    def __init__(self, sharding: Sharding, epoch: int) -> None:
        self._sharding = sharding
        self._epoch = epoch
        self._order = Permutation(sharding.shards, sharding.seed, epoch, "shards")

    def shard_at(self, position: int) -> int | None:
        return self._order.take([position])[0] if self._sharding.shuffle else position

    def seed_at(self, position: int, seed: int) -> int:
        return derive_seed(seed, self._sharding.seed, self._epoch, position)

    def keeps(self, shard: int, row: int) -> bool:
        return True


class Cycle(NamedTuple):
    """One reader's place in one of a mixture's cycles through a stream."""

    turn: int
    reader: int
    readers: int
    first_count: int  # of shards, when the mixture began


class CycleDeal:
    """The shards lie in blocks, and each reader takes one from each block. Positions count through its own blocks.

    Readers move on by one in each cycle, so none stays with a short shard. Where shards are too few, a group of
    readers takes the same ones and deals their rows. Appending shards gives no old one to another reader, so readers
    that are in different cycles at a resume need not agree on when the new ones join.
    """

    def __init__(self, sharding: Sharding, epoch: int, cycle: Cycle) -> None:
        turn, reader, readers, first_count = cycle
        self._sharding = sharding
        self._cycle = cycle
        self._width = readers
        if first_count < readers:
            self._width = min(first_count, math.ceil(readers / MAX_READERS_OF_A_ROW))
        self._row, self._column = divmod((reader + turn) % readers, self._width)
        self.readers_of_a_row = len(range(self._column, readers, self._width))
        self.blocks = math.ceil(sharding.shards / self._width)
        self._order = Permutation(self.blocks, sharding.seed, epoch, turn, reader, "blocks")

    def shard_at(self, position: int) -> int | None:
        """None if the last block has nothing for this reader."""
        block = position
        column = self._column
        if self._sharding.shuffle:
            [block] = self._order.take([position])
            column += derive_seed(self._sharding.seed, self._cycle.turn // self._cycle.readers, block)
        shard = block * self._width + column % self._width
        return shard if shard < self._sharding.shards else None

    def seed_at(self, position: int, seed: int) -> int:
        """The same for all who read that shard, or a reader that shuffles would give them different rows."""
        return derive_seed(seed, self._sharding.seed, self._cycle.turn, str(self.shard_at(position)))

    def keeps(self, shard: int, row: int) -> bool:
        return (shard + row) % self.readers_of_a_row == self._row
