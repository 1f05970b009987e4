"""The arithmetic of sharing an epoch's global order among ranks, and of sharing the rest of it again.

A *position* counts one rank's samples, and a *place* counts the global order's.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .records import Remaining, SamplerState


class RankSlice(NamedTuple):
    """One rank's share of what remains: every `world_size`-th sample, starting at `rank`."""

    remaining: Remaining
    length: int  # of the global order
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    is_padded: bool = True

    @property
    def total(self) -> int:
        """Over all ranks."""
        return len(self.remaining.holes) + self.length - self.remaining.start

    @property
    def size(self) -> int:
        if self.drop_last:
            return self.total // self.world_size
        if not self.is_padded:
            return len(range(self.rank, self.total, self.world_size))
        return -(-self.total // self.world_size)

    def places(self, positions: Sequence[int]) -> Sequence[int]:
        """Where this rank's positions lie in the global order. Padding wraps round to its start."""
        step = self.world_size
        if isinstance(positions, range) and not self.remaining.holes:
            first = self.remaining.start + self.rank
            places = range(first + positions.start * step, first + positions.stop * step, step)
            if not places or places[-1] < self.length:
                return places
        return [self.place_of(position * step + self.rank) % self.length for position in positions]

    def place_of(self, offset: int) -> int:
        """`offset` counts the remaining samples of all ranks."""
        holes = self.remaining.holes
        if offset < len(holes):
            return holes[offset]
        return self.remaining.start + offset - len(holes)


def remaining_after(ranks: Sequence[SamplerState], length: int) -> Remaining:
    """What is left of the global order, given every rank's state in rank order."""
    world_size = len(ranks)
    before = ranks[0].remaining
    whole = RankSlice(before, length)
    furthest = max(state.pulled for state in ranks)
    behind = sorted(
        position * world_size + rank
        for rank, state in enumerate(ranks)
        for position in (*state.undelivered, *range(state.pulled, furthest))
    )
    reached = furthest * world_size
    holes = [whole.place_of(offset) for offset in behind if offset < whole.total]
    start = min(length, before.start + max(0, reached - len(before.holes)))
    return Remaining(start, (*holes, *before.holes[reached:]))
